"""Divides a step: between tenants, then between a tenant's runs, then between a run's contexts.

A *stream* wants one token of the step, and an *input* more. Costs are in tokens without context.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol import weight_of
from tartlet_backend.scheduler.budget import STREAM_CONTEXT, Budget
from tartlet_backend.scheduler.fair_queue import FairQueue
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run, Tenant

STREAMS_WEIGHT = 3  # Beside a tenant's inputs, when its part of a step can't hold both.
OLDEST_PART = 3  # The oldest input gets one in so many of its tenant's tokens for input.
INPUT_PIECES = 32  # In which a tenant's input competes for a step.
PRESENT_STEPS = 4  # For so long after its last work, a tenant is expected back.


class Demand(NamedTuple):
    request: Request
    tokens: int
    cost: float  # Of them all.


class Division(NamedTuple):
    grants: list[tuple[Request, int]]  # Each one's tokens. The last may have none.
    spare: int  # For whoever turns out to need more.


class _Piece(NamedTuple):
    tenant: Tenant
    stream: Request | None  # Otherwise it is for the tenant's inputs.
    tokens: int
    cost: float


class Shares:
    def __init__(self) -> None:
        self._between_tenants = FairQueue[Tenant]()
        self._queues: dict[Tenant, _TenantQueue] = defaultdict(_TenantQueue)
        self._tenants: dict[Tenant, _TenantQueue] = {}  # Those that compete for this step.
        self._present: dict[Tenant, tuple[int, float]] = {}  # Its last step, and its cost then.

    def all_streams_fit(self, streams: list[Request], budget: Budget, step: int) -> bool:
        """If so, they take the step without `divide`."""
        costs: dict[Tenant, float] = defaultdict(float)
        for request in streams:
            costs[request.run.tenant] += 1 + request.sequence.starts[-1] / STREAM_CONTEXT
        return sum(costs.values()) <= self._longest_step(costs, budget, step)

    def forget(self) -> None:
        """After a step in which nobody had to wait, all are even."""
        if self._queues:
            self._between_tenants = FairQueue()
            self._queues.clear()

    def divide(self, requests: list[Request], budget: Budget, step: int) -> Division:
        self._tenants = {}
        demands: dict[Tenant, list[Demand]] = defaultdict(list)
        costs: dict[Tenant, float] = defaultdict(float)
        counts = []
        for request in requests:
            tokens = request.tokens_wanted
            context = STREAM_CONTEXT if tokens == 1 else budget.input_context
            cost = tokens * (1 + len(request.sequence) / context)
            demands[request.run.tenant].append(Demand(request, tokens, cost))
            costs[request.run.tenant] += cost
            counts.append(tokens)
        most_tokens = budget.tokens
        if 1 in counts:
            most_tokens = min(most_tokens, len(requests) + budget.beside_streams)
        most_cost = self._longest_step(costs, budget, step)

        spare = most_tokens - sum(counts)
        if spare >= 0 and len(requests) <= budget.readouts and sum(costs.values()) <= most_cost:
            return Division(list(zip(requests, counts, strict=True)), spare)

        self._tenants = {tenant: self._queues[tenant] for tenant in demands}
        most_input = most_tokens - counts.count(1) if most_tokens < budget.tokens else most_tokens
        size = max(1, int(min(most_input, most_cost)) // INPUT_PIECES)
        flows = {
            tenant: (tenant.weight, queue.offer(tenant, demands[tenant], most_input, size))
            for tenant, queue in self._tenants.items()
        }
        pieces = self._between_tenants.order(flows)
        return self._grant(pieces, most_tokens, most_input, most_cost, budget.readouts)

    def settle(self, served: Mapping[Request, int]) -> None:
        """After `divide`, with the tokens that each request has had."""
        if self._tenants:
            costs = {tenant: queue.settle(served) for tenant, queue in self._tenants.items()}
            self._between_tenants.settle(costs)
            self._tenants = {}

    def _longest_step(self, costs: Mapping[Tenant, float], budget: Budget, step: int) -> float:
        """All wait for a step's end. So it grows only while each tenant can fill its part of it."""
        present = {t: last for t, last in self._present.items() if step - last[0] <= PRESENT_STEPS}
        self._present = present = present | {tenant: (step, cost) for tenant, cost in costs.items()}
        if len(present) < 2:
            return math.inf
        weights = sum(tenant.weight for tenant in present)
        filled = min(cost * weights / tenant.weight for tenant, (_, cost) in present.items())
        return max(budget.short, 1.001 * filled)  # With room for rounding.

    def _grant(
        self, pieces: list[_Piece], tokens: int, input_tokens: int, cost: float, readouts: int
    ) -> Division:
        """Takes pieces until one of the limits is reached."""
        streams: list[Request] = []
        left_out: list[Request] = []
        inputs = dict.fromkeys(self._tenants, 0)
        for tenant, stream, count, price in pieces:
            needs_readout = bool(stream) or not inputs[tenant]
            fits = tokens > 0 and cost > 0 and (readouts > 0 or not needs_readout)
            if stream:
                (streams if fits else left_out).append(stream)
            elif fits := fits and input_tokens > 0:
                count = min(count, tokens, input_tokens)
                input_tokens -= count
                inputs[tenant] += count
            if fits:
                tokens -= count
                cost -= price
                readouts -= needs_readout
        grants = [(request, 1) for request in streams]
        for tenant, count in inputs.items():
            grants += self._tenants[tenant].divide_input(count)
        grants += [(request, 0) for request in left_out]
        return Division(sorted(grants, key=lambda grant: not grant[1]), 0)


