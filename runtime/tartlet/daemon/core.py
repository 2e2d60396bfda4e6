"""The daemon's parts, and how a run starts."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

from tartlet import logs
from tartlet.config import Settings
from tartlet.daemon.auth.keyring import Caller
from tartlet.daemon.catalog import Catalog, Payload
from tartlet.daemon.runs.family import Family
from tartlet.daemon.runs.records import Record, Records
from tartlet.daemon.runs.replies import ReplyQueue
from tartlet.daemon.runs.run_log import log_run
from tartlet.daemon.services.adapters import ServedAdapters
from tartlet.daemon.services.fetch import Fetcher
from tartlet.daemon.services.session import Session
from tartlet.daemon.services.topics import Topics
from tartlet.daemon.services.weights import ServedWeights
from tartlet.daemon.storage.data import Data
from tartlet.daemon.supervisor.backend import Backend
from tartlet.daemon.supervisor.locations import backends_of
from tartlet.daemon.supervisor.workers import Workers
from tartlet.errors import TartletError, invalid
from tartlet.naming import find_model

log = logging.getLogger(__name__)
DESCRIBE_SECONDS = 60
DATA_CHECK_SECONDS = 0.5  # A slower answer means a busy store or an absent owner, and no fault.
SOURCE_NAME = "child.py"  # Of a child that is given as text.


class Order(NamedTuple):
    """How to run an inferlet."""

    args: str  # A JSON object.
    model: str | None = None
    priority: int = 128
    timeout: float | None = None


class Daemon:
    def __init__(
        self,
        settings: Settings,
        data: Data | None = None,
        topics: Topics | None = None,
        backends: list[Backend] | None = None,
        id_prefix: str = "",
        is_private: bool = False,
    ) -> None:
        """By default, all its parts are its own. `id_prefix` starts the ids of its runs."""
        self.settings = settings
        self._id_prefix = id_prefix
        self.data = data or Data.open(settings, is_private)
        self.is_private = is_private
        self.adapters = ServedAdapters(self.data.adapters, self.reach)
        self.weights = ServedWeights(self.data.weights)
        self.topics = topics or Topics()
        self.catalog = Catalog(settings, self.data.uploads, self._describe)
        self.records = Records(settings)
        self.workers = Workers(settings)
        self.fetcher = Fetcher(settings)
        self._backends = backends_of(settings) if backends is None else backends
        self.draining = False
        self._data_fault = ""

    @property
    def backends(self) -> dict[str, Backend]:
        """By name, which one that runs elsewhere has only once it has `loaded`."""
        return {backend.name: backend for backend in self._backends}

    async def is_healthy(self) -> bool:
        await self._check_data()
        ready = all(backend.state == "ready" for backend in self._backends)
        return ready and bool(self.workers.usable) and not self.draining and not self._data_fault

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once guests can be described. The models may still be loading."""
        chores = [b.supervise(self.workers, self.weights.restore) for b in self._backends]
        chores += [self._trim_buffers(), self.adapters.keep_sweeping(self._backends)]
        chores += [self.weights.keep_following(backend) for backend in self._backends]
        tasks = list(map(asyncio.create_task, chores))
        try:
            async with self.workers.running():
                yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def loaded(self) -> None:
        for backend in self._backends:
            await backend.loaded()
        if len(self.backends) < len(self._backends):
            raise invalid("two of --model and --backend are the same model. Leave one out.")

    async def reach(self, model: str) -> Backend:
        await self.loaded()
        return self.backends[model]

    async def drain(self) -> None:
        """Takes no more runs, and returns when the running ones have ended or were ended."""
        self.draining = True
        seconds = self.settings.drain_timeout
        await self._until_idle(seconds)
        message = (
            f"the daemon is stopping, and gave its runs {seconds:g} seconds (--drain-timeout)."
        )
        for record in self.records.running:
            record.stop("cancelled", message)
        await self._until_idle(1)

    async def launch(
        self, caller: Caller, ref: str, order: Order, trace: bool | Literal["tokens"] = False
    ) -> Record:
        if self.draining:
            raise TartletError("busy", "the daemon is stopping, and takes no more runs.")
        with self.records.reserving(tenant := caller.tenant):
            inferlet = await self.catalog.find(tenant, ref)
            payload = await self.catalog.payload(tenant, inferlet) | {"trace": trace}
            record = Record(tenant, inferlet.name, None, caller.key, self._id_prefix)
            record.traces_tokens = trace == "tokens"
            await self._run(record, None, payload, order)
        return record

    def serve(
        self, record: Record, reply: Callable[[list[Any]], None], parent: Family | None
    ) -> Family:
        """Makes `record.on_request` the door to the services, until the record ends."""
        replies = record.replies = ReplyQueue(self.settings, reply)
        family = Family(self.settings, record, replies, parent, self._spawn)
        session = Session(self, replies, family)
        record.on_request = session.handle
        record.on_end.append(session.end)
        return family

    async def status(self, caller: Caller, check: bool) -> dict[str, Any]:
        models = (backend.status(check, caller.is_operator) for backend in self._backends)
        return {
            "version": version("tartlet"),
            "tenant": caller.tenant,
            "draining": self.draining,
            "models": await asyncio.gather(*models),
            "workers": [{"pid": w.pid, "runs": len(w.records)} for w in self.workers.usable],
        }

    async def _check_data(self) -> None:
        try:
            async with asyncio.timeout(DATA_CHECK_SECONDS):
                await self.data.uploads.check()
                await self.data.store.check()
                await self.data.responses.check()
            self._data_fault = ""
        except TimeoutError:
            pass
        except TartletError as error:
            if error.message != self._data_fault:
                log.error("data unusable", extra=logs.fields(message=error.message))
            self._data_fault = error.message

    async def _spawn(self, parent: Family, given: dict[str, Any]) -> Family:
        with self.records.reserving(tenant := parent.record.tenant):
            if "source" in given:
                name = SOURCE_NAME
                payload: Payload = {"sources": {SOURCE_NAME: given["source"]}}
            else:
                inferlet = await self.catalog.find(tenant, given["inferlet"])
                name = inferlet.name
                payload = await self.catalog.payload(tenant, inferlet)
            payload = payload | {"rights": given["rights"], "loans": given["loans"]}
            record = Record(tenant, name, parent.record.id, parent.record.key, self._id_prefix)
            if parent.record.traces_tokens:
                record.traces_tokens = True
                payload["trace"] = "tokens"
            order = Order(*(given[field] for field in Order._fields))
            return await self._run(record, parent, payload, order)

    async def _run(
        self, record: Record, parent: Family | None, payload: Payload, order: Order
    ) -> Family:
        await self.loaded()
        backends = self.backends
        backends[default := find_model(order.model, list(backends))].check()
        await self.workers.wait_for_one()
        record.started_at = time.time()  # Not while the models were loading.
        models = sorted(backends, key=lambda name: name != default)
        self._start(record, payload, ["run", order.args], models, order.priority)
        if order.timeout and order.timeout <= self.settings.of(record.tenant).run_timeout:
            _end_after(
                record, order.timeout, "the run took longer than its timeout of {:g} seconds."
            )
        else:
            longest = self.settings.of(record.tenant).run_timeout
            _end_after(record, longest, "a run may last {:g} seconds (--run-timeout).")
        self.records.add(record)
        log_run(record, default)
        return self.serve(record, partial(record.tell_worker, "reply", record.id), parent)

    async def _describe(self, tenant: str, payload: Payload) -> Any:
        await self.workers.wait_for_one()
        self._start(record := Record(tenant), payload, ["describe"], [], 0)
        seconds = min(DESCRIBE_SECONDS, self.settings.of(tenant).run_timeout)
        _end_after(record, seconds, "the inferlet took over {:g} seconds to load.")
        try:
            return await record.result()
        finally:
            record.stop("cancelled", "its request has ended.")

    def _start(
        self, record: Record, payload: Payload, call: list[str], models: list[str], priority: int
    ) -> None:
        order = {"call": call, "models": models, "tenant": record.tenant, "priority": priority}
        self.workers.pick().launch(record, payload | order)

    async def _until_idle(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.records.idle:
                    await asyncio.sleep(0.02)

    async def _trim_buffers(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self.records.trim_buffers()


def _end_after(record: Record, seconds: float, message: str) -> None:
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, record.stop, "timeout", message.format(seconds))
    record.on_end.append(timer.cancel)
