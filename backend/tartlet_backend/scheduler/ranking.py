"""Which requests come first: by priority, with ageing, and with the runs taking turns."""

from collections import Counter
from typing import NamedTuple

from tartlet_backend.kv.page import GAP, Page
from tartlet_backend.plan import ADAPTER_SLOTS, STEERING_SLOTS, Steering
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run

# Waiting for QUANTUM steps raises a priority by BOOST. When the pool or the slots are crowded, the
# gain lasts for QUANTUM steps of service, so that they change hands only once in a while.
QUANTUM = 32
BOOST = 16


class Admission(NamedTuple):
    ranked: list[Request]  # All of them, the most important first.
    admitted: list[Request]  # Those that get a part of the step, in the order of their claim.
    crowded: bool


def admit(requests: list[Request], pages: int, most: int) -> Admission:
    """At most so many requests, whose pages, adapters and steerings fit on the device together."""
    pool_is_crowded = not all_fit(requests, pages)
    crowded = pool_is_crowded or not all_have_slots(requests)
    if crowded and not pool_is_crowded:  # Among equals, whoever has had a slot longest makes way.
        requests = sorted(requests, key=lambda request: request.sequence.standing.streak)
    ranks = rank(requests, keep_incumbents=crowded)
    admitted = that_have_slots(list(ranks))
    if pool_is_crowded:
        return Admission(list(ranks), that_fit(admitted, pages)[:most], crowded)

    def turn(request: Request) -> tuple[tuple[int, int], int, int]:
        """Among equals, a short input need not wait for a long one, unless that was left out."""
        return ranks[request], -request.sequence.standing.waited, request.input.left

    admitted = sorted(admitted[:most], key=turn)
    return Admission(list(ranks), admitted, crowded)


def rank(requests: list[Request], keep_incumbents: bool) -> dict[Request, tuple[int, int]]:
    """The requests in order, each with its rank. Among equals the longest wait comes first, or with
    `keep_incumbents` whoever ran last."""

    def by_own_merit(request: Request) -> tuple[int, bool, int]:
        standing = request.sequence.standing
        priority = request.sequence.priority + standing.boost
        return -priority, keep_incumbents and not standing.ran_last, -standing.waited

    counts: Counter[Run] = Counter()
    ranks = {}
    for request in sorted(requests, key=by_own_merit):
        ahead_in_its_run = counts[request.run]
        counts[request.run] += 1
        # Only a run's first request shows its boost to the others. Otherwise a run with many
        # forks, which wait for each other, would outrank everyone.
        boost = 0 if ahead_in_its_run else request.sequence.standing.boost
        ranks[request] = -request.sequence.priority - boost, ahead_in_its_run
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def age(requests: list[Request], served: set[Request], crowded: bool) -> None:
    for request in requests:
        standing = request.sequence.standing
        standing.ran_last = request in served
        if standing.ran_last:
            standing.waited = 0
            standing.streak = standing.streak + 1 if crowded else 0
            standing.served += 1
            if standing.served >= QUANTUM or not crowded:
                standing.boost = standing.served = 0
        else:
            standing.waited += 1
            standing.streak = 0
            if standing.waited % QUANTUM == 0:
                standing.boost += BOOST
                standing.served = 0


def all_have_slots(requests: list[Request]) -> bool:
    varied = [request for request in requests if request.sequence.variant]
    return len(varied) <= ADAPTER_SLOTS or len(that_have_slots(varied)) == len(varied)


def that_have_slots(ranked: list[Request]) -> list[Request]:
    adapters = {""}  # Having none takes no slot.
    steerings: set[Steering] = {()}
    fitting = []
    for request in ranked:
        if variant := request.sequence.variant:
            if variant.adapter not in adapters and len(adapters) > ADAPTER_SLOTS:
                continue
            if variant.steering not in steerings and len(steerings) > STEERING_SLOTS:
                continue
            adapters.add(variant.adapter)
            steerings.add(variant.steering)
        fitting.append(request)
    return fitting


def all_fit(requests: list[Request], pages: int) -> bool:
    if sum(len(request.sequence.pages) for request in requests) <= pages:
        return True
    return len(that_fit(requests, pages)) == len(requests)


def that_fit(ranked: list[Request], pages: int) -> list[Request]:
    """Those whose pages the pool holds together. The first always counts as fitting."""
    held: set[Page] = {GAP}
    fitting: list[Request] = []
    for request in ranked:
        new = set(request.sequence.pages) - held
        if not fitting or len(held) - 1 + len(new) <= pages:
            held |= new
            fitting.append(request)
    return fitting
