"""Divides a reply's text into reasoning, content and tool calls, at once or as it arrives."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from tartlet.text.calls.arguments import (
    NoCall,
    Values,
    arguments_end,
    compiled,
    expect,
    read_arguments,
)
from tartlet.text.calls.forms import (
    CHANNELS,
    FORMS,
    GPT_OSS,
    HERMES,
    REASONINGS,
    THINK,
    Form,
    Reasoning,
)
from tartlet.text.cursor import Cursor, Waits, marks

# A call is `call` with its name, then its `arguments` as JSON text, and then `called`. If it turns
# out to be cut short or invalid, it ends with `broken` instead.
Kind = Literal["reasoning", "content", "call", "arguments", "called", "broken"]
_OPENINGS = {reasoning.opening: reasoning for reasoning in REASONINGS}
_CALL_MARKS = marks(*{form.mark for form in FORMS} - {"{"})
_CHANNEL_STARTS = marks(*(form.mark for form in GPT_OSS))
_CHANNEL_ENDS = (CHANNELS.closing, "<|call|>", "<|return|>")
_CHANNEL_MARKS = marks("<|channel|>", "<|start|>", *_CHANNEL_ENDS)
_ANALYSIS = compiled("<|channel|>analysis$TYPE<|message|>")
_NO_TEXT = [
    compiled(text)
    for text in (
        *_CHANNEL_ENDS,
        CHANNELS.gap,
        "<|channel|>final$TYPE<|message|>",
        "<|channel|>commentary$TYPE<|message|>",
    )
]
_STRAY_CLOSING = marks("</tool_call>")  # Of a model that has left out the opening tag.
_ARGUMENT_KEYS = ("arguments", "parameters")
# An object's first key, or what shows that it has none. The group is a key that a call may have.
_FIRST_KEY = re.compile(r'\s*+\{\s*+(?:"(name|arguments|parameters|type|id)"|"[^"]*+"|[^"])')
_ANOTHER_OBJECT = re.compile(r"\s*+[,;]?(?=\s*+\{)")


class Delta(NamedTuple):
    kind: Kind
    text: str = ""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Parts(NamedTuple):
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def split_reply(before: str, text: str, schemas: Mapping[str, Any] | None = None) -> Parts:
    """`before` is the end of what precedes the reply, where a template may open the reasoning."""

    def read(opening: str) -> Parts:
        reader = ReplyReader(schemas or {}, streams=False, any_tool=True)
        return parts_of(reader.push(opening + text, last=True))

    opened = next((mark for mark in _OPENINGS if before.rstrip().endswith(mark)), "")
    parts = read(opened)
    # The reasoning may also have been opened further back, but not in a call or in JSON.
    lead, closing, _ = parts.content.partition(THINK.closing)
    is_opened = opened or THINK.opening in text.partition(THINK.closing)[0]
    if closing and not is_opened and not _goes_on_as_data(lead, parts.content):
        return read(THINK.opening)
    return parts


def _goes_on_as_data(lead: str, content: str) -> bool:
    """Whether the content's start ends within a broken call, or within a JSON value."""
    if any(_head(form, form.opening).search(lead) for form in FORMS if form.mark != "{"):
        return True
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(content.lstrip())[1] > len(lead.lstrip())
    return lead.lstrip().startswith('{"')


def parts_of(deltas: Sequence[Delta]) -> Parts:
    calls = []
    name = ""
    arguments = list[str]()
    for kind, text in deltas:
        if kind == "call":
            name = text
            arguments = []
        elif kind == "arguments":
            arguments.append(text)
        elif kind == "called":
            calls.append(ToolCall(name, json.loads("".join(arguments))))
    reasoning = "".join(text for kind, text in deltas if kind == "reasoning")
    content = "".join(text for kind, text in deltas if kind == "content")
    return Parts(reasoning, content, tuple(calls))


