"""What a schema says of a value's type, for the forms whose text doesn't show it.

The daemon asks this about schemas that nobody has checked, so its work is bounded.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

TYPES = ("string", "number", "boolean", "null", "array", "object")  # An integer is a number.
MAX_PARTS = 128  # That one question looks at. A longer list is judged by its ends.
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def types_of(schema: Any, root: Any) -> set[str]:
    return _Question(root).of_value(schema)


def parameter_types(root: Any, key: str) -> set[str]:
    types = _Question(root).of_member(root, key)
    return set(TYPES) if types is None else types


def resolve(reference: Any, root: Any) -> Any:
    """None if it leads nowhere."""
    if isinstance(reference, str) and len(reference) < 1024 and reference.split("/")[0] == "#":
        with suppress(LookupError, TypeError, ValueError):
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                root = root[int(key) if isinstance(root, list) else key]
            return root
    return None


class _Question:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._parts_left = MAX_PARTS

    def of_value(self, schema: Any) -> set[str]:
        if not isinstance(schema, dict):
            return set() if schema is False else set(TYPES)
        types = set(TYPES).intersection(*self._combined(schema, self.of_value))
        if named := schema.get("type"):
            names = named[:MAX_PARTS] if isinstance(named, list) else [named]
            names = ["number" if name == "integer" else name for name in names]
            types &= {name for name in TYPES if name in names}
        if "const" in schema:
            types &= {type_of(schema["const"])}
        if isinstance(options := schema.get("enum"), list):
            types &= set(map(type_of, options[:MAX_PARTS]))
        return set() if schema.get("not") in ({}, True) else types

    def of_member(self, schema: Any, key: str, is_typed: bool = False) -> set[str] | None:
        """None if it doesn't name the key and nothing has typed that: such a branch is left out."""
        if not isinstance(schema, dict):
            return None
        named = schema.get("properties")
        is_named = isinstance(named, dict) and key in named
        own = schema["properties"][key] if is_named else schema.get("additionalProperties")
        types = self.of_value(own)
        is_typed = is_typed or types != set(TYPES)
        said = [types] if is_typed or is_named else []
        said += self._combined(schema, lambda part: self.of_member(part, key, is_typed))
        return set.intersection(*said) if said else None

    def _combined(
        self, schema: dict[str, Any], ask: Callable[[Any], set[str] | None]
    ) -> list[set[str]]:
        """What each keyword that combines schemas allows."""
        allowed = []
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            parts = schema.get(keyword)
            if keyword == "$ref" and parts:
                parts = [resolve(parts, self._root)]
            if not isinstance(parts, list):
                continue
            if len(parts) > self._parts_left:
                each = self._parts_left // 4  # The other half is for their own parts.
                parts = parts[:each] + parts[len(parts) - each :]
            self._parts_left -= len(parts)
            if answers := [types for types in map(ask, parts) if types is not None]:
                allowed += answers if keyword == "allOf" else [set.union(*answers)]
        return allowed
