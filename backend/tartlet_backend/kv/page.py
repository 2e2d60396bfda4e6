"""The units of sharing: pages of KV, and the checkpoints of states within them."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tartlet_backend.kv.owner import Owner

NOWHERE = -1
# The first blocks belong to no page. Block 0 has a slot of zeros, for attention to read in place of
# an invisible token, and a slot for writes that nobody wants. The others hold KV for a single step.
RESERVED_BLOCKS = 5
ZERO_SLOT = 0
SCRAP_SLOT = 1
NOBODY = Owner()


class Extra(NamedTuple):
    """What makes a token unusual. It stays with the page, since any holder may compute that."""

    embedding: bytes
    unseen: int  # Bit k hides the token k + 1 before it.


@dataclass(eq=False, slots=True, repr=False)
class Checkpoint:
    """The recurrent layers' state after some token. Like a page, it exists before its data."""

    home: "dict[int, Checkpoint]"  # The checkpoints of the page that it was made in,
    at: int  # and the tokens of that page before it.
    slot: int = NOWHERE  # On the device,
    swap_slot: int = NOWHERE  # or else in the swap space.
    references: int = 0  # From sequences, and from a page that has pinned it.
    resumers: int = 0  # Those of the sequences that would go on from it.
    written_in: int = -1
    owner: Owner = NOBODY
    is_spare: bool = False  # It only ends an interval, and nobody has come back to it.

    @property
    def is_filled(self) -> bool:
        """Or it will be, by a launched step."""
        return self.slot != NOWHERE or self.swap_slot != NOWHERE

    def leave_home(self) -> None:
        if self.home.get(self.at) is self:
            del self.home[self.at]


@dataclass(eq=False, slots=True, repr=False)
class Page:
    """Up to PAGE_SIZE tokens. It exists, and can be shared, before it has a block or any KV.

    All who may compute it see the same tokens before it, so whichever runs first does it for all.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    extras: dict[int, Extra] | None = None  # By the token's index in the page.
    computed: int = 0  # Leading tokens whose KV is written, or will be by a launched step.
    block: int = NOWHERE  # On the device,
    swap_slot: int = NOWHERE  # or else in the swap space.
    references: int = 1  # From sequences, from copies to be made, and from the prefix cache.
    # Copy-on-write is lazy too: the first `inherited` tokens are copied from `source` when needed.
    source: "Page | None" = None
    inherited: int = 0
    written_in: int = -1  # The number of the last step that wrote to it.
    traded: bool = False  # One of its holders has taken the cache's page in its place.
    # Its KV can't be computed again: it was moved here, or a holder now sees other tokens.
    irreplaceable: bool = False
    owner: Owner = NOBODY  # From when it first has a block,
    priority: int = 0  # and that of the last sequence that used it.
    # As a node of the prefix cache's tree.
    parent: "Page | None" = None
    key: tuple[Hashable, ...] = ()  # Its tokens, and then any hooks that change its KV.
    children: "dict[tuple[Hashable, ...], Page] | None" = None
    # By the count of its tokens before them. Until it is copied, its source has the inherited ones.
    checkpoints: dict[int, Checkpoint] | None = None
    pinned: Checkpoint | None = None

    @property
    def has_memory(self) -> bool:
        """A gap's block is 0, and isn't its own."""
        return self.block > 0 or self.swap_slot != NOWHERE

    def find_checkpoint(self, at: int) -> Checkpoint | None:
        found = (self._origin(at).checkpoints or {}).get(at)
        return found if found and found.references else None

    def checkpoint(self, at: int) -> Checkpoint:
        """A new one if need be."""
        page = self._origin(at)
        if page.checkpoints is None:
            page.checkpoints = {}
        if not (found := page.checkpoints.get(at)):
            found = page.checkpoints[at] = Checkpoint(page.checkpoints, at)
        return found

    def checkpoints_within(self, count: int) -> dict[int, Checkpoint]:
        """Those up to so many of its tokens."""
        found: dict[int, Checkpoint] = {}
        page: Page | None = self
        while page is not None:
            found |= {at: each for at, each in (page.checkpoints or {}).items() if at <= count}
            count = min(count, page.inherited)
            page = page.source
        return found

    def add_checkpoints(self, others: dict[int, Checkpoint]) -> None:
        """Those of a page with the same tokens."""
        for at, other in others.items():
            if other.references and not self.find_checkpoint(at):
                page = self._origin(at)
                page.checkpoints = page.checkpoints or {}
                page.checkpoints[at] = other

    def _origin(self, at: int) -> "Page":
        page = self
        while page.source is not None and at <= page.inherited:
            page = page.source
        return page


# Stands for every gap. It looks computed and resident, so no loop needs a case for it.
GAP = Page(computed=sys.maxsize, block=0, references=sys.maxsize)
