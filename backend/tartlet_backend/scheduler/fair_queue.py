"""Weighted fair queueing, one step at a time.

Each flow is owed its part of what a step served, as if work could be divided without end. What it
got less than that is its credit. Work goes in the order in which such a division would finish it.
"""

from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary


class Piece(Protocol):
    @property
    def cost(self) -> float: ...


Flow = TypeVar("Flow", bound=Hashable)
P = TypeVar("P", bound=Piece)


class FairQueue(Generic[Flow]):
    """A flow that is absent from a step neither gains credit nor loses it."""

    def __init__(self) -> None:
        self._credits = WeakKeyDictionary[Flow, float]()
        self._claims: dict[Flow, tuple[float, float]] = {}  # A weight, and the cost of all pieces.

    def order(self, flows: Mapping[Flow, tuple[float, Sequence[P]]]) -> list[P]:
        """Each flow has a weight, and pieces of work that stay in their order."""
        self._claims = {}
        finishes = []
        for flow, (weight, pieces) in flows.items():
            credit = self._credits.get(flow, 0)
            total = 0.0
            for piece in pieces:
                total += piece.cost
                # Rounded, so that equals keep their order.
                finishes.append((round((total - credit) / weight, 6), piece))
            self._claims[flow] = weight, total
        finishes.sort(key=itemgetter(0))
        return [piece for _, piece in finishes]

    def settle(self, served: Mapping[Flow, float]) -> None:
        """After `order`, with the cost of what each flow has had."""
        left = sum(served.values())
        # A flow that something else holds back, such as a full pool, must not save up either.
        most = max([left, *(total for _, total in self._claims.values())])
        weights = sum(weight for weight, _ in self._claims.values())
        # What one can't use of its part goes to the others, so the modest come first.
        for flow, (weight, total) in sorted(self._claims.items(), key=lambda x: x[1][1] / x[1][0]):
            owed = min(total, left * weight / max(weights, weight))
            left -= owed
            weights -= weight
            credit = self._credits.get(flow, 0) + owed - served.get(flow, 0)
            self._credits[flow] = max(-most, min(credit, most))
        self._claims = {}
