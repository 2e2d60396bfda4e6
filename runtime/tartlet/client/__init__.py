"""Clients of the HTTP routes."""
