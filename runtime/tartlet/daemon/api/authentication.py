"""Decides who a request is from before any of its body is read, and cuts off a revoked key."""

import asyncio
import logging
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tartlet import logs
from tartlet.config import Settings
from tartlet.daemon.api import http
from tartlet.daemon.auth.keyring import Caller, Keyring
from tartlet.daemon.auth.origins import check_origin
from tartlet.errors import TartletError
from tartlet.naming import API_KEY

log = logging.getLogger(__name__)
OPEN_PATHS = ("/", "/docs", "/openapi.json", "/health")
OPEN_FOLDERS = ("/page/", "/docs/")  # Any other path needs a key.
NO_KEY = (
    "this daemon needs an API key: give --api-key, TARTLET_API_KEY, a bearer token or x-api-key. "
    "Its operator makes one with `tartlet keys create`."
)
BAD_KEY = "this daemon doesn't know that API key, or it has been revoked."
REVOKED = "the API key has been revoked."


class _Admitted(HTTPBearer):
    """As a security scheme, it also shows in the OpenAPI spec."""

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        caller: Caller = request.scope["caller"]
        return caller


Who = Annotated[Caller, Depends(_Admitted(scheme_name="key"))]


class Authentication:
    def __init__(self, app: ASGIApp, settings: Settings, keyring: Keyring) -> None:
        self._app = app
        self._settings = settings
        self._keyring = keyring
        self._open: dict[asyncio.Timeout, str] = {}  # The requests under way, with their keys' ids.
        keyring.on_revoked.append(self._cut_off)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope)
        try:
            caller = await self._admit(request)
        except TartletError as error:
            if error.message != NO_KEY:  # The page asks once a second until it has a key.
                peer = request.client and request.client.host
                about = logs.fields(client=peer, path=scope["path"], message=error.message)
                log.info("request refused", extra=about)
            return await self._refusal(request, error)(scope, receive, send)
        if caller:
            scope["caller"] = caller
        if caller and caller.key:
            await self._until_revoked(caller.key, request, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _admit(self, request: Request) -> Caller | None:
        path = request.scope["path"]
        is_open = path in OPEN_PATHS or path.startswith(OPEN_FOLDERS)
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if (other := request.headers.get("x-api-key")) and not API_KEY.search(key):
            scheme = "bearer"  # Anthropic's clients give it there.
            key = other
        self._keyring.refresh()
        if API_KEY.search(key) and not self._keyring.required:
            # A cluster's first key may be newer than this copy of the keys.
            await self._keyring.catch_up()
        if not self._keyring.required:
            check_origin(request.headers, self._settings, is_open)
            return Caller()
        if is_open:
            return None
        if scheme.lower() != "bearer" or not key:
            raise TartletError("denied", NO_KEY)
        if not (caller := await self._keyring.find(key.strip())):
            raise TartletError("denied", BAD_KEY)
        return caller

    def _refusal(self, request: Request, error: TartletError) -> Response:
        if error.kind != "denied" or not self._keyring.required:
            return http.refusal_to(request, error)
        response = http.refusal_to(request, error, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def _until_revoked(
        self, key: str, request: Request, receive: Receive, send: Send
    ) -> None:
        scope = request.scope
        started = False
        ended = False

        async def noting(message: Message) -> None:
            nonlocal started, ended
            await send(message)
            started, ended = True, started and not message.get("more_body")

        self._open[lease := asyncio.timeout(None)] = key
        try:
            async with lease:
                await self._app(scope, receive, noting)
        except TimeoutError:
            if not lease.expired():
                raise
        finally:
            self._open.pop(lease, None)
        if lease.expired():
            error = TartletError("denied", REVOKED)
            if not started:
                await self._refusal(request, error)(scope, receive, send)
            elif not ended and (as_event := scope.get("error_event")):
                await send({"type": "http.response.body", "body": as_event(error).encode()})

    def _cut_off(self, key: str) -> None:
        for lease in [lease for lease, its_key in self._open.items() if its_key == key]:
            del self._open[lease]
            lease.reschedule(0)
