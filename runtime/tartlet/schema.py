"""Reads text, from a flag or a table's cell, as the type that an inferlet's JSON Schema gives."""

import json
import re
from collections.abc import Callable
from typing import Any

from tartlet import files
from tartlet.errors import TartletError

Schema = dict[str, Any]
SCALARS = ("string", "integer", "number")
ARRAY_FORMAT = "tartlet.array"
_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_IN_WORDS = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}


def required(parameters: Schema) -> list[str]:
    names = parameters.get("required")
    return list(map(str, names)) if isinstance(names, list) else []


def takes_any(parameters: Schema) -> bool:
    return bool(parameters.get("additionalProperties", "properties" not in parameters))


def loosely(name: str) -> str:
    """The same for `max_tokens`, `Max Tokens` and `maxTokens`."""
    return re.sub(r"[\W_]", "", name.casefold())


def alternatives(schema: Schema) -> list[Schema]:
    """Each has one type or none."""
    if isinstance(schema.get("anyOf"), list):
        return [o for part in schema["anyOf"] if isinstance(part, dict) for o in alternatives(part)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": str(name)} for name in schema["type"]]
    return [schema]


def mentions_array(schema: Schema) -> bool:
    """Whether an Array may stand anywhere in such a value."""
    return f'"format": "{ARRAY_FORMAT}"' in json.dumps(schema)


def with_files(value: Any, schema: Schema, load: Callable[[str], Any]) -> Any:
    """Replaces each "@PATH" that stands where the schema has an Array by `load(PATH)`."""
    options = alternatives(schema)
    if isinstance(value, str):
        return load(value[1:]) if _names_file(value, options) else value
    key = "items" if isinstance(value, list) else "additionalProperties"
    inner = {"anyOf": [option[key] for option in options if isinstance(option.get(key), dict)]}
    if isinstance(value, list) and mentions_array(inner):
        return [with_files(member, inner, load) for member in value]
    if isinstance(value, dict) and mentions_array(inner):
        return {name: with_files(member, inner, load) for name, member in value.items()}
    return value


def _names_file(text: str, options: list[Schema]) -> bool:
    if not text.startswith("@") or not any(o.get("format") == ARRAY_FORMAT for o in options):
        return False
    return text.lower().endswith(".npy") or not any(o.get("type") == "string" for o in options)


class Reader:
    """Reads text as one of a schema's types other than null. ValueError says what was expected."""

    def __init__(self, schema: Schema) -> None:
        options = [option for option in alternatives(schema) if option.get("type") != "null"]
        lists = (option["enum"] for option in options if isinstance(option.get("enum"), list))
        self.words = {c if isinstance(c, str) else json.dumps(c): c for cs in lists for c in cs}
        self.types = [str(o.get("type", "string")) for o in options if "enum" not in o]
        self.takes_array = any(option.get("format") == ARRAY_FORMAT for option in options)
        items = options[0].get("items") if self.types == ["array"] and not self.words else None
        self.items = None  # For a list of scalars or of Arrays, the reader of one.
        if isinstance(items, dict) and (
            items.get("type") in SCALARS or items.get("format") == ARRAY_FORMAT
        ):
            self.items = Reader(items)

    def __call__(self, text: str) -> Any:
        if text in self.words:
            return self.words[text]
        for parse in (lambda: files.parse_json(text, ""), lambda: int(text), lambda: float(text)):
            try:
                value = parse()
            except (TartletError, ValueError):
                continue
            finite = not isinstance(value, float) or value - value == 0
            if finite and any(type(value) in _TYPES.get(name, ()) for name in self.types):
                return value
        if "string" in self.types or (self.takes_array and text.startswith("@")):
            return text
        if self.takes_array:
            raise ValueError("@FILE.npy or a JSON list of numbers")
        kinds = (_IN_WORDS.get(name, f"a JSON {name}") for name in self.types)
        raise ValueError(" or ".join([*self.words, *kinds]))
