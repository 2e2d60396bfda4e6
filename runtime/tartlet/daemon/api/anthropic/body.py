"""The bodies of the routes, and their translation to the inner request."""

from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from tartlet.daemon.api.generation.bodies import Count, Part, Stop, without_nulls
from tartlet.daemon.api.generation.chat import MAX_MESSAGES, ChatBody, Conversing, Effort, omitted
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.api.responses import Json

BILLING_HEADER = "x-anthropic-billing-header:"  # A system block of Claude Code.
UNLIMITED = (1 << 32) - 1
Blocks = str | list[dict[str, Any]]


class Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Format(Part):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: Format | None = None


class CountBody(Conversing):
    harmless: ClassVar[set[str]] = {
        "cache_control",
        "diagnostics",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
    }
    advice: ClassVar[dict[str, str]] = {
        "output_format": " Use output_config.format.",
        "thread": " Send the whole conversation.",
        "stop": " Use stop_sequences.",
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks = ""
    max_tokens: Count | None = None
    stop_sequences: list[Stop] = Field([], max_length=256)
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    context_management: dict[str, Any] = Field({}, description="Only edits that keep all.")

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_nulls(cls, turns: Any) -> Any:
        if not isinstance(turns, list) or len(turns) > MAX_MESSAGES:
            return turns
        return [without_nulls(turn) if isinstance(turn, dict) else turn for turn in turns]

    @field_validator("context_management")
    @classmethod
    def _check_edits(cls, management: Json) -> Json:
        edits = management.get("edits") or []
        if not isinstance(edits, list) or not all(map(_keeps_all, edits)):
            message = "context_management can't edit a conversation here. Shorten it yourself."
            raise BadParameter("context_management", message)
        return management

    def chat(self) -> ChatBody:
        told = [b for b in _blocks(self.system) if not is_billing_header(b.get("text"))]
        system = _text(told, "system")
        messages = [{"role": "system", "content": system}] if system else []
        numbered = enumerate(self.messages)
        for role, turns in groupby(numbered, key=lambda pair: pair[1]["role"]):
            blocks = [(f"messages[{n}]", b) for n, turn in turns for b in _blocks(turn["content"])]
            messages += [_answer(blocks)] if role == "assistant" else _said(role, blocks)
        is_prefilled = messages[-1]["role"] == "assistant" and not self._ends_with_calls(messages)
        if is_prefilled and messages[-1] == {"role": "assistant", "content": ""}:
            is_prefilled = False
            messages.pop()
        form = self.output_config.format
        schema = form and {"schema": form.schema_, "strict": True}
        return self._chat(
            messages=messages,
            continue_final_message=is_prefilled or None,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=[_tool(tool, number) for number, tool in enumerate(self.tools)] or None,
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema and {"type": "json_schema", "json_schema": schema},
            reasoning_effort=self.output_config.effort,
            thinking_token_budget=self._budget(),
        )

    def _ends_with_calls(self, messages: list[Json]) -> bool:
        """Such a conversation can be counted, though not answered."""
        return self.max_tokens is None and "tool_calls" in messages[-1]

    def _budget(self) -> int:
        if self.thinking.type == "disabled":
            return 0
        return UNLIMITED if self.thinking.budget_tokens is None else self.thinking.budget_tokens

    def _tool_choice(self) -> Any:
        named = {"type": "function", "function": {"name": self.tool_choice.name}}
        choices = {"auto": None, "any": "required", "none": "none", "tool": named}
        return choices[self.tool_choice.type]


class MessageBody(CountBody):
    max_tokens: Count

    def demanded(self) -> list[str]:
        """The fields of the inner request that are set whatever the user wants."""
        is_asked_for = self.thinking.type == "enabled"
        return ["max_tokens"] if is_asked_for else ["max_tokens", "thinking_token_budget"]


def is_billing_header(text: Any) -> bool:
    """It differs in each request, and so would keep every prompt out of the prefix cache."""
    return isinstance(text, str) and text.startswith(BILLING_HEADER) and "\n" not in text.strip()


def _keeps_all(edit: Any) -> bool:
    return isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"})


def _blocks(content: Blocks) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _answer(blocks: list[tuple[str, Json]]) -> Json:
    texts = []
    thoughts = []
    calls = []
    for place, block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass  # Only the one who encrypted it could read it.
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": id, "function": {"name": name, "arguments": arguments}})
            case _:
                texts.append(_text([block], place))
    parts = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    message = {"role": "assistant", "content": "\n".join(texts)}
    return message | {key: value for key, value in parts.items() if value}


def _said(role: str, blocks: list[tuple[str, Json]]) -> list[Json]:
    """Each tool's result is a message of its own."""
    results = []
    texts = []
    for place, block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                lead = "Error: " if block.get("is_error") else ""
                text = lead + _text(block.get("content") or "", place, is_result=True)
                results.append({"role": "tool", "tool_call_id": id, "content": text})
            case _:
                texts.append(_text([block], place))
    said = [{"role": role, "content": "\n".join(texts)}] if texts or not results else []
    return results + said


def _text(content: Any, place: str, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                about = (block.get(key) for key in ("title", "context"))
                texts += [*(each for each in about if isinstance(each, str)), text]
            case {"type": "document", "source": {"type": "content", "content": inner}}:
                texts.append(_text(inner, place, is_result))
            case {
                "type": "search_result",
                "source": str(source),
                "title": str(title),
                "content": inner,
            }:
                texts += [title, source, _text(inner, place, is_result)]
            case {"type": str(other)} if is_result and not _holds_text(block):
                texts.append(omitted(other))
            case _:
                kind = block.get("type") if isinstance(block, dict) else None
                raise BadParameter(
                    place.partition("[")[0],
                    f"{place} has a block of the type {kind!r:.40} that can't be used there. "
                    "Models take only text, thinking, tool_use and tool_result, each complete.",
                )
    return "\n".join(texts)


def _holds_text(block: Json) -> bool:
    return "text" in block or block["type"] in ("text", "search_result")


def _tool(tool: Json, number: int) -> Json:
    is_own = tool.get("type") in (None, "custom") and isinstance(tool.get("name"), str)
    if not is_own or not isinstance(tool.get("input_schema"), dict):
        shape = '{"name": ..., "input_schema": {...}}'
        raise BadParameter(
            "tools", f"tools[{number}] must be {shape}. There are no built-in tools."
        )
    fields = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool["input_schema"],
        "examples": tool.get("input_examples"),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": without_nulls(fields)}
