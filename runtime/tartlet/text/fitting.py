"""Makes up for what a chat template leaves out of a conversation, or demands of it."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tartlet.text.calls.forms import CHANNELS, GPT_OSS, SHORT_ID
from tartlet.text.calls.habits import Habits, with_arguments_as_text
from tartlet.text.messages import Message, function_of, plain_call, schemas_of
from tartlet.text.replies import split_reply

_EXAMPLE = {
    "id": "a1b2c3d4e",
    "function": {"name": "its name", "arguments": {"a parameter": "its value"}},
}


def fit_tools(tools: Any, habits: Habits) -> Any:
    if not isinstance(tools, list) or not all(map(function_of, tools)):
        return tools
    is_bare = any({"description", "parameters"} - function_of(tool).keys() for tool in tools)
    if not is_bare or habits.takes_bare_tools:
        return tools
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [{"type": "function", "function": usual | function_of(tool)} for tool in tools]


def fit_messages(messages: list[Message], tools: Any, habits: Habits) -> list[Message]:
    """`messages` are plain. The template is asked only about what they hold."""
    if any(m["role"] == "system" for m in messages[1:]) and not habits.shows_later_system_messages:
        messages = _with_one_system_message(messages)
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _with_calls_fitted(messages, habits)
    if any("reasoning_content" in message for message in messages) and habits.form in GPT_OSS:
        messages = list(map(_with_thinking, messages))
    if tools and isinstance(tools, list) and not habits.shows_tools:
        messages = _with_tools_described(messages, tools, habits)
    ends_with_result = bool(messages) and messages[-1]["role"] == "tool"
    has_system = bool(messages) and messages[0]["role"] == "system"
    if has_system and ends_with_result and not habits.shows_system_message_with_results:
        messages = _with_system_message_in_last_question(messages)
    return messages


def _with_system_message_in_last_question(messages: list[Message]) -> list[Message]:
    """Mistral's earlier templates put it there themselves, but only if nothing follows."""
    system, *rest = messages
    if not (questions := [n for n, message in enumerate(rest) if message["role"] == "user"]):
        return messages
    rest[questions[-1]] = _joined([system, rest[questions[-1]]]) | {"role": "user"}
    return rest


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start are joined, and later ones become the user's."""
    count = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    first = [_joined(messages[:count])] if count else []
    rest = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:])
    return first + _with_users_joined(list(rest))


def _with_users_joined(messages: list[Message]) -> list[Message]:
    """Many templates want the roles to alternate."""
    joined = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        members = list(group)
        joined += [_joined(members)] if role == "user" else members
    return joined


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(str(message["content"]) for message in messages)}


def divide_answers(messages: list[Message], tools: Any, habits: Habits) -> Iterator[Message]:
    """An inferlet's conversation has each answer as the model wrote it, in one text."""
    for message, following in zip(messages, [*messages[1:], {}], strict=False):
        text = str(message["content"])
        if message["role"] == "assistant" and "tool_calls" not in message:
            is_answered = following.get("role") == "tool"
            wants_calls = is_answered and habits.shows_calls and not _takes_text(habits)
            if wants_calls or (CHANNELS.answer in text and habits.form in GPT_OSS):
                reasoning, content, calls = split_reply("", text, schemas_of(tools))
                message = message | {"content": content}
                if reasoning:
                    message["reasoning_content"] = reasoning
                if calls:
                    message["tool_calls"] = [plain_call(call._asdict()) for call in calls]
        yield message


def _takes_text(habits: Habits) -> bool:
    return habits.takes_calls_as_written and habits.form.family != "Mistral"


def _with_calls_fitted(messages: list[Message], habits: Habits) -> list[Message]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    results = (message for message in messages if message["role"] == "tool")
    has_ids = all("id" in call for call in calls) and all(
        "tool_call_id" in each for each in results
    )
    if habits.form.family == "Mistral" or not has_ids:
        messages = _with_short_ids(messages)
    has_several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    if has_several and habits.shows_calls and not habits.shows_several_calls:
        messages = list(_with_one_call_at_a_time(messages))
    messages = [_fit_calls(m, habits) if "tool_calls" in m else m for m in messages]
    if habits.shows_results:
        return messages
    return _with_users_joined(
        [m | {"role": "user"} if m["role"] == "tool" else m for m in messages]
    )


def _fit_calls(message: Message, habits: Habits) -> Message:
    content = message["content"]
    calls = message["tool_calls"]
    if not (habits.shows_calls_beside_content if content else habits.shows_calls):
        text = "\n".join(filter(None, [str(content), habits.form.write(calls)]))
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": text}
    if habits.wants_arguments_as_text:
        calls = list(map(with_arguments_as_text, calls))
    return message | {"content": content or habits.content_of_calls, "tool_calls": calls}


def _with_one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call comes just before its result."""
    waiting: list[Message] = []
    said: Message = {}  # The rest of their message, which goes with the first of them.

    def turn(call: Message) -> Message:
        waiting.remove(call)
        message = {"role": "assistant", "content": ""} | said | {"tool_calls": [call]}
        said.clear()
        return message

    for message in messages:
        if message["role"] == "tool" and waiting:
            answered = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            yield turn(next(answered, waiting[0]))
        elif message["role"] != "tool":
            yield from map(turn, waiting.copy())
        if "tool_calls" in message:
            waiting += message["tool_calls"]
            said.update(message)
        else:
            yield message
    yield from map(turn, waiting.copy())


def _with_thinking(message: Message) -> Message:
    """gpt-oss's name for reasoning. Beside a call, its template takes that or content."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    if "tool_calls" in message and message["content"]:
        return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
    return {"thinking": reasoning} | message


def _with_tools_described(messages: list[Message], tools: list[Any], habits: Habits) -> list[Any]:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    prompt = (
        f"You can call these tools:\n{listed}\n\nTo call one, answer in this form:\n"
        f"{habits.form.write([_EXAMPLE])}\nOtherwise, answer in plain text."
    )
    if messages and messages[0]["role"] == "system":
        first = messages[0] | {"content": f"{messages[0]['content']}\n\n{prompt}"}
        return [first, *messages[1:]]
    if habits.shows_system_messages or not messages:
        return [{"role": "system", "content": prompt}, *messages]
    return [messages[0] | {"content": f"{prompt}\n\n{messages[0]['content']}"}, *messages[1:]]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Some templates want an id on each call and result, and Mistral's one of nine characters."""
    fitted = list[Message]()
    unanswered = list[str]()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": _short_id(call.get("id", (number, place)))}
                for place, call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": calls}
            unanswered = [c["id"] for c in calls[::-1]]
        elif message["role"] == "tool":
            next_id = unanswered.pop() if unanswered else number
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id", next_id))}
        fitted.append(message)
    return fitted


def _short_id(id: object) -> str:
    if isinstance(id, str) and re.fullmatch(SHORT_ID, id):
        return id
    return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]
