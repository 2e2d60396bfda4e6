"""The inner request: a conversation to answer. It is also the body of /v1/chat/completions."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from tartlet.daemon.api.generation.bodies import Count, Generating, Sampling
from tartlet.daemon.api.http import BadParameter
from tartlet.errors import TartletError
from tartlet.text.calls.forms import REASONINGS
from tartlet.text.messages import plain_messages

MAX_MESSAGES = 16_384  # Of /v1/messages, and the items of /v1/responses.
ROLES = ("system", "user", "assistant", "tool")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
# The three that templates know.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


class Conversing(Sampling):
    """What every API for conversations takes, besides its own fields."""

    chat_template_kwargs: dict[str, Any] = {}
    inferlet_args: dict[str, Any] = Field({}, description="For the model TECHNIQUE@MODEL.")

    def _chat(self, **fields: Any) -> "ChatBody":
        """A field that is None is left out."""
        shared = {name: getattr(self, name) for name in self.model_fields_set & _SHARED}
        return chat_body(shared | {"stream_options": {"include_usage": True}} | fields)


_SHARED = Conversing.model_fields.keys()


class ChatBody(Generating, Conversing):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=100)
    tools: list[dict[str, Any]] = []
    tool_choice: Any = Field(
        "auto", description="auto, none, required, a named function, or allowed_tools."
    )
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = ["text"]
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    thinking_token_budget: Count | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, given: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            messages = plain_messages(given)
        except TartletError as error:
            raise BadParameter("messages", error.message) from None
        for number, message in enumerate(messages):
            if message["role"] not in ROLES:
                cause = f"role must be developer, {', '.join(ROLES[:-1])} or {ROLES[-1]}."
            elif not isinstance(message["content"], str):
                cause = "content must be a string, or a list of parts."
            elif message["role"] != "assistant" and given[number].get("content") is None:
                cause = "content is missing."
            else:
                if isinstance(reasoning := message.get("reasoning"), str):
                    message.setdefault("reasoning_content", reasoning)
                continue
            raise BadParameter("messages", f"messages[{number}].{cause}")
        return messages

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for number, tool in enumerate(tools):
            if _function_name(tool) is None:
                shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise BadParameter("tools", f"tools[{number}] must be {shape}.")
        return tools

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "top_logprobs needs logprobs to be true.")
        if ours := self.chat_template_kwargs.keys() & _OUR_VARIABLES:
            raise BadParameter(
                "chat_template_kwargs", f"chat_template_kwargs can't set {min(ours)}."
            )
        if self.tool_choice == "none":
            self.tools = []
            self.tool_choice = "auto"
        self.callable_tools()
        if self.continue_final_message:
            self._check_continuation()
        return self

    def _check_continuation(self) -> None:
        if "tool_calls" in self.messages[-1]:
            cause = "a message with tool calls can't be continued. Add their results."
        elif self.is_all_grammar():
            cause = "an answer that is begun can't be held to a schema or a call. Leave one out."
        elif "add_generation_prompt" in self.model_fields_set and self.add_generation_prompt:
            cause = "continue_final_message needs add_generation_prompt to be false."
        else:
            return
        raise BadParameter("continue_final_message", cause)

    def callable_tools(self) -> tuple[list[dict[str, Any]], bool]:
        """Those that the model may call, and whether it must."""
        match self.tool_choice:
            case "auto":
                return self.tools, False
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(chosen)},
            }:
                required = mode == "required"
            case choice:
                chosen = self.tools if choice == "required" else [choice]
                required = True
        names = set(map(_function_name, chosen))
        if not names <= set(map(_function_name, self.tools)) or (required and not names):
            raise BadParameter(
                "tool_choice",
                "tool_choice must be auto or none, or, with tools, required (any, for messages) "
                "or the name of one of them, in this API's form.",
            )
        return [tool for tool in self.tools if _function_name(tool) in names], required

    def is_all_grammar(self) -> bool:
        return self.callable_tools()[1] or super().is_all_grammar()

    def holds_calls(self) -> bool:
        """Whether a grammar guards them."""
        tools = self.callable_tools()[0]
        is_strict = any(tool["function"].get("strict") for tool in tools)
        return bool(tools) and (self.is_all_grammar() or is_strict or len(tools) < len(self.tools))

    def template(self) -> dict[str, Any]:
        variables: dict[str, Any] = {"verbosity": self.verbosity} if self.verbosity else {}
        if self.reasoning_effort or self.thinking_token_budget is not None:
            variables["enable_thinking"] = variables["thinking"] = self._budget() != 0
        if effort := self.reasoning_effort:
            variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
        variables |= self.chat_template_kwargs | ({"tools": self.tools} if self.tools else {})
        if self.continue_final_message:
            return variables | {"add_generation_prompt": False, "continue_final_message": True}
        return variables | {"add_generation_prompt": self.add_generation_prompt}

    def to_count(self) -> dict[str, Any]:
        """The arguments with which the library's tokenizer counts the prompt."""
        return {"conversation": self.messages, "template": self.template(), "only_count": True}

    def arguments(self) -> dict[str, Any]:
        shared = super().arguments()
        tools, required = self.callable_tools()
        functions = [tool["function"] for tool in tools]
        calls = {
            "tools": [
                function | {"strict": bool(function.get("strict"))} for function in functions
            ],
            "required": required,
            "parallel": self.parallel_tool_calls and not _function_name(self.tool_choice),
        }
        if is_held := self.holds_calls():
            shared["options"].pop("ignore_eos", None)  # An end token also ends the grammar.
        return shared | {
            "conversation": self.messages,
            "template": self.template(),
            "calls": calls if is_held else None,
            "top": self.top_logprobs if self.logprobs else None,
            "reasonings": REASONINGS,
            "budget": self._budget(),
        }

    def _budget(self) -> int | None:
        return 0 if self.reasoning_effort == "none" else self.thinking_token_budget


def omitted(kind: str) -> str:
    """For a part of a tool's result. It stays in the history, so a refusal would be for good."""
    return f"[{kind[:40]} omitted: this model reads only text]"


def chat_body(fields: dict[str, Any]) -> ChatBody:
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadParameter(name := str(first["loc"][0]), f"{name}: {first['msg']}.") from None


def _function_name(value: Any) -> str | None:
    match value:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None
