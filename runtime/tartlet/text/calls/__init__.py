"""Tool calls: the forms that models write them in, how they are read, and their grammars."""
