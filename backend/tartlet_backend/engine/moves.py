"""Moves KV out of pages and into others, on the engine's thread."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.engine.held_arrays import HeldArrays
from tartlet_backend.graph.history import History
from tartlet_backend.kv.evictor import Evictor
from tartlet_backend.kv.page import GAP, NOWHERE, Extra, Page
from tartlet_backend.kv.sequence import Failed, Sequence
from tartlet_backend.kv.store import Address
from tartlet_backend.protocol import TRY_AGAIN, TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler import pressure
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run
from tartlet_backend.scheduler.scheduler import Scheduler

ORIGINALS_PRIORITY = -1  # They are the first to be swapped.
FEW_PAGES = 2  # So many, as `keep` needs, may be taken from anybody's work under way.


class Moves:
    def __init__(
        self,
        scheduler: Scheduler,
        device_errors: DeviceErrors,
        arrays: HeldArrays,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._device_errors = device_errors
        self._arrays = arrays
        self._clock = clock

    def attempt(self, request: Request, work: Callable[[], None]) -> None:
        """At the cost of the request's run. An error fails the request."""
        began = self._clock()
        try:
            if not request.done:
                with self._device_errors.blaming("moving the KV"):
                    work()
        except TartletError as refusal:
            self._scheduler.fail(request, refusal.kind, refusal.message)
        request.run.charge(self._clock() - began)

    @contextmanager
    def failing_later(self, sequence: Sequence) -> Iterator[None]:
        """For a command that has no answer: its error goes to all later work on the sequence."""
        try:
            with self._device_errors.blaming("moving the KV"):
                yield
        except TartletError as error:
            message = error.message.replace(TRY_AGAIN, "This context is lost: make it anew.")
            sequence.awaits = [Failed((error.kind, message))]

    def keep(self, sequence: Sequence, run: Run, first: int, indices: list[int]) -> None:
        """Moves tokens up to `first`, in place of the others from there on."""
        # The page that they move into is written anew, since it may be shared.
        number = sequence.page_of(first)
        before = [i for i in range(sequence.starts[number], first) if sequence.is_visible(i)]
        kept = [
            (p.tokens[at], p.positions[at], (p.extras or {}).get(at))
            for p, at in map(sequence.locate, indices)
        ]

        def read(source: Sequence) -> Any:
            return self.read(map(source.locate, before + indices))

        job = data = None
        if sequence.awaits or sequence.first_waiting_page() < len(sequence.pages):
            job = self._scheduler.start_job(sequence, run)  # Its KV was dropped, or was lost.
        else:
            with self.failing_later(sequence):
                data = read(sequence)
        # Also after a failure, since the worker's copy of the sequence has changed already.
        sequence.truncate(first)
        sequence.end_recomputable(first)
        sequence.append([token for token, _, _ in kept], [position for _, position, _ in kept])
        for index, (_, _, extra) in enumerate(kept, first):
            if extra and extra.embedding:
                sequence.set_extra(index, Extra(extra.embedding, 0))
        number = sequence.page_of(first)
        if job:
            self._after(job, sequence, lambda old, new: self._fill(new, number, read(old)))
        elif data is not None:
            with self.failing_later(sequence):
                self._fill(sequence, number, data)

    def compact(self, sequence: Sequence, run: Run, order: pb.Compact) -> None:
        """For a sequence that is computed, and that is dropped if this fails."""
        data, positions = self._read_first_computed(sequence, order.keep)
        originals = self._lay_out_compacted(sequence, run, order, positions)
        if originals:
            self._fill_originals(originals, data)
        self._fill_turned(sequence, order, data, positions)

    def compact_later(self, sequence: Sequence, run: Run, order: pb.Compact) -> None:
        """The sequence changes at once, and a job gives it its KV."""
        positions = [page.positions[at] for page, at in map(sequence.as_first_computed, order.keep)]
        job = self._scheduler.start_job(sequence, run)
        if job.sequence.originals is not None:  # They must stay as `positions` has them.
            job.sequence.originals.set_expendable(False)

        def move(old: Sequence, new: Sequence) -> None:
            data, found = self._read_first_computed(old, order.keep)
            # The originals come last, since a later job may hold on to their pages.
            keeps_originals = new.originals and found == positions
            unturned = self._read_first_computed(old, order.keep)[0] if keeps_originals else None
            old.truncate(0)
            self._fill_turned(new, order, data, found)
            if new.originals and unturned is not None:
                self._fill_originals(new.originals, unturned)

        with self.failing_later(sequence):
            originals = self._lay_out_compacted(sequence, run, order, positions)
            self._after(job, sequence, move)
            if originals:
                originals.set_expendable(True)

    def install(self, sequence: Sequence, run: Run, state: pb.State, data: Any) -> None:
        self._lay_out(sequence, run, state)
        self._fill(sequence, 0, data)

    def read(self, locations: Iterable[tuple[Page, int]]) -> Any:
        addresses = []
        for page, at in locations:
            if at >= page.computed:
                raise TartletError("internal", "KV that was to be moved is missing.")
            addresses.append(Address(page.block, page.swap_slot, at))
        return self._pool.store.read(addresses)

    def _after(
        self, job: Request, sequence: Sequence, move: Callable[[Sequence, Sequence], None]
    ) -> None:
        """`move` gets the job's computed sequence, and a fork of this one as it is now."""
        target = job.target = sequence.fork(len(sequence))

        def work() -> None:
            move(job.sequence, target)
            self._scheduler.finish(job)

        job.then = lambda _: self.attempt(job, work)

    def _read_first_computed(
        self, sequence: Sequence, indices: Iterable[int]
    ) -> tuple[Any, list[int]]:
        """The KV, and the positions for which its keys are turned."""
        if sequence.originals and sequence.originals.waiting_tokens():  # A job found no room.
            sequence.originals.truncate(0)
        locations = [sequence.as_first_computed(index) for index in indices]
        return self.read(locations), [page.positions[at] for page, at in locations]

    def _lay_out_compacted(
        self, sequence: Sequence, run: Run, order: pb.Compact, positions: list[int]
    ) -> Sequence | None:
        """Gives its new originals, if it needs any. They have no KV yet either."""
        state = order.state
        state.fed.update(sequence.fed_vectors(order.keep))
        self._lay_out(sequence, run, state)
        originals = None
        if self._pool.store.shifting_rounds and positions != state.positions:
            originals = Sequence(self._pool, sequence.owner, ORIGINALS_PRIORITY, scope=None)
            originals.append(state.tokens, positions)
        sequence.set_originals(originals)
        return originals

    def _fill_originals(self, originals: Sequence, data: Any) -> None:
        """A sequence does without them if they don't fit."""
        try:
            self._fill(originals, 0, data)
        except TartletError:
            originals.truncate(0)
        originals.set_expendable(True)

    def _fill_turned(
        self, sequence: Sequence, order: pb.Compact, data: Any, positions: list[int]
    ) -> None:
        shifts = [new - old for old, new in zip(positions, order.state.positions, strict=True)]
        if any(shifts):
            self._pool.store.shift_keys(data, shifts)
        self._fill(sequence, 0, data)

    def _lay_out(self, sequence: Sequence, run: Run, state: pb.State) -> None:
        sequence.truncate(0)
        sequence.append(state.tokens, state.positions)
        sequence.grammar_state = None
        for index, vector in state.fed.items():
            sequence.set_extra(index, Extra(vector, 0))
        for start, stop in zip(state.hidden[::2], state.hidden[1::2], strict=True):
            sequence.hide(start, stop)
        if sequence:
            sequence.end_recomputable(0)  # This keeps it out of the prefix cache.
        sequence.hooks = History.of(self._arrays.read_hooks(run, state.hooks, state.arrays))
        if (needed := sequence.pages_with(0)) > self._pool.total:
            raise TartletError(
                "out-of-memory",
                f"it needs room for {needed * PAGE_SIZE:,} tokens, but the whole KV pool holds "
                f"{self._pool.total * PAGE_SIZE:,}. Raise --kv-tokens.",
            )

    def _fill(self, sequence: Sequence, first: int, data: Any) -> None:
        """Gives new pages, from a number on, the KV of their visible tokens."""
        pages = sequence.pages[first:]
        self._allocate(sequence, pages)
        slots = list[int]()
        for page, bits in zip(pages, sequence.visible[first:], strict=True):
            if page is not GAP:
                self._pool.release_source(page)
                page.computed = len(page.tokens)
                page.irreplaceable = True
                slots += [page.block * PAGE_SIZE + at for at in range(PAGE_SIZE) if bits >> at & 1]
        self._pool.store.write(data, slots)

    def _allocate(self, sequence: Sequence, pages: list[Page]) -> None:
        """It can't wait for a later step. So if it must, it takes what those that run can spare."""
        scheduler = self._scheduler
        pool = self._pool
        owner = sequence.owner

        def missing() -> int:
            return sum(page.block == NOWHERE for page in pages)

        def queued() -> list[Sequence]:
            return [request.sequence for request in scheduler.requests]

        def redone() -> list[Sequence]:
            """They keep their KV, or moves that follow each other would never let them end."""
            return [r.sequence for r in scheduler.requests if r.rows_since_result > len(r.sequence)]

        def new_evictor(takes_from_all: bool, floor: int) -> Evictor:
            evictor = scheduler.new_evictor()
            evictor.protect(pages)
            evictor.floor = floor
            if len(pages) > FEW_PAGES:
                needing = evictor.needing_kv
                evictor.needing_kv = lambda: needing() + redone()
            if takes_from_all:
                evictor.queued = queued
            return evictor

        def is_enough(evictor: Evictor) -> bool:
            room = len(pool.free) + len(pool.cache.idle) + pool.swap_total - pool.swapped
            return room + evictor.most_to_drop_for(owner) >= missing()

        def attempt(evictor: Evictor) -> bool:
            return all(evictor.allocate(page, sequence) for page in pages)

        sparing = new_evictor(takes_from_all=len(pages) <= FEW_PAGES, floor=0)
        sparing.wanted = lambda: [each for each in queued() if each.standing.seated]
        if attempt(sparing):
            return
        is_dispensable = sequence.priority == ORIGINALS_PRIORITY
        if is_dispensable or pressure.is_over_quota(sequence):
            raise pressure.refusal(sequence)
        claim = owner.held + missing()
        is_modest = len(pages) <= FEW_PAGES or claim <= pressure.equal_share(sequence)
        if not is_enough(new_evictor(takes_from_all=True, floor=claim)):
            scheduler.reclaim_for(sequence, [])
        # It counts first, or one that fails again and again would undo all of another's work.
        evictor = new_evictor(takes_from_all=is_modest, floor=claim)
        if not (is_enough(evictor) and attempt(evictor)):
            raise pressure.refusal(sequence)
