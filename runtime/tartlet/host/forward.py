"""The `forward` interface."""

from itertools import pairwise
from typing import Any, NamedTuple

from tartlet.errors import TartletError, invalid
from tartlet.host.kv import Sequence
from tartlet.host.run import Resource, Run
from tartlet.host.sampling import Sampler
from tartlet.text.codec import StreamDecoder
from tartlet.text.stops import StopMatcher
from tartlet_backend.protocol import backend_pb2 as pb

MAX_UNREAD = 256  # Steps, after which a generation pauses.
BATCH_STEPS = 64  # Steps that a batched generation gathers, and that one credit gives back.
MAX_NUMBERS = 1 << 20  # In the top tokens or the targets of one pass, or of one `read`.
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024


class Samples(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    sampled_logprobs: list[float]


class Candidates(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


class Steps(NamedTuple):
    samples: Samples
    texts: list[str]
    finished: bool


class Work(Resource):
    """What a pass and a generation share: they hold a sequence while the backend works on it."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.run)
        self._sequence, self._link = sequence, sequence.link
        self._sampler: pb.Sampler | None = None
        self._top, self._entropy = 0, False
        self._id = self._ticket = 0
        self._holding = False
        self._error: TartletError | None = None

    def set_sampler(self, sampler: Sampler | None) -> None:
        self._sampler = sampler.snapshot() if sampler else None

    def set_top(self, k: int) -> None:
        if k > (size := self._link.info.vocab_size):
            raise invalid(f"top is {k:,}, but the vocabulary has {size:,} tokens.")
        self._top = k

    def set_entropy(self, wanted: bool) -> None:
        self._entropy = wanted

    def drop(self) -> None:
        super().drop()
        if self._holding:
            self._abort(TartletError("cancelled", "it was dropped."))
        self.run.ready.pop(self._ticket, None)

    def _submit(self, **fields: Any) -> int:
        self._id, self._ticket, self._error = next(self._link.ids), next(self.run.tickets), None
        self._holding, self._sequence.abort = True, self._abort
        options = {"sampler": self._sampler, "top": self._top, "entropy": self._entropy}
        names = {"id": self._id, "sequence": self._sequence.id}
        self._link.submit(names | options | fields, self._receive)
        return self._ticket

    def _receive(self, progress: pb.Progress) -> None:
        """Takes results from the backend."""

    def _release(self) -> None:
        self._holding, self._sequence.abort = False, None

    def _abort(self, error: TartletError) -> None:
        """Ends the work, and takes back what the guest has not seen."""
        self._link.cancel(self._id)
        self._sequence.cut(self._kept_length())
        self._release()
        self._error = error
        self.run.signal(self._ticket)

    def _kept_length(self) -> int:
        return self._sequence.length()

    def _raise_error(self) -> None:
        if self._error:  # A new one: a raised exception keeps its frames alive.
            raise TartletError(self._error.kind, self._error.message)


class Pass(Work):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._once: dict[str, list[int]] = {}
        self._length_before = 0
        self._result: pb.Progress | None = None

    @staticmethod
    def create(run: Run, sequence: Sequence) -> "Pass":
        return Pass(sequence)

    def set_readouts(self, indices: list[int]) -> None:
        self._once["readouts"] = indices

    def set_targets(self, tokens: list[int]) -> None:
        self._once["targets"] = tokens

    def set_positions(self, positions: list[int]) -> None:
        self._once["positions"] = positions

    def start(self, tokens: list[int]) -> int:
        sequence, once, self._once = self._sequence, self._once, {}
        sequence.check_idle()
        targets, length = once.get("targets", []), sequence.length() + len(tokens)
        readouts: list[int] = []
        if self._sampler is not None or self._top or self._entropy or targets:
            if length == 0:
                raise invalid("an empty context has no next token. Append something first.")
            readouts = once.get("readouts", [length - 1])
            self._check_readouts(readouts, targets, length)
        sequence.append(tokens, once.get("positions"))
        self._length_before, self._result = length - len(tokens), None
        return self._submit(readouts=readouts, targets=targets)

    def check(self) -> None:
        self._finished()

    def samples(self) -> Samples:
        result = self._finished()
        return Samples(result.tokens[:], result.logprobs[:], result.sampled_logprobs[:])

    def top(self) -> Candidates:
        result = self._finished()
        return Candidates(result.top_tokens[:], result.top_logprobs[:])

    def target_logprobs(self) -> list[float]:
        return self._finished().target_logprobs[:]

    def entropies(self) -> list[float]:
        return self._finished().entropies[:]

    def _check_readouts(self, readouts: list[int], targets: list[int], length: int) -> None:
        if any(a >= b for a, b in pairwise(readouts)):
            raise invalid("the indices of readouts must ascend.")
        if readouts and readouts[-1] >= length:
            raise invalid(f"cannot read out at index {readouts[-1]:,} of {length:,} tokens.")
        for index in readouts:
            if index < self._sequence.length():
                self._sequence.check_visible(index, "read out at")
        if targets and (not readouts or len(targets) % len(readouts)):
            raise invalid(
                f"{len(targets):,} targets don't divide among {len(readouts):,} readouts."
            )
        self._link.codec.check(targets)
        if (numbers := max(len(targets), self._top * len(readouts))) > MAX_NUMBERS:
            raise TartletError(
                "limit-exceeded",
                f"this pass would report {numbers:,} tokens, and the limit is {MAX_NUMBERS:,}. "
                "Split it, or lower top.",
            )

    def _receive(self, progress: pb.Progress) -> None:
        if progress.HasField("error"):
            return self._abort(TartletError(progress.error.kind, progress.error.message))
        self._result = progress
        self._release()
        self.run.generated_tokens += len(progress.tokens)
        self.run.signal(self._ticket)

    def _kept_length(self) -> int:
        return self._length_before

    def _finished(self) -> pb.Progress:
        self._raise_error()
        if self._holding:
            raise TartletError("busy", "the pass is still running. Wait for its ticket.")
        if self._result is None:
            raise invalid("the pass has not been started.")
        return self._result


class Generation(Work):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._max_tokens: int | None = None
        self._stop_tokens = list(self._link.info.stop_tokens)
        self._stop_strings: list[str] = []
        self._batched = False
        self._loop: _Loop | None = None
        self._last_read = pb.Progress()

    @staticmethod
    def create(run: Run, sequence: Sequence) -> "Generation":
        return Generation(sequence)

    def set_max_tokens(self, count: int) -> None:
        self._max_tokens = count

    def set_stop_tokens(self, tokens: list[int]) -> None:
        self._link.codec.check(tokens)
        self._stop_tokens = tokens

    def set_stop_strings(self, strings: list[str]) -> None:
        if "" in strings:
            raise invalid("a stop string is empty.")
        if len(strings) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in strings):
            raise TartletError(
                "limit-exceeded",
                f"a generation takes {MAX_STOPS} stop strings of {MAX_STOP_LENGTH:,} characters.",
            )
        self._stop_strings = strings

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
        in_context, in_pool = sequence.room()
        steps = min(in_context, in_pool if self._max_tokens is None else self._max_tokens)
        sequence.check_fits(steps)
        decoder = StreamDecoder(self._link.codec, sequence.history[-4:])
        loop = _Loop(steps, self._top, self._stop_tokens, self._stop_strings, decoder)
        self._loop = loop
        if loop.reason:
            self._ticket = next(self.run.tickets)
            self.run.signal(self._ticket)
            return self._ticket
        credit = min(MAX_UNREAD, MAX_NUMBERS // max(1, self._top))
        loop.batch = max(1, min(BATCH_STEPS, credit // 2))
        loop.wake_at = loop.batch if self._batched else 1
        generate = pb.Generate(
            max_tokens=loop.left,
            stop_tokens=self._stop_tokens,
            credit=credit,
            report_every=0 if self._stop_strings else loop.wake_at,
        )
        return self._submit(sampler=self._sampler or pb.Sampler(), generate=generate)

    def read(self) -> Steps:
        if not (loop := self._loop):
            raise invalid("the generation has not been started.")
        self._raise_error()
        if loop.failure and not loop.texts:
            self._abort(loop.failure)
            self._raise_error()
        steps, loop.unread, texts, loop.texts = loop.unread, pb.Progress(), loop.texts, []
        self._last_read = steps
        tokens = steps.tokens[:]
        self.run.ready.pop(self._ticket, None)
        self._sequence.extend(tokens)
        self.run.generated_tokens += len(tokens)
        loop.owed += len(tokens)
        if loop.failure:
            self.run.signal(self._ticket)
        elif loop.reason and self._holding:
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

    def finish_reason(self) -> str | None:
        return self._loop.reason if self._loop else None

    def stop_string(self) -> str | None:
        return self._loop.stops.matched if self._loop else None

    def cached_tokens(self) -> int:
        return self._loop.cached_tokens if self._loop else 0

    def _receive(self, progress: pb.Progress) -> None:
        loop = self._loop
        assert loop
        loop.take(progress)
        if ended := bool(loop.reason or loop.failure):
            self._link.cancel(self._id)
        if ended or len(loop.texts) >= loop.wake_at:
            self.run.signal(self._ticket)


class _Loop:
    """A started generation's steps, between the backend and the guest."""

    def __init__(
        self, steps: int, top: int, stop_tokens: list[int], stops: list[str], decoder: StreamDecoder
    ) -> None:
        self.left, self.stops = steps, StopMatcher(stops)
        self._top, self._stop_tokens, self._decoder = top, frozenset(stop_tokens), decoder
        self.unread = pb.Progress()
        self.texts: list[str] = []
        self.reason = None if steps else "length"
        self.failure: TartletError | None = None
        self.cached_tokens = self.owed = self.batch = self.wake_at = 0

    def take(self, progress: pb.Progress) -> None:
        for token in progress.tokens:
            self.left -= 1
            stops = token in self._stop_tokens
            text = "" if stops else self._decoder.push((token,))
            if last := stops or not self.left:
                text += self._decoder.flush()
            self.texts.append(self.stops.push(text, last))
            if last or self.stops.matched:
                self.reason = "stop" if stops or self.stops.matched else "length"
                break
        self.cached_tokens = max(self.cached_tokens, progress.cached_tokens)
        unread, count = self.unread, len(self.texts)
        unread.MergeFrom(progress)
        if self.stops.matched:
            del unread.tokens[count:], unread.logprobs[count:], unread.sampled_logprobs[count:]
            del unread.top_tokens[count * self._top :], unread.top_logprobs[count * self._top :]
            del unread.entropies[count:]
        if progress.HasField("error") and not self.reason:
            self.failure = TartletError(progress.error.kind, progress.error.message)
