"""What one tenant has in the pool and the swap space. No page is ever shared between tenants."""

import sys
from collections import OrderedDict
from typing import Any


class Owner:
    def __init__(self) -> None:
        self.limit = sys.maxsize  # Of `held`.
        self.blocks = 0
        self.cached = 0  # Those of its blocks that only the prefix cache holds.
        self.slots = 0  # In the swap space.
        # Its pages with a block, by priority, and those that are swapped. The least recent first.
        self.resident: dict[int, OrderedDict[Any, None]] = {}
        self.swapped: OrderedDict[Any, None] = OrderedDict()  # Some irreplaceable ones are missing.
        self.expendable: dict[Any, None] = {}  # Sequences: see `Sequence.originals`.
        # The checkpoints that its sequences would go on from, the least recent first.
        self.states: OrderedDict[Any, None] = OrderedDict()
        self.swapped_states: dict[Any, None] = {}

    @property
    def held(self) -> int:
        """The pages that it has in use."""
        return self.blocks - self.cached + self.slots

    def note_use(self, page: Any, priority: int) -> None:
        """For a page with a block, which may be new here."""
        if page.priority != priority and page.priority in self.resident:
            self.resident[page.priority].pop(page, None)
        page.priority = priority
        if priority not in self.resident:
            self.resident[priority] = OrderedDict()
        self.resident[priority][page] = None
        self.resident[priority].move_to_end(page)
