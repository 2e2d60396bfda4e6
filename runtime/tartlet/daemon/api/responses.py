"""What the routes answer, for the OpenAPI spec. The routes write their JSON themselves."""

from typing import Any, Literal

from pydantic import BaseModel, Field

Json = dict[str, Any]
Responses = dict[int | str, Json]
EVENTS: Responses = {200: {"content": {"text/event-stream": {"schema": {}}}}}
# FastAPI lists a 422 for each route with parameters, but some routes refuse them with 400.
NO_422: Json = {"responses": {"422": None}}
_REFUSALS = {
    400: "A bad argument.",
    401: "The API key is missing or unknown.",
    403: "Not allowed, as from another site's page.",
    404: "There is no such thing.",
    409: "The run takes no more input.",
    413: "Too large, or past a quota.",
    422: "The inferlet fails to load, or the file is damaged.",
    429: "Too much at once. Try again.",
    500: "The inferlet raised or was killed, or the daemon failed.",
    503: "A backend, a worker or the disk is not available, or the daemon is stopping.",
    504: "The run took too long.",
}
_RETRY = {"description": "Seconds.", "required": True, "schema": {"type": "integer"}}


def refusals(model: type[BaseModel], *statuses: int) -> Responses:
    responses: Responses = {}
    for status in statuses:
        responses[status] = {"model": model, "description": _REFUSALS[status]}
        if status in (429, 503):
            responses[status]["headers"] = {"Retry-After": _RETRY}
    return responses


def _absent() -> Any:
    """For a field that may be left out, but is never null in its place."""
    return Field(default_factory=lambda: None)


class Failure(BaseModel):
    kind: str
    message: str
    traceback: str = _absent()


class Refusal(BaseModel):
    error: Failure


REFUSALS = refusals(Refusal, 400, 401, 403, 404, 409, 413, 422, 429, 500, 503)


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
    parameters: Json


class Inferlets(BaseModel):
    inferlets: list[Inferlet]


class Source(BaseModel):
    files: dict[str, str]


class Snapshots(BaseModel):
    snapshots: list[Json]


class Adapter(BaseModel):
    name: str
    digest: str
    ref: str
    bytes: int
    models: list[str]
    uploaded_at: float


class Adapters(BaseModel):
    adapters: list[Json]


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
