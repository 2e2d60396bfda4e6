"""Hands a step's readings to its requests, and appends the tokens that generations have drawn."""

import itertools
import math
import time
from collections.abc import Callable

from tartlet_backend.kv.page import Extra
from tartlet_backend.plan.hooks import NO_EFFECTS, Effects
from tartlet_backend.plan.readouts import Readings
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.metrics import Metrics
from tartlet_backend.scheduler.request import Generation, Request
from tartlet_backend.scheduler.step import Step


class Receiver:
    def __init__(
        self,
        changed: dict[Request, None],
        metrics: Metrics,
        finish: Callable[[Request], None],
        abort: Callable[[Request, str, str], None],
    ) -> None:
        """A request joins `changed` when its results are due. `abort` is also given the error."""
        self._changed = changed
        self._metrics = metrics
        self._finish = finish
        self._abort = abort

    def receive_decoded(self, step: Step, readings: Readings) -> None:
        """`receive` for `step.decoding`, with a short way for a plain sample."""
        first = step.readout_count - len(step.decoding)
        withdrawn = step.withdrawn
        samples = readings.samples[first:]
        eventful = {*readings.details, *readings.effects}
        for number, request, sample in zip(itertools.count(first), step.decoding, samples):
            request.run.computed_tokens += 1
            request.failed_steps = 0
            token, logprob, sampled_logprob = sample
            is_nan = logprob != logprob or sampled_logprob != sampled_logprob
            is_unusual = is_nan or number in eventful or request.report.has_effects
            if request.done or is_unusual or (withdrawn and request in withdrawn):
                if request not in withdrawn:
                    self.receive(request, readings, number)
            elif generation := request.generation:
                report = request.report
                report.samples.append(sample)
                report.received = received = report.received + 1
                is_uneventful = (
                    received < request.launched  # So it has a placeholder, and is not the last.
                    and received < report.due_at
                    and (generation.prompt_length + received) % PAGE_SIZE > 1
                    and token not in generation.stop_tokens
                )
                if is_uneventful:
                    request.sequence.pages[-1].tokens[-1] = token
                else:
                    self._extend(request, generation, token)

    def receive(self, request: Request, readings: Readings, number: int) -> None:
        if request.done:
            return
        token, logprob, sampled_logprob = readings.samples[number]
        effects = readings.effects.get(number, NO_EFFECTS)
        if math.isnan(logprob + sampled_logprob) or request.constraints.refusal or effects.fault:
            return self._abort(request, *_fault(request, logprob, effects))
        request.report.receive(readings, number)
        if generation := request.generation:
            if request.report.received == 1:
                arrived = generation.since
                generation.since = time.monotonic()
                self._metrics.time_to_first_token_seconds.add(generation.since - arrived)
            self._extend(request, generation, token, effects)

    def _extend(
        self, request: Request, generation: Generation, token: int, effects: Effects = NO_EFFECTS
    ) -> None:
        sequence = request.sequence
        received = request.report.received
        length = sequence.starts[-1]
        has_placeholder = length == generation.prompt_length + received
        if has_placeholder:
            sequence.pages[-1].tokens[-1] = token
        newest = generation.prompt_length + received - 1
        if effects.feed:
            sequence.end_recomputable(newest)
        if length % PAGE_SIZE <= 1:  # A page may have just become full.
            sequence.match_prefix()
        if not has_placeholder:
            sequence.append_token(token)
        if effects.feed:
            sequence.set_extra(newest, Extra(effects.feed, 0))
        is_last = token in generation.stop_tokens or received == request.spec.total
        if hooks := request.hooks:
            hooks.note_generated(newest + 1, effects.records)
            if effects.stopped_by and hooks.may_stop(received):
                request.report.progress.stopped_by = effects.stopped_by
                is_last = True
        if is_last:
            self._finish(request)
        elif received >= request.report.due_at:
            self._changed[request] = None


def _fault(request: Request, logprob: float, effects: Effects) -> tuple[str, str]:
    """The kind and the message of a readout's failure."""
    if refusal := request.constraints.refusal:
        return refusal.kind, refusal.message
    if effects.fault and not math.isnan(logprob):
        return "invalid-argument", effects.fault
    if math.isnan(logprob):
        cause = "Check its inputs and weights; after an overflow, try another --dtype."
        return "internal", f"the model computed NaN. {cause}"
    causes = (
        "the sampler, the grammar and the hooks" if request.hooks else "the sampler and the grammar"
    )
    return "invalid-argument", f"{causes} leave no token to draw."
