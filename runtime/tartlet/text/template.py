"""Renders chat templates in Jinja's sandbox, in the dialect that transformers defines."""

import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tartlet.errors import invalid
from tartlet.text.calls.habits import Habits
from tartlet.text.fitting import divide_answers, fit_messages, fit_tools
from tartlet.text.messages import UNREADABLE, Message

_SAMPLE = "a sample"


class ChatTemplate:
    def __init__(self, model: str, sources: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        self._model = model
        self._sources = dict(sources)
        self._tokens = dict(tokens)
        self._needs_parts: dict[str, bool] = {}
        self._habits: dict[str, Habits] = {}
        self._environment = ImmutableSandboxedEnvironment(
            loader=jinja2.DictLoader(self._sources),
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}

    def habits(self, tools: Any) -> Habits:
        """Of the template that renders a conversation with these tools."""
        if (name := self._name(tools)) not in self._habits:
            self._habits[name] = Habits(self._sources.get(name, ""), partial(self._run, name))
        return self._habits[name]

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """`messages` are plain. With `continue_final_message`, the text ends within the last."""
        return self.render_divided(self.divide(messages, variables), variables)

    def divide(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """Reads the answers that this template wants in parts. Nothing after this reads a text."""
        tools = variables.get("tools")
        return list(divide_answers(messages, tools, self.habits(tools)))

    def render_divided(self, messages: list[Message], variables: dict[str, Any]) -> str:
        tools = variables.get("tools")
        habits = self.habits(tools)
        if tools:
            variables = variables | {"tools": fit_tools(tools, habits)}
        end = ""
        if variables.get("continue_final_message") and messages:
            end = secrets.token_hex(8)
            messages = [
                *messages[:-1],
                messages[-1] | {"content": f"{messages[-1]['content']}{end}"},
            ]
        unreadable: dict[str, str] = {}
        messages = [_with_stand_ins(message, unreadable) for message in messages]
        text = self._run(self._name(tools), fit_messages(messages, tools, habits), variables)
        if end not in text:
            raise invalid(f"the chat template of {self._model} leaves out the message to continue.")
        for stand_in, written in unreadable.items():
            text = text.replace(_to_json({UNREADABLE: stand_in}), stand_in).replace(
                stand_in, written
            )
        return text.partition(end)[0] if end else text

    def _run(self, name: str, messages: list[Message], variables: dict[str, Any]) -> str:
        if name not in self._sources:
            raise invalid(
                f"{self._model} has no chat template, so it takes no messages. "
                "Append raw text, or use an instruct model."
            )
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            template = self._environment.get_template(name)
            if self._drops_strings(name):
                messages = list(map(_in_parts, messages))
            text = template.render(self._tokens | defaults | variables | {"messages": messages})
            text.encode()
        except UnicodeEncodeError:
            raise invalid("a message or a tool holds half a surrogate pair. Remove it.") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise invalid(f"the chat template of {self._model} refuses this: {error}") from None
        return text

    def _drops_strings(self, name: str) -> bool:
        """The templates of some models with a vision tower show only a content that is a list."""
        if name not in self._needs_parts:
            plain = {"role": "user", "content": _SAMPLE}
            shown = []
            for message in plain, _in_parts(plain):
                try:
                    template = self._environment.get_template(name)
                    shown.append(_SAMPLE in template.render(self._tokens | {"messages": [message]}))
                except Exception:
                    shown.append(False)
            self._needs_parts[name] = shown == [False, True]
        return self._needs_parts[name]

    def _name(self, tools: Any) -> str:
        return "tool_use" if tools and "tool_use" in self._sources else "default"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _with_stand_ins(message: Message, unreadable: dict[str, str]) -> Message:
    """For arguments that are no JSON, which a template would quote. Adds to `unreadable`."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if len(arguments) == 1 and isinstance(text := arguments.get(UNREADABLE), str):
            unreadable[stand_in := secrets.token_hex(8)] = text
            call = call | {"function": call["function"] | {"arguments": {UNREADABLE: stand_in}}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message


def _in_parts(message: Any) -> Any:
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
