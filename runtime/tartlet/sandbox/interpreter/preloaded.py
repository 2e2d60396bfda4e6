"""The standard library that guests can import. It has no files there, so it is imported ahead."""

import contextlib
import importlib
import sys
from collections.abc import Iterable

import stand_ins  # type: ignore[import-not-found]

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
# Mostly for packages. A program's own module of one of these names takes its place.
REPLACEABLE = """
email.message email.parser email.utils getopt getpass gettext glob http importlib.abc
importlib.metadata importlib.resources importlib.util mimetypes optparse pkgutil platform shutil
sysconfig tempfile unittest urllib.request xml.sax.saxutils zipfile zipimport zoneinfo
"""
REPLACEABLE_LAZY = """
email.generator email.header email.policy encodings.cp437 importlib.metadata._adapters
importlib.readers importlib.resources._adapters
"""
_PAGE = 4096
_replaceable: set[str] = set()
_fillers: list[bytes | None] = [None] * 30_000


def load() -> None:
    for name in (MODULES + LAZY).split():
        importlib.import_module(name)
    for name in OPTIONAL.split():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    fixed = set(sys.modules)
    for name in (REPLACEABLE + REPLACEABLE_LAZY).split():
        importlib.import_module(name)
    sys.modules["sysconfig"].get_config_vars()  # It imports them.
    vars(sys.modules["tempfile"])["tempdir"] = "/tmp"  # Some packages ask for it at their import.
    stand_ins.install()
    _replaceable.update(name for name in sys.modules.keys() - fixed if "." not in name)
    for name in ("bundled", "filesystem", "stand_ins"):  # Ours, and likely names of a program's.
        del sys.modules[name]
    sys.path.clear()


def make_way(paths: Iterable[str]) -> None:
    """For a program with these Python files."""
    for name in _replaceable & {path.partition("/")[0].removesuffix(".py") for path in paths}:
        for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[loaded]


def warm_up() -> None:
    """Fills the caches that every launch would otherwise fill."""
    source = "async def main(a: str, b: int | None = 1, c: list[float] = []) -> str: ..."
    program = Program({"warm.py": source})
    _arguments.bind(program.load(), {"a": ""})
    program.unload()


def fill_holes() -> None:
    """Imports leave holes all over the heap. A guest that used one would copy its whole page."""
    count = 0
    for size in range(512, 0, -8):
        adjacent = last = 0  # The bytes in a row that have come from one free stretch.
        while adjacent < _PAGE and count < len(_fillers):
            _fillers[count] = filler = bytes(size)
            count += 1
            adjacent = adjacent + size if 0 < id(filler) - last < size + 64 else 0
            last = id(filler)
