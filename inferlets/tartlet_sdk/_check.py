"""Checks values before they cross the WIT, where a wrong type or range would end the guest."""

import json
import reprlib
from array import array
from numbers import Integral, Real
from typing import Any

from tartlet_sdk._errors import InvalidArgument

MAX_U32 = (1 << 32) - 1
EMBEDDED = MAX_U32  # Stands among the tokens for an input embedding.


def plain(value: Any) -> Any:
    """Natively, a value may be one of NumPy's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return value.tolist()


_encode_json = json.JSONEncoder(allow_nan=False, default=plain).encode


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral))


def switch(value: Any, name: str) -> bool:
    """For an option where a number or a list would suggest a choice, such as of a layer."""
    if value is not None and (hasattr(value, "__len__") or value not in (False, True)):
        raise _wrong(name, value, "True or False")
    return bool(value)


def whole(value: Any, name: str, high: int = MAX_U32) -> int:
    if type(value) is int and 0 <= value <= high:  # The usual case, with no further call.
        return value
    if not is_integer(value) or isinstance(value, bool) or not 0 <= value <= high:
        raise _wrong(name, value, f"a whole number from 0 to {high:,}")
    return int(value)


def wholes(values: Any, name: str) -> list[int]:
    if not isinstance(values, (str, bytes, bytearray)):
        try:
            return array("I", values).tolist()
        except (TypeError, OverflowError):
            pass
    raise _wrong(name, values, f"a list of whole numbers from 0 to {MAX_U32:,}")


def tokens(values: Any, vocab_size: int) -> list[int]:
    ids = wholes(values, "tokens")
    if ids and (token := max(ids)) >= vocab_size:
        if token == EMBEDDED:
            raise InvalidArgument(
                f"{token} stands for an embedding, and is no token. Leave it out."
            )
        last = vocab_size - 1
        raise InvalidArgument(f"token {token:,} is outside the vocabulary, which ends at {last:,}.")
    return ids


def number(value: Any, name: str) -> float:
    huge = isinstance(value, int) and abs(value) > 1e308
    if huge or not isinstance(value, (float, int, Real)):
        raise _wrong(name, value, "a number")
    return float(value)


def floats(values: Any, name: str) -> list[float]:
    return float_array(values, name).tolist()


def float_array(values: Any, name: str) -> "array[float]":
    try:
        if str(getattr(values, "dtype", "")) == "float32" and values.ndim == 1:
            return array("f", values.tobytes())
        return array("f", list(values.tolist() if hasattr(values, "tolist") else values))
    except (TypeError, OverflowError):
        raise _wrong(name, values, "a list of numbers") from None


def rows(values: Any, name: str) -> list[list[bool]]:
    try:
        return [[bool(value) for value in row] for row in values]
    except TypeError:
        raise _wrong(name, values, "a list of lists") from None


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _wrong(name, value, "a string")
    try:
        value.isascii() or value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} has half a surrogate pair at {error.start}.") from None
    return value


def instance(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise _wrong(name, value, f"a {kind.__name__}")


def json_text(value: Any, name: str) -> str:
    """For templates, grammars and other servers, to which an Array is a list."""
    try:
        return _encode_json(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} must be a JSON value. {error}.") from None


def _wrong(name: str, value: Any, expected: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is {reprlib.repr(value)}, but must be {expected}.")
