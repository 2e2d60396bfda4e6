"""One worker's handles: applies its commands, and gathers its results into frames."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, Protocol

from tartlet_backend.engine.checks import (
    check_append,
    check_compact,
    check_forward,
    check_indices,
    check_pages_alone,
    require,
)
from tartlet_backend.engine.device_errors import DeviceErrors
from tartlet_backend.engine.held_adapters import HeldAdapters
from tartlet_backend.engine.held_arrays import HeldArrays
from tartlet_backend.engine.held_distributions import HeldDistributions
from tartlet_backend.engine.moves import Moves
from tartlet_backend.engine.transfers import Transfers
from tartlet_backend.grammar.masks import Grammars, GrammarState
from tartlet_backend.kv.page import Extra
from tartlet_backend.kv.sequence import Sequence, keep_for_good
from tartlet_backend.plan import Executor, Variant
from tartlet_backend.plan.readouts import GREEDY, Readouts
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run
from tartlet_backend.scheduler.scheduler import Scheduler

RECENT_SECONDS = 0.1  # For so long, a worker's last reaction tells its pace.
HOLD_SECONDS = 0.010  # How long a generation's tokens may wait for others to share their frame.
MAX_JOBS = 16  # A run with more gets no echo, and so its guest waits.
FREE_SECONDS = 1e-4  # A shorter command is not worth tracing to its run.


class EngineParts(Protocol):
    """What a connection uses of the engine."""

    scheduler: Scheduler
    clock: Callable[[], float]
    moves: Moves
    transfers: Transfers
    grammars: Grammars
    held_distributions: HeldDistributions
    held_arrays: HeldArrays
    adapters: HeldAdapters
    device_errors: DeviceErrors
    executor: Executor


class Connection:
    def __init__(self, engine: EngineParts, send: Callable[[pb.Results | None], None]) -> None:
        """`send` takes each frame for the worker, and None when the connection has ended."""
        self.scheduler = engine.scheduler
        self._clock = engine.clock
        self._moves = engine.moves
        self._transfers = engine.transfers
        self._send = send
        self._grammars = engine.grammars
        self._distributions = engine.executor.distributions
        self._held = engine.held_distributions
        self._arrays = engine.held_arrays
        self._adapters = engine.adapters
        self._device_errors = engine.device_errors
        self.runs: dict[int, Run] = {}
        self.sequences: dict[int, tuple[Sequence, Run]] = {}
        self.requests: dict[int, Request] = {}
        self._latest: dict[int, int] = {}  # The last request of each sequence.
        self.closed = self._yielding = self._busy = False
        self._usage: list[pb.Usage] = []
        self._echoes: list[int] = []
        self._sent = self._awaited = self._settled = 0
        self._sent_at = 0.0
        self._answered_at = 0.0
        self._settled_at = 0.0

    @property
    def reacting(self) -> bool:
        """Guests have just been answered, and will probably send more work at once."""
        return self._settled < self._awaited and not self.closed

    @property
    def lately_reacted_in(self) -> float:
        """The seconds for which it was last `reacting`, or 0 if that is long ago."""
        is_recent = self._clock() - self._settled_at < RECENT_SECONDS
        return max(0, self._settled_at - self._answered_at) if is_recent else 0

    def apply(self, frame: pb.Commands) -> None:
        began = self._clock()
        if self._settled < self._awaited <= frame.settled:
            self._settled_at = began
        self._settled = frame.settled
        self._yielding = frame.yielding
        for command in frame.commands:
            kind = str(command.WhichOneof("kind"))
            getattr(self, f"_{kind}")(order := getattr(command, kind))
            now = self._clock()
            if now - began > FREE_SECONDS and (run := self._sender(kind, order)):
                run.charge(now - began)
            began = now

    def close(self) -> None:
        for run in list(self.runs):
            self._close_run(run)
        self.closed = True
        self._send(None)

    def report(self, idle: bool) -> None:
        """Sends what is due. When the engine is about to be idle, everything is."""
        changed = self.scheduler.changed
        if not (changed or self._usage or self._echoes):
            return
        now = time.monotonic()
        ready = [request for request in changed if self.requests.get(request.id) is request]
        echoes = self._take_echoes() if self._echoes else []
        urgent = self._usage or echoes or any(r.done or r.report.sent == 0 for r in ready)
        if not (urgent or (ready and (idle or now - self._sent_at > HOLD_SECONDS))):
            return
        self._sent_at = now
        for request in ready:
            del changed[request]
            if request.done:
                del self.requests[request.id]
                if not self.reacting:
                    self._answered_at = self._clock()
                self._awaited = self._sent + 1
                request.run.unreported_bytes = 0
        progress = [request.report.take(request.done, request.failure) for request in ready]
        self.tell(progress=progress, usage=self._usage, echoes=echoes)
        self._usage = []

    def tell(self, **news: Any) -> None:
        """Sends a frame. Even an empty one has the engine's state."""
        self._sent += 1
        version = self.scheduler.weights_version
        self._send(pb.Results(busy=self._busy, weights_version=version, **news))

    def _sender(self, kind: str, order: Any) -> Run | None:
        """Of a command that has been applied. Those that only let go of things are free."""
        if kind == "forward" and order.HasField("query"):
            order = order.query
        number = order if kind == "compute" else getattr(order, "sequence", None)
        if number in self.sequences:
            return self.sequences[number][1]
        return self.runs.get(getattr(order, "run", -1))

    def _take_echoes(self) -> list[int]:
        """Nobody waits for jobs or commands, so nothing else keeps a guest from piling them up."""
        jobs = Counter(request.run for request in self.scheduler.requests if request.is_job)
        asking = {n: self.runs[n] for n in self._echoes if n in self.runs}
        debts = self.scheduler.debts
        behind = {n for n, run in asking.items() if jobs[run] > MAX_JOBS or debts.holds_back(run)}
        due = [n for n in self._echoes if n not in behind]
        self._echoes = list(behind)
        return due

    def _idle(self, number: int) -> tuple[Sequence, Run]:
        """For a command that changes the sequence."""
        request = self.requests.get(self._latest.get(number, -1))
        sequence, run = self.sequences[number]
        busy = request and not request.done and request.sequence is sequence
        require(not busy, "a sequence changes only while no request runs on it")
        return sequence, run

    def tell_busy(self, busy: bool) -> None:
        if (busy := busy and self._yielding) != self._busy:
            self._busy = busy
            self.tell()

    def _echo(self, number: int) -> None:
        self._echoes.append(number)

    def _open_run(self, command: pb.OpenRun) -> None:
        require(command.run not in self.runs, "a run opens once")
        self.runs[command.run] = self.scheduler.open_run(command)

    def _close_run(self, number: int) -> None:
        run = self.runs.pop(number)
        for request in [request for request in self.requests.values() if request.run is run]:
            self._cancel(request.id)
        for job in [job for job in self.scheduler.requests if job.run is run]:
            self.scheduler.cancel(job)
        for sequence in list(run.sequences):
            self._drop(sequence)
        self._transfers.end_loans(run)
        self._held.drop(run, run.distributions)
        run.arrays.clear()
        run.end()
        usage = pb.Usage(
            run=number, computed_tokens=run.computed_tokens, cached_tokens=run.cached_tokens
        )
        self._usage.append(usage)

    def _create(self, command: pb.Create) -> None:
        require(command.sequence not in self.sequences, "a new sequence has a new number")
        run = self.runs[command.run]
        sequence = Sequence(self.scheduler.pool, run.tenant.pages, run.priority, run.tenant.name)
        self._adopt(command.sequence, sequence, run)

    def _fork(self, command: pb.Fork) -> None:
        parent, run = self.sequences[command.parent]
        require(command.sequence not in self.sequences, "a new sequence has a new number")
        require(command.length <= len(parent), "a fork is no longer than its parent")
        self._adopt(command.sequence, parent.fork(command.length), run)

    def _adopt(self, number: int, sequence: Sequence, run: Run) -> None:
        self.sequences[number] = sequence, run
        run.sequences.add(number)

    def _append(self, command: pb.Append) -> None:
        sequence, _ = self._idle(command.sequence)
        check_append(sequence, command)
        extras = enumerate(
            zip_longest(command.embeddings, command.unseen, fillvalue=b""), len(sequence)
        )
        sequence.append(command.tokens, command.positions)
        for index, (embedding, unseen) in extras:
            if embedding or unseen:
                sequence.set_extra(index, Extra(embedding, int.from_bytes(unseen, "little")))

    def _keep(self, command: pb.Keep) -> None:
        sequence, run = self._idle(command.sequence)
        require(command.indices, "something is kept")
        check_pages_alone(sequence)
        check_indices(sequence, command.indices, command.first)
        self._moves.keep(sequence, run, command.first, command.indices[:])

    def _recompact(self, command: pb.Recompact) -> None:
        sequence, run = self._idle(command.sequence)
        check_compact(sequence, command.compact)
        self._moves.compact_later(sequence, run, command.compact)

    def _derive(self, command: pb.Derive) -> None:
        @self._device_errors.blaming("making the distribution")
        def make(parts: list[Any]) -> Any:
            if command.weights:
                return self._distributions.mix([*zip(parts, command.weights, strict=True)])
            proposal = command.tokens[:], command.probabilities[:]
            return self._distributions.residual(parts[0], *proposal)

        run = self.runs[command.run]
        if command.parts:
            require(len(command.weights) in (0, len(command.parts)), "each part has a weight")
            self._held.derive(run, command.id, command.parts, make)
        else:
            self._held.drop(run, [command.id])

    def _put_array(self, command: pb.PutArray) -> None:
        if "array" in command:
            self._arrays.put(self.runs[command.run], command)
        else:
            self._arrays.drop(self.runs[command.run], command.id)

    def _query(self, command: pb.Forward) -> None:
        """Answered at once, since it needs no step."""
        run = self.runs[command.query.run]
        nothing = Sequence(self.scheduler.pool, run.tenant.pages, 0, None)
        nothing.close()
        request = self.requests[command.id] = Request(command, run, nothing)
        index = command.readouts[0]
        options = request.next_options(index, self.scheduler.count_slots)
        spec = request.spec
        readouts = Readouts.single(spec.noise_index(index), spec.sampling or GREEDY, options)
        try:
            row = self._held.row(run, command.query.distribution)
            with self._device_errors.blaming("reading the distribution"):
                readings = self._distributions.read(row, readouts)
        except TartletError as error:
            return self.scheduler.fail(request, error.kind, error.message)
        if any(map(math.isnan, readings.samples[0])):
            message = "the distribution and the sampler leave no token to draw."
            return self.scheduler.fail(request, "invalid-argument", message)
        request.report.receive(readings, 0)
        self.scheduler.finish(request)

    def _truncate(self, command: pb.Truncate) -> None:
        sequence, _ = self._idle(command.sequence)
        require(command.length <= len(sequence), "truncating makes nothing longer")
        sequence.truncate(command.length)

    def _drop(self, number: int) -> None:
        sequence, run = self._idle(number)
        del self.sequences[number]
        self._latest.pop(number, None)
        run.sequences.remove(number)
        sequence.close()

    def _hide(self, command: pb.Hide) -> None:
        sequence, run = self._idle(command.sequence)
        require(command.start <= command.stop <= len(sequence), "what is hidden is there")
        check_pages_alone(sequence)
        self.scheduler.compute_now(sequence, run)
        sequence.hide(command.start, command.stop)

    def _compute(self, number: int) -> None:
        self.scheduler.compute_now(*self._idle(number))

    def _join(self, command: pb.Join) -> None:
        sequence, _ = self._idle(command.sequence)
        check_pages_alone(sequence)
        for part in command.parts:
            source, _ = self._idle(part.sequence)
            require(source.visible[part.page], "a joined page has a visible token")
            keep_for_good([source.pages[part.page]])
            sequence.adopt(source, [part.page])

    def _configure(self, command: pb.Configure) -> None:
        sequence, run = self.sequences[command.sequence]
        if "variant" in command or "grammar" in command or command.hooks:
            self._idle(command.sequence)
        if command.HasField("priority"):
            sequence.priority = command.priority
            sequence.note_use()
        if command.HasField("prefix_cache"):
            sequence.scope = run.tenant.name if command.prefix_cache else None
        if command.HasField("variant"):
            sequence.variant = Variant.of(command.variant)
            self._adapters.require(sequence, run.tenant)
        if command.HasField("grammar"):
            start = command.grammar_start if "grammar_start" in command else len(sequence)
            sequence.grammar_state = self._start_grammar(command.grammar, start, run)
        if command.hooks:
            with self._moves.failing_later(sequence):
                changes = self._arrays.read_hooks(run, command.hooks)
                sequence.hooks = sequence.hooks.changed(changes)

    def _start_grammar(self, grammar: str, start: int, run: Run) -> GrammarState | None:
        return GrammarState(self._grammars, grammar, start, run) if grammar else None

    def _refuse_adapter(self, command: pb.RefuseAdapter) -> None:
        failure = command.error.kind, command.error.message
        self._adapters.refuse(command.adapter, self.runs[command.run].tenant, failure)

    def _unshare(self, command: pb.Unshare) -> None:
        self._transfers.unshare(self.runs[command.run].tenant.name, command.name)

    def _forward(self, command: pb.Forward) -> None:
        require(command.id not in self.requests, "a new request has a new number")
        if command.HasField("query"):
            return self._query(command)
        sequence, run = self._idle(command.sequence)
        check_forward(sequence, command)
        request = self.requests[command.id] = Request(command, run, sequence)
        self._latest[command.sequence] = command.id
        start = len(sequence) - command.generate.begun
        request.constraints.grammar_state = self._start_grammar(command.grammar, start, run)
        if kind := command.WhichOneof("then"):
            request.then = partial(self._transfers.start, kind, getattr(command, kind))
        try:
            self._held.reserve(run, command.probes.distributions)
        except TartletError as error:
            return self.scheduler.fail(request, error.kind, error.message)
        self.scheduler.submit(request)

    def _cancel(self, number: int) -> None:
        if request := self.requests.pop(number, None):  # Its end may have crossed this command.
            self.scheduler.cancel(request)

    def _credit(self, command: pb.Credit) -> None:
        if request := self.requests.get(command.id):
            request.add_credit(command.steps)
