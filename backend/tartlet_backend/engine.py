"""The step loop. It owns all state; other threads reach it through its inbox."""

import logging
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tartlet_backend.batch import Launched, Runner
from tartlet_backend.connection import Connection
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler import Scheduler
from tartlet_backend.step import Step

log = logging.getLogger(__name__)
LINGER_SECONDS = (0.002, 0.020)  # The bounds of the wait for guests; between them, one step's time.


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        """With `overlap`, a step is launched before the one in flight is finished."""
        self.scheduler, self.runner, self.overlap = scheduler, runner, overlap
        self.connections: list[Connection] = []
        self.inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._in_flight: list[tuple[Step, Launched | None]] = []

    def run(self) -> None:
        while True:
            started = time.monotonic()
            busy = self.step()
            self.report(idle=not busy)
            if busy:
                shortest, longest = LINGER_SECONDS
                self._linger(min(max(time.monotonic() - started, shortest), longest))
            else:
                self.inbox.get()()
            for _ in range(self.inbox.qsize()):
                self.inbox.get()()
            self.report(idle=False)

    def step(self) -> bool:
        """Returns False when there is nothing to do until a command arrives."""
        step = self.scheduler.schedule()
        if not step and not self._in_flight:
            return self.scheduler.break_deadlock()
        try:
            if step:
                self._in_flight.append((step, None))
                if step.batch.tokens or step.batch.copies:
                    self._in_flight[-1] = step, self.runner.launch(step.batch)
            # Finished one step late, so that the device never waits for Python.
            while len(self._in_flight) > (1 if step and self.overlap else 0):
                oldest, launched = self._in_flight[0]
                self.scheduler.commit(oldest, launched.finish() if launched else [])
                del self._in_flight[0]
        except Exception as error:
            log.exception("a step failed and is rolled back")
            self.scheduler.roll_back([step for step, _ in self._in_flight], error)
            self._in_flight.clear()
        return True

    def report(self, idle: bool) -> None:
        for connection in self.connections:
            connection.report(idle)

    def apply(self, connection: Connection, frame: pb.Commands) -> None:
        if connection.closed:
            return
        try:
            connection.apply(frame)
        except Exception:
            log.exception("a worker broke the protocol and is disconnected")
            self.disconnect(connection)

    def disconnect(self, connection: Connection) -> None:
        if not connection.closed:
            connection.close()
            self.connections.remove(connection)

    def status(self) -> pb.Status:
        scheduler, pool = self.scheduler, self.scheduler.pool
        free = len(pool.free)
        pages = pb.Status.Pages(total=pool.total, free=free, in_use=pool.total - free)
        return pb.Status(
            pages=pages, steps=scheduler.steps, computed_tokens=scheduler.computed_tokens
        )

    def _linger(self, seconds: float) -> None:
        """Waits for the guests just answered, which would otherwise split into two half batches."""
        deadline = time.monotonic() + seconds
        while any(connection.reacting for connection in self.connections):
            if (left := deadline - time.monotonic()) <= 0:
                return
            try:
                self.inbox.get(timeout=left)()
            except Empty:
                return
