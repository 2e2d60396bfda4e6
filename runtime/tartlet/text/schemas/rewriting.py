"""Rewrites a JSON Schema of any draft in the keywords that llguidance follows."""

import math
import re
from typing import Any, NamedTuple

from tartlet.errors import TartletError, invalid
from tartlet.text.schemas.document import Document, Node, Schema
from tartlet.text.schemas.patterns import regular_patterns
from tartlet.text.schemas.shapes import KINDS, Shapes, kinds_of

LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_APPLICATORS = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "if"}
_APPLICATORS |= _DEPENDENCIES
_ONLY_FOR = dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array")
_ONLY_FOR |= dict.fromkeys(("propertyNames", "unevaluatedProperties", *_DEPENDENCIES), "object")
_ONLY_FOR |= {"pattern": "string"}
_MOST_DEPENDENCIES = 4  # Of one object. Each doubles its grammar.
_MOST_NAMES = 10_000  # In all `propertyNames`, each of which gets a copy of its enum.
_ENDLESS = 2**32  # No answer has so many characters or items, and llguidance can't count them.
_EXACT_INTEGERS = 2**53  # llguidance holds every number as a double.
_ADVICE = {
    "oneOf": (
        "Its branches may overlap. Write anyOf, or give each branch a type or a required const "
        "of its own"
    ),
    "$ref": "It leads out of the schema. Copy its target into $defs",
    "pattern": r"Write it without look-arounds, \b and back-references",
    "patternProperties": r"Write its patterns without look-arounds, \b and back-references",
    "propertyNames": "Give it only an enum, a pattern or lengths",
}


class Part(NamedTuple):
    """An object of the rewritten schema."""

    rewritten: Node
    source: Node
    keyword: str = ""  # Of the source, if the whole part stands for one.


