"""Chooses what runs in each step. There are no phases, only one budget of tokens."""

import itertools
import sys
import time
from collections.abc import Iterable, Mapping

from tartlet_backend.kv.evictor import Evictor
from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence, note_new_weights
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.readouts import Masks, Readings
from tartlet_backend.plan.slots import Slots
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler import admission, filling, pressure
from tartlet_backend.scheduler.admission import Admission
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.constraints import CountSlots
from tartlet_backend.scheduler.debts import Debts
from tartlet_backend.scheduler.decode_rows import DecodeRows
from tartlet_backend.scheduler.metrics import Metrics
from tartlet_backend.scheduler.receiver import Receiver
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run, Tenant
from tartlet_backend.scheduler.shares import Shares
from tartlet_backend.scheduler.step import HookedToken, Step

ATTEMPTS = 3  # A request fails with its third failed step; after the first, it runs alone.
STARVED_STEPS = 3  # Then a request gives up its seat, so as not to keep out those that could run.
FUTILE_ROUNDS = 4  # A starved request fails once it was computed so many times with no result.


class Scheduler:
    def __init__(self, pool: Pool, budget: Budget, window: int | None) -> None:
        self.pool = pool
        self.budget = budget
        self.window = window
        self.requests: dict[Request, None] = {}  # In the order of arrival.
        self.changed: dict[Request, None] = {}  # Those with results that are due to be sent.
        self.steps = self.computed_tokens = self.cached_tokens = 0
        self.weights_version = 0
        self.metrics = Metrics()
        self.count_slots: CountSlots = Slots(budget.readouts)
        self.tenants: dict[str, Tenant] = {}
        self.debts = Debts()
        self._shares = Shares()
        self._decode_rows = DecodeRows(pool)
        self._receiver = Receiver(self.changed, self.metrics, self.finish, self._abort)
        self._begun = 0  # Steps.
        self._moving: dict[Request, None] = {}  # Those that `then` has taken over.
        self._waiting: set[Tenant] = set()  # Those with work that the last step left out.
        self._all_were_served = False  # In the last step, and with no need to rank them.
        self._newest: Step | None = None  # The last step, if it has hooks and is in flight.
        self._settled = -1  # The number of the last step that has ended.

    def open_run(self, order: pb.OpenRun) -> Run:
        if not (tenant := self.tenants.get(order.tenant)):
            tenant = self.tenants[order.tenant] = Tenant(order.tenant)
        tenant.weight = order.weight or 1
        tenant.pages.limit = order.most_pages or sys.maxsize
        return Run(tenant, order.priority, self.debts.bill)

    def submit(self, request: Request) -> None:
        request.arrived = self._begun
        self.requests[request] = None

    def compute_now(self, sequence: Sequence, run: Run) -> None:
        """Has its tokens computed in their present context, which may then change."""
        # What a step in flight has computed may yet be rolled back.
        is_settled = all(page.written_in <= self._settled for page in sequence.pages)
        if sequence.waiting_tokens() or not is_settled:
            self.start_job(sequence, run)

    def start_job(self, sequence: Sequence, run: Run) -> Request:
        """Computes a fork of the sequence. Later work on the sequence awaits that."""
        arrival = sequence.arrive()
        job = Request(pb.Forward(), run, sequence.fork(len(sequence)), arrival)
        sequence.awaits = [job]
        self.submit(job)
        return job

    def find_room(self, request: Request, page_count: int) -> bool:
        """For a move that empties the request's sequence, and then fills so many pages.

        False if the request is back in the queue: its `then` is called again once there is room.
        """
        request.reserve(0)
        missing = page_count - request.sequence.pages_freed_from(0)
        if self.pool.has_room(request.sequence.owner, missing):
            return True
        pressure.check_move_fits(request.sequence, missing)
        request.reserve(missing)
        request.fully_launched = False
        del self._moving[request]
        self.requests[request] = None
        return False

    def cancel(self, request: Request) -> None:
        """Its rows in a step in flight still run, but their results go nowhere."""
        if not request.done:
            self.fail(request, "cancelled", "the work was cancelled.")
        self.changed.pop(request, None)

    def note_new_weights(self, version: int) -> None:
        """With no step in flight."""
        self.weights_version = version
        self.pool.cache.clear()
        note_new_weights(self.pool.sequences)

    def new_step(self) -> Step:
        parts = self._decode_rows, self.count_slots, self.budget
        self._begun += 1
        return Step(self._begun - 1, self.new_evictor(), self.window, *parts)

    def new_evictor(self) -> Evictor:
        evictor = Evictor(self.pool)
        evictor.needing_kv = self._needing_kv
        return evictor

    def schedule(self, step: Step) -> StepPlan:
        """Fills a step from `new_step`. If this raises, the step must be rolled back."""
        queued = self._runnable()
        solvent = self.debts.solvent(queued)
        just_decoding = len(solvent) == len(queued) and self._all_just_decode(queued, step)
        if just_decoding:  # Their order is then of no matter.
            admitted = Admission(queued, queued)
        else:
            admitted = admission.admit(queued, self.pool)
        step.admitted = admitted.admitted
        if step.runs:
            step.runs.admitted = step.admitted
        step.evictor.wanted = lambda: _sequences_of(admitted.admitted)
        step.evictor.queued = lambda: _sequences_of(admitted.ranked)
        for tenant in self.tenants.values():
            tenant.grammar_seconds = 0

        if just_decoding:
            filling.fill_with_streams(step)
        else:
            if admitted.seated is not None:
                solvent = self.debts.solvent(admitted.admitted)
            filling.fill(step, self._shares.divide(solvent, self.budget, step.number))
            if step.starved and not step.has_work:  # Nobody gains by the others' sitting out.
                chosen = set(solvent)
                if rest := [request for request in admitted.admitted if request not in chosen]:
                    filling.fill(step, self._shares.divide(rest, self.budget, step.number))

        all_are_served = just_decoding and len(step.decoding) == len(queued)
        if not (all_are_served and self._all_were_served):
            self._note_service(step, admitted)
        self._all_were_served = all_are_served
        self._newest = step if step.hooked else None
        plan = step.plan()
        if step.starved:  # Only now, or a block of this step's rows could be given out again.
            self._relieve(step)
        return plan

    def note_time(self, seconds: float) -> None:
        """After each step, with the time that the engine has worked since the last."""
        self.debts.settle(seconds)
        for tenant in self._waiting:
            tenant.waited_seconds += seconds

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
        step.commit(readings.hook_seconds)
        self._settled = step.number
        if readings.faults:
            self._contain(step, readings.faults)
        if self.pool.states:  # Before a save that follows this step looks for its state.
            self.pool.states.settled = step.number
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
                self._receiver.receive(request, readings, number)
            if is_last_chunk and not request.done:
                del self.requests[request]
                self._moving[request] = None
                (request.then or self.finish)(request)
        if step.decoding:
            self._receiver.receive_decoded(step, readings)
        if step.runs:
            step.runs.commit()

    def roll_back(self, steps: list[Step], error: Exception) -> None:
        """Takes back all steps in flight. Their requests are tried again, one at a time."""
        for step in steps:
            step.roll_back()
            self._settled = step.number
        suspects = (request for step in steps for request in step.suspects())
        for request in dict.fromkeys(suspects):
            if request in self.requests:
                self._rewind(request)
                request.failed_steps += 1
                if request.failed_steps >= ATTEMPTS:
                    self.fail(request, "internal", f"the forward pass failed: {error}")

    def shed(self, step: Step) -> None:
        """For when nothing can run. Of the tenant with the most, the least important one fails."""
        holders = [r for r in step.starved if any(p.block > 0 for p in r.pages)]
        self.give_up(max(reversed(holders or step.starved), key=lambda r: r.sequence.owner.held))

    def give_up(self, request: Request) -> None:
        error = pressure.refusal(request.growing)
        self.fail(request, error.kind, error.message)

    def reclaim_for(self, sequence: Sequence, running: list[Request]) -> bool:
        """Makes room at the cost of a tenant that has far more, if there is one."""
        sampling = [request for request in self.requests if request.token_is_on_device]
        taken = set(pressure.reclaim_for(sequence, _sequences_of(running + sampling)))
        for request in [*self.requests, *self._moving]:
            if request.sequence in taken or request.target in taken:
                self._decode_rows.release(request)
                # A job's pages are no longer those that others wait for.
                if request.is_job or request.is_moving:
                    self.fail(request, *pressure.forfeiture(self.pool))
        return bool(taken)

    def finish(self, request: Request) -> None:
        request.done = True
        self.requests.pop(request, None)
        self._moving.pop(request, None)
        self._decode_rows.release(request)
        request.constraints.release(self.count_slots)
        request.reserve(0)
        if request.generation and (gaps := request.report.received - 1) > 0:
            each = (time.monotonic() - request.generation.since) / gaps
            self.metrics.time_per_token_seconds.add(each)
        if request.is_job:
            request.sequence.close()
            if request.target is not None:
                request.target.close()
        else:
            request.sequence.note_use()
            self.changed[request] = None

    def fail(self, request: Request, kind: str, message: str) -> None:
        request.failure = kind, pressure.for_good(message) if request.is_job else message
        if request.rows_since_result:  # Or its turn might never end.
            request.sequence.standing.give_up_seat()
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

    def _all_just_decode(self, queued: list[Request], step: Step) -> bool:
        pool = self.pool
        budget = self.budget
        capacity = min(budget.tokens, budget.readouts, len(pool.free) + len(pool.cache.idle))
        if len(queued) > capacity or pool.swapped or self._waiting:
            return False
        under_way = self._all_have_rows() or all(
            request.generation and request.launched for request in queued
        )
        if not (under_way and admission.all_have_slots(queued, pool)):
            return False
        return len(self.tenants) < 2 or self._shares.all_streams_fit(queued, budget, step.number)

    def _note_service(self, step: Step, admitted: Admission) -> None:
        served = dict.fromkeys(step.decoding, 1)
        with_results = set(served)
        for request, tokens, readouts, is_last_chunk in step.scheduled:
            served[request] = tokens
            request.has_begun = True
            request.rows_since_result += tokens
            request.run.latest_begun = max(request.run.latest_begun, request.arrived)
            if readouts or is_last_chunk:
                with_results.add(request)
        for request in with_results:
            request.rows_since_result = 0
        self._shares.settle(served)
        self._waiting = set()
        for request in admitted.ranked:
            if request in served:
                request.sequence.standing.skipped = request.starved_steps = 0
            else:
                request.sequence.standing.skipped += 1
                self._waiting.add(request.run.tenant)
        if not self._waiting:
            self._shares.forget()
        if had_their_chance := {*served, *step.starved}:
            admission.note_step(admitted, had_their_chance, with_results)

    def _relieve(self, step: Step) -> None:
        """For the requests that got no block. Those that nothing helps wait, and may be shed."""
        helped: dict[Owner, bool] = {}
        for request in step.starved:
            if not step.has_work:
                request.failed_steps = 0  # Or all would wait while it is to run alone.
            is_futile = request.rows_since_result > FUTILE_ROUNDS * sum(map(len, request.sequences))
            if is_futile or pressure.is_over_quota(request.sequence):
                self.give_up(request)
                step.has_changed = True
            elif (owner := request.sequence.owner) in step.evictor.exhausted:
                if owner not in helped:
                    helped[owner] = self.reclaim_for(request.growing, step.admitted)
                    step.has_changed |= helped[owner]
                request.starved_steps += not helped[owner]
                if request.starved_steps >= STARVED_STEPS:
                    request.starved_steps = 0
                    request.sequence.standing.give_up_seat()
                    request.run.tenant.standing.give_up_seat()

    def _needing_kv(self) -> list[Sequence]:
        """Those that could not go back to compute a page again."""
        requests = itertools.chain(self.requests, self._moving)
        return _sequences_of(r for r in requests if r.is_moving or r.token_is_on_device)

    def _rewind(self, request: Request) -> None:
        self._decode_rows.release(request)
        request.rewind(self.count_slots)

    def _abort(self, request: Request, kind: str, message: str) -> None:
        """Fails a request that may have rows in flight."""
        self._rewind(request)
        self.fail(request, kind, message)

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
                self._abort(request, "invalid-argument", message)

    def _count_cached(self, request: Request) -> None:
        if settled := request.input.settle():
            request.report.progress.cached_tokens, uncounted = settled
            request.run.cached_tokens += uncounted
            self.cached_tokens += uncounted


def _sequences_of(requests: Iterable[Request]) -> list[Sequence]:
    return [sequence for request in requests for sequence in request.sequences]
