"""Any other causal family: transformers' own modules, with their attention over our pages."""

from importlib.util import find_spec

FAMILY = "transformers"  # Of the config, and what the status says.


def is_installed() -> bool:
    return find_spec("transformers") is not None
