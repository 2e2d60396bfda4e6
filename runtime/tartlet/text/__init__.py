"""Tokenizers, chat templates and stop strings: the text work that the host does for guests."""
