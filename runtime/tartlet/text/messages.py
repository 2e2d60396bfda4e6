"""Messages as OpenAI's clients write them."""

import json
import re
from contextlib import suppress
from typing import Any

from tartlet.errors import TartletError, invalid
from tartlet.files import parse_json

Message = dict[str, Any]
# The only key of arguments whose text is no JSON object. A model may write such a call, and the
# conversation must go on.
UNREADABLE = "(not JSON)"
# Of surrogates, as a model's escape or a result that JavaScript has cut may hold.
_HALF_PAIR = re.compile("[\ud800-\udfff]")


def plain_messages(messages: Any) -> list[Message]:
    """With each content as one string, each call's arguments as an object, and no null field."""
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise invalid(
            'messages must be a list of objects, such as {"role": "user", "content": "Hi"}.'
        )
    return [_plain(message, f"messages[{number}]") for number, message in enumerate(messages)]


def function_of(tool: Any) -> dict[str, Any]:
    """Its name and parameters. Empty if it is no tool."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def schemas_of(tools: Any) -> dict[str, Any]:
    """Of each tool's parameters, by its name."""
    functions = map(function_of, tools if isinstance(tools, list) else ())
    return {function["name"]: function.get("parameters") for function in functions if function}


def plain_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _arguments_in(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError
    if _HALF_PAIR.search(text := json.dumps(arguments, ensure_ascii=False)):
        arguments = json.loads(_HALF_PAIR.sub("\ufffd", text))
    named = {"id": call["id"]} if "id" in call else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments_in(text: str) -> dict[str, Any]:
    with suppress(TartletError):
        if isinstance(arguments := parse_json(text, "arguments"), dict):
            return arguments
    return {UNREADABLE: text}


def _plain(given: Message, place: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if isinstance(parts := message.setdefault("content", ""), list):
        message["content"] = "\n".join(_text_of(part, place) for part in parts)
    if message["role"] == "tool" and isinstance(message["content"], str):
        message["content"] = _HALF_PAIR.sub("\ufffd", message["content"])
    if isinstance(message.get("refusal"), str) and not message["content"]:
        message["content"] = message.pop("refusal")
    if calls := message.pop("tool_calls", None):
        try:
            message["tool_calls"] = [plain_call(call) for call in calls]
        except (TypeError, LookupError, AttributeError):
            raise invalid(
                f'{place}.tool_calls must be a list of {{"function": {{"name", "arguments"}}}}, '
                "whose arguments are a JSON object or a text."
            ) from None
    return message


def _text_of(part: Any, place: str) -> str:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise invalid(f"{place}.content has a part that is not text. Models take only text.")
