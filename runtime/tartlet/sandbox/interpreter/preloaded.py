"""The standard library that guests can import. They have no files, so it is imported beforehand."""

import contextlib
import importlib
import sys

from tartlet_sdk import _arguments
from tartlet_sdk._program import Program

MODULES = """
__future__ abc argparse array ast asyncio base64 binascii bisect calendar cmath codecs collections
collections.abc colorsys configparser contextlib contextvars copy csv dataclasses datetime decimal
difflib dis enum errno fnmatch fractions functools graphlib hashlib heapq hmac html html.entities
html.parser inspect io ipaddress itertools json keyword linecache logging math numbers operator os
pathlib pickle pprint queue random re reprlib secrets shlex socket statistics string
string.templatelib struct textwrap threading time timeit tokenize tomllib traceback types typing
unicodedata urllib.parse uuid warnings weakref xml.etree.ElementTree
"""
# What those import only when they first need it.
LAZY = """
_colorize _strptime _suggestions _pylong annotationlib copyreg encodings.ascii encodings.cp1252
encodings.idna encodings.latin_1 encodings.punycode encodings.raw_unicode_escape
encodings.unicode_escape encodings.utf_8_sig encodings.utf_16 encodings.utf_16_be
encodings.utf_16_le encodings.utf_32 concurrent.futures.thread locale pyexpat
"""
OPTIONAL = "zlib gzip"


def load() -> None:
    for name in (MODULES + LAZY).split():
        importlib.import_module(name)
    for name in OPTIONAL.split():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    sys.path.clear()


def warm_up() -> None:
    """Fills the caches that every launch would otherwise fill."""
    source = "async def main(a: str, b: int | None = 1, c: list[float] = []) -> str: ..."
    program = Program({"warm.py": source})
    _arguments.bind(program.load(), {"a": ""})
    program.unload()
