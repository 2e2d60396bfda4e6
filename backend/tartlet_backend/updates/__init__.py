"""Adapters and weights that arrive while the backend serves."""
