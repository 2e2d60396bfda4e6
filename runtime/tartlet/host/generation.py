"""Of the `forward` interface: the decode loop that stays in the backend."""

from typing import NamedTuple

from tartlet.errors import TartletError, invalid
from tartlet.host.capacity import check_fits, remaining
from tartlet.host.holdings import Held
from tartlet.host.hooks import Column, columns
from tartlet.host.kv import Sequence
from tartlet.host.readouts import MAX_NUMBERS, Candidates, Samples
from tartlet.host.run import Run
from tartlet.host.sampling import Grammar
from tartlet.host.work import Work
from tartlet.text.codec import StreamDecoder
from tartlet.text.stops import StopMatcher
from tartlet_backend.protocol import EMBEDDED
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE

MAX_UNREAD = 256  # Steps, after which a generation pauses.
BATCH_STEPS = 64  # Steps that a batched generation gathers, and that one credit gives back.
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024


class Steps(NamedTuple):
    samples: Samples
    texts: list[str]
    finished: bool


class VersionedSteps(NamedTuple):
    steps: Steps
    weights_versions: list[int]


class Generation(Work):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._max_tokens: int | None = None
        self._stop_tokens = list(self._link.info.stop_tokens)
        self._stop_strings: list[str] = []
        self._batched = False
        self._grammar = ""
        self._loop: _Loop | None = None
        self._unread_pages: list[Held] = []
        self._last_read = pb.Progress()
        self._order = pb.Generate()
        self._recorded_bytes = 0

    @staticmethod
    def create(run: Run, sequence: Sequence) -> "Generation":
        return Generation(sequence)

    def set_max_tokens(self, count: int) -> None:
        self._max_tokens = count

    def set_stop_tokens(self, tokens: list[int]) -> None:
        self._link.codec.check(tokens)
        self._stop_tokens = list(set(tokens))

    def set_stop_strings(self, strings: list[str]) -> None:
        if "" in strings:
            raise invalid("a stop string is empty.")
        if len(strings) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in strings):
            raise TartletError(
                "limit-exceeded",
                f"a generation takes {MAX_STOPS} stop strings of {MAX_STOP_LENGTH:,} characters.",
            )
        self._stop_strings = strings

    def set_grammar(self, grammar: Grammar) -> None:
        self._grammar = grammar.text

    def set_batched(self, batched: bool) -> None:
        self._batched = batched

    def start(self) -> int:
        sequence = self._sequence
        sequence.check_idle()
        if self._loop:
            raise invalid("a generation starts once. Create another.")
        if not (length := sequence.length()):
            raise invalid("an empty context has no next token. Append something first.")
        sequence.check_visible(length - 1, "generate after")
        self._check_sampler()
        in_context, in_pool = remaining(sequence.link, sequence.layout, sequence.next_position())
        steps = min(in_context, in_pool if self._max_tokens is None else self._max_tokens)
        if self._stop_tokens or self._stop_strings or sequence.has_hooks():
            steps = min(steps, max(1, in_pool))  # It may well end before the pool is full.
        check_fits(sequence.link, sequence.layout, steps)
        recorded = sequence.hooks.recorded_numbers(length - 1) if sequence.has_hooks() else 0
        credit = max(1, min(MAX_UNREAD, MAX_NUMBERS // max(1, self._top, recorded)))
        numbers = len(self._stop_tokens) + min(credit, steps) * recorded
        self._portion = self._reserve(min(credit, steps), numbers, self._grammar)
        decoder = StreamDecoder(
            self._link.codec, [t for t in sequence.history[-4:] if t != EMBEDDED]
        )
        loop = _Loop(steps, self._top, self._stop_tokens, self._stop_strings, decoder)
        self._loop = loop
        loop.deaf = (self._sampler or pb.Sampler()).shaping.min_tokens
        if loop.reason:
            self._ticket = next(self.run.tickets)
            self.run.signal(self._ticket)
            return self._ticket
        loop.batch = max(1, min(BATCH_STEPS, credit // 2))
        loop.wake_at = loop.batch if self._batched else 1
        self._order = pb.Generate(
            max_tokens=loop.left,
            stop_tokens=self._stop_tokens,
            credit=credit,
            report_every=0 if self._stop_strings or self.run.trace else loop.wake_at,
        )
        if self.run.trace:
            self.run.trace.begin(self, "generation", sequence)
        self._ask_for_details([])
        return self._submit(
            sampler=self._sampler or pb.Sampler(),
            generate=self._order,
            grammar=self._grammar,
            past=sequence.hooks.past_for(length - 1),
        )

    def read_versioned(self) -> VersionedSteps:
        versions = self._loop.versions if self._loop else []
        return VersionedSteps(self.read(), versions if any(versions) else [])

    def read(self) -> Steps:
        if not (loop := self._loop):
            raise invalid("the generation has not been started.")
        self._raise_error()
        self._unread_pages = []
        sequence = self._sequence
        length = sequence.length()
        try:
            sequence.layout.check_room(len(loop.texts))
            self._count_records(loop.unread)
            sequence.hooks = sequence.hooks.after_steps(length, loop.unread, self.run.allowance)
        except TartletError as error:
            self._abort(error)
            raise
        if loop.failure and not loop.texts:
            self._abort(loop.failure)
            self._raise_error()
        steps = loop.unread
        loop.unread = pb.Progress()
        texts = loop.texts
        loop.texts = []
        loop.versions = []
        self._last_read = steps
        tokens = steps.tokens[:]
        self.run.ready.pop(self._ticket, None)
        sequence.add_generated(tokens, [effects.fed for effects in steps.effects])
        self.run.generated_tokens += len(tokens)
        loop.owed += len(tokens)
        if loop.failure:
            self.run.signal(self._ticket)
        elif loop.reason and self._running:
            if loop.stops.matched:  # The backend may have run ahead.
                self._sequence.cut(self._sequence.length())
            self._release()
        elif not loop.reason and loop.owed >= loop.batch:
            self._link.send(credit={"id": self._id, "steps": loop.owed})
            loop.owed = 0
        samples = Samples(tokens, steps.logprobs[:], steps.sampled_logprobs[:])
        return Steps(samples, texts, loop.reason is not None)

    def top(self) -> Candidates:
        return Candidates(self._last_read.top_tokens[:], self._last_read.top_logprobs[:])

    def entropies(self) -> list[float]:
        return self._last_read.entropies[:]

    def records(self) -> list[Column]:
        return columns(self._last_read.effects)

    def finish_reason(self) -> str | None:
        return self._loop.reason if self._loop else None

    def stop_string(self) -> str | None:
        return self._loop.stops.matched if self._loop else None

    def stop_hook(self) -> str | None:
        return self._loop.stop_hook if self._loop else None

    def cached_tokens(self) -> int:
        return self._loop.cached_tokens if self._loop else 0

    def _count_records(self, steps: pb.Progress) -> None:
        """A reply holds them all, and a guest that runs out of memory in a call just crashes."""
        self._recorded_bytes += sum(effects.ByteSize() for effects in steps.effects)
        if self._recorded_bytes > (mib := self.run.settings.guest_memory // 2) << 20:
            raise TartletError(
                "limit-exceeded",
                f"the hooks of one generation may record {mib:,} MiB, half of --guest-memory. "
                "Record less, or generate fewer tokens at a time.",
            )

    def _release(self) -> None:
        super()._release()
        self._unread_pages = []

    def _resubmit(self) -> None:
        loop = self._loop
        order = pb.Generate()
        assert loop
        if any(effects.fed for effects in loop.unread.effects):
            return self._abort(self._link.kv_lost("the KV of the vectors that a hook has fed"))
        self._link.send(append={"sequence": self._sequence.id, "tokens": loop.unread.tokens})
        order.CopyFrom(self._order)
        order.begun = order.max_tokens - loop.left
        order.max_tokens = loop.left
        order.credit -= loop.owed + len(loop.texts)
        order.report_every = 0  # The next batch may be nearly full, and the credit nearly spent.
        past = self._sequence.hooks.past_for(self._sequence.length() - 1, loop.unread)
        self._link.resubmit(self._id, generate=order, past=past)

    def _receive(self, progress: pb.Progress) -> None:
        loop = self._loop
        assert loop
        before = len(loop.texts)
        readings = self._take_readings(progress)
        loop.take(progress)
        loop.versions += [self._link.weights_version] * (len(loop.texts) - before)
        if (more := len(loop.texts) // PAGE_SIZE - len(self._unread_pages)) > 0:
            try:
                self._unread_pages += self._sequence.layout.holdings.take(more)
            except TartletError as error:
                return self._abort(error)
        if ended := loop.failure.kind if loop.failure else loop.reason:
            self._link.cancel(self._id)
        if trace := self.run.trace:  # Not in `read`: a batched generation is read late.
            unread = loop.unread.tokens
            trace.generate(self._sequence, unread[:before], unread[before:], readings)
            if ended:
                trace.end(self, ended, loop.cached_tokens)
        if ended or len(loop.texts) >= loop.wake_at:
            self.run.signal(self._ticket)


class _Loop:
    """A started generation's steps, between the backend and the guest."""

    def __init__(
        self, steps: int, top: int, stop_tokens: list[int], stops: list[str], decoder: StreamDecoder
    ) -> None:
        self.left = steps
        self.stops = StopMatcher(stops)
        self._top = top
        self._stop_tokens = frozenset(stop_tokens)
        self._decoder = decoder
        self.unread = pb.Progress()
        self.texts: list[str] = []
        self.versions: list[int] = []  # Of the weights, for each text.
        self.reason = None if steps else "length"
        self.stop_hook: str | None = None
        self.failure: TartletError | None = None
        self.deaf = 0  # Steps in which stop strings don't count yet.
        self.cached_tokens = self.owed = self.batch = self.wake_at = 0

    def take(self, progress: pb.Progress) -> None:
        for number, token in enumerate(progress.tokens, 1):
            self.left -= 1
            if progress.stopped_by and number == len(progress.tokens):
                self.stop_hook = progress.stopped_by
            stops = token in self._stop_tokens
            text = "" if stops else self._decoder.push((token,))
            if last := stops or not self.left or bool(self.stop_hook):
                text += self._decoder.flush()
            self.deaf -= 1
            self.texts.append(text if self.deaf >= 0 else self.stops.push(text, last))
            if last or self.stops.matched:
                self.reason = "stop" if stops or self.stops.matched or self.stop_hook else "length"
                break
        self.cached_tokens = max(self.cached_tokens, progress.cached_tokens)
        unread = self.unread
        count = len(self.texts)
        unread.MergeFrom(progress)
        if self.stops.matched:
            del unread.tokens[count:], unread.logprobs[count:], unread.sampled_logprobs[count:]
            del unread.top_tokens[count * self._top :], unread.top_logprobs[count * self._top :]
            del unread.entropies[count:], unread.effects[count:]
        if progress.HasField("error") and not self.reason:
            self.failure = TartletError(progress.error.kind, progress.error.message)
