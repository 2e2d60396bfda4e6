"""Finds blocks when the pool is full: by eviction, by swapping, and last by dropping originals."""

from collections.abc import Callable, Iterator

from tartlet_backend.kv.page import GAP, NOWHERE, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence


class Evictor:
    """For one step. Idle sequences go first, by priority and last use; then the queued."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        # The most important first. Most steps never ask.
        self.queued: Callable[[], list[Sequence]] = list
        self._protected: list[list[Page]] = []
        # Keeps pages where they are. It costs nothing until something must be swapped.
        self.protect = self._protected.append
        self._pinned: set[Page] = {GAP}
        self._victims: Iterator[Page] | None = None

    def allocate(self, page: Page) -> bool:
        if page.block != NOWHERE:
            return True
        while not self.pool.allocate(page):
            while self._protected:
                self._pinned.update(self._protected.pop())
            self._victims = self._victims or self._find_victims()
            victim = next((v for v in self._victims if v not in self._pinned), None)
            swapped = victim is not None and self.pool.swap_out(victim)
            if not swapped and not self._drop_expendable():
                return False
        return True

    def _drop_expendable(self) -> bool:
        expendable = [
            sequence for sequence in self.pool.sequences if sequence.expendable and sequence
        ]
        for sequence in expendable:
            sequence.truncate(0)
        self._victims = None
        return bool(expendable)

    def _find_victims(self) -> Iterator[Page]:
        queued = dict.fromkeys(self.queued())
        idle = [sequence for sequence in self.pool.sequences if sequence not in queued]
        idle.sort(key=lambda sequence: (sequence.priority, sequence.used_at))
        # A page is as important as the most important sequence that holds it.
        order: dict[Page, None] = {}
        for sequence in [*queued, *reversed(idle)]:
            for held in sequence.pages:
                page: Page | None = held
                while page is not None:
                    order.setdefault(page)
                    page = page.source
        yield from (page for page in reversed(order) if page.block != NOWHERE)
