"""What a generation gives."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any


@dataclass(slots=True)
class Step:
    """One token. `logprob` is the model's own; `sampled_logprob` is after sampler and hooks."""

    token: int
    text: str
    logprob: float
    sampled_logprob: float
    top: list[tuple[int, float]] = field(default_factory=list)
    entropy: float | None = None
    records: dict[str, Any] = field(default_factory=dict)  # Of hooks, at the token before it.
    weights_version: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class ToolCall:
    """The model may name a tool that doesn't exist, unless a `tool_grammar` holds it."""

    name: str
    arguments: dict[str, Any]


@dataclass
class Reply:
    """What a generation appended. `tokens` includes what ended it; `text` stops before that."""

    text: str
    tokens: list[int]
    logprob: float
    finish_reason: str
    stopped_by: str | int | None
    cached_tokens: int
    _columns: list[list[Any]] = field(repr=False)
    _versions: InitVar[list[int]]
    _splitter: InitVar[Callable[[str], dict[str, Any]]]

    def __post_init__(
        self, _versions: list[int], _splitter: Callable[[str], dict[str, Any]]
    ) -> None:
        self._weights_versions = _versions
        self._split = _splitter

    @cached_property
    def steps(self) -> list[Step]:
        steps = list(map(Step, *self._columns))
        for step, version in zip(steps, self._weights_versions, strict=False):
            step.weights_version = version
        return steps

    @property
    def weights_version(self) -> int:
        """That of its last token."""
        return self._weights_versions[-1]

    @property
    def reasoning(self) -> str:
        """What the text has between <think> and </think>, or the model's own marks."""
        return str(self._parts["reasoning"])

    @property
    def content(self) -> str:
        """The text without its reasoning and its tool calls."""
        return str(self._parts["content"])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """A call that is cut short or isn't valid JSON stays in `content`."""
        return [ToolCall(call["name"], call["arguments"]) for call in self._parts["tool_calls"]]

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return self._split(self.text)
