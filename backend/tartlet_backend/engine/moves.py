"""Moves KV out of pages and into others, on the engine's thread.

A move changes nothing until there is room for its new pages. If there is none, it waits in the
scheduler like any request, and is then tried again.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.engine.held_arrays import HeldArrays
from tartlet_backend.graph.history import History
from tartlet_backend.kv.page import GAP, Extra, Page
from tartlet_backend.kv.sequence import Failed, Sequence
from tartlet_backend.kv.store import Address, Saved
from tartlet_backend.kv.trail import nearest
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE, Layout, pages_for
from tartlet_backend.scheduler import pressure
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run
from tartlet_backend.scheduler.scheduler import Scheduler

ORIGINALS_PRIORITY = -1  # They are the first to be swapped.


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
            sequence.awaits = [Failed((error.kind, pressure.for_good(error.message)))]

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

        def move(old: Sequence, new: Sequence) -> None:
            data = read(old)
            old.truncate(0)
            self._fill(new, number, data)

        page_count = pages_for(len(indices) + (first - sequence.starts[number] if before else 0))
        lacks_kv = sequence.awaits or sequence.first_waiting_page() < len(sequence.pages)
        missing = page_count - sequence.pages_freed_from(number)
        job = data = None
        if lacks_kv or not self._pool.has_room(sequence.owner, missing):
            job = self._scheduler.start_job(sequence, run)
        else:
            with self.failing_later(sequence):
                data = read(sequence)
        # Also after a failure, since the worker's copy of the sequence has changed already.
        is_stale = sequence.is_stale
        sequence.truncate(first)
        sequence.is_stale = is_stale
        sequence.end_recomputable(first)
        sequence.append([token for token, _, _ in kept], [position for _, position, _ in kept])
        for index, (_, _, extra) in enumerate(kept, first):
            if extra and extra.embedding:
                sequence.set_extra(index, Extra(extra.embedding, 0))
        number = sequence.page_of(first)
        if job:
            self._after(job, sequence, page_count, move)
        elif data is not None:
            with self.failing_later(sequence):
                self._fill(sequence, number, data)

    def compact(self, request: Request, order: pb.Compact) -> bool:
        """Its sequence is computed, and is dropped if this fails. False if it must wait."""
        if not self._scheduler.find_room(request, pages_for(len(order.keep))):
            return False
        sequence = request.sequence
        data, positions = self._read_first_computed(sequence, order.keep)
        originals = self._lay_out_compacted(sequence, request.run, order, positions)
        if originals:
            self._fill_originals(originals, data, reserved=len(sequence.pages))
        self._fill_turned(sequence, order, data, positions)
        return True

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
            self._after(job, sequence, len(sequence.pages), move)
            if originals:
                originals.set_expendable(True)

    def install(self, request: Request, state: pb.State, data: Saved) -> bool:
        """Into its empty sequence. False if it must wait."""
        layout = Layout()
        layout.grow(len(state.tokens))
        _hide(layout, state)
        if (needed := layout.pages_with(0)) > self._pool.total:
            raise TartletError(
                "out-of-memory",
                f"it needs room for {needed * PAGE_SIZE:,} tokens, but the whole KV pool holds "
                f"{self._pool.total * PAGE_SIZE:,}. Raise --kv-tokens.",
            )
        if not self._scheduler.find_room(request, needed):
            return False
        self._lay_out(request.sequence, request.run, state)
        self._fill(request.sequence, 0, data.kv)
        if data.state_index:
            self._fill_state(request.sequence, data)
        return True

    def read_whole(self, sequence: Sequence) -> Saved:
        """With the checkpoint from which a readout at its last token would start."""
        kv = self.read(map(sequence.locate, sequence.visible_indices()))
        if (states := self._pool.states) and sequence:
            index, found = nearest(sequence.pages, len(sequence) - 1, states.settled)
            if found:
                return Saved(kv, states.store.read(found.slot, found.swap_slot), index)
        return Saved(kv)

    def read(self, locations: Iterable[tuple[Page, int]]) -> Any:
        addresses = []
        for page, at in locations:
            if at >= page.computed:
                raise TartletError("internal", "KV that was to be moved is missing.")
            addresses.append(Address(page.block, page.swap_slot, at))
        return self._pool.store.read(addresses)

    def _after(
        self,
        job: Request,
        sequence: Sequence,
        page_count: int,
        move: Callable[[Sequence, Sequence], None],
    ) -> None:
        """`move` gets the job's computed sequence, and a fork of this one as it is now.

        It empties the first, and then fills so many pages of the second.
        """
        target = job.target = sequence.fork(len(sequence))

        def work() -> None:
            if self._scheduler.find_room(job, page_count):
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

    def _fill_originals(self, originals: Sequence, data: Any, reserved: int = 0) -> None:
        """A sequence does without them if they don't fit beside `reserved` pages."""
        try:
            if not self._pool.has_room(originals.owner, len(originals.pages) + reserved):
                raise pressure.refusal(originals)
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
        is_stale = sequence.is_stale
        sequence.truncate(0)
        sequence.append(state.tokens, state.positions)
        sequence.is_stale = is_stale
        sequence.grammar_state = None
        for index, vector in state.fed.items():
            sequence.set_extra(index, Extra(vector, 0))
        _hide(sequence, state)
        if sequence:
            sequence.end_recomputable(0)  # This keeps it out of the prefix cache.
        sequence.hooks = History.of(self._arrays.read_hooks(run, state.hooks, state.arrays))

    def _fill(self, sequence: Sequence, first: int, data: Any) -> None:
        """Gives new pages, from a number on, the KV of their visible tokens."""
        pages = sequence.pages[first:]
        for page in pages:
            self._pool.release_source(page)
        self._allocate(sequence, pages)
        slots = list[int]()
        for page, bits in zip(pages, sequence.visible[first:], strict=True):
            if page is not GAP:
                page.computed = len(page.tokens)
                page.irreplaceable = True
                slots += [page.block * PAGE_SIZE + at for at in range(PAGE_SIZE) if bits >> at & 1]
        self._pool.store.write(data, slots)

    def _fill_state(self, sequence: Sequence, data: Saved) -> None:
        assert sequence.trail
        states = sequence.trail.states
        states.begin_step()  # None is being planned.
        states.keep_to_quota(sequence.owner, lambda _: False)
        slot = states.take_slot(lambda _: False)
        assert slot
        checkpoint = sequence.trail.hold(sequence.pages, data.state_index)
        states.fill(checkpoint, slot, sequence.owner, states.settled)
        states.store.write(data.state, slot)

    def _allocate(self, sequence: Sequence, pages: list[Page]) -> None:
        """There is room, so this only swaps. It fails if the swap file can't be written."""

        def queued() -> list[Sequence]:
            sequences = (each for r in self._scheduler.requests for each in r.sequences)
            return sorted(sequences, key=lambda each: not each.standing.seated)

        evictor = self._scheduler.new_evictor()
        evictor.protect(pages)
        evictor.wanted = queued
        if not all(evictor.allocate(page, sequence) for page in pages):
            raise pressure.refusal(sequence)


def _hide(layout: Layout, state: pb.State) -> None:
    for start, stop in zip(state.hidden[::2], state.hidden[1::2], strict=True):
        layout.hide(start, stop)
