"""`--sweep`: the values of arguments at which each row runs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from tartlet import files
from tartlet.errors import TartletError, invalid, suggestion
from tartlet.schema import Reader, Schema, alternatives, loosely, takes_any

Point = dict[str, Any]  # A value for each swept argument.
MAX_POINTS = 100_000


def read_sweep(given: list[str], parameters: Schema) -> list[Point]:
    """Each combination of the values of NAME=A,B,C. With none given, that is one empty point."""
    axes: dict[str, list[Any]] = {}
    count = 1
    for text in given:
        name, values = _read_axis(text, parameters)
        if name in axes:
            raise invalid(f"--sweep names {name} twice. Give all its values in one.")
        axes[name] = values
        count *= len(values)
    if count > MAX_POINTS:
        raise invalid(f"--sweep makes {count:,} runs of each row, and the limit is {MAX_POINTS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def identity(value: Any) -> str:
    """The same for 1 and 1.0, and in any order of keys, but not for 1 and true."""

    def number(digits: str) -> float:
        return int(found) if (found := float(digits)).is_integer() else found

    if value == {}:  # Every line of a run without a sweep.
        return "{}"
    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def in_words(point: Point) -> str:
    """What follows a row's number in a message."""
    values = (f"{name}={json.dumps(value)[:40]}" for name, value in point.items())
    return f" ({', '.join(values)})" if point else ""


def _read_axis(text: str, parameters: Schema) -> tuple[str, list[Any]]:
    word, _, listed = text.partition("=")
    if not (word := word.strip()) or not listed:
        raise invalid(f"--sweep is {text!r}, but must be NAME=A,B,C, such as temperature=0,0.5,1.")
    schemas = parameters.get("properties", {})
    name = word if word in schemas else {loosely(n): n for n in schemas}.get(loosely(word), word)
    if name not in schemas and not takes_any(parameters):
        hint = suggestion(word, schemas) or f" It takes: {', '.join(schemas) or 'none'}."
        raise invalid(f"--sweep has {word!r}, which the inferlet doesn't take.{hint}")
    values: dict[str, Any] = {}
    for part in _split(listed):
        try:
            value = _read_value(part, schemas.get(name))
        except ValueError as expected:
            raise invalid(f"--sweep gives {name} the value {part!r}, not {expected}.") from None
        if identity(value) in values:
            raise invalid(f"--sweep gives {name} the value {part!r} twice. Leave one out.")
        values[identity(value)] = value
    return name, list(values.values())


def _split(text: str) -> Iterator[str]:
    """At each comma that is not within a value in JSON. Spaces around a comma are no part of it."""
    while True:
        text = text.lstrip()
        end = 0
        if text.startswith(("[", "{", '"')):
            with suppress(ValueError, RecursionError):
                end = json.JSONDecoder().raw_decode(text)[1]
        tail, comma, rest = text[end:].partition(",")
        yield (text[:end] + tail).rstrip()
        if not comma:
            return
        text = rest


def _read_value(text: str, schema: Schema | None) -> Any:
    """Without a schema, it is for `**kwargs`."""
    if not text:
        raise ValueError('a value. Drop the comma, or write "" for an empty text')
    if schema is None:
        with suppress(TartletError):
            return files.parse_json(text, "")
        return text
    if text == "null" and any(option.get("type") == "null" for option in alternatives(schema)):
        return None
    reader = Reader(schema)
    if re.fullmatch(r'"(?:[^"\\]|\\.)*"', text):
        with suppress(TartletError):
            text = files.parse_json(text, "")
            if "string" in reader.types:
                return text
    if reader.items and not text.startswith("["):
        return [reader.items(text)]
    return reader(text.lower() if reader.types == ["boolean"] else text)
