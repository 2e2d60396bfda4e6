"""A replica: a whole daemon, with its own workers and backends, on a port for the cluster alone."""

import asyncio
import hmac
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

import ray
from fastapi import Request, Response
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from tartlet import logs
from tartlet.cluster.membership import SECRET_HEADER, Membership
from tartlet.cluster.owner import Owner, Peer, data_of
from tartlet.config import Settings
from tartlet.daemon import server
from tartlet.daemon.api.app import create_app
from tartlet.daemon.auth.keyring import Keyring
from tartlet.daemon.core import Daemon
from tartlet.daemon.services.topics import Topics
from tartlet.daemon.supervisor.locations import backends_of

TAG_LENGTH = 8
LEASE_HEADER = "tartlet-lease"
KEYED_HEADER = "tartlet-keyed"  # The front has seen that the cluster has keys.
PUBLISH_HEADER = "tartlet-publish"
WEIGHTS_HEADER = "tartlet-weights"  # There are new ones, for the model that the body names.
WEIGHTS_SECONDS = 3600
ARRIVAL_SECONDS = PUBLISH_SECONDS = 10


class Replica:
    async def __init__(self, settings: Settings, owner: DeploymentHandle[Owner]) -> None:  # type: ignore[misc]
        logs.start(settings.log_level or "info")
        self._parts = AsyncExitStack()
        self._leases: dict[str, asyncio.Event] = {}  # Each is set when its request has ended.
        self._arrived: set[str] = set()
        listener = server.bind(ray.util.get_node_ip_address(), 0, beyond_loopback=True)
        tag = secrets.token_hex(TAG_LENGTH // 2)
        self._own = Peer(tag, server.url_of(listener), secrets.token_hex(16))
        await (members := Membership(owner, self._own)).join()
        self._topics = _SharedTopics(members)
        self._keyring = keyring = Keyring(members)
        backends = backends_of(settings, shares_disk=False)
        self._daemon = Daemon(settings, data_of(owner), self._topics, backends, tag)
        self._daemon.weights.tell_others = lambda model: members.ask_all(
            "POST", "/", {WEIGHTS_HEADER: "1"}, json.dumps(model), WEIGHTS_SECONDS
        )
        self._app = create_app(self._daemon, keyring)
        serving = server.serving(self._daemon, self._answer, keyring, listener)
        await self._parts.enter_async_context(serving)
        await self._daemon.loaded()

    async def lease(self, keys: list[int]) -> AsyncIterator[tuple[Peer, str]]:
        """Says where to send a request, and lasts until that has ended. `keys` are the router's.

        So Serve routes, counts, scales by and drains requests whose bytes it never carries.
        """
        self._leases[token := secrets.token_hex(8)] = ended = asyncio.Event()
        try:
            yield self._own, token
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), ARRIVAL_SECONDS)
            if token in self._arrived:
                await ended.wait()
        finally:
            del self._leases[token]

    async def check_health(self) -> None:
        """The daemon restarts a backend by itself. If that doesn't help, Ray tries elsewhere."""
        for backend in self._daemon.backends.values():
            backend.check()

    async def __del__(self) -> None:  # Serve awaits it once the leases have ended.
        if hasattr(self, "_daemon"):
            await self._daemon.drain()
        await self._parts.aclose()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        given = request.headers.get(SECRET_HEADER, "")
        if not hmac.compare_digest(given.encode(), self._own.secret.encode()):
            return await Response(status_code=403)(scope, receive, send)
        if PUBLISH_HEADER in request.headers:
            count = await Topics.publish(self._topics, *await request.json())
            return await Response(str(count))(scope, receive, send)
        if WEIGHTS_HEADER in request.headers:
            if backend := self._daemon.backends.get(await request.json()):
                await self._daemon.weights.follow(backend)
            return await Response()(scope, receive, send)
        # Even while the owner is away, a tenant's request must not run as the default tenant's.
        self._keyring.required |= KEYED_HEADER in request.headers
        self._arrived.add(token := request.headers.get(LEASE_HEADER, ""))
        try:
            await self._app(scope, receive, send)
        finally:
            self._arrived.discard(token)
            if ended := self._leases.get(token):
                ended.set()


class _SharedTopics(Topics):
    """Subscriptions stay with their runs, so none is lost with the owner. A message goes to all."""

    def __init__(self, members: Membership) -> None:
        super().__init__()
        self._members = members

    async def publish(self, tenant: str, topic: str, message: str) -> int:
        here = await super().publish(tenant, topic, message)
        body = json.dumps([tenant, topic, message])
        there = await self._members.ask_all(
            "POST", "/", {PUBLISH_HEADER: "1"}, body, PUBLISH_SECONDS
        )
        return here + sum(map(int, there.values()))
