"""Proves that no instance satisfies two schemas, as `oneOf` and `not` need."""

from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, islice
from typing import Any

from tartlet.text.schemas.document import Document, Node, Schema

# Types that don't overlap: a `number` is an integer or a fraction.
KINDS = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_KIND_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_PROPERTY_LEVELS = 2  # How deep in an object a discriminator may be.
_MOST_MEMBERS = 256
_MOST_STEPS = 40  # Through references and combinators.


@dataclass(frozen=True)
class Shape:
    """What holds for every instance of a schema. It may allow more than the schema, never less."""

    kinds: frozenset[str] = KINDS
    scalars: frozenset[tuple[str, Any]] | None = None  # With their kinds, since True == 1.
    required: frozenset[str] = frozenset()
    names: frozenset[str] | None = None  # All that a closed object may have.
    properties: dict[str, "Shape"] = field(default_factory=dict)

    def __and__(self, other: "Shape") -> "Shape":
        properties = self.properties | other.properties
        for name in self.properties.keys() & other.properties.keys():
            properties[name] = self.properties[name] & other.properties[name]
        return Shape(
            kinds=self.kinds & other.kinds,
            scalars=_common(self.scalars, other.scalars),
            required=self.required | other.required,
            names=_common(self.names, other.names),
            properties=properties,
        )

    def excludes(self, other: "Shape") -> bool:
        kinds = self.kinds & other.kinds
        scalars = _common(self.scalars, other.scalars)
        if scalars is not None:
            return not any(kind in kinds for kind, _ in scalars)
        if kinds != {"object"}:
            return not kinds
        required = self.required | other.required
        return any(self._property(name).excludes(other._property(name)) for name in required)

    def trimmed(self) -> "Shape":
        """Forgets what is too long to copy into each schema that refers to this one."""
        return Shape(
            kinds=self.kinds,
            scalars=self.scalars if len(self.scalars or ()) <= _MOST_MEMBERS else None,
            required=frozenset(sorted(self.required)[:_MOST_MEMBERS]),
            names=self.names if len(self.names or ()) <= _MOST_MEMBERS else None,
            properties=dict(islice(self.properties.items(), _MOST_MEMBERS)),
        )

    def _property(self, name: str) -> "Shape":
        if self.names is not None and name not in self.names:
            return _NOTHING
        return self.properties.get(name, _ANYTHING)


_ANYTHING = Shape()
_NOTHING = Shape(kinds=frozenset(), scalars=frozenset())


class Shapes:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[tuple[int, int], Shape] = {}

    def has_disjoint_branches(self, node: Node) -> bool:
        """Whether its `oneOf` means the same as `anyOf`."""
        around = self.without(node, "oneOf")
        branches = [around & self.of(branch) for branch in node["oneOf"]]
        if all(branch.scalars is not None for branch in branches):
            scalars = [scalar for branch in branches for scalar in branch.scalars or ()]
            if len(scalars) == len(set(scalars)):
                return True
        for first, second in combinations(branches, 2):
            self._document.check_time()
            if not first.excludes(second):
                return False
        return True

    def without(self, node: Node, keyword: str) -> Shape:
        return self._shape(node, _PROPERTY_LEVELS, 0, keyword)

    def of(self, schema: Schema, levels: int = _PROPERTY_LEVELS, steps: int = 0) -> Shape:
        if isinstance(schema, bool):
            return _ANYTHING if schema else _NOTHING
        key = (id(schema), levels)
        if key not in self._known and steps < _MOST_STEPS:
            self._known[key] = _ANYTHING  # What a cycle of references sees.
            self._known[key] = self._shape(schema, levels, steps + 1)
        return self._known.get(key, _ANYTHING)

    def _shape(self, node: Node, levels: int, steps: int, left_out: str = "") -> Shape:
        target = self._document.target(node)
        shape = _ANYTHING if target is None else self.of(target, levels, steps)
        if "$ref" in node and self._document.ref_hides_siblings:
            return shape
        own = self._document.assertions(node)
        own.pop(left_out, None)
        shape &= self._own_shape(own, levels, steps)
        for part in own.get("allOf", ()):
            self._document.check_time()
            shape &= self.of(part, levels, steps)
        for keyword in own.keys() & {"anyOf", "oneOf"}:
            shape &= _either([self.of(part, levels, steps) for part in own[keyword]])
        self._document.check_time()
        return shape.trimmed()

    def _own_shape(self, own: Node, levels: int, steps: int) -> Shape:
        named = own.get("properties", {})
        is_closed = own.get("additionalProperties") is False and not own.get("patternProperties")
        visible = named if levels else {}
        shape = Shape(
            kinds=kinds_of(own),
            required=frozenset(own.get("required", ())),
            names=frozenset(named) if is_closed else None,
            properties={name: self.of(part, levels - 1, steps) for name, part in visible.items()},
        )
        if "const" in own:
            shape &= _among([own["const"]])
        if "enum" in own:
            shape &= _among(own["enum"])
        return shape


def kinds_of(node: Node) -> frozenset[str]:
    """Those that its `type` allows."""
    types = node.get("type", [*KINDS])
    named = frozenset(map(str, types if isinstance(types, list) else [types]))
    return KINDS & (named | {"integer", "fraction"} if "number" in named else named)


def _among(values: list[Any]) -> Shape:
    kinds = [_KIND_OF.get(type(v)) or ("fraction" if v % 1 else "integer") for v in values]
    if "array" in kinds or "object" in kinds:
        return Shape(frozenset(kinds))
    return Shape(frozenset(kinds), frozenset(zip(kinds, values, strict=True)))


def _either(shapes: list[Shape]) -> Shape:
    kinds = frozenset(kind for shape in shapes for kind in shape.kinds)
    objects = [shape for shape in shapes if "object" in shape.kinds] or [_ANYTHING]
    shared = set(objects[0].properties).intersection(*(shape.properties for shape in objects))
    return Shape(
        kinds=kinds,
        scalars=_all([shape.scalars for shape in shapes]),
        required=reduce(frozenset.intersection, (shape.required for shape in objects)),
        names=_all([shape.names for shape in objects]),
        properties={name: _either([s.properties[name] for s in objects]) for name in shared},
    )


def _common(first: frozenset[Any] | None, second: frozenset[Any] | None) -> frozenset[Any] | None:
    """The intersection, where None is everything."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _all(sets: list[frozenset[Any] | None]) -> frozenset[Any] | None:
    """The union, where None is everything."""
    return None if None in sets else frozenset().union(*filter(None, sets))
