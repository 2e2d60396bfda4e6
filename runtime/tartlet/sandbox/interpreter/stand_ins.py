"""What WASI's Python lacks, and packages ask for at their import although they hardly use it."""

import html.parser
import importlib.machinery
import struct
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

_C_TYPES = {
    "bool": "?", "char": "c", "byte": "b", "ubyte": "B", "short": "h", "ushort": "H", "int": "i",
    "uint": "I", "long": "l", "ulong": "L", "longlong": "q", "ulonglong": "Q", "size_t": "N",
    "ssize_t": "n", "float": "f", "double": "d", "void_p": "P",
}  # fmt: skip


def install() -> None:
    types = {
        f"c_{name}": type(f"c_{name}", (), {"_type_": code}) for name, code in _C_TYPES.items()
    }
    _add("ctypes", sizeof=lambda c_type: struct.calcsize(c_type._type_), **types)
    names = "BZ2File", "open", "compress", "decompress"
    _add("bz2", **{name: _absent(f"bz2.{name}") for name in names})
    # The package Markdown runs a copy of this module, whose file a guest lacks.
    loader: Any = html.parser.__loader__
    code = loader.get_code("html.parser")
    loader.get_code = lambda name: code


def _add(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))


def _absent(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"the sandbox has no {name}. It has gzip and zlib.")

    return refuse
