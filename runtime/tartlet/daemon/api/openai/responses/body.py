"""The body of /v1/responses, and its translation to the inner request."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, field_validator

from tartlet.daemon.api.generation.bodies import Body, Count, Part, StreamOptions, without_nulls
from tartlet.daemon.api.generation.chat import (
    MAX_MESSAGES,
    ChatBody,
    Conversing,
    Effort,
    Verbosity,
    omitted,
)
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.api.responses import Json

LOGPROBS = "message.output_text.logprobs"
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class _Offered(NamedTuple):
    functions: list[Json]  # In chat's form, by their full names.
    called: dict[str, Json]  # For each of those, the fields that name it in a call.


class Reasoning(Part):
    # Reasoning is given whole, so there is no summary.
    harmless: ClassVar[set[str]] = {"summary", "generate_summary"}

    effort: Effort | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class Text(Part):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Verbosity | None = None


class ResponseBody(Conversing):
    harmless: ClassVar[set[str]] = Body.harmless - {"metadata", "store"} | {
        "client_metadata",
        "max_tool_calls",  # It counts only those of built-in tools.
    }
    advice: ClassVar[dict[str, str]] = {
        "conversation": " Use previous_response_id.",
        "max_tokens": " Use max_output_tokens.",
        "stop": " Only chat takes it.",
        "messages": " Use input.",
        "response_format": " Use text.format.",
    }

    input: str | Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field({}, max_length=16)
    max_output_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Any = Field("auto", description="auto, none, required, a function, or several.")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=100)
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["auto", "disabled"] = Field("disabled", description="Nothing is ever cut.")
    background: Literal[False] = False

    @field_validator("input", mode="before")
    @classmethod
    def _check_input(cls, given: Any) -> Any:
        is_items = isinstance(given, list) and all(isinstance(item, dict) for item in given)
        if isinstance(given, str) or (is_items and len(given) <= MAX_MESSAGES):
            return given
        message = f"input must be a text, or a list of up to {MAX_MESSAGES:,} objects."
        raise BadParameter("input", message)

    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return list(map(without_nulls, self.input))

    def chat(self, items: list[Json]) -> ChatBody:
        """`items` are the whole conversation's, with no reference left."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + _messages(items)):
            raise BadParameter("input", "input is missing, or has no message.")
        has_logprobs = LOGPROBS in self.include or self.top_logprobs > 0
        return self._chat(
            messages=messages,
            max_tokens=self.max_output_tokens,
            tools=self._offered.functions or None,
            tool_choice=None if self.tool_choice == "auto" else _tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(self.text.format),
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
            logprobs=has_logprobs,
            top_logprobs=self.top_logprobs,
        )

    @cached_property
    def _offered(self) -> _Offered:
        functions = []
        known: dict[str, Json] = {}
        for number, tool in enumerate(self.tools):
            for member, namespace in _members(tool):
                functions.append(_function(member, number, namespace))
                fields = {"namespace": namespace["name"]} if namespace else {}
                fields["name"] = member["name"]
                if known.setdefault(name := _full_name(fields), fields) != fields:
                    raise BadParameter("tools", f"two tools are named {name!r:.80}. Rename one.")
        return _Offered(functions, known)

    def called(self, name: str) -> Json:
        """The fields that name a tool in a call, for the name that the model knows it by."""
        return self._offered.called.get(name, {"name": name})

    def echo(self, defaults: dict[str, float]) -> Json:
        """The fields that a response repeats. `defaults` are the model's own."""
        same = {"model", "instructions", "previous_response_id", "store", "metadata", "tools"}
        same |= {"max_output_tokens", "tool_choice", "parallel_tool_calls", "temperature", "top_p"}
        same |= {"text", "top_logprobs", "truncation", "background"}
        reasoning = {"effort": self.reasoning.effort, "summary": None}
        used = {name: defaults[name] for name in defaults.keys() & same - self.model_fields_set}
        return self.model_dump(include=same) | used | {"reasoning": reasoning}


def _messages(items: list[Json]) -> list[Json]:
    """The items of one answer become one message."""
    messages: list[Json] = []

    def answer(*unless_it_has: str) -> Json:
        """The assistant's last message, or a new one."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for number, item in enumerate(items):
        place = f"item {number} of the conversation"
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                answer("content")["content"] = _text(content, place)
            case {"type": "message", "role": "user" | "system" | "developer", "content": content}:
                messages.append({"role": item["role"], "content": _text(content, place)})
            case {"type": "reasoning"}:
                if text := _text(item.get("content") or item.get("summary") or "", place):
                    message = answer("reasoning_content", "content", "tool_calls")
                    message["reasoning_content"] = text
            case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str()}:
                function = {"name": _full_name(item), "arguments": item["arguments"]}
                answer().setdefault("tool_calls", []).append({"id": id, "function": function})
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                messages.append(
                    {
                        "role": "tool",
                        "tool_call_id": id,
                        "content": _text(output, place, is_result=True),
                    }
                )
            case {"type": kind}:
                raise BadParameter(
                    "input",
                    f"{place}, of the type {kind!r:.40}, must be a message with role and content, "
                    "reasoning, a function_call with call_id, name and arguments, or a "
                    "function_call_output with call_id and output.",
                )
    return messages


def _text(content: Any, place: str, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "input_image" | "input_file" as kind} if is_result:
                texts.append(omitted(kind.removeprefix("input_")))
            case _:
                message = f"{place} has a part that is not text. Models take only text."
                raise BadParameter("input", message)
    return "\n".join(texts)


def _members(tool: Json) -> list[tuple[Any, Json]]:
    """Each with its namespace, which is empty for a tool that stands alone."""
    match tool:
        case {"type": "namespace", "name": str(name), "tools": list(members)} if len(name) <= 64:
            return [(member, tool) for member in members]
    return [(tool, {})]


def _function(tool: Any, number: int, namespace: Json) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            function = {key: tool[key] for key in _FUNCTION_FIELDS if tool.get(key) is not None}
            function["name"] = _full_name(tool | {"namespace": namespace.get("name")})
            # Once is enough, and many times would let a small request grow without bound.
            if (about := namespace.get("description")) and tool is namespace["tools"][0]:
                lead = f"The tools of {namespace['name']}: {about}"
                function["description"] = f"{lead}\n\n{function.get('description', '')}".strip()
            return {"type": "function", "function": function}
    raise BadParameter(
        "tools",
        f'tools[{number}] must be {{"type": "function", "name": ..., "parameters": ...}}, or a '
        "namespace of those, with a name of up to 64 characters. There are no built-in or custom "
        "tools: turn them off in the client.",
    )


def _full_name(named: Json) -> str:
    return f"{named['namespace']}.{named['name']}" if named.get("namespace") else str(named["name"])


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function", "name": str()}:
            return {"type": "function", "function": {"name": _full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_tool_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def _response_format(form: Json) -> Json | None:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return form
        case {"type": "json_schema", "schema": dict()}:
            return {"type": "json_schema", "json_schema": form}
    raise BadParameter(
        "text",
        'text.format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "name": ..., "schema": {...}}.',
    )
