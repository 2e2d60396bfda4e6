"""An array's numbers as bytes: little-endian, and in C order."""

import math
import reprlib
from array import array
from collections.abc import Iterable, Sized
from typing import Any

from tartlet_sdk._trace import BOOL, FLOAT, INT, Shape, dtype_of_number, mistake, widest

CODES = {BOOL: "?", INT: "q", FLOAT: "f"}
ITEM_BYTES = {BOOL: 1, INT: 8, FLOAT: 4}
TRUTHS = bytes(map(bool, range(256)))  # For `translate`.


def flatten(data: Any) -> tuple[list[Any], Shape]:
    """The numbers of nested lists, and their shape."""
    level = [data]
    shape = []
    while level and (nested := [_is_nested(level[0]), _is_nested(level[-1])]) != [False] * 2:
        rows = [_members(row) for row in level] if all(nested) else [None]
        if None in rows or len(widths := {len(row) for row in rows if row is not None}) > 1:
            raise mistake("the lists of an array must be equally long and equally deep.")
        shape.append(widths.pop())
        level = [member for row in rows for member in row or ()]
        if len(shape) > 8:
            raise mistake("the lists of an array are nested too deeply.")
    return level, tuple(shape)


def infer_dtype(numbers: list[Any]) -> str:
    examples = {type(number): number for number in numbers}.values()
    return widest(dtype_of_number(example) or FLOAT for example in examples)


def pack(numbers: list[Any], dtype: str) -> bytes:
    try:
        if dtype == BOOL:
            return bytes(map(bool, array("d", numbers)))
        return array(CODES[dtype], numbers).tobytes()
    except (TypeError, OverflowError):
        given = reprlib.repr(numbers)
        raise mistake(
            f"an array of {dtype} can't hold {given}. Give numbers of that type."
        ) from None


def unpack(data: bytes, dtype: str, shape: Shape) -> Any:
    values: list[Any] = memoryview(data).cast(CODES[dtype]).tolist()  # type: ignore[call-overload]
    for axis in reversed(range(1, len(shape))):
        size = shape[axis]
        values = [values[n * size : (n + 1) * size] for n in range(math.prod(shape[:axis]))]
    return values if shape else values[0]


def resolve_shape(shape: Any, count: int) -> Shape:
    """For so many elements. One size may be -1."""
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    if not all(dtype_of_number(size) == INT and size >= -1 for size in sizes):
        raise mistake(f"a shape is of plain whole numbers, and this is {reprlib.repr(shape)}.")
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)):
        sizes[sizes.index(-1)] = count // rest
    if -1 in sizes or math.prod(sizes) != count:
        raise mistake(f"{count:,} elements don't make the shape {reprlib.repr(shape)}.")
    return tuple(map(int, sizes))


def _is_nested(value: Any) -> bool:
    has_axes = getattr(value, "shape", None) != ()
    return isinstance(value, Iterable) and has_axes and not isinstance(value, str | bytes | dict)


def _members(row: Any) -> Any:
    if not _is_nested(row):
        return None
    if hasattr(row, "tolist"):
        return row.tolist()
    return row if isinstance(row, Sized) else list(row)
