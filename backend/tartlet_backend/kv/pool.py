"""The blocks of device memory and the slots of the swap space, and which page has which."""

from collections.abc import Iterable
from typing import Any

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import NOWHERE, RESERVED_BLOCKS, Page
from tartlet_backend.kv.prefix_cache import PrefixCache
from tartlet_backend.kv.states import States
from tartlet_backend.kv.store import Store


class Pool:
    def __init__(
        self,
        store: Store,
        total: int,
        swap_total: int,
        cache_limit: int,
        states: States | None = None,
    ) -> None:
        """All three sizes are in pages. `states` are for a model with recurrent layers."""
        self.states = states
        self.store = store
        self.total = total
        self.swap_total = swap_total
        self.cache = PrefixCache(cache_limit, self.release)
        self.sequences: dict[Any, None] = {}  # Each open Sequence enters itself.
        # Stacks, so that the same memory is used again and the rest is never touched.
        self.free = list(reversed(range(RESERVED_BLOCKS, RESERVED_BLOCKS + total)))
        self.free_slots: list[int] = []
        self.slots_made = 0
        self.owners: dict[Owner, None] = {}  # All that have had a block.
        self.used: dict[Any, None] = {}  # The sequences that were used since `note_uses`, in order.
        self.epoch = 0  # Raised whenever KV that counted as computed is lost.
        self.moves = 0  # Raised then too, and whenever a page in use leaves its block.

    @property
    def swapped(self) -> int:
        return self.slots_made - len(self.free_slots)

    def has_room(self, owner: Owner, pages: int) -> bool:
        """For so many more, within its quota and with no loss of KV but the prefix cache's."""
        spare = len(self.free) + len(self.cache.idle) + self.swap_total - self.swapped
        return pages <= max(0, min(spare, owner.limit - owner.held))

    def note_uses(self, running: Iterable[Any]) -> None:
        """Brings the owners' orders of last use up to date. Only a full pool needs that."""
        for sequence in [*self.used, *running]:
            for page in reversed(sequence.pages):
                if page.block >= RESERVED_BLOCKS:
                    page.owner.note_use(page, sequence.priority)
        self.used.clear()

    def allocate(self, page: Page, owner: Owner, priority: int) -> bool:
        """Gives the page a block, and its KV if that was swapped. Evicts, but swaps nothing out."""
        if not self.free and not self.cache.evict():
            return False
        if page.swap_slot != NOWHERE:
            self.store.swap_in(page.swap_slot, self.free[-1])
            self._free_slot(page)
        page.block = self.free.pop()
        page.owner = owner
        owner.blocks += 1
        owner.note_use(page, priority)
        self.owners[owner] = None
        return True

    def swap_out(self, page: Page, in_exchange: bool) -> bool:
        """`in_exchange` for a page that comes in next, it may take one slot more than there are."""
        if page.computed:
            if self.swapped >= self.swap_total + in_exchange:
                return False
            if not self.free_slots:
                self.free_slots.append(self.slots_made)
                self.slots_made += 1
            try:
                self.store.swap_out(page.block, self.free_slots[-1])
            except OSError:
                return False
            page.swap_slot = self.free_slots.pop()
            page.owner.slots += 1
            if not page.irreplaceable:
                page.owner.swapped[page] = None
        self.moves += 1
        self._free_block(page)
        return True

    def drop_kv(self, page: Page) -> None:
        """Whoever needs it next computes it again."""
        self.forget_kv(page, 0)
        self._free_block(page)
        self._free_slot(page)

    def forget_kv(self, page: Page, first: int) -> None:
        """Its tokens from this one on count as not computed."""
        page.computed = min(page.computed, first)
        for at, checkpoint in (page.checkpoints or {}).items():
            if self.states and at > first:
                self.states.empty(checkpoint)
        if page in self.cache.idle:
            self.cache.remove(page)
        self.epoch += 1
        self.moves += 1

    def release(self, page: Page) -> None:
        page.references -= 1
        if page.references == 0:
            self._free_block(page)
            self._free_slot(page)
            self.release_source(page)
            if self.states:
                self.states.unpin(page)
        elif page.references == 1 and page.parent is not None:
            self.cache.rest(page)

    def release_source(self, page: Page) -> None:
        source = page.source
        page.source = None
        if source is not None:
            if self.states and page.references:
                page.add_checkpoints(source.checkpoints_within(page.inherited))
            self.release(source)

    def _free_block(self, page: Page) -> None:
        if page.block != NOWHERE:
            self.free.append(page.block)
            page.block = NOWHERE
            page.owner.blocks -= 1
            del page.owner.resident[page.priority][page]

    def _free_slot(self, page: Page) -> None:
        if page.swap_slot != NOWHERE:
            self.free_slots.append(page.swap_slot)
            page.swap_slot = NOWHERE
            page.owner.slots -= 1
            page.owner.swapped.pop(page, None)
            if not self.swapped:
                self.store.clear_swap()
