"""Work that moves whole sequences: compacting, saving, loading, sharing and taking.

Each comes after a request has computed all that waits, and works on a sequence that no guest sees.
So it happens whole or not at all: when it fails, the worker drops that sequence.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.engine.held_arrays import HeldArrays
from tartlet_backend.graph.history import History, to_message
from tartlet_backend.kv.evictor import Evictor
from tartlet_backend.kv.page import GAP, Extra, Page
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.kv.store import Address
from tartlet_backend.plan import Variant
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run
from tartlet_backend.scheduler.scheduler import Scheduler

MAX_SHARES = 1024  # For each tenant.
# Of tokens, notes and arrays: in a tenant's shares, and on their way to a run.
MAX_STATE_BYTES = 256 << 20
LOAN_SECONDS = 24 * 3600
# Runs work in a thread. Back on the engine's, its callback gets a function that gives the outcome.
Background = Callable[[Callable[[], Any], Callable[[Callable[[], Any]], None]], None]


class Archive(Protocol):
    """Snapshot files. `data` is the KV of the visible tokens. Both may raise a TartletError."""

    def save(self, order: pb.Save, data: Any) -> None: ...

    def load(self, order: pb.Load) -> tuple[pb.State, Any]: ...


class Shared(NamedTuple):
    sequence: Sequence
    state: pb.State
    size: int  # Of the state, and of the arrays of its hooks.
    expires_at: float
    lender: Run | None


@dataclass
class _Failed:
    failure: tuple[str, str]
    done: bool = True


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        archive: Archive,
        background: Background,
        device_errors: DeviceErrors,
        arrays: HeldArrays,
    ) -> None:
        self._arrays = arrays
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._archive = archive
        self._background = background
        self._device_errors = device_errors
        self.shared: dict[tuple[str, str], Shared] = {}  # By tenant and name.
        self._next_expiry: float | None = None
        self._files: deque[Callable[[], None]] = deque()  # The first is under way.

    def start(self, kind: str, order: Any, request: Request) -> None:
        self._attempt(request, partial(getattr(self, f"_{kind}"), request, order))

    def keep(self, sequence: Sequence, first: int, indices: list[int]) -> None:
        """Moves computed tokens up to `first`, in place of the others from there on."""
        # The page that they move into is written anew, since it may be shared.
        number = sequence.page_of(first)
        before = [i for i in range(sequence.starts[number], first) if sequence.is_visible(i)]
        kept = [
            (p.tokens[at], p.positions[at], (p.extras or {}).get(at))
            for p, at in map(sequence.locate, indices)
        ]
        data = None
        with self.failing_later(sequence):
            data = self._read(map(sequence.locate, before + indices))
        # Also after a failure, since the worker's copy of the sequence has changed already.
        sequence.truncate(first)
        sequence.end_recomputable(first)
        sequence.append([token for token, _, _ in kept], [position for _, position, _ in kept])
        for index, (_, _, extra) in enumerate(kept, first):
            if extra and extra.embedding:
                sequence.set_extra(index, Extra(extra.embedding, 0))
        with self.failing_later(sequence):
            if data is not None and not self._fill(sequence, sequence.page_of(first), data):
                raise TartletError("out-of-memory", self._scheduler.full_message())

    def unshare(self, tenant: str, name: str) -> None:
        if shared := self.shared.pop((tenant, name), None):
            shared.sequence.close()

    def end_loans(self, run: Run) -> None:
        for key in [key for key, shared in self.shared.items() if shared.lender is run]:
            self.unshare(*key)

    def expire(self) -> float | None:
        """Ends the shares whose time is up. Returns the seconds until it should be called again."""
        now = time.monotonic()
        if self._next_expiry is not None and self._next_expiry <= now:
            for key in [key for key, shared in self.shared.items() if shared.expires_at <= now]:
                self.unshare(*key)
            self._next_expiry = min((s.expires_at for s in self.shared.values()), default=None)
        return None if self._next_expiry is None else self._next_expiry - now

    @contextmanager
    def failing_later(self, sequence: Sequence) -> Iterator[None]:
        """For a command that has no answer: its error goes to all later work on the sequence."""
        try:
            with self._device_errors.blaming("moving the KV"):
                yield
        except TartletError as error:
            sequence.awaits = [_Failed((error.kind, error.message))]

    def _attempt(self, request: Request, work: Callable[[], None]) -> None:
        try:
            if not request.done:
                with self._device_errors.blaming("moving the KV"):
                    work()
        except TartletError as refusal:
            self._scheduler.fail(request, refusal.kind, refusal.message)

    def _compact(self, request: Request, order: pb.Compact) -> None:
        sequence = request.sequence
        state = order.state
        store = self._pool.store
        locations = [sequence.as_first_computed(index) for index in order.keep]
        data = self._read(locations)
        state.fed.update(sequence.fed_vectors(order.keep))
        before = [page.positions[at] for page, at in locations]
        shifts = [new - old for old, new in zip(before, state.positions, strict=True)]
        sequence.truncate(0)
        if not any(shifts):
            return self._install(request, state, data)
        originals = Sequence(self._pool, priority=-1, scope=None)  # The first to be swapped.
        try:
            if store.shifting_rounds:
                originals.append(state.tokens, before)
                if not self._fill(originals, 0, data):
                    originals.truncate(0)
            originals.expendable = True
            store.shift_keys(data, shifts)
            self._install(request, state, data)
        finally:
            sequence.set_originals(originals)  # Last, since installing would truncate them.

    def _save(self, request: Request, order: pb.Save) -> None:
        def begin() -> Callable[[], None]:
            sequence = request.sequence
            visible = sequence.visible_indices()
            data = self._read(map(sequence.locate, visible))
            fed = {visible[n]: vector for n, vector in sequence.fed_vectors(visible).items()}
            arrays = sequence.hooks.arrays()

            def write() -> None:
                order.state.fed.update(fed)
                order.state.arrays.extend(map(to_message, arrays))
                self._archive.save(order, data)

            return write

        self._with_file(request, begin, lambda _: self._scheduler.finish(request))

    def _load(self, request: Request, order: pb.Load) -> None:
        work = partial(self._archive.load, order)
        self._with_file(request, lambda: work, lambda loaded: self._install(request, *loaded))

    def _with_file(
        self, request: Request, begin: Callable[[], Callable[[], Any]], end: Callable[[Any], None]
    ) -> None:
        """`begin` gives the work for the thread. One at a time, since each holds a copy of KV."""

        def start() -> None:
            work: list[Callable[[], Any]] = []
            self._attempt(request, lambda: work.append(begin()))
            self._background(lambda: work and work.pop()(), finish)

        def finish(outcome: Callable[[], Any]) -> None:
            self._attempt(request, lambda: end(outcome()))
            self._files.popleft()
            if self._files:
                self._files[0]()

        self._files.append(start)
        if len(self._files) == 1:
            start()

    def _share(self, request: Request, order: pb.Share) -> None:
        self.expire()
        key = tenant, _ = request.run.tenant, order.name
        lender = None if order.seconds else request.run
        arrays = request.sequence.hooks.arrays()
        size = order.state.ByteSize() + sum(array.type.nbytes for array in arrays)
        if not lender:
            others = (s for k, s in self.shared.items() if k[0] == tenant and k != key)
            named = [shared for shared in others if not shared.lender]
            _check_shares(named, request.sequence, size, order.most_pages)
        self.unshare(*key)
        expires_at = time.monotonic() + (order.seconds or LOAN_SECONDS)
        sequence = request.sequence.fork(len(request.sequence))
        self.shared[key] = Shared(sequence, order.state, size, expires_at, lender)
        self._next_expiry = min(self._next_expiry or expires_at, expires_at)
        self._scheduler.finish(request)

    def _take(self, request: Request, name: str) -> None:
        self.expire()
        if not (shared := self.shared.get((request.run.tenant, name))):
            why = "Its time may be up, or the backend may have restarted."
            raise TartletError("not-found", f"nothing is shared as {name!r}. {why}")
        sequence = request.sequence
        source = shared.sequence
        sequence.adopt(source, range(len(source.pages)))
        sequence.recomputable_prefix = source.recomputable_prefix
        source.used_at = next(self._pool.clock)
        if source.originals:
            sequence.set_originals(source.originals.fork(len(source.originals)))
        if source.scope is None:
            sequence.scope = None
        sequence.hooks = source.hooks
        self._publish(request, shared.state, with_arrays=True)

    def _read(self, locations: Iterable[tuple[Page, int]]) -> Any:
        return self._pool.store.read(
            [Address(page.block, page.swap_slot, at) for page, at in locations]
        )

    def _install(self, request: Request, state: pb.State, data: Any) -> None:
        sequence = request.sequence
        pool = self._pool
        sequence.truncate(0)
        sequence.append(state.tokens, state.positions)
        sequence.hooks = History.of(self._arrays.read_hooks(request.run, state.hooks, state.arrays))
        for index, vector in state.fed.items():
            sequence.set_extra(index, Extra(vector, 0))
        for start, stop in zip(state.hidden[::2], state.hidden[1::2], strict=True):
            sequence.hide(start, stop)
        if sequence:
            sequence.end_recomputable(0)  # This keeps it out of the prefix cache.
        if (needed := sequence.pages_with(0)) > pool.total:
            raise TartletError(
                "out-of-memory",
                f"it needs room for {needed * PAGE_SIZE:,} tokens, but the whole KV pool holds "
                f"{pool.total * PAGE_SIZE:,}. Raise --kv-tokens.",
            )

        if not self._fill(sequence, 0, data):
            return self._scheduler.give_up(request)
        self._publish(request, state, with_arrays=False)

    def _fill(self, sequence: Sequence, first: int, data: Any) -> bool:
        """Gives private pages, from a number on, the KV of their visible tokens."""
        evictor = Evictor(self._pool)
        slots = list[int]()
        evictor.queued = lambda: [queued.sequence for queued in self._scheduler.requests]
        pages = list(zip(sequence.pages[first:], sequence.visible[first:], strict=True))
        evictor.protect([page for page, _ in pages])
        if not all(evictor.allocate(page) for page, _ in pages):
            return False
        for page, bits in pages:
            if page is not GAP:
                self._pool.release_source(page)
                page.computed = len(page.tokens)
                slots += [page.block * PAGE_SIZE + at for at in range(PAGE_SIZE) if bits >> at & 1]
        self._pool.store.write(data, slots)
        return True

    def _publish(self, request: Request, state: pb.State, with_arrays: bool) -> None:
        """`with_arrays` adds those of its hooks, for a worker that has never seen them."""
        if request.run.unreported_bytes > MAX_STATE_BYTES:
            limit = f"{MAX_STATE_BYTES >> 20} MiB of tokens and notes"
            raise TartletError("limit-exceeded", f"a run may ask for {limit} at once. Await some.")
        request.sequence.variant = Variant.of(state.variant)
        request.sequence.grammar_state = None
        progress = request.report.progress
        progress.state.CopyFrom(state)
        progress.state.fed.clear()
        if with_arrays:
            progress.state.arrays.extend(map(to_message, request.sequence.hooks.arrays()))
        request.run.unreported_bytes += progress.state.ByteSize()
        progress.starts.extend(request.sequence.starts)
        progress.visible.extend(request.sequence.visible)
        self._scheduler.finish(request)


def _check_shares(others: list[Shared], new: Sequence, size: int, most_pages: int) -> None:
    sequences = [new, *(shared.sequence for shared in others)]
    advice = "Unshare some, or let them expire."
    if len(sequences) > MAX_SHARES:
        raise TartletError("limit-exceeded", f"{MAX_SHARES:,} names are shared already. {advice}")
    if size + sum(shared.size for shared in others) > MAX_STATE_BYTES:
        limit = f"{MAX_STATE_BYTES >> 20} MiB of tokens, notes and arrays"
        raise TartletError("limit-exceeded", f"a tenant's shares may have {limit}. {advice}")
    if 0 < most_pages < len(set().union(*(sequence.pages for sequence in sequences)) - {GAP}):
        limit = f"{most_pages * PAGE_SIZE:,} tokens (--guest-tokens)"
        raise TartletError("limit-exceeded", f"a tenant's shares may hold {limit}. {advice}")
