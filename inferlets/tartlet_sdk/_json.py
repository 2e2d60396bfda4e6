"""JSON with arrays, as it travels between a run and its client, other runs and the store.

An array is exactly {"$tartlet.array": {"dtype": ..., "shape": [...], "data": BASE64}}. Any other
object stays a dict.
"""

import binascii
import json
import math
import os
import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tartlet_sdk import _check, _data
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._trace import BOOL, DTYPES
from tartlet_sdk._values import Array

KEY = "$tartlet.array"
MAX_AXES = 64  # NumPy's limit.
MAX_EXTENT = 1 << 48  # Of an empty array's other axes, which its data doesn't bound.

_encode_plain = json.JSONEncoder(allow_nan=False).encode


def dumps(value: Any, name: str) -> str:
    try:
        try:
            return _encode_plain(value)
        except TypeError:
            return encode(value, _check.plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} must be a JSON value. {error}.") from None


def encode(value: Any, default: Callable[[Any], Any], **options: Any) -> str:
    """`json.dumps`, which also writes each Array, and each that `default` gives."""
    arrays: list[Array] = []
    placeholder = ""  # Base64 needs no escapes, and looking for some costs more than making it.

    def replace(member: Any) -> Any:
        nonlocal placeholder
        if not isinstance(member, Array):
            return default(member)
        _check_shape(list(member.shape))
        arrays.append(member)
        placeholder = placeholder or os.urandom(16).hex()
        return {KEY: {"dtype": member.dtype, "shape": member.shape, "data": placeholder}}

    text = json.dumps(value, default=replace, **options)
    first, *others = text.split(placeholder) if arrays else [text]
    parts = [first]
    for array, after in zip(arrays, others, strict=True):
        parts += array._to_base64(), after
    return "".join(parts)


def loads(text: str) -> Any:
    return json.loads(text, object_hook=revive) if KEY in text else json.loads(text)


def revive(members: dict[str, Any]) -> Any:
    """An `object_hook`."""
    if KEY in members:
        with suppress(ValueError):
            return read_array(members)
    return members


def read_array(members: dict[str, Any]) -> Array:
    """For an object that has the key. ValueError says why it is no array."""
    fields = members[KEY]
    if len(members) > 1:
        raise ValueError(f"{KEY} must be the object's only key")
    if not isinstance(fields, dict) or fields.keys() != {"dtype", "shape", "data"}:
        raise ValueError(f"{KEY} must have dtype, shape and data, and nothing else")
    dtype = fields["dtype"]
    shape = fields["shape"]
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"its dtype is {reprlib.repr(dtype)}, not bool, int64 or float32")
    _check_shape(shape)
    data = _decode(fields["data"])
    if len(data) != (size := math.prod(shape) * _data.ITEM_BYTES[dtype]):
        raise ValueError(f"its data has {len(data):,} bytes, and its shape needs {size:,}")
    if dtype == BOOL and data.translate(None, b"\0\1"):
        raise ValueError("each byte of bools must be 0 or 1")
    return Array(data, shape, dtype)


def _check_shape(shape: Any) -> None:
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"its shape is {reprlib.repr(shape)}, not a list of whole numbers")
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > MAX_EXTENT:
        raise ValueError(f"the shape {reprlib.repr(shape)} has too many axes, or too long ones")


def _decode(text: Any) -> bytes:
    with suppress(TypeError, ValueError):
        data = binascii.a2b_base64(text, strict_mode=True)
        if len(text) == -(-len(data) // 3) * 4:  # Some versions of Python allow more padding.
            return data
    raise ValueError("its data is not Base64")
