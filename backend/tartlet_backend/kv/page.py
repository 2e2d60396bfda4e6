"""The unit of sharing."""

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

    @property
    def has_memory(self) -> bool:
        """A gap's block is 0, and isn't its own."""
        return self.block > 0 or self.swap_slot != NOWHERE


# Stands for every gap. It looks computed and resident, so no loop needs a case for it.
GAP = Page(computed=sys.maxsize, block=0, references=sys.maxsize)
