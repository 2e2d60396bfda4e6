"""The rows of a step that have hooks, and what their hooks did."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tartlet_backend.graph.hooks import Chain

NO_READOUT = -1
Records = Mapping[str, bytes]  # By `Record.key`.


class Windows(NamedTuple):
    """What `recent` and `past` read. From then on the device moves them along by itself."""

    tokens: list[int]  # Those before the row's own, as many as its chain can see.
    past: Sequence[Records]  # At most as many as it can see, the newest last.


class Draw(NamedTuple):
    """What a logits hook knows of its readout's sampler."""

    is_made: bool
    temperature: float
    seed: int
    noise_index: int  # The sampler's `index`.


class HookedRow(NamedTuple):
    chain: Chain
    row: int
    readout: int
    token_index: int  # In the sequence.
    owner: int  # A number for its request.
    windows: Windows | None  # None if its owner had this chain on the token before, a step ago.
    draw: Draw | None = None  # For logits hooks.


class Effects(NamedTuple):
    """Of the hooks at one readout."""

    records: Records = MappingProxyType({})
    stopped_by: str = ""  # A hook's name.
    feed: bytes = b""
    fault: str = ""  # Why its request must fail.


NO_EFFECTS = Effects()
