"""Shares a worker's thread among its guests."""

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

TICK_SECONDS = 0.001
ROUND_SECONDS = 0.004  # After this long, what the guests have asked for so far is sent.
# While a backend needs the cores, guests that hog them get a sixteenth. So much do they weigh, too.
REST_FACTOR = 15
LEAST_COST = 0.0001  # Of a slice, in seconds.


class Pace(IntEnum):
    REACTING = 0  # It has computed only briefly since it was woken, and may yet start more work.
    COMPUTING = 1
    HOGGING = 2  # Lately it has computed for much longer than a launch takes, and seldom waited.


class Runnable(Protocol):
    last_cost: float  # The CPU time of its last slice, with any work in threads before that.

    @property
    def tenant(self) -> str: ...

    @property
    def weights(self) -> tuple[float, float]:
        """Its tenant's, and its own within that."""

    @property
    def pace(self) -> Pace: ...

    def run_slice(self) -> bool:
        """Returns whether it was interrupted, and so wants another slice."""


class _Tenant:
    """Its guests take turns by self-clocked fair queueing: each waits for as long as it last ran,
    over its weight. Those that react have a clock of their own."""

    def __init__(self) -> None:
        self.virtual_time = 0.0  # Its CPU time over its weight. Being idle saves nothing up.
        self._heaps: list[list[tuple[float, int, Runnable]]] = [[] for _ in Pace]
        self._clocks = {True: 0.0, False: 0.0}  # By whether they react.
        self._order = itertools.count()

    def has(self, *paces: Pace) -> bool:
        return any(self._heaps[pace] for pace in paces)

    def push(self, guest: Runnable) -> None:
        pace = guest.pace
        weight = guest.weights[1] / (1 + REST_FACTOR * (pace == Pace.HOGGING))
        due = self._clocks[pace == Pace.REACTING] + max(guest.last_cost, LEAST_COST) / weight
        heapq.heappush(self._heaps[pace], (due, next(self._order), guest))

    def pop(self, *paces: Pace) -> tuple[Runnable, Pace]:
        pace = min(filter(self.has, paces), key=lambda pace: self._heaps[pace][0][:2])
        due, _, guest = heapq.heappop(self._heaps[pace])
        reacts = pace == Pace.REACTING
        self._clocks[reacts] = max(self._clocks[reacts], due)
        return guest, pace


class TimeSlicer:
    """Runs the ready guests in rounds: those that react, and then one that computes.

    Either way the tenant that has had the least comes first, and one that is ahead sits out.
    """

    def __init__(self, tick: Callable[[], None], end_round: Callable[[bool, bool], bool]) -> None:
        """`tick` advances the epoch. `end_round` learns whether all woken guests have reacted and
        whether any hogs wait, and says whether those should make way."""
        self._tick = tick
        self._end_round = end_round
        self._loop = asyncio.get_running_loop()
        self._tenants: dict[str, _Tenant] = {}
        self._ready: dict[_Tenant, None] = {}  # Those with a guest in a queue.
        self._clock = 0.0  # The least virtual time among them.
        self.cpu_seconds = 0.0  # Of all time slices.
        self._scheduled = False
        self._hogs_rest = False
        self._rest_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._ticking = threading.Event()
        threading.Thread(target=self._keep_time, daemon=True).start()

    def wake(self, guest: Runnable) -> None:
        self._queue(guest)
        self.request_round()

    def request_round(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._round)

    def _round(self) -> None:
        deadline = time.monotonic() + ROUND_SECONDS
        while self._give_slice(Pace.REACTING) and time.monotonic() < deadline:
            pass
        reacting, computing, hogging = (any(t.has(pace) for t in self._ready) for pace in Pace)
        # First, since their commands should not wait for those who only compute.
        make_way = self._end_round(not reacting, hogging) and hogging
        self._scheduled = False
        now = time.monotonic()
        self._hogs_rest = make_way and now < self._rest_until
        if computing or (hogging and not self._hogs_rest):
            self._loop.call_soon(self._compute)
        elif reacting:
            self.request_round()
        else:
            self._ticking.clear()  # An idle worker leaves the cores to the backend.
            if self._alarm:
                self._alarm.cancel()
            if hogging:
                self._alarm = self._loop.call_later(self._rest_until - now, self.request_round)

    def _compute(self) -> None:
        paces = [Pace.COMPUTING] if self._hogs_rest else [Pace.COMPUTING, Pace.HOGGING]
        self._give_slice(*paces)
        self.request_round()

    def _give_slice(self, *paces: Pace) -> bool:
        """To a guest of one of these paces, unless other tenants are due."""
        if not (tenant := self._next_tenant(paces)):
            return False
        if not self._ticking.is_set():
            self._ticking.set()
        guest, pace = tenant.pop(*paces)
        if not tenant.has(*Pace):
            del self._ready[tenant]
        started = time.thread_time()
        if guest.run_slice():
            self._queue(guest)
        if pace == Pace.HOGGING:
            self._rest_until = time.monotonic() + REST_FACTOR * (time.thread_time() - started)
        start = max(tenant.virtual_time, self._clock)
        tenant.virtual_time = start + guest.last_cost / guest.weights[0]
        return True

    def _next_tenant(self, paces: tuple[Pace, ...]) -> _Tenant | None:
        awake = (Pace.REACTING, Pace.COMPUTING) if self._hogs_rest else tuple(Pace)
        rivals = [tenant for tenant in self._ready if tenant.has(*awake)]
        rivals.sort(key=lambda tenant: tenant.virtual_time)
        if rivals:
            self._clock = max(self._clock, rivals[0].virtual_time)
        due = (t for t in rivals if t.virtual_time <= self._clock + ROUND_SECONDS)
        return next((tenant for tenant in due if tenant.has(*paces)), None)

    def _queue(self, guest: Runnable) -> None:
        if not (tenant := self._tenants.get(guest.tenant)):
            tenant = self._tenants[guest.tenant] = _Tenant()
        tenant.push(guest)
        self._ready[tenant] = None

    def _keep_time(self) -> None:
        while self._ticking.wait():
            time.sleep(TICK_SECONDS)
            self._tick()
