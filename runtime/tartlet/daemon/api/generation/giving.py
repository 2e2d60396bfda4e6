"""Gives any API's answer, whole or as a stream. Its runs end when its client goes."""

import json
from collections.abc import AsyncIterator
from typing import Protocol, TypeVar

from fastapi import Request, Response

from tartlet.daemon.api import http
from tartlet.daemon.api.generation.runs import Runs
from tartlet.daemon.api.responses import Json
from tartlet.errors import TartletError, passes_by_itself

T = TypeVar("T")
_STATUS = {
    "invalid-argument": 400,
    "bad-arguments": 400,
    "context-full": 400,
    "out-of-memory": 400,
    "limit-exceeded": 400,
    "denied": 403,
    "not-found": 404,
    "no-model": 404,
    "busy": 503,
    "internal": 503,
    "backend-lost": 503,
    "timeout": 504,
}


class Writer(Protocol[T]):
    async def whole(self, pieces: list[T]) -> Json: ...

    def events(self, pieces: list[T]) -> str: ...

    async def last_events(self) -> str: ...

    def error_events(self, error: TartletError) -> str: ...


async def give(
    request: Request, runs: Runs, batches: AsyncIterator[list[T]], writer: Writer[T], stream: bool
) -> Response:
    async def whole() -> Json:
        return await writer.whole([piece async for pieces in batches for piece in pieces])

    async def events(first: list[T]) -> AsyncIterator[str]:
        try:
            yield writer.events(first)
            async for pieces in batches:
                yield writer.events(pieces)
            last = await writer.last_events()
        except TartletError as error:
            last = writer.error_events(error)
        yield last

    try:
        if not stream:
            return http.answer(await http.while_connected(request, whole()))
        # Until the first piece, a failure can still have its own status.
        first = await http.while_connected(request, anext(batches))
    except BaseException:
        runs.stop()
        raise
    return http.EventStream(events(first), runs.stop, writer.error_events)


async def tokenize(request: Request, runs: Runs, arguments: Json) -> Json:
    try:
        return await http.while_connected(request, runs.tokenize(**arguments))
    finally:
        runs.stop()


def typed_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def status_of(error: TartletError) -> int:
    return 429 if passes_by_itself(error) else _STATUS.get(error.kind, 500)


def refusal_with(body: Json, status: int) -> Response:
    response = http.answer(body, status)
    if status == 500:  # The inferlet raised, or was killed. The APIs' clients would run it again.
        response.headers["x-should-retry"] = "false"
    return response
