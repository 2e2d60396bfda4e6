"""What OpenAI's routes answer, for the OpenAPI spec."""

from pydantic import BaseModel

from tartlet.daemon.api.responses import Json


class Model(BaseModel):
    id: str
    object: str
    created: int
    owned_by: str


class Models(BaseModel):
    object: str
    data: list[Model]


class Choices(BaseModel):
    id: str
    object: str
    created: int
    model: str
    choices: list[Json]
    usage: Json


class Embeddings(BaseModel):
    object: str
    model: str
    data: list[Json]
    usage: Json


class ModelResponse(BaseModel):
    id: str
    object: str
    created_at: int
    model: str
    status: str
    output: list[Json]
    usage: Json


class Deleted(BaseModel):
    id: str
    object: str
    deleted: bool


class Items(BaseModel):
    object: str
    data: list[Json]
    has_more: bool


class InputTokens(BaseModel):
    object: str
    input_tokens: int


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str
