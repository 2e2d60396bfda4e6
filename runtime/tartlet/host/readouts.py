"""Of the `forward` interface: the records of results, and distributions."""

import math
from typing import Any, NamedTuple

from tartlet.errors import TartletError, invalid
from tartlet.host.allowance import Portion
from tartlet.host.link import Link
from tartlet.host.run import Resource, Run
from tartlet.host.sampling import Sampler
from tartlet.host.token_details import DetailedRequest, Reading
from tartlet_backend.protocol import backend_pb2 as pb

MAX_NUMBERS = 1 << 20  # In one kind of result of one pass, or of one `read`.
MAX_ARRAY_NUMBERS = 1 << 23  # The same for a result that crosses as an array.
NUMBER_BYTES = 8
MAX_DISTRIBUTIONS = 1024  # For each run. Each is as wide as the vocabulary.


class Samples(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    sampled_logprobs: list[float]


class Candidates(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def check_numbers(count: int, limit: int = MAX_NUMBERS) -> None:
    if count > limit:
        raise TartletError(
            "limit-exceeded",
            f"this pass would report {count:,} numbers of one kind, and the limit is "
            f"{limit:,}. Split it, or read out less.",
        )


def _row_weight(link: Link) -> int:
    """The backend works on a distribution at once, between its steps."""
    return link.info.vocab_size // 16


class Reader(Resource):
    """Asks the backend for readouts."""

    def __init__(self, run: Run, link: Link) -> None:
        super().__init__(run)
        self._link = link
        self._sampler: pb.Sampler | None = None
        self._top = 0
        self._entropy = False
        self._id = self._ticket = self._weights_version = 0
        self._running = False
        self._result: pb.Progress | None = None
        self._error: TartletError | None = None
        self._portion: Portion | None = None
        self._detailed: DetailedRequest | None = None

    def set_sampler(self, sampler: Sampler | None) -> None:
        self._sampler = sampler.snapshot() if sampler else None

    def set_top(self, k: int) -> None:
        if k > (size := self._link.info.vocab_size):
            raise invalid(f"top is {k:,}, but the vocabulary has {size:,} tokens.")
        self._top = k

    def set_entropy(self, wanted: bool) -> None:
        self._entropy = wanted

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

    def weights_version(self) -> int:
        return self._weights_version

    def drop(self) -> None:
        super().drop()
        self._link.cancel(self._id)
        self.run.ready.pop(self._ticket, None)
        if self.run.trace:
            self.run.trace.end(self, "cancelled")

    def _check_sampler(self) -> None:
        """A sampler belongs to no model, so its tokens are checked when it is used."""
        if (sampler := self._sampler) is not None and sampler.HasField("shaping"):
            shaping = sampler.shaping
            for tokens in (shaping.bias_tokens, shaping.allowed, shaping.banned):
                self._link.codec.check(tokens)

    def _reserve(self, readouts: int, numbers: int = 0, grammar: str = "") -> Portion:
        """For a request and its answer. `numbers` are those besides samples and `top`."""
        numbers += readouts * (self._top + 2)
        sampler = self._sampler.ByteSize() if self._sampler else 0
        return self.run.allowance.take(NUMBER_BYTES * numbers + sampler + len(grammar))

    def _ask_for_details(self, targets: list[int]) -> None:
        """For the next request, which has readouts."""
        if self.run.trace and self.run.trace.has_tokens:
            self._detailed = DetailedRequest(self._link.codec, self._top, self._entropy, targets)

    def _take_readings(self, progress: pb.Progress) -> list[Reading]:
        """Leaves only what the guest has asked for. A full trace gets none."""
        if not self._detailed:
            return []
        readings = self._detailed.readings(progress) if self.run.trace else []
        self._detailed.remove_extras(progress)
        return readings

    def _submit(self, **fields: Any) -> int:
        self._id = next(self._link.ids)
        self._ticket = next(self.run.tickets)
        self._running = True
        self._result = None
        self._error = None
        options = {"sampler": self._sampler, "top": self._top, "entropy": self._entropy}
        if self._detailed:
            options |= self._detailed.options
        self._link.submit({"id": self._id} | options | fields, self._receive)
        return self._ticket

    def _receive(self, progress: pb.Progress) -> None:
        self._running = False
        if self.run.trace:
            self.run.trace.end(self, progress.error.kind or "done", progress.cached_tokens)
        if progress.HasField("error"):
            self._error = TartletError(progress.error.kind, progress.error.message)
        else:
            self._result = progress
            self._weights_version = self._link.weights_version
            self.run.generated_tokens += len(progress.tokens)
        self.run.signal(self._ticket)

    def _raise_error(self) -> None:
        if self._error:  # A new one: a raised exception keeps its frames alive.
            raise TartletError(self._error.kind, self._error.message)

    def _finished(self) -> pb.Progress:
        self._raise_error()
        if self._running:
            raise TartletError("busy", "it is still running. Wait for its ticket.")
        if self._result is None:
            raise invalid("it has not been started.")
        return self._result


class Distribution(Resource):
    def __init__(self, run: Run, link: Link, index: int, compacted: int) -> None:
        """`index` and `compacted` are those of its readout, and fix the noise of its draws."""
        Distribution.check_room(run, 1)
        super().__init__(run)
        run.distributions += 1
        self.link = link
        self.id = next(link.ids)
        self.index = index
        self.compacted = compacted
        self.lost = False

    @staticmethod
    def check_room(run: Run, count: int) -> None:
        run.check_room(count)
        if run.distributions + count > MAX_DISTRIBUTIONS:
            message = (
                f"a run may hold {MAX_DISTRIBUTIONS:,} distributions. Drop those that are done."
            )
            raise TartletError("limit-exceeded", message)

    @staticmethod
    def mix(run: Run, parts: list["Distribution"], weights: list[float]) -> "Distribution":
        if len({part.link for part in parts}) != 1 or len(parts) > MAX_DISTRIBUTIONS:
            raise invalid(f"mix from 1 to {MAX_DISTRIBUTIONS:,} distributions, all of one model.")
        if len(weights) != len(parts) or not all(map(math.isfinite, weights)):
            raise invalid("each distribution needs one finite weight.")
        for part in parts:
            part.check_intact()
        return parts[0]._derive(parts=[part.id for part in parts], weights=weights)

    def residual(self, tokens: list[int], probabilities: list[float]) -> "Distribution":
        self.check_intact()
        self.link.codec.check(tokens)
        if len(tokens) != len(probabilities) or not all(0 <= p <= 1 for p in probabilities):
            raise invalid("each token of a proposal needs one probability from 0 to 1.")
        return self._derive(parts=[self.id], tokens=tokens, probabilities=probabilities)

    def drop(self) -> None:
        if self.alive:
            super().drop()
            self.run.distributions -= 1
            self.link.send(derive={"run": self.run.number_in(self.link), "id": self.id})

    def restore(self, link: Link) -> None:
        self.lost |= link is self.link

    def check_intact(self) -> None:
        if self.lost:
            raise self.link.kv_lost("this distribution")

    def _derive(self, **fields: Any) -> "Distribution":
        new = Distribution(self.run, self.link, self.index, self.compacted)
        self.link.send(derive={"run": self.run.number_in(self.link), "id": new.id} | fields)
        self.link.weight += len(fields["parts"]) * _row_weight(self.link)
        return new


class Query(Reader):
    def __init__(self, distribution: Distribution) -> None:
        super().__init__(distribution.run, distribution.link)
        self._distribution = distribution

    @staticmethod
    def create(run: Run, distribution: Distribution) -> "Query":
        return Query(distribution)

    def resume(self, link: Link) -> None:
        if link is self._link:
            link.fail(self._id, link.kv_lost("this distribution"))

    def start(self, targets: list[int]) -> int:
        source = self._distribution
        shaping = (self._sampler or pb.Sampler()).shaping
        if self._running:
            raise TartletError("busy", "the query is still running. Wait for its ticket.")
        if not source.alive:
            raise TartletError("closed", "the distribution has been dropped.")
        source.check_intact()
        if shaping.repetition_penalty or shaping.frequency_penalty or shaping.presence_penalty:
            raise invalid("a distribution has no tokens to penalise. Use a bias in their place.")
        self._check_sampler()
        self._link.codec.check(targets)
        check_numbers(len(targets))
        self._portion = self._reserve(1, len(targets))
        self._link.weight += _row_weight(self._link)
        query = {"run": self.run.number_in(self._link), "distribution": source.id}
        if self.run.trace:
            self.run.trace.begin(self, "query")
        return self._submit(
            query=query, readouts=[source.index], targets=targets, compacted=source.compacted
        )
