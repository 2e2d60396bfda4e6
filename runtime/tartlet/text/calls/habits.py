"""What a chat template does with tools and their calls, found by giving it samples."""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any

from tartlet.errors import TartletError
from tartlet.text.calls.forms import FORMS, GPT_OSS, HERMES, Form

Message = dict[str, Any]
_NAME = "sample_tool"
_VALUE = "a sample value"
_RESULT = "a sample result"
_TEXT = "a sample text"
_QUESTION = {"role": "user", "content": "a sample question"}
_SYSTEM = {"role": "system", "content": _TEXT}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_FUNCTION = {"name": _NAME, "description": "A sample tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Habits:
    def __init__(self, source: str, render: Callable[[list[Message], dict[str, Any]], str]) -> None:
        self._source = source
        self._render = render

    @cached_property
    def form(self) -> Form:
        """That of its calls. Hermes' also serves the models that have none that we know."""
        text = self._exchange([_call()], *self._call_style)
        forms = (*FORMS, *GPT_OSS)

        def likeness(form: Form) -> tuple[bool, int, bool]:
            """Whether the text has its start at all, how long a start exactly, and whether all."""
            written = form.write([_call()])
            start = written[: written.index(_VALUE) + len(_VALUE)]
            is_there = "".join(start.split()) in "".join(text.split())
            exact_length = len(start) if start in text else 0
            return is_there, exact_length, written in text

        if likeness(best := max(forms, key=likeness))[0]:
            return best
        named = (form for form in forms if len(form.mark) > 1 and form.mark in self._source)
        return next(
            (form for form in named if form.family != "Llama" and not form.is_like_prose), HERMES
        )

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._try([_QUESTION])

    @cached_property
    def shows_calls(self) -> bool:
        return _VALUE in self._exchange([_call()], *self._call_style)

    @property
    def content_of_calls(self) -> str | None:
        """What the content of a message with only calls must be."""
        return self._call_style[0]

    @property
    def wants_arguments_as_text(self) -> bool:
        return self._call_style[1]

    @cached_property
    def shows_calls_beside_content(self) -> bool:
        return _VALUE in self._exchange([_call()], _TEXT, self.wants_arguments_as_text)

    @cached_property
    def shows_several_calls(self) -> bool:
        return self._exchange([_call(), _call(1)], *self._call_style).count(_VALUE) > 1

    @cached_property
    def takes_calls_as_written(self) -> bool:
        """An answer that a model wrote may stay one text, and still be followed by results."""
        answer = {"role": "assistant", "content": self.form.write([_call()])}
        text = self._try([_QUESTION, answer, {"role": "tool", "content": _RESULT}])
        return _VALUE in text and _RESULT in text

    @cached_property
    def shows_results(self) -> bool:
        return _RESULT in self._exchange([_call()], *self._call_style)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Those with no description, or no parameters."""
        return bool(self._try([_QUESTION], [{"type": "function", "function": {"name": "f"}}]))

    @cached_property
    def shows_system_messages(self) -> bool:
        return _TEXT in self._try([_SYSTEM, _QUESTION])

    @cached_property
    def shows_later_system_messages(self) -> bool:
        return self._try([_SYSTEM, _SYSTEM, _QUESTION]).count(_TEXT) > 1

    @cached_property
    def shows_system_message_with_results(self) -> bool:
        return _TEXT in self._exchange([_call()], *self._call_style, _SYSTEM)

    @cached_property
    def _call_style(self) -> tuple[str | None, bool]:
        for content, as_text in product(("", None), (False, True)):
            text = self._exchange([_call()], content, as_text)
            if _VALUE in text and repr(_call()["function"]["arguments"]) not in text:
                return content, as_text
        return "", False

    def _exchange(
        self, calls: list[Message], content: str | None, as_text: bool, *before: Message
    ) -> str:
        if as_text:
            calls = list(map(with_arguments_as_text, calls))
        results = [{"role": "tool", "tool_call_id": c["id"], "content": _RESULT} for c in calls]
        answer = {"role": "assistant", "content": content, "tool_calls": calls}
        start = [*before, _QUESTION, answer]
        return self._try(start + results) or self._try(start)

    def _try(self, messages: list[Message], tools: Any = _TOOLS) -> str:
        try:
            return self._render(messages, {"tools": tools})
        except TartletError:
            return ""


def with_arguments_as_text(call: Message) -> Message:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _call(number: int = 0) -> Message:
    function = {"name": _NAME, "arguments": {"key": _VALUE}}
    return {"id": f"sample00{number}", "type": "function", "function": function}
