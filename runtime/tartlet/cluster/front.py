"""The cluster's one address: passes each request to a replica, or asks them all."""

import asyncio
import ipaddress
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from tartlet import logs
from tartlet.client.common import SESSION_HEADER
from tartlet.cluster import affinity
from tartlet.cluster.membership import Membership
from tartlet.cluster.overview import add_overview_routes, passed_on
from tartlet.cluster.owner import Owner, Peer
from tartlet.cluster.replica import LEASE_HEADER, TAG_LENGTH, Replica
from tartlet.config import Settings
from tartlet.daemon import server
from tartlet.daemon.api import dialects, http
from tartlet.daemon.api.app import guarded_app
from tartlet.daemon.api.openai.responses import ids
from tartlet.daemon.auth.keyring import Keyring
from tartlet.daemon.runs.records import missing_run
from tartlet.errors import TartletError, overloaded

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
ATTEMPTS = 3
DIED = "the replica that had this request has died, and its runs with it. Try again."
UNGUARDED = (
    "this cluster has no keys, and so answers only its own machine. Make one with "
    "`tartlet keys create TENANT` in its data folder, or set allow_keyless."
)


class Front:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        owner: DeploymentHandle[Owner],
        replicas: DeploymentHandle[Replica],
    ) -> None:
        logs.start(settings.log_level or "info")
        server.raise_file_limit()
        self._settings = settings
        self._members = Membership(owner, None)
        self._leases = replicas.options(method_name="lease", stream=True)
        await self._members.join()
        self._keyring = Keyring(self._members)
        self._watching = asyncio.create_task(self._keyring.watch())
        self._app = guarded_app(settings, self._keyring, openapi_url=None)
        add_overview_routes(self._app, self._members, settings)
        self._app.add_route("/{path:path}", self._pass_on, METHODS)

    async def __call__(self, request: Request) -> Response:
        # Serve's config says where it listens, so that can't be checked at the start.
        guarded = self._keyring.required or self._settings.allow_keyless
        if not guarded and not _is_local(request) and request.url.path != "/health":
            return http.refusal(TartletError("denied", UNGUARDED))
        return _Delegated(self._app)

    async def _pass_on(self, request: Request) -> Response:
        path = request.scope["path"]
        caller = request.scope.get("caller")
        if http.allow_streaming(request, self._settings):
            return self._relay(request, await self._to_any(request, [], _Upload(request), {}))
        body = await request.body() if caller else b""
        if found := re.match("/v1/runs/([^/]+)", path):
            work = self._to_holder(request, found[1], body)
        else:
            runs = (
                caller
                and request.method == "POST"
                and path.startswith(("/v1/runs", *dialects.PATHS))
            )
            session = request.headers.get(SESSION_HEADER)
            keys = affinity.keys_of(caller.tenant, session, body) if caller and runs else []
            more = {}
            if caller and runs and path == "/v1/responses":
                # A follow-up has none of the earlier text, and so is known by its conversation.
                more[ids.CONVERSATION_HEADER] = conversation = ids.conversation_of(body)
                keys += [] if session else affinity.keys_of(caller.tenant, conversation, b"")
            work = self._to_any(request, keys, body, more)
        return self._relay(request, await http.while_connected(request, work))

    async def _to_holder(self, request: Request, id: str, body: bytes) -> aiohttp.ClientResponse:
        if (tag := id[:TAG_LENGTH]) not in self._members.peers:
            await self._members.catch_up()
        if peer := self._members.peers.get(tag):
            try:
                return await self._send(peer, request, {}, body)
            except aiohttp.ClientError:
                pass
        error = missing_run(id)
        raise TartletError(error.kind, f"{error.message} A replica's runs go with it.")

    async def _to_any(
        self, request: Request, keys: list[int], body: Any, more: dict[str, str]
    ) -> aiohttp.ClientResponse:
        for _ in range(ATTEMPTS):
            lease: Any = self._leases.remote(keys)
            try:
                peer, token = await anext(lease)
                return await self._send(peer, request, more | {LEASE_HEADER: token}, body)
            except BackPressureError:
                raise overloaded("too many requests wait for a replica (--max-requests).") from None
            except (RayActorError, RayServeException, aiohttp.ClientConnectorError):
                await asyncio.sleep(0.2)  # No replica has seen the request.
            except aiohttp.ClientError:
                raise getattr(body, "error", None) or TartletError("internal", DIED) from None
            except asyncio.CancelledError:
                lease.cancel()
                raise
        raise TartletError("internal", "no replica answers. See `serve status`.")

    async def _send(
        self, peer: Peer, request: Request, more: dict[str, str], body: Any
    ) -> aiohttp.ClientResponse:
        path, headers = passed_on(request)
        return await self._members.request(peer, request.method, path, headers | more, body)

    def _relay(self, request: Request, response: aiohttp.ClientResponse) -> Response:
        if response.content_type == "text/event-stream":
            ending = dialects.error_event_for(request.scope["path"])

            async def events() -> AsyncIterator[str]:
                unfinished = b""
                try:
                    async for data in response.content.iter_any():
                        whole, end, unfinished = (unfinished + data).rpartition(b"\n\n")
                        if end:
                            yield (whole + end).decode()
                except aiohttp.ClientError:
                    yield ending(TartletError("internal", DIED))

            return http.EventStream(events(), response.close, ending)

        async def chunks() -> AsyncIterator[bytes]:
            async with response:
                async for data in response.content.iter_any():
                    yield data

        own = ("date", "server", "connection", "transfer-encoding")
        headers = {k: v for k, v in response.headers.items() if k.lower() not in own}
        return StreamingResponse(chunks(), response.status, headers)


class _Upload:
    """A request's body as it arrives. aiohttp would hide why it stopped."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.error: Exception | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for data in self._request.stream():
                yield data
        except Exception as error:
            self.error = error
            raise


class _Delegated(Response):
    """Serve calls a response as an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _is_local(request: Request) -> bool:
    try:
        return ipaddress.ip_address(request.client.host if request.client else "").is_loopback
    except ValueError:
        return False
