"""The sandbox workers: keeps their number, connects them to backends, and picks one for a run."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tartlet import logs
from tartlet.config import Settings
from tartlet.daemon.supervisor import compiling
from tartlet.daemon.supervisor.backend import Backend
from tartlet.daemon.supervisor.backoff import Backoff
from tartlet.daemon.supervisor.worker import Worker
from tartlet.errors import TartletError, overloaded

log = logging.getLogger(__name__)
STOPPING = TartletError("cancelled", "the daemon is stopping.")


class Workers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._alive: list[Worker] = []
        self._backends: dict[str, Backend] = {}
        self._up = asyncio.Event()
        self.deaths = 0
        self._past_cpu_seconds = 0.0

    @property
    def usable(self) -> list[Worker]:
        return [worker for worker in self._alive if worker.usable]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        interpreter = await compiling.interpreter()
        first = [Worker(self._settings) for _ in range(self._settings.workers)]
        tasks: list[asyncio.Task[None]] = []
        try:
            await asyncio.gather(*(worker.start(interpreter) for worker in first))
            tasks += [asyncio.create_task(self._keep(worker)) for worker in first]
            await self.wait_for_one()
            self._up.set()
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(worker.stop(STOPPING) for worker in first if not tasks))

    async def attach(self, backend: Backend) -> None:
        await self._up.wait()
        self._backends[backend.name] = backend
        for worker in self._alive.copy():
            try:
                await _connect(worker, backend)
            except TartletError:
                if worker in self._alive:  # Otherwise its successor connects by itself.
                    raise

    def demand_weights(self, model: str, version: int) -> None:
        for worker in self._alive:
            worker.tell("demand_weights", model, version)

    def abandon(self, model: str, message: str) -> None:
        for worker in self._alive:
            worker.tell("abandon", model, message)

    async def wait_for_one(self) -> None:
        deadline = time.monotonic() + self._settings.hang_timeout
        while not self.usable and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def pick(self) -> Worker:
        if not (usable := self.usable):
            raise TartletError("internal", "no sandbox worker is running. See the daemon's log.")
        worker = min(usable, key=lambda worker: len(worker.records))
        if len(worker.records) >= (limit := self._settings.worker_runs):
            raise overloaded(f"each worker has its {limit:,} runs (--worker-runs). Try again soon.")
        return worker

    async def cpu_seconds(self) -> float:
        """Of all guests so far."""
        with suppress(TimeoutError, TartletError):
            await asyncio.wait_for(asyncio.gather(*(w.ping() for w in self.usable)), 1)
        return self._past_cpu_seconds + sum(worker.cpu_seconds for worker in self._alive)

    async def _keep(self, worker: Worker) -> None:
        backoff = Backoff()
        try:
            while True:
                try:
                    if not worker.pid:
                        await worker.start(await compiling.interpreter())
                    backoff.born()
                    cause = await self._live(worker)
                except (TartletError, OSError) as failure:
                    cause = f"did not start ({failure})"
                delay = backoff.died()
                self.deaths = self.deaths + 1
                about = {"pid": worker.pid, "message": cause, "runs": [*worker.records][:100]}
                log.error("worker lost", extra=logs.fields(**about, retry_in=delay))
                message = f"the sandbox worker of this run {cause}. Run it again."
                await worker.stop(TartletError("internal", message))
                worker = Worker(self._settings)
                await asyncio.sleep(delay)
        finally:
            await worker.stop(STOPPING)

    async def _live(self, worker: Worker) -> str:
        """Returns the cause of its death."""

        async def work() -> str:
            attached: set[str] = set()
            while missing := self._backends.keys() - attached:
                attached.add(name := missing.pop())
                await _connect(worker, self._backends[name])
            worker.usable = True
            return await worker.watch()

        self._alive.append(worker)
        tasks = [asyncio.create_task(worker.listen()), asyncio.create_task(work())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            self._alive.remove(worker)
            self._past_cpu_seconds += worker.cpu_seconds
            for task in tasks:
                task.cancel()


async def _connect(worker: Worker, backend: Backend) -> None:
    where = backend.location.endpoint, backend.location.shares_disk
    await worker.ask("attach", backend.name, *where, backend.weights_version)
