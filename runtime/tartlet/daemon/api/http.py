"""What all routes share: the shape of errors, and event streams."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tartlet.config import Settings
from tartlet.errors import TartletError, invalid, passes_by_itself

T = TypeVar("T")
STATUS = {
    "invalid-argument": 400,
    "denied": 403,
    "not-found": 404,
    "closed": 409,
    "limit-exceeded": 413,
    "busy": 503,
    "internal": 503,
    "backend-lost": 503,
}
GUEST_FAILED = 422
RETRY_SECONDS = 1
Refuse = Callable[[TartletError, int | None], Response]


def raw_body(media_type: str, schema: dict[str, str]) -> dict[str, Any]:
    """For the OpenAPI page of a route that reads its body itself."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


FILE_BODY = raw_body("application/octet-stream", {"type": "string", "format": "binary"})


def allow_streaming(request: Request, settings: Settings) -> bool:
    """Whether this is an upload that is never in memory whole. If so, it gets its own limit."""
    if request.method != "PUT" or "caller" not in request.scope:
        return False
    own = settings.of(request.scope["caller"].tenant)
    limits = {
        "/v1/snapshots/": (own.snapshot_space << 20, "--snapshot-space"),
        "/v1/adapters/": (own.adapter_space << 20, "--adapter-space"),
        "/v1/weights": (sys.maxsize, "the disk"),
    }
    for start, limit in limits.items():
        if request.scope["path"].startswith(start):
            request.scope["streamed_up_to"] = limit
    return "streamed_up_to" in request.scope


def answer(value: Any, status: int = 200) -> Response:
    # In ASCII, which can also carry the half surrogate pairs that a guest's JSON may hold.
    return Response(json.dumps(value), status, media_type="application/json")


def refusal(error: TartletError, status: int | None = None) -> Response:
    return answer({"error": error.to_json()}, status or STATUS.get(error.kind, GUEST_FAILED))


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client goes away."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task = asyncio.ensure_future(work)
    gone = asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


class EventStream(StreamingResponse):
    """Server-sent events. `on_end` is called when they are all sent, or the client has gone.

    `error_event` makes the last one of a stream that a revoked key cuts off.
    """

    def __init__(
        self,
        chunks: AsyncIterator[str],
        on_end: Callable[[], object],
        error_event: Callable[[TartletError], str],
    ) -> None:
        headers = {"Cache-Control": "no-store"}
        super().__init__(chunks, media_type="text/event-stream", headers=headers)
        self._on_end = on_end
        self._error_event = error_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["error_event"] = self._error_event
        # Watched here, since a run that says nothing would never notice by a failed write.
        try:
            await while_connected(Request(scope, receive), self.stream_response(send))
        except (OSError, ClientDisconnect):
            pass
        finally:
            self._on_end()


class Head:
    """Answers HEAD wherever there is GET. The answer ends with its headers, even a stream's."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "HEAD":
            return await self._app(scope, receive, send)

        async def headers_alone(message: Message) -> None:
            if message["type"] == "http.response.start":
                await send(message)
                await send({"type": "http.response.body"})

        await self._app({**scope, "method": "GET"}, receive, headers_alone)


def refuse_under(app: FastAPI, paths: tuple[str, ...], refuse: Refuse) -> None:
    """Gives the routes that start with these paths another shape of error."""
    app.state.refusals[paths] = refuse


def refusal_to(request: Request, error: TartletError, status: int | None = None) -> Response:
    """In the shape that the request's route has."""
    refusals: dict[tuple[str, ...], Refuse] = request.app.state.refusals
    fitting = (refusals[paths] for paths in refusals if request.scope["path"].startswith(paths))
    response = next(fitting, refusal)(error, 429 if passes_by_itself(error) else status)
    if response.status_code in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    request.app.state.refused[response.status_code] += 1
    return response


class BadParameter(TartletError):
    """An `invalid-argument` that knows which field of the request it is about."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__("invalid-argument", message)
        self.parameter = parameter


def install(app: FastAPI) -> None:
    app.state.refusals = {}
    app.state.refused = Counter()

    @app.exception_handler(TartletError)
    async def refuse(request: Request, error: TartletError) -> Response:
        return refusal_to(request, error)

    @app.exception_handler(Exception)
    async def own_up(request: Request, error: Exception) -> Response:
        """The server logs the error afterwards."""
        return refusal_to(request, TartletError("internal", "the daemon failed. See its log."), 500)

    @app.exception_handler(ClientDisconnect)
    async def give_up(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(HTTPException)
    async def translate(request: Request, error: HTTPException) -> Response:
        kinds = {status: kind for kind, status in STATUS.items()} | {429: "limit-exceeded"}
        kind = kinds.get(error.status_code, "invalid-argument")
        response = refusal_to(request, TartletError(kind, error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def explain(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):
            advice = "send the body as JSON, with Content-Type: application/json."
            return refusal_to(request, invalid(advice))
        first = error.errors()[0]
        location = first["loc"]
        message = f"{'.'.join(map(str, location))}: {first['msg']}."
        if len(location) > 1 and isinstance(location[1], str):
            return refusal_to(request, BadParameter(location[1], message))
        return refusal_to(request, invalid(message))
