"""The routes that start, follow and end runs."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from tartlet.daemon.api import http, responses
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.http import answer
from tartlet.daemon.core import Daemon, Order
from tartlet.daemon.runs.records import Record
from tartlet.errors import TartletError, invalid
from tartlet.files import parse_json

DETACHED: responses.Responses = {202: {"model": responses.Started, "description": "Detached."}}


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    inferlet: str = Field(description="A name, or NAME@DIGEST for an exact version.")
    args: dict[str, Any] = {}
    stream: bool = Field(False, description="Answer with server-sent events.")
    model: str | None = Field(None, description="The run's default model.")
    priority: int = Field(128, ge=0, le=255)
    timeout: float | None = Field(None, gt=0, le=1e9, description="Seconds.")
    detach: bool = Field(False, description="Let the run outlive this connection.")
    trace: bool | Literal["tokens"] = Field(
        False, description="Also report what its sequences do; with `tokens`, in more detail."
    )


def run_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter()

    find = daemon.records.get

    def hang_up(record: Record) -> None:
        if not record.detached:
            record.stop("cancelled", "the client went away.")

    @router.post("/v1/runs", response_model=responses.Ending, responses=responses.EVENTS | DETACHED)
    async def run(who: Who, body: RunRequest, request: Request) -> Response:
        """Runs an inferlet. Unless it is detached, the run ends if this connection closes."""
        try:
            args = json.dumps(body.args, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise invalid(f"args is not valid JSON: {error}.") from None
        order = Order(args, body.model, body.priority, body.timeout)
        record = await daemon.launch(who, body.inferlet, order, body.trace)
        if body.detach:
            record.detach()
        if body.stream:
            return _events(record, 0, follow=True, on_end=lambda: hang_up(record))
        if body.detach:
            return answer({"id": record.id}, 202)
        try:
            await http.while_connected(request, record.ended.wait())
        finally:
            hang_up(record)
        return _with_ending({"id": record.id}, record)

    @router.get("/v1/runs", response_model=responses.Runs)
    async def list_runs(who: Who, all: bool = False) -> Response:
        """The running runs; with `all`, also those that ended lately."""
        known = daemon.records.of(who.tenant)
        runs = sorted((r for r in known if all or not r.ended_at), key=lambda r: r.started_at)
        return answer({"runs": [record.summary() for record in runs]})

    @router.get("/v1/runs/{id}", response_model=responses.Run)
    async def describe_run(who: Who, id: str) -> Response:
        """A run's state. Once it has ended, also its usage, and its result or error."""
        record = find(who.tenant, id)
        return _with_ending(record.summary(), record)

    @router.post("/v1/runs/{id}/detach", status_code=204)
    async def detach(who: Who, id: str) -> None:
        """Lets a run outlive the connection that started it."""
        daemon.records.detach(find(who.tenant, id))

    @router.delete("/v1/runs/{id}", status_code=204)
    async def kill(who: Who, id: str) -> None:
        """Ends a run. Answers once its pages are back."""
        record = find(who.tenant, id)
        record.stop("cancelled", "the run was killed.")
        await record.ended.wait()

    @router.get("/v1/runs/{id}/events", response_class=Response, responses=responses.EVENTS)
    async def events(
        who: Who,
        id: str,
        cursor: Annotated[int, Query(ge=0, description="How many events to skip.")] = 0,
        follow: bool = True,
        last_event_id: Annotated[int | None, Header(ge=0)] = None,
    ) -> Response:
        """Server-sent events. Each one's id is the cursor from which to go on after it."""
        record = find(who.tenant, id)
        cursor = last_event_id or cursor
        if cursor > len(record.events):
            raise invalid(f"the cursor is {cursor:,}, but the run is at {len(record.events):,}.")
        return _events(record, cursor, follow)

    @router.post(
        "/v1/runs/{id}/input", status_code=204, openapi_extra=http.raw_body("application/json", {})
    )
    async def send(who: Who, id: str, request: Request) -> None:
        """The body, any JSON value but null, is the guest's next message."""
        record = find(who.tenant, id)
        if (message := parse_json(await request.body(), "the message")) is None:
            raise invalid("a message can't be null, which tells a guest that input has ended.")
        record.deliver(json.dumps(message))

    @router.delete("/v1/runs/{id}/input", status_code=204)
    async def close_input(who: Who, id: str) -> None:
        """Tells the guest that no more messages will come."""
        find(who.tenant, id).deliver(None)

    return router


def _with_ending(fields: dict[str, Any], record: Record) -> Response:
    """The last two events are JSON already, and a result may be large."""
    last = record.events[-2:] if record.ended_at else []
    ending = (part for type, value in last for part in (f', "{type}": ', value))
    text = "".join([json.dumps(fields)[:-1], *ending, "}"])
    return Response(text, media_type="application/json")


def _events(
    record: Record, cursor: int, follow: bool, on_end: Callable[[], object] | None = None
) -> Response:
    """Only the client that has started the run gives `on_end`."""

    async def chunks() -> AsyncIterator[str]:
        async for first, batch in record.read(cursor, follow, paces=bool(on_end)):
            yield "".join(
                f'id: {number}\ndata: {{"type": "{type}", "value": {value}}}\n\n'
                for number, (type, value) in enumerate(batch, first + 1)
            )

    return http.EventStream(chunks(), on_end or (lambda: None), error_event)


def error_event(error: TartletError) -> str:
    return f"data: {json.dumps({'type': 'error', 'value': error.to_json()})}\n\n"
