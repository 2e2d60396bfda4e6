"""A worker process: runs the guests that the daemon sends it, all in one thread."""

import asyncio
import gc
import json
import logging
import os
import socket
from collections.abc import Coroutine
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tartlet import logs
from tartlet.channel import Channel
from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.host import agents_loans
from tartlet.host.run import Run
from tartlet.host.runtime import Error
from tartlet.host.services import Services
from tartlet.sandbox import bindings
from tartlet.sandbox.bundles import Bundle
from tartlet.sandbox.bytecode import Bytecode
from tartlet.sandbox.guest import Guest
from tartlet.sandbox.memory import Memory
from tartlet.sandbox.time_slicing import TimeSlicer
from tartlet.sandbox.unpacked import Unpacked
from tartlet.sandbox.uplink import Uplink
from tartlet.sandbox.wasm.linker import Imports
from tartlet_backend.process.parent_pipe import ParentPipe
from tartlet_backend.protocol.endpoint import Endpoint

log = logging.getLogger(__name__)
CORES = os.cpu_count() or 1
SPARE_DELAY_SECONDS = 0.02  # Lets the launch that took the spare guest go first.


class Worker:
    """Each public method is a message from the daemon. Events go back as (run, type, JSON)."""

    def __init__(self, settings: Settings, imports: Imports, channel: Channel) -> None:
        self._settings = settings
        self._imports = imports
        self._channel = channel
        self._slicer = TimeSlicer(imports.engine.increment_epoch, self._flush)
        self._memory = Memory(settings)
        self._load = lru_cache(maxsize=32)(lambda path, stamp: imports.load(Path(path)))
        self._open = lru_cache(maxsize=8)(lambda path, stamp: Unpacked(Path(path)))
        self._bytecode: dict[str, Bytecode] = {}  # By tenant.
        self._uplinks: dict[str, Uplink] = {}
        self._guests: dict[str, tuple[Guest, Run]] = {}
        self._services: dict[str, Services] = {}  # They outlast their guests by a moment.
        self._spare: Guest | None = None
        self._spare_wanted = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_spare())

    def attach(
        self, id: str, model: str, endpoint: list[Any], shares_disk: bool, weights_version: int
    ) -> None:
        """Answers once it is connected."""
        if model not in self._uplinks:
            flush = self._slicer.request_round
            self._uplinks[model] = Uplink(Endpoint(*endpoint), shares_disk, flush)
        self.demand_weights(model, weights_version)
        self._spawn(self._attach(id, self._uplinks[model]))

    def demand_weights(self, model: str, version: int) -> None:
        if model in self._uplinks:
            self._uplinks[model].least_weights_version = version

    def abandon(self, model: str, message: str) -> None:
        if model in self._uplinks:
            self._uplinks[model].abandon(message)

    def ping(self, id: str) -> None:
        self._channel.send(id, "result", json.dumps(self._slicer.cpu_seconds))

    def launch(self, id: str, order: dict[str, Any]) -> None:
        links = {name: link for name in order["models"] if (link := self._uplinks[name].link)}
        report = partial(self._channel.send, id)
        send = partial(self._channel.send, id, "request") if order["call"][0] == "run" else None
        services = self._services[id] = Services(self._settings, send)
        tenant = order["tenant"]
        priority = order["priority"]
        rights = order.get("rights")
        run = Run(self._settings.of(tenant), links, report, tenant, priority, services, rights)
        if order.get("trace"):
            run.start_trace(tokens=order["trace"] == "tokens")
        if self._spare and self._spare.stopped:  # For the worker's memory.
            self._spare.close()
            self._spare = None
            self._spare_wanted.set()
        if self._spare and "sources" in order:
            guest = self._spare
            self._spare = None
            guest.assign(run)
            self._spare_wanted.set()
        else:
            guest = self._new_guest(run)
        self._guests[id] = guest, run
        self._spawn(self._execute(id, guest, run, order))

    def deliver(self, id: str, message: str | None, cost: int) -> None:
        if id in self._guests:
            self._guests[id][1].deliver(message, cost)

    def reply(self, id: str, reply: list[Any]) -> None:
        if id in self._services:
            self._services[id].receive(reply)

    def hold(self, id: str, held: bool) -> None:
        if id in self._guests:
            self._guests[id][0].hold("unread", held)

    def stop(self, id: str, kind: str, message: str) -> None:
        if id in self._guests:
            self._guests[id][0].stop(TartletError(kind, message))

    def _new_guest(self, run: Run) -> Guest:
        return Guest(self._imports, self._slicer, self._memory, run)

    def _bundle(self, tenant: str, path: str, stamp: str) -> Bundle:
        def new_compiler() -> Guest:
            return self._new_guest(Run(self._settings.of(tenant), {}, lambda *_: None, tenant))

        if tenant not in self._bytecode:
            self._bytecode[tenant] = Bytecode(Path(path).parent, new_compiler)
        return Bundle(self._open(path, stamp), self._bytecode[tenant])

    async def _keep_spare(self) -> None:
        while True:
            guest = self._new_guest(Run(self._settings, {}, lambda *_: None))
            try:
                await guest.rehearse()
            except TartletError:  # The limits are too tight for Python. Each launch will say so.
                return guest.close()
            self._spare = guest
            await self._spare_wanted.wait()
            self._spare_wanted.clear()
            await asyncio.sleep(SPARE_DELAY_SECONDS)

    async def _attach(self, id: str, uplink: Uplink) -> None:
        try:
            await uplink.connected()
            if not self._guests:
                gc.freeze()
            self._channel.send(id, "result", "null")
        except Exception as error:
            failure = TartletError("internal", f"a worker cannot use the model: {error}")
            self._channel.send(id, "error", json.dumps(failure.to_json()))

    async def _execute(self, id: str, guest: Guest, run: Run, order: dict[str, Any]) -> None:
        try:
            program = order.get("sources") or self._load(*order["component"])
            bundle = self._bundle(run.tenant, *order["bundle"]) if "bundle" in order else None
            await agents_loans.collect(run, order.get("loans", ()))
            outcome = "result", await guest.execute(program, *order["call"], bundle=bundle)
        except Exception as error:
            if not isinstance(error, TartletError):
                log.exception("the host failed", extra=logs.fields(run=id, tenant=run.tenant))
                error = TartletError("internal", f"the host failed: {error}")
            outcome = "error", json.dumps(error.to_json())
        del self._guests[id]
        run.report("usage", json.dumps(await run.close()))
        run.report(*outcome)
        del self._services[id]
        await asyncio.sleep(0)  # The result leaves first: unmapping the guest takes a moment.
        guest.close()

    def _flush(self, settled: bool, hogs: bool) -> bool:
        """Returns whether a backend needs the cores."""
        busy = False
        for uplink in self._uplinks.values():
            if link := uplink.link:
                crowded = uplink.is_local and link.info.threads + self._settings.workers > CORES
                link.flush(settled, yielding=hogs and crowded and link.info.threads > 0)
                busy |= link.busy
        return busy

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


async def serve(parent: ParentPipe) -> None:
    given = parent.settings
    settings = Settings(**given["settings"])
    imports = Imports(Path(given["interpreter"]), bindings.find, Error, settings.guest_stack)
    channel = await Channel.over(socket.socket(fileno=given["socket"]))
    worker = Worker(settings, imports, channel)
    parent.report()
    async for method, *arguments in channel:
        getattr(worker, method)(*arguments)
    os._exit(0)


if __name__ == "__main__":
    logs.start("warning")
    asyncio.run(serve(ParentPipe()))
