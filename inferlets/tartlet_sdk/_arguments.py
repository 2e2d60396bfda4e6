"""Reads the signature of `main`: its JSON Schema, and the checks on its arguments."""

import inspect
import json
import math
import types
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from tartlet_sdk import _data, _handover, _json
from tartlet_sdk._context import Context
from tartlet_sdk._errors import TartletError, from_kind
from tartlet_sdk._trace import FLOAT
from tartlet_sdk._values import Array

Schema = dict[str, Any]
ARRAY_FORMAT = "tartlet.array"
FLOAT_LIMIT = 2.0**128 - 2.0**103  # From here on, a float32 would be infinite.
_TYPES: dict[Any, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    tuple: "array",
    abc.Sequence: "array",
    dict: "object",
    abc.Mapping: "object",
}


def describe(main: Callable[..., Any]) -> Schema:
    text = inspect.cleandoc(main.__globals__.get("__doc__") or main.__doc__ or "")
    return {
        "summary": text.partition("\n")[0],
        "description": text,
        "parameters": parameters_of(main),
    }


def bind(main: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    schema = parameters_of(main)
    known = schema["properties"]
    arguments = {}
    for name, value in given.items():
        if name not in known and not schema["additionalProperties"]:
            close = get_close_matches(name, known, n=1)
            hint = (
                f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known) or 'none'}."
            )
            raise _bad(f"the inferlet has no argument {name!r}. {hint}")
        try:
            arguments[name] = _conform(value, known.get(name, {}))
        except ValueError as error:
            shown = repr(value) if isinstance(value, Array) else json.dumps(value, default=repr)
            cause = f": {error}" if error.args else ""
            expected = _in_words(known[name])
            raise _bad(f"{name} is {shown[:80]}, but must be {expected}{cause}.") from None
    if missing := [name for name in schema["required"] if name not in given]:
        raise _bad(f"the inferlet needs the argument {missing[0]!r}.")
    return arguments


def _bad(message: str) -> TartletError:
    return from_kind("bad-arguments", message)


def parameters_of(main: Callable[..., Any]) -> Schema:
    properties = {}
    required = []
    open_ended = False
    code = inspect.unwrap(main).__code__
    where = f"{code.co_filename}, line {code.co_firstlineno}"
    for name, parameter in inspect.signature(main, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise from_kind("failed", f"{where}: main's arguments come by name, so drop the '/'.")
        open_ended |= parameter.kind is parameter.VAR_KEYWORD
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        hint = parameter.annotation
        default = parameter.default
        if hint is parameter.empty:
            hint = type(default) if default is not None and type(default) in _TYPES else Any
        try:
            schema = _type_schema(hint)
        except KeyError:
            message = f"{where}: the type of {name}, {hint!r}, is not one that JSON has."
            raise from_kind(
                "failed", f"{message} Use str, int, float, bool, list, dict or Array."
            ) from None
        if default is parameter.empty:
            required.append(name)
        else:
            with suppress(TypeError, ValueError):  # It still applies; JSON just can't show it.
                schema["default"] = json.loads(json.dumps(default, allow_nan=False))
        properties[name] = schema
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": open_ended,
    }


def _type_schema(hint: Any) -> Schema:
    origin = typing.get_origin(hint) or hint
    parts = typing.get_args(hint)
    if hint in (Any, object):
        return {}
    if hint is Context:
        return {"type": "object", "format": "context"}
    if hint is Array:
        return {"type": ["object", "array"], "format": ARRAY_FORMAT}
    if hasattr(hint, "__value__"):  # A `type` statement.
        return _type_schema(hint.__value__)
    if origin is Annotated:
        help = [note for note in parts[1:] if isinstance(note, str)]
        return _type_schema(parts[0]) | ({"description": help[0]} if help else {})
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_type_schema(part) for part in parts]}
    schema: Schema = {"type": "object" if typing.is_typeddict(hint) else _TYPES[origin]}
    if origin is tuple:
        schema["format"] = "tuple"
    if parts and schema["type"] == "array" and (origin is not tuple or len({*parts} - {...}) == 1):
        schema["items"] = _type_schema(parts[0])
    elif parts and schema["type"] == "object":
        schema["additionalProperties"] = _type_schema(parts[1])
    return schema


def _conform(value: Any, schema: Schema) -> Any:
    """The value as the schema's type, which JSON may have blurred: 2 for 2.0, or 2.0 for 2."""
    if type(value) is Array:
        return _conform_array(value, schema)
    if "anyOf" in schema:
        found = _TYPES[type(value)]
        cause: tuple[Any, ...] = ()
        for option in sorted(schema["anyOf"], key=lambda option: option.get("type") != found):
            try:
                return _conform(value, option)
            except ValueError as error:
                cause = cause or error.args
        raise ValueError(*cause)
    if "enum" in schema and value not in schema["enum"]:
        raise ValueError
    wanted = schema.get("type")
    found = _TYPES[type(value)]
    if schema.get("format") == "context" or (wanted is None and _handover.is_mark(value)):
        return _handover.take(value)
    if type(wanted) is list:  # Only an Array has several types.
        return _as_array(value)
    if (wanted, found) == ("number", "integer") and abs(value) < 1e308:
        return float(value)
    if (wanted, found) == ("integer", "number") and value.is_integer():
        return int(value)
    if wanted not in (None, found):
        raise ValueError
    if schema.get("items"):
        value = [_conform(member, schema["items"]) for member in value]
    if schema.get("format") == "tuple":
        return tuple(value)
    if members := schema.get("additionalProperties"):
        return {key: _conform(member, members) for key, member in value.items()}
    return value


def _conform_array(array: Array, schema: Schema) -> Any:
    """It stays an Array where it may. Otherwise its rows stand for a list, or its one number."""
    options = schema.get("anyOf", [schema])
    for option in options:
        if option.get("format") == ARRAY_FORMAT or not option.keys() - {"default", "description"}:
            return array
    wants_rows = any(option.get("items", {}).get("format") == ARRAY_FORMAT for option in options)
    return _conform(list(array) if wants_rows and array.shape else array.tolist(), schema)


def _as_array(value: Any) -> Array:
    """Nested lists will do, for callers that have no arrays."""
    if isinstance(value, dict) and _json.KEY in value:
        return _json.read_array(value)  # It says what is wrong.
    if not isinstance(value, list):
        raise ValueError
    try:
        numbers, shape = _data.flatten(value)
        array = Array(numbers, shape, _data.infer_dtype(numbers))
    except TartletError as error:
        raise ValueError(str(error).rstrip(".")) from None
    is_float = array.dtype == FLOAT
    if is_float and any(FLOAT_LIMIT <= abs(number) < math.inf for number in numbers):
        raise ValueError("a number of it is beyond the range of float32")
    return array


def _in_words(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_in_words, schema["anyOf"]))
    if "enum" in schema:
        return "one of " + ", ".join(map(json.dumps, schema["enum"]))
    if schema.get("format") == "context":
        return "a Context, from the inferlet that spawns this one"
    if schema.get("format") == ARRAY_FORMAT:
        return "an Array"
    words = {"integer": "an integer", "array": "an array", "object": "an object", "null": "null"}
    inner = schema.get("items") or schema.get("additionalProperties")
    text = words.get(schema["type"], f"a {schema['type']}")
    return f"{text} whose members are each {_in_words(inner)}" if inner else text
