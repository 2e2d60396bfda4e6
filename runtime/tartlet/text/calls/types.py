"""What a schema says of a value's type, for the forms whose text doesn't show it."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
MAX_BRANCHES = 256
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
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


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Its alternatives, each with one `type` or one `const` if it has any. It may be invalid.

    What can't be taken apart without changing its meaning stays as it is.
    """
    found = []
    waiting = [schema]
    for _ in range(MAX_BRANCHES):
        if not waiting:
            break
        if isinstance(each := waiting.pop(), dict):
            if (parts := _parts(each, root)) is None:
                found.append(each)
            else:
                waiting += reversed(parts)
        elif each is not False:
            found.append({})
    return found + [each for each in waiting if isinstance(each, dict)]


def types_of(schema: Any, root: Schema, looks_into_all_of: bool = True) -> set[str]:
    """Empty if it doesn't say. An integer is a number."""
    types = set()
    for branch in branches(schema, root):
        if "const" in branch:
            types.add(type_of(branch["const"]))
        elif isinstance(branch.get("enum"), list):
            types |= set(map(type_of, branch["enum"]))
        elif isinstance(name := branch.get("type"), str):
            types.add("number" if name == "integer" else name)
        elif isinstance(parts := branch.get("allOf"), list) and looks_into_all_of:
            said = [each for part in parts[:8] if (each := types_of(part, root, False))]
            if not said:
                return set()
            types |= set.intersection(*said)
        else:
            return set()
    return types


def parameter_types(root: Any, key: str) -> set[str]:
    types = set[str]()
    for branch in branches(root, root):
        if isinstance(named := branch.get("properties"), dict) and key in named:
            types |= types_of(named[key], root)
        elif isinstance(others := branch.get("additionalProperties"), dict):
            types |= types_of(others, root)
    return types


def _parts(schema: Schema, root: Schema) -> list[Any] | None:
    if isinstance(types := schema.get("type"), list):
        return [schema | {"type": name} for name in types]
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        value = schema.get(keyword)
        members = _resolve(value, root) if keyword == "$ref" else value
        if not isinstance(members, list) or (keyword == "allOf" and len(members) != 1):
            continue
        rest = {key: part for key, part in schema.items() if key not in {keyword, *ANNOTATIONS}}
        members = [{} if each is True else each for each in members[:MAX_BRANCHES]]
        members = [each for each in members if isinstance(each, dict)]
        if all(each[key] == rest[key] for each in members for key in each.keys() & rest.keys()):
            return [rest | each for each in members]
    return None


def _resolve(reference: Any, root: Schema) -> list[Any] | None:
    if isinstance(reference, str) and reference.split("/")[0] == "#":
        with suppress(LookupError, TypeError, ValueError):
            found: Any = root
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
            return [found]
    return None
