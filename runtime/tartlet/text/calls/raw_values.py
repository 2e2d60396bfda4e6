"""Grammars of arguments in the forms that write strings raw, which llguidance's JSON can't do."""

import json
import re
from typing import Any

from tartlet.errors import invalid
from tartlet.text.calls.branches import Schema, branches, moved
from tartlet.text.calls.forms import Form
from tartlet.text.calls.lark import ANY, Lark
from tartlet.text.calls.types import TYPES, parameter_types, types_of
from tartlet.text.grammar import inline_json

LONGEST_EXACT = 64  # Of a maxLength. Past it, a string can't hold the start of a closing tag.
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
_PYTHON = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
# Strings that would be read as these types. One that is read as null is still valid.
_LIKE = {
    "boolean": r"/\s*([tT]rue|[fF]alse)\s*/",
    "number": r"/\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_TAGGED_KEY = r'/[^<>"\s]([^<>"\n]{0,62}[^<>"\s])?/'
_BARE_KEY = r"[^:<{}\s][^:<{}]{0,127}"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = (
    "([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}
_UNWRITTEN_FORMATS = ("duration", "ipv6")


class RawValues:
    """Of one tool, whose schema has been checked."""

    def __init__(self, lark: Lark, form: Form, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._form = form
        self._root = root
        self._strict = strict
        self._rules: dict[str, str] = {}  # By schema, so that one may refer to itself.

    def arguments(self) -> str:
        if not self._form.parameter:
            return self._value(self._root, "#")
        return _either([self._parameters(each) for each in branches(self._root, self._root)])

    def _parameters(self, schema: Schema) -> str:
        schema = _with_names_listed(schema)
        members = self._members(schema, "#")
        if not members and (others := schema.get("additionalProperties", True)) is not False:
            return f"{self._parameter(None, others, '#/additionalProperties')}*"
        each = (
            self._parameter(key, member, f"#/properties/{key}") + ("" if required else "?")
            for key, member, required in members
        )
        return " ".join(each) or '""'

    def _parameter(self, key: str | None, schema: Any, place: str) -> str:
        """With no `key`, any."""
        lark = self._lark
        before, _, after = self._form.parameter.partition("$VALUE")

        def opening(is_string: str) -> str:
            if key is not None:
                return lark.literal(before, KEY=key, IS_STRING=is_string)
            start, end = (lark.literal(part, IS_STRING=is_string) for part in before.split("$KEY"))
            return f"{start} {_TAGGED_KEY} {end}"

        if key is not None and (key != key.strip() or not re.fullmatch(r'[^<>"\n]{1,128}', key)):
            raise invalid(f"this model's calls can't name the parameter {key!r}. Rename it.")
        read_as = types_of(schema, self._root) if key is None else parameter_types(self._root, key)
        rivals = set() if "$IS_STRING" in before else read_as & _LIKE.keys()
        options = []
        for branch in self._typed_branches(schema):
            if branch["type"] == "string":
                text = self._text(branch, after.strip(), place)
                text += "".join(f" & ~{_LIKE[name]}" for name in sorted(rivals))
                options.append(f"{opening('true')} {lark.text_before(text, after)}")
            else:
                is_plain = not branch.keys() & {"const", "enum", *_COMBINING}
                spellings = _PYTHON.get(branch["type"], []) if is_plain else []
                value = _either([self._json(branch), *spellings])
                options.append(f"{opening('false')} {value} {lark.literal(after)}")
        return lark.rule(_either(options))

    def _value(self, schema: Any, place: str) -> str:
        if (known := json.dumps(schema)) not in self._rules:
            self._rules[known] = name = self._lark.rule("")
            options = [self._branch(branch, place) for branch in self._typed_branches(schema)]
            self._lark.define(name, _either(options))
        return self._rules[known]

    def _branch(self, schema: Schema, place: str) -> str:
        quote = self._form.quote
        if schema["type"] == "string":
            text = self._lark.text_before(self._text(schema, quote, place), quote)
            return f"{self._lark.literal(quote)} {text}"
        if schema["type"] == "array":
            return f'"[" {self._items(schema, place)} "]"'
        if schema["type"] == "object":
            return f'"{{" {self._properties(schema, place)} "}}"'
        return self._json(schema)

    def _items(self, schema: Schema, place: str) -> str:
        self._refuse(schema, place, "const", "enum", "additionalItems", *_COMBINING)
        items = schema.get("items", True)
        first, items = (items, False) if isinstance(items, list) else ([], items)
        first = schema.get("prefixItems", first)[: schema.get("maxItems")]
        written = [self._value(each, f"{place}/prefixItems/{n}") for n, each in enumerate(first)]
        least = max(0, schema.get("minItems", 0) - len(first))
        most = 0 if items is False else schema.get("maxItems", float("inf")) - len(first)
        if most < 1:
            return ' "," '.join(written) or '""'
        item = self._value(items, f"{place}/items")

        def more(already: int) -> str:
            limit = "" if most == float("inf") else most - already
            return "" if limit == 0 else f'("," {item}){{{max(0, least - already)},{limit}}}'

        if written:
            return ' "," '.join(written) + f" {more(0)}"
        return f"({item} {more(1)})" + ("" if least else "?")

    def _properties(self, schema: Schema, place: str) -> str:
        """In the order of their names, as the model's template writes them."""
        schema = _with_names_listed(schema)
        members = sorted(self._members(schema, place), key=lambda member: member[0].lower())
        if not members and (others := schema.get("additionalProperties", True)) is not False:
            value = self._value(others, f"{place}/additionalProperties")
            member = f'/{_BARE_KEY}/ ":" {value}'
            return f'({member} ("," {member})*)?'
        openings = ['""']  # The ways in which the members from here on can be written.
        rest = '""'  # The same, when one has been written before them.
        for key, each, required in reversed(members):
            is_bare = re.fullmatch(_BARE_KEY, key)
            written = "$KEY:" if is_bare else f"{self._form.quote}$KEY{self._form.quote}:"
            value = self._value(each, f"{place}/properties/{key}")
            member = f"{self._lark.literal(written, KEY=key)} {value}"
            openings = [f"{member} {rest}", *([] if required else openings)]
            rest = self._lark.rule(f'("," {member}){"" if required else "?"} {rest}')
        return _either(openings)

    def _members(self, schema: Schema, place: str) -> list[tuple[str, Any, bool]]:
        """Each key that may be written, with its schema and whether it must be."""
        counting = ("minProperties", "maxProperties", "patternProperties")
        self._refuse(schema, place, "const", "enum", *counting, *_COMBINING)
        required = schema.get("required", [])
        named = dict(schema.get("properties", {}))
        for key in required:
            named.setdefault(key, schema.get("additionalProperties", True))
        possible = (key for key in named if self._typed_branches(named[key]))
        return [(key, named[key], key in required) for key in possible]

    def _text(self, schema: Schema, closing: str, place: str) -> str:
        """A terminal's expression for a string, which never holds its `closing`."""
        without_closing = f"~({ANY} {json.dumps(closing)} {ANY})"
        least = int(schema.get("minLength", 0))
        if least <= (most := int(schema.get("maxLength", 0))) > LONGEST_EXACT:
            # llguidance can't intersect that with a long count. Every closing starts with </ or <|.
            with_tags = (
                f" | /([^<]|<[^\\/|<]){{{least},{most // 2}}}/" if least <= most // 2 else ""
            )
            without_closing = f"(/[^<]{{{least},{most}}}/{with_tags})"
            schema = {key: schema[key] for key in schema.keys() - {"minLength", "maxLength"}}
        return " & ".join([without_closing, *self._conditions(schema, place)])

    def _conditions(self, schema: Schema, place: str) -> list[str]:
        self._refuse(schema, place, "$ref", "anyOf", "oneOf")
        conditions = []
        for part in schema.get("allOf", ()):
            options = (
                each
                for each in branches(part, self._root)
                if each.get("type", "string") == "string"
            )
            conditions.append(
                _either([" & ".join(self._conditions(each, place)) for each in options])
            )
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            texts = (option for option in values if isinstance(option, str))
            conditions.append(_either([json.dumps(text, ensure_ascii=False) for text in texts]))
        least = int(schema.get("minLength", 0))
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.){{{least},{most}}}/")
        if "pattern" in schema:
            conditions.append(_searching(schema["pattern"]))
        if (name := schema.get("format")) in _FORMATS:
            conditions.append(_regex(_FORMATS[name]))
        elif name in _UNWRITTEN_FORMATS:
            self._refuse(schema, place, "format")
        return conditions

    def _typed_branches(self, schema: Any) -> list[Schema]:
        typed = []
        for branch in branches(schema, self._root):
            if "type" in branch:
                typed.append(branch)
            else:
                types = types_of(branch, self._root)
                typed += [branch | {"type": name} for name in TYPES if name in types]
        return typed

    def _json(self, schema: Schema) -> str:
        """It takes the whole tool's schema along if it refers to that."""
        schema = {key: schema[key] for key in schema.keys() - {"$defs", "definitions", "$id"}}
        if '"$ref"' in json.dumps(schema):
            root = {key: self._root[key] for key in self._root if key != "$id"}
            schema = moved(schema | {"$defs": {"tool": root}}, "#/$defs/tool")
        return inline_json(dict(sorted(schema.items())))

    def _refuse(self, schema: Schema, place: str, *keywords: str) -> None:
        if self._strict and (found := [keyword for keyword in keywords if keyword in schema]):
            # The checked schema has an allOf in the place of these.
            what = "allOf, not, propertyNames or a dependency" if found[0] == "allOf" else found[0]
            raise invalid(
                f"the schema can't be followed at {place}: {what} can't be enforced there in "
                f'the calls of {self._form.family}. Remove it, or give the tool "strict": false.'
            )


def _with_names_listed(schema: Schema) -> Schema:
    """A checked schema has the enum of its `propertyNames` as a closed object in `allOf`."""
    match schema.get("allOf"):
        case [{"properties": dict(names), "additionalProperties": False, **rest}] if not rest:
            if all(each is True for each in names.values()):
                own = schema.get("properties", {})
                others = schema.get("additionalProperties", True)
                listed = {name: own.get(name, others) for name in names}
                kept = {key: schema[key] for key in schema if key != "allOf"}
                return kept | {"properties": listed, "additionalProperties": False}
    return schema


def _either(options: list[str]) -> str:
    if not options:
        raise invalid("no value satisfies a part of the schema.")
    return f"({' | '.join(options)})"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and its \\d and \\w are ASCII."""
    ascii_classes = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}
    pattern = re.sub(r"\\.", lambda found: ascii_classes.get(found[0], found[0]), pattern)
    # Text may be added only on a side that no branch of it anchors.
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "x", pattern)
    start = "" if "^" in bare else ANY
    end = "" if "$" in bare else ANY
    if bare.endswith("|$)") and bare.count("$") == 1:  # As a rewritten look-ahead ends.
        pattern = pattern.removesuffix("|$)") + "(?s:.*)|)"
    return f"({start} {_regex(pattern or '()')} {end})"


def _regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
