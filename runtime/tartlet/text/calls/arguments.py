"""Reads a call's arguments as they arrive, and gives them as JSON text.

What has been given is always the beginning of valid JSON.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from tartlet.errors import TartletError
from tartlet.files import parse_json
from tartlet.text.calls.forms import Form, pattern_of
from tartlet.text.calls.types import parameter_types, type_of
from tartlet.text.cursor import Cursor, Sink, Waits, marks

MAX_DEPTH = 64
MAX_PYTHON_LITERAL = 1 << 16
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_SCALAR = re.compile(rf"\s*(?:({_NUMBER})|(true|false|null|True|False|None))(?=[\s,\]}}])")
_CHARACTERS = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_LONGEST_ESCAPE = 6
_BARE_KEY = re.compile(r"\s*+([^:<{}]{1,128}+):")


class NoCall(Exception):
    """What began like a call is cut short, or doesn't go on like one."""


def expect(cursor: Cursor, *texts: str) -> Waits[str]:
    if not (found := (yield from cursor.peek(marks(*texts)))):
        raise NoCall
    cursor.skip(found)
    return found


def read_arguments(cursor: Cursor, form: Form, schema: Any, sink: Sink) -> Waits[None]:
    if form.parameter:
        yield from _Parameters(cursor, form, schema, sink).read()
    elif (yield from cursor.peek(marks("{"))):
        yield from Values(cursor, sink, form.quote).read()
    else:
        raise NoCall


class Values:
    """JSON, or with another `quote`, JSON whose strings have no escapes and keys no quotes."""

    def __init__(self, cursor: Cursor, sink: Sink, quote: str = '"') -> None:
        self._cursor = cursor
        self._sink = sink
        self._quote = quote

    def read(self, depth: int = 0) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        opening = yield from cursor.peek(marks("{", "[", self._quote))
        if depth > MAX_DEPTH:
            raise NoCall
        if not opening:
            yield from self._scalar()
        elif opening == self._quote:
            yield from self.string()
        else:
            cursor.skip(opening)
            self._sink(opening)
            yield from self._members("}" if opening == "{" else "]", depth + 1)

    def string(self) -> Waits[None]:
        cursor = self._cursor
        yield from expect(cursor, self._quote)
        self._sink('"')
        if self._quote != '"':
            yield from cursor.up_to(marks(self._quote), _escaping(self._sink), trims=False)
        else:
            yield from self._characters()
        if not cursor.text.startswith(self._quote, cursor.at):
            raise NoCall
        cursor.skip(self._quote)
        self._sink('"')

    def _characters(self) -> Waits[None]:
        cursor = self._cursor
        while found := _CHARACTERS.match(cursor.text, cursor.at):
            self._sink(cursor.take_to(found.end()))
            is_closed = cursor.text.startswith('"', cursor.at)
            if is_closed or cursor.finished or cursor.left >= _LONGEST_ESCAPE:
                return
            yield

    def _members(self, closing: str, depth: int) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if found := (yield from cursor.peek(marks(closing))):
            cursor.skip(closing)
        while found != closing:
            if closing == "}":
                yield from self._key()
            yield from self.read(depth)
            yield from cursor.skip_space()
            found = yield from expect(cursor, ",", closing)
            self._sink(", " if found == "," else "")
        self._sink(closing)

    def _key(self) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.peek(marks(self._quote))):
            yield from self.string()
            yield from expect(cursor, ":")
        elif self._quote != '"' and (found := (yield from cursor.match(_BARE_KEY))):
            self._sink(_json(found[1]))
        else:
            raise NoCall
        self._sink(": ")

    def _scalar(self) -> Waits[None]:
        found = yield from self._cursor.look(_SCALAR)
        if not found or (found[1] and math.isinf(float(found[1]))):
            raise NoCall
        self._cursor.take_to(found.end())
        self._sink(found[1] or _PYTHON.get(found[2], found[2]))


class _Parameters:
    """Each is between tags, and only the tool's schema tells the string 1 from the number."""

    def __init__(self, cursor: Cursor, form: Form, schema: Any, sink: Sink) -> None:
        self._cursor = cursor
        self._schema = schema
        self._sink = sink
        before, _, after = form.parameter.partition("$VALUE")
        self._has_own_lines = before.endswith("\n")
        self._closing = after.strip()
        self._opening = compiled(before)
        self._end = compiled(arguments_end(form))
        self._closed = [compiled(after + text) for text in (before, arguments_end(form))]

    def read(self) -> Waits[None]:
        separator = "{"
        while found := (yield from self._cursor.look(self._opening, self._end)):
            if found.re is self._end:
                self._sink("{}" if separator == "{" else "}")
                return
            self._cursor.take_to(found.end())
            key = found["key"].strip()
            self._sink(f"{separator}{_json(key)}: ")
            separator = ", "
            said = found.groupdict().get("is_string")
            types = set() if said else parameter_types(self._schema, key)
            yield from self._value({"string"} if said == "true" else types)
        raise NoCall

    def _value(self, types: set[str]) -> Waits[None]:
        if types == {"string"}:
            self._sink('"')
            yield from self._text(_escaping(self._sink))
            self._sink('"')
        else:
            pieces: list[str] = []
            yield from self._text(pieces.append)
            self._sink(_typed("".join(pieces), types))

    def _text(self, sink: Sink) -> Waits[None]:
        """The closing tag is part of it, unless the call goes on after that as a call does."""
        cursor = self._cursor
        closings = [self._closing]
        if self._has_own_lines:
            yield from cursor.skip_if("\n")
            closings.append("\n" + self._closing)
        while closing := (yield from cursor.up_to(marks(*closings), sink, trims=False)):
            is_closed = yield from cursor.look(*self._closed)
            cursor.take_to(cursor.at + len(closing))
            if is_closed:
                return
            sink(closing)
        raise NoCall


def arguments_end(form: Form) -> str:
    """The tag that follows the last parameter."""
    return form.tail[: form.tail.index(">") + 1]


@cache
def compiled(text: str, then: str = "") -> re.Pattern[str]:
    return re.compile(pattern_of(text) + then)


def _typed(text: str, types: set[str]) -> str:
    """As JSON. It is a string unless it spells a value of another type that is allowed."""
    readers: list[Callable[[str], Any]] = [lambda text: parse_json(text, "it"), _python_literal]
    for read in readers:
        with suppress(
            TartletError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError
        ):
            written = json.dumps(value := read(text), ensure_ascii=False, allow_nan=False)
            kind = type_of(json.loads(written))
            if not isinstance(value, str) and (kind in types or "string" not in types):
                return written
    return _json(text)


def _python_literal(text: str) -> Any:
    """Some templates write values as Python does, and so their models do too."""
    text = text.strip()
    if len(text) > MAX_PYTHON_LITERAL or not (text in _PYTHON or text.startswith(("[", "{"))):
        raise ValueError
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


def _escaping(sink: Sink) -> Sink:
    return lambda text: sink(_json(text)[1:-1])


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
