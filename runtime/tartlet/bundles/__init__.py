"""A Python inferlet with the files and packages that it names under `[tool.tartlet]`."""