class Rewriter:
    """Under strict, `result` allows no instance that the original forbids.

    It has no annotations and names no draft, and every reference leads into its own `$defs`.
    """

    def __init__(self, root: Node) -> None:
        self.document = Document(root)
        self._shapes = Shapes(self.document)
        strict = root.get("x-strict", True)
        if not isinstance(strict, bool):
            raise invalid("the schema is invalid at #/x-strict: it must be true or false.")
        options = root.get("x-guidance", {})
        if not isinstance(options, dict):
            raise invalid("the schema is invalid at #/x-guidance: it must be an object.")
        self.strict = strict and not options.get("lenient")
        self._coerces_one_of = not self.strict or bool(options.get("coerce_one_of"))
        self.parts: list[Part] = []
        self._listed_names = 0
        self._definition_names: dict[int, str] = {}
        self._pending: list[tuple[str, Node]] = []
        self.result = self._node(root)
        definitions = {}
        while self._pending:
            name, target = self._pending.pop()
            definitions[name] = self._node(target)
        if definitions:
            self.result["$defs"] = definitions
        if options:
            self.result["x-guidance"] = options

    def refusal(self, node: Node, keyword: str, cause: str = "") -> TartletError:
        has_advice = keyword in _ADVICE and (keyword == "oneOf" or not cause)
        advice = _ADVICE[keyword] if has_advice else "Simplify or remove it"
        detail = f" ({cause})" if cause and not has_advice else ""
        return invalid(
            f"the schema can't be followed at {self.document.place(node)}: {keyword} can't be "
            f'enforced{detail}. {advice}, or turn strict off: "strict": false in a request, '
            '"x-strict": false in a schema.'
        )

    def _cannot_enforce(self, node: Node, keyword: str, cause: str = "") -> None:
        if self.strict:
            raise self.refusal(node, keyword, cause)

    def _schema(self, schema: Schema) -> Schema:
        return schema if isinstance(schema, bool) else self._node(schema)

    def _node(self, node: Node) -> Node:
        self.document.check_time()
        rewritten: Node = {}
        self.parts.append(Part(rewritten, node))
        own = self.document.assertions(node)
        if "const" in node and own:  # Draft 4 has no const, but its authors mean it.
            own["const"] = node["const"]
        kinds = kinds_of(own)
        conditions: list[Schema] = []
        # In the author's order, from which llguidance takes the order of properties.
        for keyword in own:
            if keyword in _ONLY_FOR and _ONLY_FOR[keyword] not in kinds:
                continue
            rewritten |= self._keyword(node, own, keyword)
            for condition in self._conditions(node, own, keyword):
                conditions.append(condition)
                if isinstance(condition, dict):
                    self.parts.append(Part(condition, node, keyword))
        if len(rewritten.get("patternProperties", ())) < len(own.get("patternProperties", ())):
            self._cannot_enforce(node, "patternProperties")
            rewritten.pop("additionalProperties", None)  # It would take the lost pattern's keys.
        if conditions:
            rewritten["allOf"] = [*rewritten.get("allOf", ()), *conditions]
        return rewritten

    def _keyword(self, node: Node, own: Node, keyword: str) -> Node:
        """What takes its place in the same object."""
        value = own[keyword]
        match keyword:
            case "type":
                target = self.document.target(node)
                # llguidance refuses a recursive reference that has any sibling.
                is_repeated = isinstance(target, dict) and target.get("type") == value
                return {} if is_repeated else {keyword: value}
            case "required":
                return {keyword: value}
            case "const" | "enum":
                if _is_exact(value):
                    return {keyword: value}
                self._cannot_enforce(node, keyword, "it has an integer that a double can't hold")
            case "format" if value in _FORMATS:
                return {keyword: value}
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                return _bound(own, keyword)
            case "multipleOf":
                return {keyword: value}
            case "minLength" | "minItems":
                return {keyword: int(value)}
            case "maxLength" | "maxItems" if value < _ENDLESS:
                return {keyword: int(value)}
            case "minProperties" if value > len(own.get("required", ())):
                return {keyword: int(value)}
            case "maxProperties" if value < _most_properties(own):
                return {keyword: int(value)}
            case "pattern":
                patterns = regular_patterns(value)
                if None in patterns:
                    self._cannot_enforce(node, keyword)
                return {} if patterns[0] is None else {keyword: patterns[0]}
            case "patternProperties":
                return {keyword: self._pattern_properties(node)}
            case "properties":
                return {keyword: {name: self._schema(part) for name, part in value.items()}}
            case "allOf" | "anyOf" | "prefixItems":
                return {keyword: [self._schema(part) for part in value]}
            case "oneOf" if "anyOf" not in own:
                return self._one_of(node)
            case "items" if isinstance(value, list):
                return {"prefixItems": [self._schema(part) for part in value]} if value else {}
            case "items" | "additionalProperties":
                return {keyword: self._schema(value)}
            case "additionalItems" if isinstance(own.get("items"), list):
                return {"items": self._schema(value)}
            case "unevaluatedItems" | "unevaluatedProperties":
                return self._unevaluated(node, own, keyword)
            case "$ref":
                return self._reference(node)
            case _ if self._is_beyond_grammars(own, keyword):
                self._cannot_enforce(node, keyword)
        return {}

    def _conditions(self, node: Node, own: Node, keyword: str) -> list[Schema]:
        """What it adds to the object's `allOf`."""
        match keyword:
            case "$ref" if self.document.target(node) is False:
                return [False]
            case "oneOf" if "anyOf" in own:
                return [self._one_of(node)]
            case "pattern":
                return [{keyword: more} for more in regular_patterns(own[keyword])[1:] if more]
            case "not":
                return self._negation(node)
            case "propertyNames":
                return self._property_names(node)
            case _ if keyword in _DEPENDENCIES:
                return self._dependencies(node, keyword)
        return []

    def _is_beyond_grammars(self, own: Node, keyword: str) -> bool:
        match keyword:
            case "uniqueItems":
                return bool(own[keyword] and own.get("maxItems", 2) > 1)
            case "contains":
                return own.get("minContains") != 0 or "maxContains" in own
            case "if":
                outcomes = (own.get("then", True), own.get("else", True))
                return not all(map(self.document.says_nothing, outcomes))
        return keyword in ("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy")

    def _reference(self, node: Node) -> Node:
        reference = node["$ref"]
        target = self.document.target(node)
        if target is None and reference.startswith("#"):
            place = self.document.place(node)
            raise invalid(f"the schema is invalid at {place}: no schema is at {reference[:200]}.")
        if target is None:
            self._cannot_enforce(node, "$ref")
        if not isinstance(target, dict):
            return {}
        if id(target) not in self._definition_names:
            stem = re.sub(r"\W", "", reference.rpartition("/")[2][:40], flags=re.ASCII)
            name = f"{stem}_{len(self._definition_names)}"
            self._definition_names[id(target)] = name
            self._pending.append((name, target))
        return {"$ref": f"#/$defs/{self._definition_names[id(target)]}"}

    def _one_of(self, node: Node) -> Node:
        """What stays `oneOf` is left to llguidance, which has a proof of its own."""
        is_any_of = self._coerces_one_of or self._shapes.has_disjoint_branches(node)
        return {"anyOf" if is_any_of else "oneOf": [self._schema(part) for part in node["oneOf"]]}

    def _pattern_properties(self, node: Node) -> Node:
        kept = {}
        for pattern, part in node["patternProperties"].items():
            regular, *look_aheads = regular_patterns(pattern)
            if look_aheads:
                self._cannot_enforce(node, "patternProperties")
            if regular is not None:
                kept[regular] = self._schema(part)
        return kept

    def _unevaluated(self, node: Node, own: Node, keyword: str) -> Node:
        plain = "items" if keyword == "unevaluatedItems" else "additionalProperties"
        is_tuple = isinstance(own.get(plain), list)
        leaves_none = "additionalItems" in own if is_tuple else plain in own
        if leaves_none or self.document.says_nothing(own[keyword]):
            return {}
        if _APPLICATORS.isdisjoint(own):
            return {plain: self._schema(own[keyword])}
        self._cannot_enforce(node, keyword, "it is beside $ref or a combinator")
        return {}

    def _negation(self, node: Node) -> list[Schema]:
        negated = node["not"]
        if self.document.says_nothing(negated):
            return [False]
        if self._shapes.without(node, "not").excludes(self._shapes.of(negated)):
            return []
        own = self.document.assertions(negated)
        if own.keys() == {"required"}:
            lacks_one = [_without_property(name) for name in own["required"]]
            return [{"type": "object", "anyOf": lacks_one or [False]}]
        kinds = KINDS - kinds_of(own)
        if own.keys() == {"type"} and ("integer" in kinds or "fraction" not in kinds):
            types = sorted("number" if kind == "fraction" else kind for kind in kinds)
            return [{"type": types} if types else False]
        self._cannot_enforce(node, "not")
        return []

    def _dependencies(self, node: Node, keyword: str) -> list[Schema]:
        needs = {name: need for name, need in node[keyword].items() if need not in ([], {}, True)}
        conditions: list[Schema] = []
        for name, need in needs.items():
            if len(conditions) == _MOST_DEPENDENCIES:
                self._cannot_enforce(node, keyword, f"it has over {_MOST_DEPENDENCIES} entries")
                break
            then = self._schema(need) if isinstance(need, dict | bool) else {"required": need}
            present = {
                "type": "object",
                "properties": {name: True},  # So that it comes before what it needs.
                "required": [name],
                "allOf": [then],
            }
            conditions.append({"anyOf": [_without_property(name), present]})
        return conditions

    def _property_names(self, node: Node) -> list[Schema]:
        rule = self._name_rule(node["propertyNames"])
        if rule is None:
            self._cannot_enforce(node, "propertyNames")
            return []
        shortest = int(rule.get("minLength", 0))
        longest = int(rule.get("maxLength", _ENDLESS))
        patterns = regular_patterns(rule["pattern"]) if "pattern" in rule else []
        if "enum" in rule:
            if patterns:
                self._cannot_enforce(node, "propertyNames")
            self._listed_names += len(rule["enum"])
            if self._listed_names > _MOST_NAMES:
                self._cannot_enforce(node, "propertyNames", f"there are over {_MOST_NAMES:,} names")
                return []
            names = (name for name in rule["enum"] if shortest <= len(name) <= longest)
            return [{"properties": dict.fromkeys(names, True), "additionalProperties": False}]
        if shortest or longest < _ENDLESS:
            patterns.append(rf"^[\s\S]{{{shortest},{longest if longest < _ENDLESS else ''}}}$")
        # llguidance can't intersect two patterns for keys.
        has_others = bool(node.get("patternProperties"))
        if None in patterns or len(patterns) + has_others > 1:
            self._cannot_enforce(node, "propertyNames")
        if not patterns and rule.get("format") == "uuid":
            patterns = [_UUID]
        if not patterns or patterns[0] is None or has_others:
            return []
        return [{"patternProperties": {patterns[0]: True}, "additionalProperties": False}]

    def _name_rule(self, schema: Schema | None, steps: int = 0) -> Node | None:
        """A schema for keys, as at most one `enum`, `pattern`, `format` and pair of lengths."""
        self.document.check_time()
        if schema is None or steps > 8:
            return None
        if isinstance(schema, bool):
            return {} if schema else {"enum": []}
        rules: list[Node | None] = []
        for keyword, value in self.document.assertions(schema).items():
            match keyword:
                case "type":
                    rules.append({} if "string" in kinds_of(schema) else {"enum": []})
                case "const" | "enum":
                    values = value if keyword == "enum" else [value]
                    rules.append({"enum": [name for name in values if isinstance(name, str)]})
                case "pattern" | "format" | "minLength" | "maxLength":
                    rules.append({keyword: value})
                case "$ref":
                    rules.append(self._name_rule(self.document.target(schema), steps + 1))
                case "allOf":
                    rules += (self._name_rule(part, steps + 1) for part in value)
                case "anyOf":
                    rules.append(_any_name([self._name_rule(part, steps + 1) for part in value]))
                case _:
                    return None
        merged: Node = {}
        for rule in rules:
            if rule is None or any(merged[key] != rule[key] for key in merged.keys() & rule):
                return None
            merged |= rule
        return merged


def _any_name(rules: list[Node | None]) -> Node | None:
    if {} in rules:
        return {}
    enums = [rule["enum"] for rule in rules if rule and rule.keys() == {"enum"}]
    if len(enums) < len(rules):
        return None
    return {"enum": list(dict.fromkeys(name for names in enums for name in names))}


def _without_property(name: str) -> Node:
    return {"properties": {name: False}}


def _most_properties(own: Node) -> int:
    is_closed = own.get("additionalProperties") is False and not own.get("patternProperties")
    return len(own.get("properties", ())) if is_closed else _ENDLESS


def _bound(own: Node, keyword: str) -> Node:
    value = own[keyword]
    if isinstance(value, bool):
        return {}
    is_lower = keyword in LOWER_BOUNDS
    _, exclusive = LOWER_BOUNDS if is_lower else UPPER_BOUNDS
    if own.get(exclusive) is True:  # Draft 4 and OpenAPI 3.0.
        keyword = exclusive
    if abs(value) >= _EXACT_INTEGERS:
        rounds_outward = float(value) < value if is_lower else float(value) > value
        if rounds_outward or keyword == exclusive:
            value = math.nextafter(value, math.inf if is_lower else -math.inf)
    return {keyword: value}


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or float(value) == value
