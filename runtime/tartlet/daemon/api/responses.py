"""What the routes answer, for the OpenAPI spec. The routes write their JSON themselves."""

from typing import Any, Literal

from pydantic import BaseModel, Field

Json = dict[str, Any]
Responses = dict[int | str, Json]
EVENTS: Responses = {200: {"content": {"text/event-stream": {"schema": {}}}}}


def _absent() -> Any:
    """For a field that may be left out, but is never null in its place."""
    return Field(default_factory=lambda: None)


class Failure(BaseModel):
    kind: str
    message: str
    traceback: str = _absent()


class Usage(BaseModel):
    computed_tokens: int
    cached_tokens: int
    generated_tokens: int


class Started(BaseModel):
    id: str


class Ending(Started):
    """A run that has ended has its usage, and a result or an error."""

    usage: Usage = _absent()
    result: Any = _absent()
    error: Failure = _absent()


class Run(Ending):
    inferlet: str
    parent: str | None
    state: Literal["running", "done", "failed"]
    detached: bool
    started_at: float
    ended_at: float | None


class Runs(BaseModel):
    runs: list[Run]


class Inferlet(BaseModel):
    name: str
    digest: str
    ref: str
    origin: str
    summary: str
    description: str
    parameters: Json


class Inferlets(BaseModel):
    inferlets: list[Inferlet]


class Source(BaseModel):
    files: dict[str, str]
    bundle: bool


class Snapshot(BaseModel):
    name: str
    bytes: int
    saved_at: float
    model: str = _absent()
    tokens: int = _absent()
    error: Failure = _absent()


class Snapshots(BaseModel):
    snapshots: list[Snapshot]


class Adapter(BaseModel):
    name: str
    digest: str
    ref: str
    bytes: int
    models: list[str]
    uploaded_at: float


class DamagedAdapter(BaseModel):
    name: str
    error: Failure


class Adapters(BaseModel):
    adapters: list[Adapter | DamagedAdapter]


class Weights(BaseModel):
    model: str
    weights_version: int


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


class Status(BaseModel):
    version: str
    tenant: str
    draining: bool
    models: list[Json]
    workers: list[Json]
