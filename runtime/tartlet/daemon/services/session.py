"""Answers one run's requests, whose form `tartlet.host.services` describes."""

import asyncio
import json
import logging
from collections.abc import Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from tartlet import logs
from tartlet.daemon.runs.family import Family
from tartlet.daemon.runs.replies import ReplyQueue
from tartlet.daemon.services.adapters import ServedAdapters
from tartlet.daemon.services.fetch import Fetcher
from tartlet.daemon.services.topics import Topics
from tartlet.daemon.storage import snapshots
from tartlet.daemon.storage.data import Data
from tartlet.daemon.storage.open_files import chunks_of
from tartlet.daemon.supervisor.backend import Backend
from tartlet.errors import TartletError

log = logging.getLogger(__name__)
FETCHES_AT_ONCE = 16


class DaemonParts(Protocol):
    """What a session uses of the daemon."""

    data: Data
    topics: Topics
    fetcher: Fetcher
    adapters: ServedAdapters

    async def reach(self, model: str) -> Backend: ...


class Session:
    """Each `_on_` method is a request. It gives the answer, or an awaitable of that."""

    def __init__(self, daemon: DaemonParts, replies: ReplyQueue, family: Family) -> None:
        self._daemon = daemon
        self._replies = replies
        self._family = family
        self._tenant = family.record.tenant
        self._topics = daemon.topics
        self._store = daemon.data.store
        self._snapshots = daemon.data.snapshots
        self._open: dict[int, asyncio.Future[str | None]] = {}
        self._fetches = asyncio.Semaphore(FETCHES_AT_ONCE)
        # Requests of each of these kinds take effect in their order, also in a cluster.
        self._publishing, self._storing, self._carrying = (asyncio.Lock() for _ in range(3))

    def handle(self, request: list[Any]) -> None:
        number, method, arguments = request
        try:
            answer = getattr(self, f"_on_{method}")(number, **arguments)
            if isinstance(answer, Awaitable):
                self._open[number] = future = asyncio.ensure_future(answer)
                future.add_done_callback(partial(self._finish, number))
            elif number:
                self._replies.answer(number, answer)
        except Exception as error:
            self._refuse(number, error)

    def end(self) -> None:
        self._family.end()
        for future in self._open.values():
            future.cancel()

    def _finish(self, number: int, future: asyncio.Future[str | None]) -> None:
        del self._open[number]
        if future.cancelled():
            return self._refuse(number, TartletError("cancelled", "it was cancelled."))
        try:
            self._replies.answer(number, future.result())
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        if not isinstance(error, TartletError):
            about = logs.fields(run=self._family.record.id, tenant=self._tenant)
            log.error("a run's request failed", exc_info=error, extra=about)
            error = TartletError("internal", f"the daemon failed: {error!r}")
        self._replies.post(number, "error", error.to_json())

    def _on_cancel(self, number: int, request: int) -> None:
        if not self._family.cancel(request) and request in self._open:
            self._open[request].cancel()

    def _on_release(self, number: int, cost: int) -> None:
        self._replies.release(cost)

    def _on_close(self, number: int) -> Awaitable[str]:
        self.end()  # Now, while this request is not yet among those that it cancels.
        return self._usage()

    async def _usage(self) -> str:
        return json.dumps(await self._family.usage())

    def _on_spawn(self, number: int, **order: Any) -> Awaitable[str]:
        return self._family.spawn(number, order)

    def _on_send(self, number: int, child: str, message: str) -> None:
        self._family.send(child, message)

    def _on_close_input(self, number: int, child: str) -> None:
        self._family.send(child, None)

    def _on_subscribe(self, number: int, topic: str) -> Awaitable[None]:
        until_cancelled: asyncio.Future[None] = asyncio.Future()
        missing = False

        def deliver(message: str) -> bool:
            nonlocal missing
            if until_cancelled.done():
                return False
            try:
                self._replies.post(
                    number, "message", message, self._replies.charge(message, "this run")
                )
                missing = False
            except TartletError as error:
                if not missing:
                    why = f"messages of {topic} were missed here: {error.message}"
                    self._replies.post(number, "missed", TartletError(error.kind, why).to_json())
                missing = True
            return not missing

        self._topics.subscribe(self._tenant, topic, deliver)
        until_cancelled.add_done_callback(
            lambda _: self._topics.unsubscribe(self._tenant, topic, deliver)
        )
        self._replies.post(number, "started")
        return until_cancelled

    async def _on_publish(self, number: int, topic: str, message: str) -> str:
        async with self._publishing:
            return str(await self._topics.publish(self._tenant, topic, message))

    async def _on_get(self, number: int, key: str) -> str:
        async with self._storing:
            return await self._store.get(self._tenant, key)

    async def _on_set(self, number: int, key: str, value: str) -> None:
        async with self._storing:
            await self._store.set(self._tenant, key, value)

    async def _on_delete(self, number: int, key: str) -> str:
        async with self._storing:
            return json.dumps(await self._store.delete(self._tenant, key))

    async def _on_compare_and_set(self, number: int, key: str, expected: str, value: str) -> str:
        async with self._storing:
            return json.dumps(await self._store.compare_and_set(self._tenant, key, expected, value))

    async def _on_keys(self, number: int, prefix: str, after: str) -> str:
        async with self._storing:
            return json.dumps(await self._store.keys(self._tenant, prefix, after))

    async def _on_fetch(self, number: int, **request: Any) -> str:
        async with self._fetches:
            return await self._daemon.fetcher.fetch(**request)

    async def _on_keep_snapshot(self, number: int, model: str, name: str, path: str) -> None:
        async with self._carrying:
            backend = await self._daemon.reach(model)
            async with aclosing(backend.take_snapshot(path)) as chunks:
                await snapshots.keep(self._snapshots, self._tenant, name, chunks)

    async def _on_bring_snapshot(self, number: int, model: str, name: str, path: str) -> None:
        async with self._carrying:
            backend = await self._daemon.reach(model)
            handle, _ = await self._snapshots.begin_reading(self._tenant, name)
            async with aclosing(chunks_of(self._snapshots, handle)) as chunks:
                await backend.put_snapshot(path, chunks)

    async def _on_use_adapter(self, number: int, model: str, name: str) -> str:
        return json.dumps(await self._daemon.adapters.use(self._tenant, model, name))

    async def _on_adapter_names(self, number: int, model: str) -> str:
        return json.dumps(await self._daemon.adapters.names(self._tenant, model))
