"""Makes runs and tenants pay for time beyond their tokens: masks, hooks, samplers and commands.

Such time can't be divided like tokens, and some of it is known only afterwards. So whoever has had
more than its share sits out, until the others have had theirs.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import TypeVar

from tartlet_backend.protocol import weight_of
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.run import Run, Tenant

Payer = TypeVar("Payer", Run, Tenant)
GRACE_SECONDS = 0.01  # A smaller debt has no effect.
FREE_PART = 0.25  # Of each step. Otherwise an ordinary grammar would be in debt among many runs.


class Debts:
    def __init__(self) -> None:
        self.bill: dict[Run, float] = {}  # What `Run.charge` has added since the last step.
        self._debts: dict[Run | Tenant, float] = {}
        self._present: list[Request] = []

    def solvent(self, requests: list[Request]) -> list[Request]:
        """Those that may run. Nobody sits out unless somebody else gains by it."""
        self._present = requests
        if max(self._debts.values(), default=0) <= GRACE_SECONDS:
            return requests
        weights = self._weights()
        tenants = self._least_behind(weights)
        runs = {run for tenant in tenants for run in self._least_behind(weights[tenant])}
        return [request for request in requests if request.run in runs]

    def holds_back(self, run: Run) -> bool:
        """Whether its commands should wait too."""
        if self._debts.get(run, 0) > GRACE_SECONDS:
            return any(request.run is not run for request in self._present)
        is_behind = self._debts.get(run.tenant, 0) > GRACE_SECONDS
        return is_behind and any(request.run.tenant is not run.tenant for request in self._present)

    def settle(self, seconds: float) -> None:
        """After each step, with the time that the engine has worked since the last."""
        if not (self.bill or self._debts):
            return
        charges: dict[Run | Tenant, float] = defaultdict(float)
        for run, charge in self.bill.items():
            charges[run] += charge
            charges[run.tenant] += charge
        self.bill.clear()
        debts: dict[Run | Tenant, float] = {}
        weights = None
        for payer in {**self._debts, **charges}:
            of_others = max(0, seconds - charges[payer])
            debt = self._debts.get(payer, 0) + charges[payer]
            if debt <= FREE_PART * of_others:
                continue
            weights = self._weights() if weights is None else weights
            if part := _beside_others(payer, weights):
                debt -= max(part, FREE_PART) * of_others
            else:  # Nobody was waiting, unless they have come during this very step.
                debt = charges[payer]
            if debt > 0:
                debts[payer] = debt
        self._debts = debts

    def _weights(self) -> dict[Tenant, dict[Run, float]]:
        weights: dict[Tenant, dict[Run, float]] = defaultdict(dict)
        for request in self._present:
            runs = weights[request.run.tenant]
            weight = weight_of(request.sequence.priority)
            runs[request.run] = max(runs.get(request.run, 0), weight)
        return weights

    def _least_behind(self, payers: Collection[Payer]) -> list[Payer]:
        least = min((self._debts.get(payer, 0) for payer in payers), default=0)
        return [payer for payer in payers if self._debts.get(payer, 0) <= least + GRACE_SECONDS]


def _beside_others(payer: Run | Tenant, weights: dict[Tenant, dict[Run, float]]) -> float:
    """Its weight over that of its rivals, or 0 if it has none."""
    if isinstance(payer, Tenant):
        own = payer.weight
        others = sum(tenant.weight for tenant in weights if tenant is not payer)
    else:
        runs = weights.get(payer.tenant, {})
        own = runs.get(payer, weight_of(payer.priority))
        others = sum(runs.values()) - runs.get(payer, 0)
    return own / others if others else 0
