"""The bodies of /v1/completions and /v1/embeddings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from tartlet.daemon.api.generation.bodies import Body, Count, Generating
from tartlet.daemon.api.http import BadParameter

MAX_CHOICES = 2048  # Of one request, over all its prompts.
_TEXT = {"type": "string"}
_TOKENS = {"type": "array", "items": {"type": "integer"}}
Batch = Annotated[
    list[str] | list[list[int]],
    WithJsonSchema(
        {"anyOf": [_TEXT, {"type": "array", "items": {"anyOf": [_TEXT, _TOKENS]}}, _TOKENS]}
    ),
    Field(description="Texts or token ids, or one."),
]


class CompletionBody(Generating):
    prompt: Batch
    max_tokens: Count | None = 16
    logprobs: int | None = Field(None, ge=0, le=100)
    echo: bool = False
    best_of: int | None = Field(None, description="Only the value of n.")
    suffix: str = Field("", description="Only the empty one.")

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, value: Any) -> Any:
        return _batch(value, "prompt")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of not in (None, self.n):
            raise BadParameter("best_of", "best_of must equal n. For chat, see best-of-n@MODEL.")
        if self.suffix:
            raise BadParameter("suffix", "suffix is not supported. Write it into the prompt.")
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            message = f"this asks for {count:,} choices, and the limit is {MAX_CHOICES:,}."
            raise BadParameter("n", message)
        return self

    def arguments(self) -> dict[str, Any]:
        own = {"prompts": self.prompt, "top": self.logprobs, "echo": self.echo}
        return super().arguments() | own


class EmbeddingBody(Body):
    input: Batch
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's hidden size.")

    @field_validator("input", mode="before")
    @classmethod
    def _inputs(cls, value: Any) -> Any:
        return _batch(value, "input")


def _batch(value: Any, name: str) -> list[Any]:
    def is_tokens(member: Any) -> bool:
        return isinstance(member, list) and set(map(type, member)) == {int}

    if isinstance(value, str) or is_tokens(value):
        return [value]
    many = isinstance(value, list) and 0 < len(value) <= MAX_CHOICES
    if many and (set(map(type, value)) == {str} or all(map(is_tokens, value))):
        return list(value)
    raise BadParameter(
        name,
        f"{name} must be a string or a list of token ids, or 1 to {MAX_CHOICES:,} of either kind.",
    )
