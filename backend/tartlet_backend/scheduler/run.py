"""What one running inferlet has in the backend, and the tenant that it belongs to."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.standing import Standing
from tartlet_backend.protocol import backend_pb2 as pb


@dataclass(eq=False)
class Tenant:
    name: str
    pages: Owner = field(default_factory=Owner)
    weight: float = 1
    standing: Standing = field(default_factory=Standing)
    overtime_for: ref[Any] | None = None  # The request whose result the end of its turn awaits.
    grammar_seconds: float = 0  # In the step that is being planned.
    computed_tokens: int = 0  # Of its runs that have ended.
    cached_tokens: int = 0
    waited_seconds: float = 0  # In steps that left out any of its work.
    runs: "dict[Run, None]" = field(default_factory=dict)

    def report(self) -> pb.Status.Tenant:
        return pb.Status.Tenant(
            weight=self.weight,
            computed_tokens=self.computed_tokens + sum(run.computed_tokens for run in self.runs),
            cached_tokens=self.cached_tokens + sum(run.cached_tokens for run in self.runs),
            waited_seconds=self.waited_seconds,
            pages_in_use=self.pages.blocks - self.pages.cached,
            pages_swapped=self.pages.slots,
            states_in_use=len(self.pages.states),
            states_swapped=len(self.pages.swapped_states),
        )


@dataclass(eq=False)
class Run:
    tenant: Tenant
    priority: int
    bill: "dict[Run, float]"  # Of all runs: see `Debts`.
    sequences: set[int] = field(default_factory=set)
    distributions: dict[int, Any] = field(default_factory=dict)
    arrays: dict[int, Any] = field(default_factory=dict)  # Each is held, or is an error.
    array_bytes: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    latest_begun: int = -1  # The latest `arrived` of its requests that have begun.
    unreported_bytes: int = 0  # Of the states that transfers have put into their results.

    def __post_init__(self) -> None:
        self.tenant.runs[self] = None

    def charge(self, seconds: float) -> None:
        """For time that it has taken from the engine, beyond that of plain tokens."""
        self.bill[self] = self.bill.get(self, 0) + seconds

    def end(self) -> None:
        del self.tenant.runs[self]
        self.tenant.computed_tokens += self.computed_tokens
        self.tenant.cached_tokens += self.cached_tokens