class _TenantQueue:
    def __init__(self) -> None:
        self._between_kinds = FairQueue[_RunQueue]()
        self._streams = _RunQueue()
        self._inputs = _RunQueue()

    def offer(
        self, tenant: Tenant, demands: list[Demand], most_input: int, size: int
    ) -> list[_Piece]:
        """Its work in order, with so much input in pieces of this size."""
        streams = self._streams.order(demand for demand in demands if demand.tokens == 1)
        inputs = self._inputs.order(demand for demand in demands if demand.tokens > 1)
        flows = {}
        if streams:
            pieces = [_Piece(tenant, each.request, 1, each.cost) for each in streams]
            flows[self._streams] = STREAMS_WEIGHT, pieces
        if tokens := sum(each.tokens for each in inputs):
            price = sum(each.cost for each in inputs) / tokens
            tokens = min(tokens, most_input)
            sizes = (min(size, tokens - at) for at in range(0, tokens, size))
            flows[self._inputs] = 1, [_Piece(tenant, None, each, each * price) for each in sizes]
        return self._between_kinds.order(flows)

    def divide_input(self, tokens: int) -> list[tuple[Request, int]]:
        """Short inputs may pass a long one, but never stop it."""
        if not (inputs := self._inputs.ordered):
            return []
        oldest = min(inputs, key=lambda x: (x.request.arrived, -x.request.sequence.priority))
        grants = {oldest.request: min(oldest.tokens, -(-tokens // OLDEST_PART))}
        tokens -= grants[oldest.request]
        for request, wanted, _ in inputs:
            had = grants.get(request, 0)
            grants[request] = min(wanted, had + tokens)
            tokens -= grants[request] - had
        return list(grants.items())

    def settle(self, served: Mapping[Request, int]) -> float:
        costs = {kind: kind.settle(served) for kind in (self._streams, self._inputs)}
        self._between_kinds.settle(costs)
        return sum(costs.values())


class _RunQueue:
    """One tenant's streams, or its inputs. A run weighs as much as its heaviest context."""

    def __init__(self) -> None:
        self.ordered: list[Demand] = []
        self._between_runs = FairQueue[Run]()
        self._within_runs = WeakKeyDictionary[Run, FairQueue[Sequence]]()
        self._with_forks: list[Run] = []  # In this step.

    def order(self, demands: Iterable[Demand]) -> list[Demand]:
        of_runs: dict[Run, list[Demand]] = defaultdict(list)
        for demand in demands:
            of_runs[demand.request.run].append(demand)
        self._with_forks = [run for run, own in of_runs.items() if len(own) > 1]
        flows = {}
        for run, own in of_runs.items():
            if len(own) > 1:
                queue = self._within_runs.setdefault(run, FairQueue())
                own = queue.order({each.request.sequence: (_weight(each), [each]) for each in own})
                _begin_by_priority(own, range(len(own)))
            flows[run] = max(map(_weight, own)), own
        self.ordered = self._between_runs.order(flows)
        # Only each run's first, or one with many forks would stop the others for long.
        firsts: dict[Run, int] = {}
        for place, (request, _, _) in enumerate(self.ordered):
            if request.arrived > request.run.latest_begun:
                firsts.setdefault(request.run, place)
        _begin_by_priority(self.ordered, firsts.values())
        return self.ordered

    def settle(self, served: Mapping[Request, int]) -> float:
        costs: dict[Run, dict[Sequence, float]] = defaultdict(dict)
        for request, tokens, cost in self.ordered:
            if request in served:
                costs[request.run][request.sequence] = served[request] * cost / tokens
        for run in self._with_forks:
            self._within_runs[run].settle(costs[run])
        self.ordered = []
        self._with_forks = []
        totals = {run: sum(own.values()) for run, own in costs.items()}
        self._between_runs.settle(totals)
        return sum(totals.values())


def _weight(demand: Demand) -> float:
    return weight_of(demand.request.sequence.priority)


def _begin_by_priority(demands: list[Demand], among: Iterable[int]) -> None:
    """Those that arrived together and have not begun trade places, whatever their lengths."""
    together: dict[int, list[int]] = defaultdict(list)
    for place in among:
        if not (request := demands[place].request).has_begun:
            together[request.arrived].append(place)
    for places in together.values():
        group = sorted((demands[place] for place in places), key=_weight, reverse=True)
        for place, demand in zip(places, group, strict=True):
            demands[place] = demand
