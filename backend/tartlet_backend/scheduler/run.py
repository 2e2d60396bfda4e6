"""What one running inferlet has in the backend."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Run:
    tenant: str
    priority: int
    sequences: set[int] = field(default_factory=set)
    distributions: dict[int, Any] = field(default_factory=dict)
    arrays: dict[int, Any] = field(default_factory=dict)  # Each is held, or is an error.
    array_bytes: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    grammar_seconds: float = 0  # In the step that is being planned.
    unreported_bytes: int = 0  # Of the states that transfers have put into their results.
