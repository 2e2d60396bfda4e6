"""Chooses what runs in each step. There are no phases, only one budget of tokens."""

import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from tartlet_backend.graph.types import Cost
from tartlet_backend.kv.evictor import Evictor
from tartlet_backend.kv.page import Extra
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.hooks import NO_EFFECTS, Effects
from tartlet_backend.plan.readouts import Masks, Readings
from tartlet_backend.plan.slots import Slots
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler import ranking
from tartlet_backend.scheduler.constraints import CountSlots
from tartlet_backend.scheduler.decode_rows import DecodeRows
from tartlet_backend.scheduler.metrics import Metrics
from tartlet_backend.scheduler.request import Generation, Request
from tartlet_backend.scheduler.run import Run
from tartlet_backend.scheduler.step import HookedToken, Step

ATTEMPTS = 3  # A request fails with its third failed step; after the first, it runs alone.
# For the hooks of all rows of a step. The nodes bound its different graphs, at 5 or more for each.
HOOK_LIMIT = Cost(nodes=2560, elements=1 << 27, products=1 << 33)


@dataclass(frozen=True)
class Budget:
    tokens: int
    readouts: int = 256  # Each costs a row of logits, as wide as the vocabulary.
    # The tokens of input in a step that others wait on for their next token.
    beside_streams: int = 1 << 30
    hooks: Cost = HOOK_LIMIT


