"""A pass or a generation, from its arrival to its last result."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tartlet_backend.batch import Reading, Readout, Sampling
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol import backend_pb2 as pb


@dataclass(eq=False)
class Run:
    """One inferlet's share of the backend."""

    tenant: str
    priority: int
    sequences: set[int] = field(default_factory=set)
    computed_tokens: int = 0
    cached_tokens: int = 0


class Request:
    """A generation is a pass that appends its sample and goes on."""

    def __init__(
        self, forward: pb.Forward, run: Run, sequence: Sequence, met: tuple[int, int] | None = None
    ) -> None:
        """A *job*, the backend's own request, has `met` the cache already: see `_waiting`."""
        self.is_job = met is not None
        # The tokens that waited at its arrival, and how many of them lie in the cache's pages.
        self._waiting, self._traded = met or (sequence.waiting_tokens(), sequence.meet_cache())
        self.input_left = self._waiting - self._traded
        self.then: Callable[[Request], None] | None = None  # Takes over once all is computed.
        self.id, self.run, self.sequence = forward.id, run, sequence
        self.top, self.entropy = forward.top, forward.entropy
        self.sampling = _sampling(forward.sampler) if forward.HasField("sampler") else None
        self.generates = forward.HasField("generate")
        self.stop_tokens = frozenset(forward.generate.stop_tokens)
        self.credit = forward.generate.credit
        self.report_every = forward.generate.report_every
        self._indices = list(forward.readouts)
        self._targets = list(forward.targets)
        self.prompt_length = len(sequence)
        self.total = forward.generate.max_tokens if self.generates else len(self._indices)

        self.launched = 0  # Readouts in steps that were launched,
        self.received = 0  # and those of them that have finished.
        self.reported = 0
        self.last_readout = 0  # Its place among the readouts of its latest step.
        self.fully_launched = False
        self.done = False
        self.failures = 0  # Steps in a row that failed with it inside.
        self.failure: tuple[str, str] | None = None  # A kind and a message.
        self.progress = pb.Progress(id=self.id)

    @property
    def runnable(self) -> bool:
        return not self.fully_launched and (not self.generates or self.launched < self.credit)

    def wanted(self, limit: int) -> list[int]:
        """The indices of its next readouts."""
        if self.generates:
            return [len(self.sequence) - 1]
        return self._indices[self.launched : self.launched + limit]

    def launch_readout(self, row: int, index: int) -> Readout:
        each = len(self._targets) // self.total
        targets = self._targets[self.launched * each : (self.launched + 1) * each]
        self.launched += 1
        return Readout(row, index, self.sampling, self.top, self.entropy, targets)

    def count_rows(self, rows: int, input_done: bool) -> None:
        self.run.computed_tokens += rows
        self._waiting -= rows
        self.input_left = max(0, self.input_left - rows)
        if input_done and self._traded:  # What it has computed itself after all was no hit.
            self.progress.cached_tokens = max(0, min(self._traded, self._waiting))
            self.run.cached_tokens += self.progress.cached_tokens
            self._traded = 0

    def receive(self, reading: Reading) -> None:
        progress = self.progress
        self.received += 1
        if self.sampling:
            progress.tokens.append(reading.token)
            progress.logprobs.append(reading.logprob)
            progress.sampled_logprobs.append(reading.sampled_logprob)
        if self.top:
            progress.top_tokens.extend(reading.top_tokens)
            progress.top_logprobs.extend(reading.top_logprobs)
        if self.entropy:
            progress.entropies.append(reading.entropy)
        if self._targets:
            progress.target_logprobs.extend(reading.target_logprobs)

    def rewind(self) -> None:
        """Forgets the steps in flight."""
        self.launched, self.fully_launched = self.received, False
        if self.generates:
            self.sequence.truncate(self.prompt_length + self.received)

    def take_progress(self) -> pb.Progress:
        progress, self.progress = self.progress, pb.Progress(id=self.id)
        progress.done, self.reported = self.done, self.received
        if self.failure:
            progress.error.kind, progress.error.message = self.failure
        return progress


def _sampling(sampler: pb.Sampler) -> Sampling:
    seed = sampler.seed if sampler.HasField("seed") else secrets.randbits(64)
    return Sampling(sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p, seed)
