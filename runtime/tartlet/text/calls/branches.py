"""Takes a checked schema apart into its alternatives."""

from typing import Any

from tartlet.text.calls.types import resolve

Schema = dict[str, Any]
MAX_BRANCHES = 512


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Each has one `type`, if it has any. What can't be taken apart stays as it is."""
    found = []
    waiting = _schemas([schema])
    count = 0
    while waiting:
        if (parts := _parts(each := waiting.pop(), root)) is None:
            found.append(each)
        elif (count := count + len(parts)) > MAX_BRANCHES:
            return [schema]
        else:
            waiting += reversed(parts)
    return found


def moved(schema: Any, prefix: str) -> Any:
    """With its references made to lead into a root that is now at `prefix`."""
    if isinstance(schema, list):
        return [moved(member, prefix) for member in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: moved(value, prefix) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str):
        copy["$ref"] = prefix + reference.removeprefix("#")
    return copy


def _parts(schema: Schema, root: Schema) -> list[Schema] | None:
    if isinstance(types := schema.get("type"), list):
        return [schema | {"type": name} for name in types]
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        if keyword not in schema or (keyword == "allOf" and len(schema[keyword]) != 1):
            continue
        value = schema[keyword]
        members = _schemas([resolve(value, root)] if keyword == "$ref" else value)
        rest = {key: part for key, part in schema.items() if key != keyword}
        if all(_can_merge(rest, each) for each in members):
            return [rest | each for each in members]
    return None


def _can_merge(one: Schema, other: Schema) -> bool:
    """`additionalProperties` means something else beside other properties."""
    about_keys = {"properties", "patternProperties", "additionalProperties"}
    if one.keys() & about_keys and other.keys() & about_keys:
        return False
    return all(one[key] == other[key] for key in one.keys() & other.keys())


def _schemas(members: list[Any]) -> list[Schema]:
    return [each if isinstance(each, dict) else {} for each in members if each is not False]
