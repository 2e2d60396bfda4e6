"""What all routes share: the shape of errors, and the limit on a request's size."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tartlet.errors import TartletError, invalid
from tartlet_backend.protocol import Refusal

T = TypeVar("T")
STATUS = {
    "invalid-argument": 400,
    "denied": 403,
    "not-found": 404,
    "closed": 409,
    "limit-exceeded": 413,
    "internal": 503,
    "backend-lost": 503,
}
GUEST_FAILED = 422
TENANT = "default"


def raw_body(media_type: str, schema: dict[str, str]) -> dict[str, Any]:
    """For the OpenAPI page of a route that reads its body itself."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


FILE_BODY = raw_body("application/octet-stream", {"type": "string", "format": "binary"})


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

    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


def install(app: FastAPI, limit_mib: int) -> None:
    app.add_middleware(_BodyLimit, limit_mib=limit_mib)

    @app.exception_handler(TartletError)
    async def refuse(request: Request, error: TartletError) -> Response:
        return refusal(error)

    @app.exception_handler(Refusal)
    async def pass_on(request: Request, error: Refusal) -> Response:
        return refusal(TartletError(error.kind, error.message))

    @app.exception_handler(ClientDisconnect)
    async def give_up(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(HTTPException)
    async def translate(request: Request, error: HTTPException) -> Response:
        kinds = {status: kind for kind, status in STATUS.items()}
        kind = kinds.get(error.status_code, "invalid-argument")
        response = refusal(TartletError(kind, error.detail), error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def explain(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):
            return refusal(invalid("send the body as JSON, with Content-Type: application/json."))
        first = error.errors()[0]
        return refusal(invalid(f"{'.'.join(map(str, first['loc']))}: {first['msg']}."))


class _BodyLimit:
    """A route can set another limit, and its setting, as `body_limit` in the scope."""

    def __init__(self, app: ASGIApp, limit_mib: int) -> None:
        self._app, self._limit_mib = app, limit_mib

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            limit, setting = scope.get("body_limit", (self._limit_mib << 20, "--upload-size"))
            if size > limit:
                raise HTTPException(413, f"this request may have {limit >> 20} MiB ({setting}).")
            return message

        await self._app(scope, counted, send)