class Scheduler:
    def __init__(self, pool: Pool, budget: Budget, window: int | None) -> None:
        self.pool = pool
        self.budget = budget
        self.window = window
        self.requests: dict[Request, None] = {}  # In the order of arrival.
        self.changed: dict[Request, None] = {}  # Those with results that are due to be sent.
        self.steps = self.computed_tokens = self.cached_tokens = 0
        self.metrics = Metrics()
        self.count_slots: CountSlots = Slots(budget.readouts)
        self._decode_rows = DecodeRows(pool)
        self._numbers = itertools.count()
        self._all_were_served = False  # In the last step, and with no need to rank them.
        self._hooks_take_turns = False  # The last step could not run them all.
        self._newest: Step | None = None  # The last step, if it has hooks and is in flight.
        self._settled = -1  # The number of the last step that has ended.

    def submit(self, request: Request) -> None:
        self.requests[request] = None

    def compute_now(self, sequence: Sequence, run: Run) -> None:
        """Has its tokens computed in their present context, which may then change."""
        waiting = sequence.waiting_tokens()
        # What a step in flight has computed may yet be rolled back.
        if not waiting and all(page.written_in <= self._settled for page in sequence.pages):
            return
        arrival = sequence.arrive()
        job = Request(pb.Forward(), run, sequence.fork(len(sequence)), arrival)
        sequence.awaits = [job]
        self.submit(job)

    def cancel(self, request: Request) -> None:
        """Its rows in a step in flight still run, but their results go nowhere."""
        if not request.done:
            self.fail(request, "cancelled", "the work was cancelled.")
        self.changed.pop(request, None)

    def new_step(self) -> Step:
        evictor = Evictor(self.pool)
        parts = self._decode_rows, self.count_slots, self.budget.hooks
        return Step(next(self._numbers), evictor, self.window, *parts)

    def schedule(self, step: Step) -> StepPlan:
        """Fills a step from `new_step`. If this raises, the step must be rolled back."""
        queued = self._runnable()
        crowded = False
        if just_decoding := self._all_just_decode(queued):  # Their order is then of no matter.
            step.ranked = step.admitted = queued
        else:
            most = min(self.budget.tokens, self.budget.readouts)
            step.ranked, step.admitted, crowded = ranking.admit(queued, self.pool.total, most)
        ranked = step.ranked
        step.evictor.queued = lambda: [request.sequence for request in ranked]
        self._fill(step, just_decoding)

        all_are_served = just_decoding and len(step.decoding) == len(queued)
        if (step.scheduled or step.decoding) and not (all_are_served and self._all_were_served):
            served = {*step.decoding, *(each.request for each in step.scheduled)}
            ranking.age(queued, served, crowded)
        self._all_were_served = all_are_served
        self._hooks_take_turns = step.hook_budget.has_refused
        self._newest = step if step.hooked else None
        return step.plan()

    def late_masks(self, step: Step) -> Masks:
        """The masks of `step.unmasked`, once all steps before it are committed."""
        masks = {}
        for request in step.unmasked:
            if request.done:
                continue
            if request.constraints.out_of_time():
                step.withdrawn.add(request)
                self._rewind(request)
            else:
                masks[request.last_readout] = request.constraints.masks(len(request.sequence))
        return masks

    def commit(self, step: Step, readings: Readings) -> None:
        step.commit()
        self._settled = step.number
        if readings.faults:
            self._contain(step, readings.faults)
        if self._newest is step:
            self._newest = None
        if tokens := step.token_count:
            self.steps += 1
            self.computed_tokens += tokens
            self.metrics.batch_tokens.add(tokens)
            self.metrics.batch_sequences.add(len(step.scheduled) + len(step.decoding))
        for request, rows, readouts, is_last_chunk in step.scheduled:
            request.run.computed_tokens += rows
            request.failed_steps = 0
            request.input.count(rows)
            if is_last_chunk or (request.generation and readouts):
                self._count_cached(request)
            if request in step.withdrawn:
                continue
            for number in readouts:
                self._receive(request, readings, number)
            if is_last_chunk and not request.done:
                del self.requests[request]
                (request.then or self.finish)(request)
        if step.decoding:
            self._receive_decoded(step, readings)

    def roll_back(self, steps: list[Step], error: Exception) -> None:
        """Takes back all steps in flight. Their requests are tried again, one at a time."""
        for step in steps:
            step.roll_back()
            self._settled = step.number
        for request in {request: None for step in steps for request in step.admitted}:
            if request in self.requests:
                self._rewind(request)
                request.failed_steps += 1
                if request.failed_steps >= ATTEMPTS:
                    self.fail(request, "internal", f"the forward pass failed: {error}")

    def shed(self, step: Step) -> None:
        """For when nothing can run. Fails the least important request that holds a block."""
        holders = [r for r in step.ranked if any(p.block > 0 for p in r.sequence.pages)]
        self.give_up((holders or step.starved)[-1])

    def give_up(self, request: Request) -> None:
        self.fail(request, "out-of-memory", self.full_message())

    def full_message(self) -> str:
        pool, swap = (f"{pages * PAGE_SIZE:,}" for pages in (self.pool.total, self.pool.swap_total))
        return (
            f"the KV pool of {pool} tokens and the swap space of {swap} are full. "
            "Close contexts, or raise --kv-tokens or --swap-tokens."
        )

    def finish(self, request: Request) -> None:
        request.done = True
        self.requests.pop(request, None)
        self._decode_rows.release(request)
        request.constraints.release(self.count_slots)
        if request.generation and (gaps := request.report.received - 1) > 0:
            each = (time.monotonic() - request.generation.since) / gaps
            self.metrics.time_per_token_seconds.add(each)
        if request.is_job:
            request.sequence.close()
        else:
            self.changed[request] = None

    def fail(self, request: Request, kind: str, message: str) -> None:
        request.failure = kind, message
        self.finish(request)

    def _runnable(self) -> list[Request]:
        if self._all_have_rows():  # Only credit holds these back.
            return [request for request in self.requests if request.launched < request.credit]
        runnable = []
        suspect: list[Request] = []  # The first that was in a failed step. It runs alone.
        for request in list(self.requests):  # A job comes before those that await it.
            if awaits := request.sequence.awaits:
                awaits[:] = [job for job in awaits if job.failure or not job.done]
                if failure := next((job.failure for job in awaits if job.failure), None):
                    self.fail(request, *failure)
            if not awaits and request.runnable:
                if request.failed_steps and not suspect:
                    suspect = [request]
                runnable.append(request)
        return suspect or runnable

    def _all_have_rows(self) -> bool:
        return len(self._decode_rows.rows) == len(self.requests)

    def _all_just_decode(self, queued: list[Request]) -> bool:
        pool = self.pool
        budget = self.budget
        capacity = min(budget.tokens, budget.readouts, len(pool.free) + len(pool.cache.idle))
        if len(queued) > capacity or pool.swapped or self._hooks_take_turns:
            return False
        under_way = self._all_have_rows() or all(
            request.generation and request.launched for request in queued
        )
        return under_way and ranking.all_have_slots(queued)

    def _fill(self, step: Step, just_decoding: bool) -> None:
        admitted = step.admitted
        tokens = self.budget.tokens
        if just_decoding or any(request.input.left <= 1 for request in admitted):
            tokens = min(tokens, len(admitted) + self.budget.beside_streams)
        # Masks take time, so those with a grammar are added one by one.
        masked = [request for request in admitted if request.has_grammar]
        for request in masked:
            request.run.grammar_seconds = 0
        left = admitted
        refused: list[Request] = []
        if just_decoding:
            free = [request for request in admitted if not request.has_grammar] if masked else left
            refused = step.add_newest_tokens(free)
            left = masked + refused

        for number, request in enumerate(left):
            if request.constraints.out_of_time():
                continue
            request.sequence.used_at = next(self.pool.clock)
            is_untried = number < len(left) - len(refused)
            under_way = request.generation and request.launched
            if is_untried and under_way and not step.add_newest_tokens([request]):
                continue
            # One token is kept for each of the others, so streams move while a long input is read.
            others = len(left) - number - 1
            rows = tokens - step.token_count - others
            step.add(request, rows, self.budget.readouts - step.readout_count - others)

    def _rewind(self, request: Request) -> None:
        self._decode_rows.release(request)
        request.rewind(self.count_slots)

    def _contain(self, step: Step, faults: Mapping[int, str]) -> None:
        """Fails the requests whose residual hooks gave no sound vector, and no others.

        Such a token counts as not computed again, so all later work on it meets the same fault.
        Forks that have built on it in the steps in flight start over.
        """
        flying = [step, *([self._newest] if self._newest and self._newest is not step else [])]
        others = {request for each in flying for request in each.admitted if request.hooks}
        culprits: dict[Request, tuple[HookedToken, str]] = {}
        for row in sorted(faults):
            culprits.setdefault(step.hooked[row].request, (step.hooked[row], faults[row]))
        for request, (token, message) in culprits.items():
            if token.is_new:
                self.pool.forget_kv(token.page, token.at)
            for other in others if token.is_new else ():
                if other.sequence.has_kv_of(token.token_index, token.page):
                    other.sequence.forget_kv(token.token_index)
                    if other in self.requests:
                        self._rewind(other)
                        for each in flying:
                            each.withdrawn.add(other)
            if not request.done:
                self._rewind(request)
                self.fail(request, "invalid-argument", message)

    def _count_cached(self, request: Request) -> None:
        if settled := request.input.settle():
            request.report.progress.cached_tokens, uncounted = settled
            request.run.cached_tokens += uncounted
            self.cached_tokens += uncounted

    def _receive_decoded(self, step: Step, readings: Readings) -> None:
        """`_receive` for `step.decoding`, with a short way for a plain sample."""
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
                    self._receive(request, readings, number)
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

    def _receive(self, request: Request, readings: Readings, number: int) -> None:
        if request.done:
            return
        token, logprob, sampled_logprob = readings.samples[number]
        effects = readings.effects.get(number, NO_EFFECTS)
        if math.isnan(logprob + sampled_logprob) or request.constraints.refusal or effects.fault:
            self._rewind(request)
            return self.fail(request, *_fault(request, logprob, effects))
        request.report.receive(readings, number)
        if generation := request.generation:
            if request.report.received == 1:
                arrived = generation.since
                generation.since = time.monotonic()
                self.metrics.time_to_first_token_seconds.add(generation.since - arrived)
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
            self.finish(request)
        elif received >= request.report.due_at:
            self.changed[request] = None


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
