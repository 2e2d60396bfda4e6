"""Puts JSON Schemas, as tools really write them, in the form that llguidance follows."""
