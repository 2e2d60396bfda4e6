"""What the bodies of requests share. What is neither honoured nor harmless is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from tartlet.daemon.api.http import BadParameter
from tartlet.errors import invalid, suggestion

SAMPLER_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "min_tokens",
}
Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
Stops = Annotated[list[Stop], Field(max_length=256), WithJsonSchema({"anyOf": [_TEXT, _TEXTS]})]


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients send null for what they leave out."""
    return {name: value for name, value in fields.items() if value is not None}


def _describe_what_is_dropped(schema: dict[str, Any], body: "type[Part]") -> None:
    fields = schema["properties"]
    null = {"type": "null"}
    for name in fields.keys() - set(schema.get("required", ())):
        about = {
            key: fields[name].pop(key) for key in ("description", "default") if key in fields[name]
        }
        options = fields[name].get("anyOf", [fields[name]])
        fields[name] = about | {"anyOf": options if null in options else [*options, null]}
    fields |= {name: {"description": "Ignored."} for name in sorted(body.harmless)}
    schema["additionalProperties"] = null


class Part(BaseModel):
    """A JSON object of a request."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        json_schema_extra=_describe_what_is_dropped,
    )
    harmless: ClassVar[set[str]] = set()  # These can't change a result.
    advice: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_the_harmless(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {k: v for k, v in without_nulls(body).items() if k not in cls.harmless}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if (name := next((name for name in body if name not in known), None)) is not None:
            hint = cls.advice.get(name) or suggestion(name, known)
            raise BadParameter(name, f"the parameter {name!r} is not supported.{hint}")
        return body


class Body(Part):
    harmless: ClassVar[set[str]] = {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
    advice: ClassVar[dict[str, str]] = {
        "functions": " Use tools.",
        "function_call": " Use tool_choice.",
    }

    model: str


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Sampling(Body):
    """Each default changes nothing, so a field at its default need not be honoured."""

    stream: bool = False
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 32, description="0 and -1 keep all tokens.")
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, gt=0)
    logit_bias: dict[str, float] = {}
    min_tokens: Count = 0
    stop_token_ids: list[Count] = []
    ignore_eos: bool = False

    @field_validator("top_k", mode="before")
    @classmethod
    def _top_k_off(cls, value: Any) -> Any:
        return 0 if value == -1 else value

    @field_validator("logit_bias")
    @classmethod
    def _check_bias(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in bias):
            raise BadParameter("logit_bias", "the keys of logit_bias must be token ids.")
        return bias


class Generating(Sampling):
    n: int = Field(1, ge=1, le=128)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    stop: Stops = Field([], description="Strings, or one.")
    response_format: dict[str, Any] = {"type": "text"}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return ([value] if value else []) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _only_the_likeliest(self) -> Self:
        if self.top_p == 0:
            self.top_p = 1
            self.temperature = 0
        return self

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """A model's own, for the fields that the request leaves out."""
        if not (missing := {k: v for k, v in defaults.items() if k not in self.model_fields_set}):
            return self
        numbers = {k: int(v) if v.is_integer() else v for k, v in missing.items()}
        try:
            checked = Generating.model_validate({"model": self.model} | numbers)
        except ValidationError as error:
            first = error.errors()[0]
            raise invalid(
                f"the model's own {first['loc'][0]} is no use: {first['msg']}. Give one in the "
                "request, or leave out --generation-defaults."
            ) from None
        given = checked.model_fields_set - self.model_fields_set
        return self.model_copy(update=checked.model_dump(include=given))

    def is_all_grammar(self) -> bool:
        """A stop would then cut short what the grammar needs."""
        return self.answer_schema() is not None

    def seeds(self) -> list[int | None]:
        """One for each choice, or they would all be the same."""
        return [None if self.seed is None else (self.seed + n) % (1 << 64) for n in range(self.n)]

    def arguments(self) -> dict[str, Any]:
        """Those that both of the library's inferlets take."""
        sampler = self.model_dump(include=SAMPLER_FIELDS)
        # Even a penalty of 0 would take the sampler off its fast path.
        sampler = {k: v for k, v in sampler.items() if v != Generating.model_fields[k].default}
        stops = {"stop": [*self.stop, *self.stop_token_ids], "ignore_eos": self.ignore_eos}
        return {
            "samplers": [sampler | {"seed": seed} for seed in self.seeds()],
            "options": {"max_tokens": self.max_tokens} | ({} if self.is_all_grammar() else stops),
            "bias": [[int(token), bias] for token, bias in self.logit_bias.items()],
            "schema": self.answer_schema(),
            "stream": self.stream,
        }

    def answer_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                is_strict = bool(self.response_format["json_schema"].get("strict"))
                return schema | {"x-strict": is_strict}
        raise BadParameter(
            "response_format",
            'response_format must be {"type": "text"}, {"type": "json_object"} or '
            '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.',
        )
