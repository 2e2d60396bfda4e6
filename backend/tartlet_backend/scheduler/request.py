"""A pass or a generation, from its arrival to its last result."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tartlet_backend.kv.page import Page
from tartlet_backend.kv.sequence import Arrival, Sequence
from tartlet_backend.kv.trail import nearest
from tartlet_backend.plan.readouts import Attended, Options
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.constraints import Constraints, CountSlots
from tartlet_backend.scheduler.hooks import RequestHooks
from tartlet_backend.scheduler.readout_spec import ReadoutSpec
from tartlet_backend.scheduler.report import Report
from tartlet_backend.scheduler.run import Run


@dataclass(slots=True)
class Generation:
    stop_tokens: frozenset[int]
    prompt_length: int
    since: float  # Its arrival, and then its first token.


class Input:
    """The tokens that a request found uncomputed, and how many of them the cache has saved it."""

    def __init__(self, arrival: Arrival) -> None:
        self._waiting, self._traded, self._again = arrival

    def count(self, rows: int) -> None:
        self._waiting -= rows

    def settle(self) -> tuple[int, int] | None:
        """Once, when all is computed: the cached tokens, and those that no fork has counted."""
        if not self._traded:
            return None
        cached = max(0, min(self._traded, self._waiting))  # What it computed after all was no hit.
        self._traded = 0
        return cached, max(0, cached - self._again)


class Request:
    """A generation is a pass that appends its sample and goes on."""

    def __init__(
        self, forward: pb.Forward, run: Run, sequence: Sequence, arrival: Arrival | None = None
    ) -> None:
        """A *job*, the backend's own request, comes with its `arrival` at the cache."""
        self.id = forward.id
        self.run = run
        self.sequence = sequence
        self.is_job = arrival is not None
        self.then: Callable[[Request], None] | None = None  # Takes over once all is computed.
        self.target: Sequence | None = None  # For a job that moves its KV into this.
        # While its move waits: as many pages as that lacks. They get blocks, but hold no real KV.
        self.reservation: Sequence | None = None

        self.input = Input(arrival or sequence.arrive())
        self.spec = ReadoutSpec(forward)
        if sequence.trail and sequence:
            last = len(sequence) - 1
            sequence.trail.expect(sequence.pages, min(self.spec.indices, default=last), last)
        self.constraints = Constraints(forward, run, sequence)
        self.report = Report(forward, self.spec, run, sequence.hooks.has_effects)
        self.hooks = RequestHooks(forward, sequence, self.spec) if sequence.hooks else None
        self.generation: Generation | None = None
        if forward.HasField("generate"):
            stop_tokens = frozenset(forward.generate.stop_tokens)
            self.generation = Generation(stop_tokens, len(sequence), time.monotonic())

        shapes = forward.sampler.HasField("shaping")
        self.has_grammar = self.constraints.has_grammar
        self.has_options = shapes or self.has_grammar or self.spec.wants_details
        # Whether its persistent row says all about it.
        self.is_plain = not (self.has_options or sequence.variant or self.hooks)

        self.launched = 0  # Its readouts in steps that were launched.
        self.credit = 0  # For a generation: how many it may launch until its guest has read some.
        self.add_credit(forward.generate.credit)
        self.last_readout = 0  # Its number among the readouts of its latest step.
        self.arrived = 0  # The number of steps that had begun by then.
        self.has_begun = False
        self.fully_launched = False
        self.failed_steps = 0  # In a row.
        self.starved_steps = 0  # Likewise: those in which even the swap space had no room for it.
        self.rows_since_result = 0
        self.done = False
        self.failure: tuple[str, str] | None = None  # A kind and a message.

    @property
    def runnable(self) -> bool:
        has_more = self.launched < self.credit if self.generation else not self.fully_launched
        if has_more and self.has_grammar:
            return self.constraints.ready()
        return has_more

    @property
    def sequences(self) -> list[Sequence]:
        """Those whose pages it needs."""
        return [self.sequence] if self.reservation is None else [self.sequence, self.reservation]

    @property
    def pages(self) -> list[Page]:
        pages = self.sequence.pages
        return pages if self.reservation is None else pages + self.reservation.pages

    @property
    def growing(self) -> Sequence:
        """The sequence that it needs blocks for next. A reservation comes after all its tokens."""
        is_computed = self.sequence.first_waiting_page() == len(self.sequence.pages)
        return self.reservation if self.reservation is not None and is_computed else self.sequence

    @property
    def is_moving(self) -> bool:
        """It is past computing anything, and `then` counts on its KV."""
        return self.then is not None and self.fully_launched

    @property
    def token_is_on_device(self) -> bool:
        """A step in flight is sampling its next token."""
        return self.generation is not None and self.launched > self.report.received

    @property
    def first_needed(self) -> int:
        """The index of the first token that it must compute or read out at, or else the length."""
        length = len(self.sequence)
        readout = min(self.next_indices(1), default=length)
        if self.generation:  # Its placeholder may not be appended yet.
            readout = self.generation.prompt_length + self.launched - 1
        return min(readout, length - self.sequence.tokens_from_first_waiting())

    @property
    def tokens_wanted(self) -> int:
        """An estimate of the rows that it could use in the next step."""
        if self.token_is_on_device:
            return 1
        if self.sequence.trail and (needed := self.first_needed) < len(self.sequence):
            return len(self.sequence) - nearest(self.sequence.pages, needed)[0]
        readouts = 1 if self.generation else self.spec.total - self.launched
        return max(1, readouts, self.sequence.tokens_from_first_waiting())

    def reserve(self, page_count: int) -> None:
        """In place of its earlier reservation."""
        if self.reservation is not None:
            self.reservation.close()
        self.reservation = None
        if page_count:
            own = self.sequence
            self.reservation = Sequence(own.pool, own.owner, own.priority, scope=None)
            self.reservation.append([0] * (page_count * PAGE_SIZE))

    def add_credit(self, steps: int) -> None:
        self.credit = min(self.credit + steps, self.spec.total)

    def next_indices(self, limit: int) -> list[int]:
        """Those of its next readouts."""
        if self.generation:
            return [len(self.sequence) - 1]
        return self.spec.indices[self.launched : self.launched + limit]

    def next_options(
        self, index: int, counts: CountSlots, attended: Attended | None = None
    ) -> Options | None:
        """For its next readout. Masks are left out while its last token is on the device."""
        shaping = self.constraints.shaping(index, self.launched, self.token_is_on_device, counts)
        return self.spec.options(self.launched, shaping, attended)

    def rewind(self, counts: CountSlots) -> None:
        """Forgets the steps in flight."""
        self.launched = self.report.received
        self.fully_launched = False
        self.constraints.release(counts)
        if self.hooks:
            self.hooks.rewind()
        if self.generation:
            self.sequence.truncate(self.generation.prompt_length + self.launched)
