"""Work that moves whole sequences: compacting, saving, loading, sharing and taking.

Each comes after a request has computed all that waits, and works on a sequence that no guest sees.
So it happens whole or not at all: when it fails, the worker drops that sequence.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from tartlet_backend.engine.held_adapters import HeldAdapters
from tartlet_backend.engine.moves import Moves
from tartlet_backend.graph.history import to_message
from tartlet_backend.kv.page import GAP
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.kv.store import Saved
from tartlet_backend.plan import Variant
from tartlet_backend.protocol import STALE, TartletError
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
    """Snapshot files. Both may raise a TartletError."""

    def save(self, order: pb.Save, data: Saved) -> None: ...

    def load(self, order: pb.Load) -> tuple[pb.State, Saved]: ...

    def end_load(self, order: pb.Load) -> None:
        """Until then it may be loaded again."""


class Shared(NamedTuple):
    sequence: Sequence
    state: pb.State
    size: int  # Of the state, and of the arrays of its hooks.
    expires_at: float
    lender: Run | None


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        archive: Archive,
        background: Background,
        moves: Moves,
        adapters: HeldAdapters,
    ) -> None:
        self._adapters = adapters
        self._scheduler = scheduler
        self._archive = archive
        self._background = background
        self._moves = moves
        self.shared: dict[tuple[str, str], Shared] = {}  # By tenant and name.
        self._next_expiry: float | None = None
        self._files: deque[Callable[[], None]] = deque()
        self._file_is_under_way = False
        self._holds_files = False

    def hold_files(self) -> bool:
        """No save or load begins until `note_new_weights`. False while one is still under way."""
        self._holds_files = True
        return not self._file_is_under_way

    def note_new_weights(self) -> None:
        """Shares end, or runs that begin from now on would build on the old ones. Loans stay."""
        for key in [key for key, shared in self.shared.items() if not shared.lender]:
            self.unshare(*key)
        self._holds_files = False
        self._start_next_file()

    def start(self, kind: str, order: Any, request: Request) -> None:
        self._moves.attempt(request, partial(getattr(self, f"_{kind}"), request, order))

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

    def _compact(self, request: Request, order: pb.Compact) -> None:
        if self._moves.compact(request, order):
            self._publish(request, order.state, with_arrays=False)

    def _save(self, request: Request, order: pb.Save) -> None:
        def begin() -> Callable[[], None]:
            sequence = request.sequence
            _check_fresh(sequence)
            visible = sequence.visible_indices()
            data = self._moves.read_whole(sequence)
            fed = {visible[n]: vector for n, vector in sequence.fed_vectors(visible).items()}
            arrays = sequence.hooks.arrays()

            def write() -> None:
                order.state.fed.update(fed)
                order.state.arrays.extend(map(to_message, arrays))
                self._archive.save(order, data)

            return write

        self._with_file(request, begin, lambda _: self._scheduler.finish(request))

    def _load(self, request: Request, order: pb.Load) -> None:
        def install(loaded: tuple[pb.State, Saved]) -> None:
            if self._moves.install(request, *loaded):
                self._publish(request, loaded[0], with_arrays=False)

        # One that must wait for room reads the file again, so as to hold no memory meanwhile.
        read = partial(self._archive.load, order)
        self._with_file(request, lambda: read, install, partial(self._archive.end_load, order))

    def _with_file(
        self,
        request: Request,
        begin: Callable[[], Callable[[], Any]],
        end: Callable[[Any], None],
        when_done: Callable[[], None] = lambda: None,
    ) -> None:
        """`begin` gives the work for the thread. One at a time, since each holds a copy of KV."""

        def start() -> None:
            work: list[Callable[[], Any]] = []
            self._moves.attempt(request, lambda: work.append(begin()))
            self._background(lambda: work and work.pop()(), finish)

        def finish(outcome: Callable[[], Any]) -> None:
            self._moves.attempt(request, lambda: end(outcome()))
            if request.done:
                when_done()
            self._file_is_under_way = False
            self._start_next_file()

        self._files.append(start)
        self._start_next_file()

    def _start_next_file(self) -> None:
        if self._files and not (self._file_is_under_way or self._holds_files):
            self._file_is_under_way = True
            self._files.popleft()()

    def _share(self, request: Request, order: pb.Share) -> None:
        self.expire()
        key = tenant, _ = request.run.tenant.name, order.name
        lender = None if order.seconds else request.run
        if not lender:
            _check_fresh(request.sequence)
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
        if not (shared := self.shared.get((request.run.tenant.name, name))):
            why = "Its time may be up, or the backend may have restarted or got new weights."
            raise TartletError("not-found", f"nothing is shared as {name!r}. {why}")
        sequence = request.sequence
        source = shared.sequence
        sequence.adopt(source, range(len(source.pages)))
        sequence.recomputable_prefix = source.recomputable_prefix
        source.note_use()
        if source.originals:
            sequence.set_originals(source.originals.fork(len(source.originals)))
        if source.scope is None:
            sequence.scope = None
        sequence.hooks = source.hooks
        self._publish(request, shared.state, with_arrays=True)

    def _publish(self, request: Request, state: pb.State, with_arrays: bool) -> None:
        """`with_arrays` adds those of its hooks, for a worker that has never seen them."""
        if request.run.unreported_bytes > MAX_STATE_BYTES:
            limit = f"{MAX_STATE_BYTES >> 20} MiB of tokens and notes"
            raise TartletError("limit-exceeded", f"a run may ask for {limit} at once. Await some.")
        request.sequence.variant = Variant.of(state.variant)
        self._adapters.require(request.sequence, request.run.tenant)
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


def _check_fresh(sequence: Sequence) -> None:
    if sequence.is_stale:
        raise TartletError(STALE, "some of its KV is of older weights.")


def _check_shares(others: list[Shared], new: Sequence, size: int, most_pages: int) -> None:
    sequences = [new, *(shared.sequence for shared in others)]
    advice = "Unshare some, or let them expire."
    if len(sequences) > MAX_SHARES:
        raise TartletError("limit-exceeded", f"{MAX_SHARES:,} names are shared already. {advice}")
    if size + sum(shared.size for shared in others) > MAX_STATE_BYTES:
        limit = f"{MAX_STATE_BYTES >> 20} MiB of tokens, notes and arrays"
        raise TartletError("limit-exceeded", f"a tenant's shares may have {limit}. {advice}")
    pages = len(set().union(*(sequence.pages for sequence in sequences)) - {GAP})
    # As for a run, the newest state counts only from the next call on.
    state_pages = new.pool.states.pages_each if new.pool.states else 0
    if 0 < most_pages < pages + len(others) * state_pages:
        limit = f"{most_pages * PAGE_SIZE:,} tokens (--guest-tokens)"
        if state_pages:
            limit += f", and each one's state counts as {state_pages * PAGE_SIZE:,}"
        raise TartletError("limit-exceeded", f"a tenant's shares may hold {limit}. {advice}")
