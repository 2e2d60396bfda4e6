"""Grammars of arguments in the forms that write strings raw, which llguidance's JSON can't do."""

import json
import re
from typing import Any

from tartlet.errors import invalid
from tartlet.text.calls.forms import Form
from tartlet.text.calls.lark import ANY, Lark
from tartlet.text.calls.types import Schema, branches, types_of
from tartlet.text.grammar import inline_json

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
_PYTHON = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_LIKE_JSON = r"/\s*(-?[0-9][0-9.eE+-]*|\[(?s:.*)\]|\{(?s:.*)\})\s*/"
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
            return f"{start} /[A-Za-z0-9_.-]{{1,64}}/ {end}"

        if key is not None and (key != key.strip() or not re.fullmatch(r'[^<>"\n]{1,128}', key)):
            raise invalid(f"this model's calls can't name the parameter {key!r}. Rename it.")
        may_be_misread = types_of(schema, self._root) != {"string"} and "$IS_STRING" not in before
        options = []
        for branch in self._typed_branches(schema):
            if branch["type"] == "string":
                text = self._text(branch, after.strip(), place)
                text += f" & ~{_LIKE_JSON}" if may_be_misread else ""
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
        members = sorted(self._members(schema, place), key=lambda member: member[0].lower())
        if not members and (others := schema.get("additionalProperties", True)) is not False:
            value = self._value(others, f"{place}/additionalProperties")
            member = f'/[A-Za-z0-9_.-]{{1,64}}/ ":" {value}'
            return f'({member} ("," {member})*)?'
        openings = ['""']  # The ways in which the members from here on can be written.
        rest = '""'  # The same, when one has been written before them.
        for key, each, required in reversed(members):
            is_bare = re.fullmatch(r"[^:<{}\s][^:<{}]{0,127}", key)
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
        self._refuse(schema, place, *_COMBINING)
        conditions = [f"~({ANY} {json.dumps(closing)} {ANY})"]
        if options := [schema["const"]] if "const" in schema else schema.get("enum"):
            texts = (option for option in options if isinstance(option, str))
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
        return " & ".join(conditions)

    def _typed_branches(self, schema: Any) -> list[Schema]:
        typed = []
        for branch in branches(schema, self._root):
            if "type" in branch:
                typed.append(branch)
            else:
                types = types_of(branch, self._root) or _TYPES
                typed += [branch | {"type": name} for name in _TYPES if name in types]
        return typed

    def _json(self, schema: Schema) -> str:
        """It takes the whole tool's schema along if it refers to that."""
        schema = {key: schema[key] for key in schema.keys() - {"$defs", "definitions", "$id"}}
        if '"$ref"' in json.dumps(schema):
            root = {key: self._root[key] for key in self._root if key != "$id"}
            text = json.dumps(schema | {"$defs": {"tool": root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return inline_json(dict(sorted(schema.items())))

    def _refuse(self, schema: Schema, place: str, *keywords: str) -> None:
        if self._strict and (found := [keyword for keyword in keywords if keyword in schema]):
            raise invalid(
                f"the schema can't be followed at {place}: {found[0]} can't be enforced there in "
                f'the calls of {self._form.family}. Remove it, or give the tool "strict": false.'
            )


def _either(options: list[str]) -> str:
    if not options:
        raise invalid("no value satisfies a part of the schema.")
    return f"({' | '.join(options)})"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and its \\d and \\w are ASCII."""
    start = "" if pattern.startswith("^") else ANY
    is_anchored = re.search(r"(?<!\\)(?:\\\\)*\$$", pattern)
    inner = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    ascii_classes = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}
    inner = re.sub(r"\\.", lambda found: ascii_classes.get(found[0], found[0]), inner)
    return f"({start} {_regex(inner or '()')} {'' if is_anchored else ANY})"


def _regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"
