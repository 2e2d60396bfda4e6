"""Who is on the device when not all fit, for lack of pages, or of slots for states and variants.

They take turns, which are long, since each change moves KV. Every tenant's first request comes
before the others, and those come by how many pages their tenant has before them.
"""

from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple
from weakref import ref

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import GAP, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.standing import Standing
from tartlet_backend.kv.states import States
from tartlet_backend.plan import ADAPTER_SLOTS, STEERING_SLOTS, Steering
from tartlet_backend.protocol import weight_of
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run, Tenant

TURN = 32  # Steps: for a request those that gave it a result, and for a tenant all that tried it.
LONG_TURN = 256  # While the swap space is nearly full, so that a change may cost a context's KV.


class Admission(NamedTuple):
    ranked: list[Request]  # All of them, the most important first.
    admitted: list[Request]
    # None if all fit. It lacks those that only fill a gap, which a larger one is waiting for.
    seated: set[Request] | None = None
    turn: int = TURN


def admit(requests: list[Request], pool: Pool) -> Admission:
    all_fit = _all_fit(requests, pool.total)
    if all_fit and all_have_slots(requests, pool):
        return Admission(requests, requests)
    drops_kv = not all_fit and pool.swap_total - pool.swapped < pool.total
    if (states := pool.states) and len(requests) > states.most_running:
        drops_kv |= states.swap_total < len(requests)
    turn = LONG_TURN if drops_kv else TURN
    firsts, others = _rank(requests, turn, states.pages_each if states else 0)
    ranked = firsts + others
    admitted = _that_have_states(_that_fit(_that_have_slots(ranked), pool.total), states)
    fitting = set(admitted)
    seated = set()
    passed_over: set[Tenant] = set()
    for number, request in enumerate(ranked):
        if request not in fitting:
            if number < len(firsts):
                break
            passed_over.add(request.run.tenant)
        elif request.run.tenant not in passed_over:
            seated.add(request)
    return Admission(ranked, admitted, seated, turn)


def note_step(
    admission: Admission, tried: Container[Request], with_results: Container[Request]
) -> None:
    """A turn ends only with a result. Otherwise KV might be dropped again before it was of use."""
    ranked, _, seated, turn = admission
    if seated is None:
        return _note_room_for_all(ranked, with_results)
    tenants = set()
    for request in ranked:
        tenant = request.run.tenant
        has_results = request in with_results
        request.sequence.standing.note(request in seated, has_results, turn)
        if tenant not in tenants:  # A tenant has a seat if its first request has.
            tenants.add(tenant)
            counts = request in tried
            if tenant.standing.streak + 1 < turn:
                tenant.overtime_for = None
            elif counts and not has_results:
                # For one request, or a tenant that keeps cancelling would never yield.
                tenant.overtime_for = tenant.overtime_for or ref(request)
                counts = tenant.overtime_for() is not request
            tenant.standing.note(request in seated, counts, turn)


def _note_room_for_all(requests: list[Request], with_results: Container[Request]) -> None:
    """One that has had to wait is still owed a result, in case its rival comes back."""
    owed = {r for r in requests if r.sequence.standing.waited and r not in with_results}
    for request in requests:
        request.sequence.standing.note_room_for_all(request in owed, LONG_TURN)
    owed_tenants = {request.run.tenant for request in owed}
    for tenant in {request.run.tenant for request in requests}:
        is_owed = tenant in owed_tenants and tenant.standing.waited > 0
        tenant.standing.note_room_for_all(is_owed, LONG_TURN)


def all_have_slots(requests: list[Request], pool: Pool) -> bool:
    if len(_that_have_states(requests, pool.states)) < len(requests):
        return False
    varied = [request for request in requests if request.sequence.variant]
    return len(varied) <= ADAPTER_SLOTS or len(_that_have_slots(varied)) == len(varied)


def _urgency(standing: Standing, weight: float, turn: int) -> tuple[bool, float, int]:
    """After its turn, one with a seat yields to whoever has waited as long, by their weights."""
    if not standing.seated:
        return False, (standing.waited + 1) * weight, 0
    return standing.streak < turn, (standing.waited + turn) * weight, -standing.streak


def _rank(
    requests: list[Request], turn: int, state_pages: int
) -> tuple[list[Request], list[Request]]:
    """Each tenant's first request, and then the others."""
    weights = {request: weight_of(request.sequence.priority) for request in requests}
    urgencies = {r: _urgency(r.sequence.standing, weight, turn) for r, weight in weights.items()}
    counts: Counter[Run] = Counter()
    for request in sorted(requests, key=urgencies.__getitem__, reverse=True):
        counts[request.run] += 1
        # Otherwise a run with many forks, which wait for each other, would outrank everyone.
        if (place := counts[request.run]) > 1:
            _, score, age = urgencies[request]
            urgencies[request] = False, min(score, turn * weights[request]) / place, age

    firsts = []
    pages_before: dict[Request, int] = {}
    pages: dict[Tenant, int] = defaultdict(int)
    for request in sorted(requests, key=urgencies.__getitem__, reverse=True):
        if request.run.tenant in pages:
            pages_before[request] = pages[request.run.tenant]
        else:
            firsts.append(request)
        pages[request.run.tenant] += len(request.pages) + state_pages
    of_tenants = {tenant: _urgency(tenant.standing, tenant.weight, turn) for tenant in pages}
    firsts.sort(key=lambda request: of_tenants[request.run.tenant], reverse=True)
    return firsts, sorted(pages_before, key=pages_before.__getitem__)


def _that_have_slots(ranked: list[Request]) -> list[Request]:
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


def _that_have_states(ranked: list[Request], states: States | None) -> list[Request]:
    """A tenant runs no more than its quota has states for, but always one."""
    if not states:
        return ranked
    counts: Counter[Owner] = Counter()
    fitting = []
    for request in ranked:
        owner = request.sequence.owner
        counts[owner] += 1
        if counts[owner] <= max(1, owner.limit // states.pages_each):
            fitting.append(request)
    return fitting[: states.most_running]


def _all_fit(requests: list[Request], pages: int) -> bool:
    if sum(len(request.pages) for request in requests) <= pages:
        return True
    return len(_that_fit(requests, pages)) == len(requests)


def _that_fit(ranked: list[Request], pages: int) -> list[Request]:
    """Those whose pages the pool holds together. The first always counts as fitting."""
    held: set[Page] = {GAP}
    fitting: list[Request] = []
    for request in ranked:
        new = set(request.pages) - held
        if not fitting or len(held) - 1 + len(new) <= pages:
            held |= new
            fitting.append(request)
    return fitting
