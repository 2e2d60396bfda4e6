"""The step loop. It owns all state; other threads reach it through its inbox."""

import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from tartlet_backend.engine.connection import Connection
from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.engine.device_time import DeviceTime
from tartlet_backend.engine.held_adapters import HeldAdapters
from tartlet_backend.engine.held_arrays import HeldArrays
from tartlet_backend.engine.held_distributions import HeldDistributions
from tartlet_backend.engine.moves import Moves
from tartlet_backend.engine.transfers import Archive, Transfers
from tartlet_backend.grammar.masks import Grammars
from tartlet_backend.graph.types import ModelSizes
from tartlet_backend.kv.audit import audit
from tartlet_backend.kv.states import States
from tartlet_backend.plan import Executor, Launched
from tartlet_backend.plan.readouts import Readings
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.scheduler import Scheduler
from tartlet_backend.scheduler.step import Step

T = TypeVar("T")
log = logging.getLogger(__name__)
LINGER_SECONDS = (0.002, 0.020)  # The bounds of the wait for guests; between them, one step's time.
GRACE_SECONDS = 0.25
UNKNOWN_SIZES = ModelSizes(0, 0, 0)


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        archive: Archive,
        grammars: Grammars,
        overlap: bool,
        max_distributions: int = sys.maxsize,
        raise_if_lost: Callable[[], None] = lambda: None,
        sizes: ModelSizes = UNKNOWN_SIZES,
        array_bytes: int = sys.maxsize,
        clock: Callable[[], float] = time.perf_counter,
        uploads: dict[str, Any] | None = None,
    ) -> None:
        """With `overlap`, a step is launched before the one in flight is finished.

        `raise_if_lost` is called after each failure, and raises DeviceLost if that is its cause.
        Hooks are checked against `sizes`, and their arrays may take `array_bytes`. Runs are charged
        by the `clock`. The executor finds tenants' adapters in `uploads`.
        """
        self.clock = clock
        self._working_since = clock()
        self.scheduler = scheduler
        self.executor = executor
        self.overlap = overlap
        self.grammars = grammars
        self.held_distributions = HeldDistributions(max_distributions)
        self.device_errors = DeviceErrors(raise_if_lost)
        self.held_arrays = HeldArrays(executor, sizes, array_bytes, self.device_errors)
        self.moves = Moves(scheduler, self.device_errors, self.held_arrays, clock)
        self.adapters = HeldAdapters(scheduler.pool, {} if uploads is None else uploads)
        self.transfers = Transfers(
            scheduler, archive, self._in_background, self.moves, self.adapters
        )
        self._paused: Future[None] | None = None  # It is done once nothing uses the weights.
        self._stuck_since: float | None = None
        self._threads = ThreadPoolExecutor(1)  # One, so that a save never overtakes another.
        self.connections: list[Connection] = []
        self.inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._in_flight: list[tuple[Step, Launched | None]] = []
        self._device_time = DeviceTime(clock)
        self._finishes_first = False  # The step in flight, before the next is launched.

    def run(self) -> None:
        while True:
            started = self.clock()
            patience = self.transfers.expire()
            busy = self.step()
            self.report(idle=not busy)
            if busy:
                self._wait_for_guests(self.clock() - started)
            else:
                with suppress(Empty):
                    command = self.inbox.get(True, GRACE_SECONDS if self._stuck_since else patience)
                    self._working_since = self.clock()
                    command()
            for _ in range(self.inbox.qsize()):
                self.inbox.get()()
            self.report(idle=False)

    def ask(self, work: Callable[[], T]) -> T:
        """For other threads: has the engine's thread do the work, and waits for that."""
        answer: Future[T] = Future()
        self.inbox.put(lambda: answer.set_result(work()))
        return answer.result()

    def pause(self) -> None:
        """For another thread. Returns once the weights may change. Commands are still applied."""
        paused: Future[None] = Future()
        self.inbox.put(lambda: setattr(self, "_paused", paused))
        paused.result()

    def resume(self, weights_version: int) -> None:
        scheduler = self.scheduler
        # A frame has the tokens of one version.
        begun = (r for r in scheduler.requests if r.generation and r.report.samples)
        scheduler.changed.update(dict.fromkeys(begun))
        self.report(idle=True)
        scheduler.note_new_weights(weights_version)
        self.transfers.note_new_weights()
        self._paused = None
        for connection in self.connections:
            connection.tell()

    def step(self) -> bool:
        """Returns False when there is nothing to do until a command arrives."""
        busy = self._step()
        now = self.clock()
        self.scheduler.note_time(now - self._working_since)
        self._working_since = now
        return busy

    def _step(self) -> bool:
        scheduler = self.scheduler
        flying = self._in_flight
        try:
            if self._paused:
                self._finish_all_but(0)
                if self.transfers.hold_files() and not self._paused.done():
                    self._paused.set_result(None)
                return False
            if self._finishes_first:
                self._finishes_first = False
                self._finish_all_but(0)
                return True
            flying.append((step := scheduler.new_step(), None))
            plan = scheduler.schedule(step)
            for connection in self.connections:
                connection.tell_busy(step.has_work)
            if plan.row_count or plan.copies:
                if len(flying) == 1:
                    self._device_time.note_start()
                launched = self.executor.launch(plan)
                flying[-1] = step, launched
                if step.unmasked:  # The device runs the layers while the masks are made.
                    self._finish_all_but(1)
                launched.read_out(scheduler.late_masks(step))
            if not step.has_work:
                flying.pop()
                if not flying:
                    return self._handle_standstill(step)
            self._stuck_since = None
            # Finished one step late, so that the device never waits for Python.
            self._finish_all_but(1 if self.overlap and step.has_work else 0)
        except Exception as error:
            self.device_errors.raise_if_lost()
            log.exception("a step failed and is rolled back")
            scheduler.roll_back([step for step, _ in flying], error)
            flying.clear()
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
            self.device_errors.raise_if_lost()
            log.exception("a worker broke the protocol and is disconnected")
            self.disconnect(connection)

    def disconnect(self, connection: Connection) -> None:
        if not connection.closed:
            connection.close()
            self.connections.remove(connection)

    def status(self, check: bool = False, tenants: bool = False) -> pb.Status:
        scheduler = self.scheduler
        pool = self.scheduler.pool
        free = len(pool.free)
        cached = len(pool.cache.idle)
        used = {"in_use": pool.total - free - cached, "swapped": pool.swapped}
        wanted = [request.sequence for request in scheduler.requests if request.runnable]
        queued = sum(sequence.standing.skipped > 0 for sequence in wanted)
        reservations = sum(request.reservation is not None for request in scheduler.requests)
        idle = sum(not each.expendable for each in pool.sequences) - len(wanted) - reservations
        return pb.Status(
            pages=pb.Status.Pages(total=pool.total, free=free, cached=cached, **used),
            states=_count_states(pool.states) if pool.states else None,
            sequences=pb.Status.Sequences(idle=idle, queued=queued, active=len(wanted) - queued),
            steps=scheduler.steps,
            weights_version=scheduler.weights_version,
            adapters_in_use=self.adapters.sweep(),
            computed_tokens=scheduler.computed_tokens,
            cached_tokens=scheduler.cached_tokens,
            histograms=scheduler.metrics.report(),
            problems=audit(pool) if check else [],
            tenants={name: t.report() for name, t in scheduler.tenants.items()} if tenants else {},
        )

    def _finish_all_but(self, newest: int) -> None:
        while len(self._in_flight) > newest:
            step, launched = self._in_flight[0]
            readings = self._device_time.wait_for(launched) if launched else Readings()
            self.scheduler.commit(step, readings)
            del self._in_flight[0]

    def _handle_standstill(self, step: Step) -> bool:
        """With the pool and the swap space full, guests get a moment to let go of pages."""
        if step.has_changed:
            self._stuck_since = None
            return True
        self._stuck_since = (self._stuck_since or time.monotonic()) if step.starved else None
        if not self._stuck_since or time.monotonic() < self._stuck_since + GRACE_SECONDS:
            return False
        self._stuck_since = None
        self.scheduler.shed(step)
        return True

    def _in_background(
        self, work: Callable[[], Any], then: Callable[[Callable[[], Any]], None]
    ) -> None:
        # The callback must not name the future: in a cycle, a snapshot would stay mapped.
        submitted = self._threads.submit(work)
        submitted.add_done_callback(lambda done: self.inbox.put(lambda: then(done.result)))

    def _wait_for_guests(self, step_seconds: float) -> None:
        """Those just answered would otherwise split into several batches, which each take a step.

        If they react fast, one batch is best. Else two are, of which one computes while the other
        reacts. But a stream or a long input needs its next step right behind the one in flight.
        """
        if not self._guests_react():
            return
        device = self._device_time
        can_wait = any(step.ends_its_requests for step, _ in self._in_flight)
        shortest, longest = LINGER_SECONDS
        seconds = max(shortest, step_seconds, device.seconds_left if can_wait else 0)
        deadline = self.clock() + min(seconds, longest)
        with suppress(Empty):
            while self._guests_react() and (left := deadline - self.clock()) > 0:
                self.inbox.get(timeout=left)()
        self._finishes_first = can_wait and self._guests_were_fast()

    def _guests_were_fast(self) -> bool:
        slowest = max((each.lately_reacted_in for each in self.connections), default=0)
        return slowest < self._device_time.step_seconds / 2 and not self._guests_react()

    def _guests_react(self) -> bool:
        return any(connection.reacting for connection in self.connections)


def _count_states(states: States) -> pb.Status.Pages:
    free = len(states.free) + len(states.freed)
    cached = len(states.cached)
    used = {"in_use": states.total - free - cached, "swapped": states.swapped}
    return pb.Status.Pages(total=states.total, free=free, cached=cached, **used)
