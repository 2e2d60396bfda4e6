"""The host's side of the WIT, as plain Python: a module for each interface, with the same name.

A WIT resource is a class, its methods are methods, and its static functions, like the functions of
the interface, take the calling `Run` first. An `error` is a raised `TartletError`.
"""
