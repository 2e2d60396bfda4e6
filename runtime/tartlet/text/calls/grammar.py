"""Grammars under which a model calls tools, in the form that its chat template teaches."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tartlet.errors import TartletError, invalid
from tartlet.text.calls.forms import CHANNELS, GPT_OSS, PLACEHOLDERS, Form
from tartlet.text.calls.habits import Habits
from tartlet.text.calls.lark import ANY, Lark
from tartlet.text.calls.raw_values import RawValues
from tartlet.text.grammar import checked_schema, from_lark, inline_json, inline_schema
from tartlet.text.messages import function_of

_OWN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_ANY_OBJECT = {"type": "object"}


def tool_grammar(
    tools: Any,
    required: bool,
    parallel: bool,
    schema: Any,
    habits: Habits,
    added: Mapping[str, int],
) -> str:
    """In Lark. `added` has the tokenizer's added tokens."""
    if not isinstance(tools, list) or not tools:
        raise invalid("tools must be a list of one tool or more.")
    form = habits.form
    lark = Lark(added)
    arguments = dict(_arguments(tool, form, lark, added, required) for tool in tools)
    if form in GPT_OSS:
        calls = " | ".join(_calls(each, arguments, False, lark) for each in GPT_OSS)
        other = ANY if schema is None else inline_schema(schema)
        return lark.text(
            calls if required else f"{calls} | {lark.literal(CHANNELS.answer)} {other}"
        )
    # A model that never learnt to call tools repeats its call.
    parallel &= not form.single and (habits.shows_tools or habits.shows_calls)
    calls = _calls(form, arguments, parallel, lark)
    if required:
        return lark.text(calls)
    if schema is not None:
        return lark.text(f"{calls} | {inline_schema(schema)}")
    if form.mark == "{":
        return lark.text(f"{calls} | /\\s*[^{{\\s](?s:.*)/")
    return lark.text(f"{ANY} | {_calls(form, arguments, parallel, lark, True)}")


def _calls(
    form: Form, arguments: Mapping[str, str], parallel: bool, lark: Lark, after_text: bool = False
) -> str:
    opening = form.opening
    start, _, rest = form.call.partition("$NAME")
    middle, _, end = rest.partition("$ARGUMENTS")
    call = lark.rule(
        " | ".join(
            f"{lark.literal('$NAME' + middle, NAME=json.dumps(name, ensure_ascii=False)[1:-1])} "
            f"{rule} {lark.literal(end)}"
            for name, rule in arguments.items()
        )
    )
    # Models of one family differ in the blank lines between their calls.
    is_blank = not form.between.strip() and not opening
    betweens = ("", "\n", "\n\n") if is_blank else (form.between,)
    another = " | ".join(lark.literal(between + start) for between in betweens)
    more = f"(({another}) {call})*" if parallel else ""
    first = _text_then(form, opening + start, lark) if after_text else lark.literal(opening + start)
    return f"{first} {call} {more} {lark.literal(form.closing)}"


def _text_then(form: Form, start: str, lark: Lark) -> str:
    """Any text, and then the start of a call. Once its mark is written, the call must follow."""
    if len(pieces := lark.pieces(form.mark)) > 1 or not pieces[0].startswith('"'):
        return lark.text_before(ANY, start)
    lead = lark.rule(f"{ANY} {pieces[0]}", "lead", "[lazy]")
    return f"{lead} {lark.literal(start.removeprefix(form.mark))}"


def _arguments(
    tool: Any, form: Form, lark: Lark, added: Mapping[str, int], required: bool
) -> tuple[str, str]:
    """A tool's name, and the rule of its arguments."""
    if not (function := function_of(tool)):
        raise invalid('each tool must be {"type": "function", "function": {"name", "parameters"}}.')
    name = function["name"]
    if not form.is_object and not re.fullmatch(PLACEHOLDERS["$NAME"], name):
        raise invalid(f"this model's calls can't name the tool {name!r}. Use letters, _ and -.")
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise invalid(f"the parameters of the tool {name!r} must be the JSON Schema of an object.")
    strict = function.get("strict") is not False
    try:
        checked = checked_schema(_closed(_ANY_OBJECT | schema) | {"x-strict": strict})
    except TartletError as error:
        if strict or required:
            raise TartletError(error.kind, f"in the tool {name!r}, {error.message}") from None
        checked = _ANY_OBJECT  # It is under a grammar only for the sake of other tools.
    if not form.parameter and form.quote == '"':
        return name, lark.rule(inline_json(checked))
    try:
        trial = Lark(added)
        from_lark(trial.text(RawValues(trial, form, checked, strict).arguments()))
    except (TartletError, RecursionError) as error:
        if strict:
            cause = error.message if isinstance(error, TartletError) else "it is nested too deeply."
            raise invalid(f"in the tool {name!r}, {cause}") from None
        checked = _ANY_OBJECT
    return name, lark.rule(RawValues(lark, form, checked, strict).arguments())


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema allows properties that it doesn't name, but no function takes them."""
    named = schema.get("properties")
    required = schema.get("required", [])
    simple = schema.keys() <= _OWN_KEYWORDS and isinstance(required, list)
    if simple and isinstance(named, dict) and all(str(key) in named for key in required):
        return schema | {"additionalProperties": False}
    return schema
