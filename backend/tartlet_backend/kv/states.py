"""The slots for the states of recurrent layers, and which checkpoint has which.

Any state can be computed again from its tokens, so none is ever the reason for a refusal.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import NOWHERE, Checkpoint, Page
from tartlet_backend.kv.store import StateStore
from tartlet_backend.protocol.layout import PAGE_SIZE

# A running request reads one state and writes the next, and the step before may still be in flight.
SLOTS_TO_RUN = 3
# Spare checkpoints beyond this part of the slots are dropped first. Otherwise a few long prompts
# would push out those from which all other chats go on.
SPARE_PART = 0.25
IsNeeded = Callable[[Checkpoint], bool]


class States:
    def __init__(self, store: StateStore, total: int, swap_total: int, pages_each: int) -> None:
        """A state counts toward quotas as `pages_each` pages."""
        self.store = store
        self.total = total
        self.swap_total = swap_total
        self.pages_each = pages_each
        self.free = list(range(total, 0, -1))  # A stack, as the pool's.
        self.freed: list[int] = []  # Since the last step began, which may yet use them.
        self.free_swap_slots: list[int] = []
        self.swap_slots_made = 0
        # On the device, and no sequence would go on from them. The least recently used first.
        self.cached: OrderedDict[Checkpoint, None] = OrderedDict()
        self.spare: OrderedDict[Checkpoint, None] = OrderedDict()  # Those of them that are spare.
        self.owners: dict[Owner, None] = {}
        self.settled = -1  # The number of the last step that has ended.

    @property
    def swapped(self) -> int:
        return self.swap_slots_made - len(self.free_swap_slots)

    @property
    def most_running(self) -> int:
        return self.total // SLOTS_TO_RUN

    def begin_step(self) -> None:
        self.free += self.freed
        self.freed.clear()

    def count(self, checkpoint: Checkpoint, references: int, resumers: int) -> None:
        """Adds to its two counts."""
        was_resumed = checkpoint.resumers > 0
        checkpoint.references += references
        checkpoint.resumers += resumers
        is_resumed = checkpoint.resumers > 0
        if not checkpoint.references:
            self.empty(checkpoint)
            checkpoint.leave_home()
        elif is_resumed == was_resumed:
            pass
        elif checkpoint.slot != NOWHERE:
            self._unlist(checkpoint)
            self.note_use(checkpoint)
        elif not is_resumed:
            self.empty(checkpoint)

    def pin(self, page: Page, is_spare: bool = False) -> None:
        """The checkpoint at the end of a full page then lasts as long as the page."""
        if page.pinned is None:
            page.pinned = page.checkpoint(PAGE_SIZE)
            page.pinned.is_spare = is_spare
            self.count(page.pinned, 1, 0)
        elif not is_spare:
            self.promote(page.pinned)

    def promote(self, checkpoint: Checkpoint) -> None:
        """It is no longer spare."""
        checkpoint.is_spare = False
        self.spare.pop(checkpoint, None)

    def unpin(self, page: Page) -> None:
        if page.pinned is not None:
            self.count(page.pinned, -1, 0)
            page.pinned = None

    def note_use(self, checkpoint: Checkpoint) -> None:
        """For one on the device."""
        order = checkpoint.owner.states if checkpoint.resumers else self.cached
        order[checkpoint] = None
        order.move_to_end(checkpoint)
        if checkpoint.is_spare and not checkpoint.resumers:
            self.spare[checkpoint] = None

    def fill(self, checkpoint: Checkpoint, slot: int, owner: Owner, step: int) -> None:
        checkpoint.slot = slot
        checkpoint.owner = owner
        checkpoint.written_in = step
        self.owners[owner] = None
        self.note_use(checkpoint)

    def empty(self, checkpoint: Checkpoint) -> None:
        """Whoever passes it next fills it again."""
        if checkpoint.slot != NOWHERE:
            self.freed.append(self._vacate(checkpoint))
        elif checkpoint.swap_slot != NOWHERE:
            self._free_swap_slot(checkpoint)

    def take_slot(self, is_needed: IsNeeded) -> int | None:
        """A cached state makes way first, and then one of the tenant that has the most."""
        if self.free:
            return self.free.pop()
        owners = sorted(self.owners, key=lambda owner: len(owner.states), reverse=True)
        spare = self.spare if len(self.spare) > SPARE_PART * self.total else ()
        candidates = chain(spare, self.cached, *(owner.states for owner in owners))
        if (victim := next((each for each in candidates if not is_needed(each)), None)) is None:
            return None
        if victim.resumers:
            self._swap_out(victim, is_needed)
        return self._vacate(victim)

    def swap_in(self, checkpoint: Checkpoint, slot: int) -> None:
        try:
            self.store.swap_in(checkpoint.swap_slot, slot)
        except BaseException:
            self.free.append(slot)
            raise
        finally:
            self._free_swap_slot(checkpoint)
        checkpoint.slot = slot
        self.note_use(checkpoint)

    def keep_to_quota(self, owner: Owner, is_needed: IsNeeded) -> None:
        """Empties idle states of a tenant that is over its quota. Their slots are free at once."""
        count = len(owner.states) + len(owner.swapped_states)
        excess = count - max(0, owner.limit - owner.held) // self.pages_each
        for checkpoint in [*owner.swapped_states, *owner.states] if excess > 0 else ():
            if excess > 0 and not is_needed(checkpoint):
                if checkpoint.slot == NOWHERE:
                    self._free_swap_slot(checkpoint)
                else:
                    self.free.append(self._vacate(checkpoint))
                excess -= 1

    def _swap_out(self, checkpoint: Checkpoint, is_needed: IsNeeded) -> None:
        """In a full swap space, the oldest of the tenant with the most makes way."""
        if self.swapped >= self.swap_total:
            most = max(self.owners, key=lambda owner: len(owner.swapped_states))
            oldest = next((each for each in most.swapped_states if not is_needed(each)), None)
            if oldest is None:
                return
            self.empty(oldest)
        if not self.free_swap_slots:
            self.free_swap_slots.append(self.swap_slots_made)
            self.swap_slots_made += 1
        try:
            self.store.swap_out(checkpoint.slot, self.free_swap_slots[-1])
        except OSError:
            return
        checkpoint.swap_slot = self.free_swap_slots.pop()
        checkpoint.owner.swapped_states[checkpoint] = None

    def _free_swap_slot(self, checkpoint: Checkpoint) -> None:
        self.free_swap_slots.append(checkpoint.swap_slot)
        checkpoint.swap_slot = NOWHERE
        del checkpoint.owner.swapped_states[checkpoint]
        if not self.swapped:
            self.store.clear_swap()

    def _vacate(self, checkpoint: Checkpoint) -> int:
        self._unlist(checkpoint)
        slot = checkpoint.slot
        checkpoint.slot = NOWHERE
        return slot

    def _unlist(self, checkpoint: Checkpoint) -> None:
        self.cached.pop(checkpoint, None)
        self.spare.pop(checkpoint, None)
        checkpoint.owner.states.pop(checkpoint, None)