class ReplyReader:
    """Reads calls in all forms, whatever the model. `schemas` has each tool's, by its name.

    With no tools nothing is a call, and JSON without a mark calls only one of them; `any_tool`
    lifts both. If it `streams`, a call is given while it is written. Otherwise it is given once it
    is whole, and a broken one is content. With `only`, it reads just that form, as a grammar that
    guards it needs.
    """

    def __init__(
        self,
        schemas: Mapping[str, Any],
        streams: bool,
        any_tool: bool = False,
        only: Form | None = None,
    ) -> None:
        self._forms = FORMS if only is None else (only,)
        self._schemas = schemas
        self._streams = streams
        self._any_tool = any_tool
        self._reads_calls = any_tool or bool(schemas)
        self._reads_channel_calls = self._reads_calls and only in (None, *GPT_OSS)
        self._cursor = Cursor()
        self._deltas: list[tuple[Kind, list[str]]] = []
        self._call_begun = False
        self._content = partial(self._give, "content")
        self._arguments = partial(self._give, "arguments")
        self._parser = self._reply()

    def push(self, text: str, last: bool) -> list[Delta]:
        self._cursor.feed(text, last)
        next(self._parser, None)
        if self._call_begun and not self._streams:
            return []
        deltas = [Delta(kind, "".join(texts)) for kind, texts in self._deltas]
        self._deltas = []
        return deltas

    def _give(self, kind: Kind, text: str = "") -> None:
        if kind in ("call", "called", "broken"):
            self._deltas.append((kind, [text]))
        elif text and self._deltas and self._deltas[-1][0] == kind:
            self._deltas[-1][1].append(text)
        elif text:
            self._deltas.append((kind, [text]))

    def _reply(self) -> Waits[None]:
        cursor = self._cursor
        if (yield from cursor.peek(_CHANNEL_STARTS)):
            return (yield from self._channels())
        if opening := (yield from cursor.peek(marks(*_OPENINGS))):
            cursor.skip(opening)
            yield from self._reasoning(_OPENINGS[opening])
        if not self._reads_calls:
            yield from cursor.up_to(marks(), self._content, trims=False)
            return
        if (yield from cursor.peek(marks("{"))):
            yield from self._json_answer()
        while mark := (yield from cursor.up_to(_CALL_MARKS, self._content, trims=True)):
            yield from self._calls(mark)

    def _channels(self) -> Waits[None]:
        """gpt-oss writes several messages, each of which names its channel."""
        cursor = self._cursor
        while cursor.left or not cursor.finished:
            mark = (yield from cursor.peek(_CHANNEL_MARKS)) or (
                yield from cursor.peek(_CHANNEL_STARTS)
            )
            if not mark:
                yield from cursor.up_to(_CHANNEL_MARKS, self._content, trims=False)
                continue
            heads = {_head(form, ""): form for form in GPT_OSS if self._reads_channel_calls}
            cursor.taken = []
            if not (found := (yield from cursor.match(_ANALYSIS, *_NO_TEXT, *heads))):
                cursor.skip(mark)
                self._content("".join(cursor.taken))
            elif found.re in heads:
                yield from self._call(heads[found.re], found)
            cursor.taken = None
            if found and found.re is _ANALYSIS:
                yield from self._reasoning(CHANNELS)

    def _reasoning(self, reasoning: Reasoning) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        give = partial(self._give, "reasoning")
        if (yield from cursor.up_to(marks(reasoning.closing), give, trims=True)):
            cursor.skip(reasoning.closing)
            yield from cursor.skip_space()

    def _json_answer(self) -> Waits[None]:
        """It is a call with no mark, or else content, in whose strings no mark counts.

        A stream holds it back as a possible call only if its first key is one that calls have.
        """
        cursor = self._cursor
        if any(form.mark == "{" for form in self._forms):
            found = yield from cursor.look(_FIRST_KEY)
            if found and (found[1] or not self._streams):
                return (yield from self._calls("{"))
        cursor.taken = taken = list[str]()

        def pass_on(_: str = "") -> None:
            self._content("".join(taken))
            taken.clear()

        with suppress(NoCall):
            yield from Values(cursor, pass_on).read()
        pass_on()
        cursor.taken = None

    def _calls(self, mark: str) -> Waits[None]:
        cursor = self._cursor
        heads = {_head(form, form.opening): form for form in self._forms if form.mark == mark}
        cursor.taken = []
        if not heads or not (found := (yield from cursor.match(*heads))):
            cursor.skip(mark)
            self._content("".join(cursor.taken))
        else:
            form = heads[found.re]
            following = _head(form, form.between)
            others = [compiled(form.closing)] if form.closing else []
            others += [_ANOTHER_OBJECT] if form.is_object else []
            while (yield from self._call(form, found)):
                yield from cursor.skip_space()
                cursor.taken = []
                found = yield from cursor.match(following, *others)
                if not found or found.re not in (following, _ANOTHER_OBJECT):
                    yield from cursor.skip_space()
                    break
        cursor.taken = None

    def _call(self, form: Form, head: re.Match[str]) -> Waits[bool]:
        """Returns whether it was one."""
        cursor = self._cursor
        try:
            if form.is_object:
                yield from self._object(form.mark != "{" and head.re is not _ANOTHER_OBJECT)
            else:
                is_like_prose = form.is_like_prose
                if form.parameter and head[0].endswith(head["name"]):  # Is it one word in tags?
                    is_like_prose = bool((yield from cursor.peek(marks(form.tail))))
                if is_like_prose and head["name"] not in self._schemas:
                    raise NoCall
                self._begin_call(head["name"])
                schema = self._schemas.get(head["name"])
                yield from read_arguments(cursor, form, schema, self._arguments)
        except NoCall:
            self._break_call()
            return False
        self._call_begun = False
        self._give("called")
        tail = form.tail
        if form.parameter:
            yield from cursor.match(compiled(end := arguments_end(form)))
            tail = tail.removeprefix(end)
        if tail.strip():
            yield from cursor.match(compiled(tail))
        elif closing := (yield from cursor.peek(_STRAY_CLOSING)):
            cursor.skip(closing)
        return True

    def _object(self, is_marked: bool) -> Waits[None]:
        """Its arguments stream if its name comes before them."""
        cursor = self._cursor
        members: dict[str, str] = {}
        yield from expect(cursor, "{")
        while True:
            pieces: list[str] = []
            yield from Values(cursor, pieces.append).string()
            key = json.loads("".join(pieces))
            yield from expect(cursor, ":")
            if key in _ARGUMENT_KEYS and "name" in members and not self._call_begun:
                self._begin_call(self._name_in(members, is_marked))
                yield from read_arguments(cursor, HERMES, None, self._arguments)
            else:
                pieces = []
                yield from Values(cursor, pieces.append).read()
                members[key] = "".join(pieces)
            if (yield from expect(cursor, ",", "}")) == "}":
                break
        if not self._call_begun:
            given = (members[key] for key in _ARGUMENT_KEYS if key in members)
            if not (arguments := next(given, "{}" if is_marked else "")).startswith("{"):
                raise NoCall
            self._begin_call(self._name_in(members, is_marked))
            self._arguments(arguments)

    def _name_in(self, members: dict[str, str], is_marked: bool) -> str:
        name = json.loads(members.get("name", "null"))
        if not isinstance(name, str) or not (is_marked or self._any_tool or name in self._schemas):
            raise NoCall
        return name

    def _begin_call(self, name: str) -> None:
        self._call_begun = True
        self._give("call", name)

    def _break_call(self) -> None:
        if self._call_begun and self._streams:
            self._give("broken")
        else:
            while self._call_begun and self._deltas.pop()[0] != "call":
                pass
            self._content("".join(self._cursor.taken or ()))
        self._call_begun = False


@cache
def _head(form: Form, before: str) -> re.Pattern[str]:
    """It looks at what follows, since otherwise a name might seem to end where a piece does."""
    if not form.parameter:
        return compiled(before + form.head, r"(?=\s*+\{)")
    starts = re.split(r"[$\s]", form.parameter)[0], arguments_end(form)
    return compiled(before + form.head, rf"(?=\s*+(?:{'|'.join(map(re.escape, starts))}))")
