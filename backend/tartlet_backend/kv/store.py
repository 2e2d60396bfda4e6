"""What the bookkeeping asks of the tensors. Each call takes effect after the launched steps."""

from typing import Any, NamedTuple, Protocol


class Address(NamedTuple):
    block: int
    swap_slot: int
    at: int


class Saved(NamedTuple):
    """What a snapshot holds of the device's data."""

    kv: Any  # Of the visible tokens.
    state: Any = None  # Of any recurrent layers,
    state_index: int = 0  # after so many tokens.


class Store(Protocol):
    shifting_rounds: bool  # So much that keys would drift if they were shifted again and again.

    def swap_out(self, block: int, slot: int) -> None:
        """Raises OSError if there is no room after all."""

    def swap_in(self, slot: int, block: int) -> None: ...

    def clear_swap(self) -> None:
        """Nothing is swapped any more."""

    def read(self, addresses: list[Address]) -> Any:
        """A copy of the KV of some tokens, in a form that doesn't depend on pages."""

    def shift_keys(self, data: Any, shifts: list[int]) -> None:
        """Rotates each key as if its token's position were so much higher."""

    def write(self, data: Any, slots: list[int]) -> None:
        """Puts the tokens of `data` into slots of the pool."""


class StateStore(Protocol):
    def swap_out(self, slot: int, swap_slot: int) -> None:
        """Raises OSError if there is no room after all."""

    def swap_in(self, swap_slot: int, slot: int) -> None: ...

    def clear_swap(self) -> None:
        """Nothing is swapped any more."""

    def read(self, slot: int, swap_slot: int) -> Any:
        """A copy, from whichever of the two it has."""

    def write(self, data: Any, slot: int) -> None: ...
