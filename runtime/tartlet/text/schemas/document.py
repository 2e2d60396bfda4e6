"""A JSON Schema as its author wrote it: its draft, its validity and where its references lead."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, validators
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from tartlet.errors import TartletError, invalid
from tartlet.text import checker

Node = dict[str, Any]
Schema = Node | bool

SECONDS = 10.0  # Of CPU time for one schema, with that of its checks.

_HOLD_ONE = {"items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then"}
_HOLD_ONE |= {"else", "additionalProperties", "unevaluatedProperties", "propertyNames"}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_HOLD_A_MAP = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_DEFINITIONS = {"$defs", "definitions"}
_EXCLUSIVE = {"exclusiveMinimum", "exclusiveMaximum"}
# The jsonschema package lists no validator for a keyword that only modifies another.
_MODIFIERS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_OLDER_KEYWORDS = {"dependencies", "additionalItems", "$recursiveRef"}
# An unused definition may be malformed, and `referencing` takes every one for a schema.
_LOOKUP_ERRORS = (Unresolvable, AttributeError, TypeError, ValueError, LookupError)


class Document:
    """Only what the root reaches is checked, so an unused definition may be anything."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._deadline = checker.thread_time() + SECONDS
        declared = root.get("$schema")
        draft: Any = None
        if isinstance(declared, str):
            draft = validators.validator_for(root, None)  # type: ignore[arg-type]
        # Generators that name no draft mix the forms of several.
        self._mixes_drafts = draft is None
        draft = draft or Draft202012Validator
        # With no check of formats, which would read patterns as Python's: they have no \p{L}.
        self._metaschema = draft(draft.META_SCHEMA)
        self._keywords = {*draft.VALIDATORS, *_EXCLUSIVE}
        self._keywords |= {key for key, main in _MODIFIERS.items() if main in self._keywords}
        if self._mixes_drafts:
            self._keywords |= _OLDER_KEYWORDS
        self.ref_hides_siblings = "dependentRequired" not in self._keywords  # Before 2019-09.
        self._specification = specification_with(str(declared), DRAFT202012)
        self._targets: dict[int, Schema] = {}
        self._valid_forms: set[str] = set()
        self._read()

    def assertions(self, node: Node) -> Node:
        """Without annotations, and without what this draft doesn't know."""
        return {key: value for key, value in node.items() if key in self._keywords}

    def says_nothing(self, schema: Schema) -> bool:
        return schema if isinstance(schema, bool) else not self.assertions(schema)

    def target(self, node: Node) -> Schema | None:
        """What its `$ref` leads to, if that is in this document or in a metaschema."""
        return self._targets.get(id(node))

    def place(self, node: Node) -> str:
        """It searches the document, so it is only for a refusal."""
        pending: list[tuple[Any, Any]] = [(self.root, None)]
        while pending:
            value, path = pending.pop()
            if value is node:
                steps = []
                while path:
                    path, step = path
                    steps.append(str(step)[:100])
                return "/".join(["#", *reversed(steps)])
            if isinstance(value, dict | list):
                members = value.items() if isinstance(value, dict) else enumerate(value)
                pending += ((member, (path, step)) for step, member in members)
        return "#"

    def check_time(self) -> None:
        if checker.thread_time() > self._deadline:
            message = f"the schema takes over {SECONDS:g} seconds to check. Simplify it."
            raise TartletError("limit-exceeded", message)

    def _read(self) -> None:
        self._check(self.root)
        resource = self._specification.create_resource(self.root)
        base = resource.id() or ""
        registry = REGISTRY.with_resource(base, resource)  # It retrieves nothing.
        with suppress(*_LOOKUP_ERRORS):
            registry = registry.crawl()  # Otherwise each look-up of an anchor would.
        pending = [(self.root, registry.resolver(base))]
        seen: set[int] = set()
        while pending:
            node, resolver = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            self.check_time()
            for child in _children(self.assertions(node)):
                self._check(child)
                resource = self._specification.create_resource(child)
                pending.append((child, resolver.in_subresource(resource)))
            if "$ref" not in node:
                continue
            try:
                found = resolver.lookup(node["$ref"])
            except _LOOKUP_ERRORS:
                continue
            if isinstance(found.contents, dict | bool):
                self._targets[id(node)] = found.contents
            if isinstance(found.contents, dict) and id(found.contents) not in seen:
                self._check(found.contents)
                pending.append((found.contents, found.resolver))

    def _check(self, node: Node) -> None:
        """Against the metaschema, without its subschemas, which get their own turn."""
        own = {key: value for key, value in node.items() if not self._is_exempt(key, value)}
        form = json.dumps(own)
        if form in self._valid_forms:
            return
        self.check_time()
        for error in self._metaschema.iter_errors(own):
            place = "/".join([self.place(node), *map(str, error.absolute_path)])
            raise invalid(f"the schema is invalid at {place}: {error.message[:300]}")
        if not isinstance(node.get("$ref", ""), str):  # Draft 4's metaschema leaves it out.
            raise invalid(f"the schema is invalid at {self.place(node)}/$ref: it is no string.")
        self._valid_forms.add(form)

    def _is_exempt(self, key: str, value: Any) -> bool:
        if key in _DEFINITIONS or _subschemas(key, value) is not None:
            return True
        if key in ("title", "description", "$id"):
            return isinstance(value, str)
        return self._mixes_drafts and key in _EXCLUSIVE and isinstance(value, bool)


def _children(node: Node) -> Iterator[Node]:
    for key, value in node.items():
        yield from (part for part in _subschemas(key, value) or () if isinstance(part, dict))


def _subschemas(key: str, value: Any) -> list[Any] | None:
    """None unless the keyword holds schemas, and its value is well formed."""
    if key in _HOLD_A_LIST and isinstance(value, list) and (value or key == "items"):
        parts = value
    elif key in _HOLD_A_MAP and isinstance(value, dict):
        parts = [part for part in value.values() if key != "dependencies" or not _is_names(part)]
    elif key in _HOLD_ONE:
        parts = [value]
    else:
        return None
    return parts if all(isinstance(part, dict | bool) for part in parts) else None


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
