"""Tracing: while a hook's function runs, each operation on its values adds a node to a graph."""

import sys
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from numbers import Integral, Real
from types import FrameType
from typing import Any, Protocol

from tartlet_sdk._errors import InvalidArgument, TartletError, from_kind

BOOL, INT, FLOAT = DTYPES = "bool", "int64", "float32"  # Each holds those before it.
Shape = tuple[int, ...]
Node = tuple[int, str, Shape]  # Its number, and the type of its value.


class Builder(Protocol):
    """A graph in the making. It checks each node, and raises a TartletError."""

    layers: int

    def add(self, operation: str, inputs: list[int], sizes: list[int], text: str) -> Node: ...

    def add_number(self, dtype: str, number: Any) -> Node: ...

    def add_array(self, array: Any) -> Node: ...


class Unknown(InvalidArgument, AttributeError):
    """For a name that `xp`, `at` or a traced value lacks."""


class Trace:
    def __init__(self, name: str, builder: Builder) -> None:
        self.name = name
        self.builder = builder
        self.arrays: dict[int, tuple[Any, Node]] = {}  # By identity, each with its node.


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def require(what: str) -> Trace:
    if not (trace := current.get()):
        raise InvalidArgument(
            f"{what} works only within a hook's function. Outside, use `.tolist()` and Python."
        )
    return trace


def users_line() -> str:
    """The innermost line of code outside the SDK."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_back and _is_ours(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def users_line_in(error: BaseException) -> str:
    lines = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_ours(frame)
    ]
    return lines[-1] if lines else ""


def _is_ours(frame: FrameType) -> bool:
    """`at` has cached properties, which functools calls."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in (
        __package__,
        "functools",
        "numpy",
    )


def located(message: str, line: str = "") -> str:
    trace = current.get()
    return f"{line or users_line()}, in the hook {trace.name}: {message}" if trace else message


def mistake(message: str, line: str = "") -> InvalidArgument:
    return InvalidArgument(located(message, line))


def build(method: Any, *arguments: Any, line: str = "") -> Node:
    """Calls a method of the builder, and adds the user's line to a refusal."""
    try:
        node: Node = method(*arguments)
    except TartletError as refusal:
        raise from_kind(refusal.kind, located(str(refusal), line)) from None
    return node


def dtype_of_number(value: Any) -> str | None:
    if type(value).__name__ == "bool":  # NumPy has its own.
        return BOOL
    return INT if isinstance(value, Integral) else FLOAT if isinstance(value, Real) else None


def widest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=DTYPES.index, default=FLOAT)


def dtype_named(given: Any) -> str:
    """It may also be Python's or NumPy's type."""
    name = getattr(given, "__name__", None) or str(given)
    name = {"int": INT, "float": FLOAT}.get(name, name)
    if name not in DTYPES:
        raise mistake(f"the dtype is {name[:40]!r}, but must be bool, int64 or float32.")
    return name
