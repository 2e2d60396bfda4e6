"""The results of a request, until they are sent to its worker."""

from tartlet_backend.plan.hooks import NO_EFFECTS
from tartlet_backend.plan.readouts import Details, Readings, Sample
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.readout_spec import ReadoutSpec
from tartlet_backend.scheduler.run import Run

MAX_MESSAGE = 4096


class Report:
    def __init__(self, forward: pb.Forward, spec: ReadoutSpec, run: Run, has_effects: bool) -> None:
        self._spec = spec
        self._run = run
        self.has_effects = has_effects  # Its hooks may record or feed.
        self._every = forward.generate.report_every
        self.progress = pb.Progress(id=forward.id)
        self.samples: list[Sample] = []
        self.received = 0  # Readings, in all.
        self.sent = 0
        self.due_at = self._every  # With so many readings, a generation's are worth sending.

    def receive(self, readings: Readings, number: int) -> None:
        if self._spec.sampling:
            self.samples.append(readings.samples[number])
        if self._spec.wants_details:
            self._receive_details(readings.details[number])
        if self.has_effects:
            effects = readings.effects.get(number, NO_EFFECTS)
            self.progress.effects.add(records=effects.records, fed=bool(effects.feed))
        self.received += 1

    def take(self, done: bool, failure: tuple[str, str] | None) -> pb.Progress:
        progress = self.progress
        self.progress = pb.Progress(id=progress.id)
        self.sent = self.received
        self.due_at = self.received + self._every
        if self.samples:
            tokens, logprobs, sampled_logprobs = zip(*self.samples, strict=True)
            progress.tokens.extend(tokens)
            progress.logprobs.extend(logprobs)
            progress.sampled_logprobs.extend(sampled_logprobs)
            self.samples.clear()
        progress.done = done
        if failure:
            kind, message = failure  # It may quote a file, and protobuf takes only UTF-8.
            text = message[:MAX_MESSAGE].encode("utf-8", "backslashreplace").decode()
            progress.error.kind = kind
            progress.error.message = text
        return progress

    def _receive_details(self, details: Details) -> None:
        spec = self._spec
        progress = self.progress
        if spec.top:
            progress.top_tokens.extend(details.top_tokens)
            progress.top_logprobs.extend(details.top_logprobs)
        if spec.entropy:
            progress.entropies.append(details.entropy)
        if spec.targets:
            progress.target_logprobs.extend(details.target_logprobs)
            progress.hooked_target_logprobs.extend(details.hooked_target_logprobs)
        for kind, value in details.probed.items():
            if kind == "distribution" and spec.probes:
                if (id := spec.probes.distributions[self.received]) in self._run.distributions:
                    self._run.distributions[id] = value
            else:
                getattr(progress, kind).append(value)
