"""Finds blocks when the pool is full: by eviction, by swapping, and last by dropping KV.

Whichever tenant has the most gives way first.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import GAP, NOWHERE, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence

BATCH = 64  # The victims that one search finds.


class Evictor:
    """For one step. Its work follows the pages that run, however many others wait in swap."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        # Most steps never ask for these three. The first two have the most important first.
        self.wanted: Callable[[], list[Sequence]] = list  # Those that are to run,
        self.queued: Callable[[], list[Sequence]] = list  # and with them those that must wait.
        self.needing_kv: Callable[[], list[Sequence]] = list  # Theirs may move, but must stay.
        # Those for which the swap space was full too. Others only lacked a block for this step.
        self.exhausted: set[Owner] = set()
        self._protected: list[list[Page]] = []
        # Keeps pages where they are. It costs nothing until something must be swapped.
        self.protect = self._protected.append
        self._pinned: set[Page] = {GAP}
        self._wanted_pages: dict[Page, None] | None = None
        self._needed_pages: dict[Page, None] | None = None
        self._to_swap: dict[Owner, Iterator[Page]] = {}
        self._to_drop: dict[Owner, Iterator[Page]] = {}
        self._last_resort: Iterator[Page] = iter(())
        self._of_queued: Iterator[Page] = iter(())
        self._victim: Page | None = None  # One for which there was no room in the swap space.

    def allocate(self, page: Page, sequence: Sequence) -> bool:
        if page.block != NOWHERE:
            return True
        owner = sequence.owner
        if owner.held >= owner.limit and page.swap_slot == NOWHERE:
            _drop_expendable(owner)
            if owner.held >= owner.limit:
                return False
        while not self.pool.allocate(page, owner, sequence.priority):
            self._pin_protected()
            if not (victim := self._next_victim()):
                return False
            in_exchange = page.swap_slot != NOWHERE
            if not self.pool.swap_out(victim, in_exchange) and not self._drop_for(owner):
                self.exhausted.add(owner)
                return False
        return True

    def _pin_protected(self) -> None:
        while self._protected:
            self._pinned.update(self._protected.pop())

    def _next_victim(self) -> Page | None:
        if self._wanted_pages is None:
            wanted = self.wanted()
            self.pool.note_uses(wanted)
            self._wanted_pages = pages_of(wanted)
            self._last_resort = filter(self._can_move, reversed(self._wanted_pages))
        if not (self._victim and self._can_move(self._victim)):
            owners = sorted(self.pool.owners, key=attrgetter("blocks"), reverse=True)
            self._victim = next(chain(*map(self._swappable, owners), self._last_resort), None)
        return self._victim

    def _drop_for(self, asker: Owner) -> bool:
        """Nobody loses KV for a tenant that has more, unless it is waiting for its turn anyway."""
        if self._needed_pages is None:
            self._needed_pages = pages_of(self.needing_kv())
            self._of_queued = self._droppable_of_queued()
        owners = sorted(self.pool.owners, key=attrgetter("held"), reverse=True)
        larger = (each for each in owners if each.held > asker.held)
        for owner in [*larger, asker]:
            if page := next(self._droppable(owner), None):
                self.pool.drop_kv(page)
                return True
            if _drop_expendable(owner):
                return True
        if page := next(self._of_queued, None):
            self.pool.drop_kv(page)
        return page is not None

    def _droppable_of_queued(self) -> Iterator[Page]:
        yield from filter(self._can_drop, reversed(pages_of(self.queued())))

    def _swappable(self, owner: Owner) -> Iterator[Page]:
        def is_unwanted(page: Page) -> bool:
            return page not in (self._wanted_pages or ()) and self._can_move(page)

        if owner not in self._to_swap:
            self._to_swap[owner] = _search(lambda: _resident(owner), is_unwanted)
        return self._to_swap[owner]

    def _droppable(self, owner: Owner) -> Iterator[Page]:
        def candidates() -> Iterable[Page]:
            while owner.swapped and next(iter(owner.swapped)).irreplaceable:
                owner.swapped.popitem(last=False)
            return chain(owner.swapped, _resident(owner))

        if owner not in self._to_drop:
            self._to_drop[owner] = _search(candidates, self._can_drop)
        return self._to_drop[owner]

    def _can_move(self, page: Page) -> bool:
        return page.block != NOWHERE and page not in self._pinned

    def _can_drop(self, page: Page) -> bool:
        in_use = self._pinned, self._wanted_pages or (), self._needed_pages or ()
        if page.irreplaceable or page.source or any(page in pages for pages in in_use):
            return False
        return page.has_memory


def pages_of(sequences: Iterable[Sequence]) -> dict[Page, None]:
    """With those that they have yet to be copied from."""
    pages = dict.fromkeys(chain.from_iterable(sequence.pages for sequence in sequences))
    for page in [page for page in pages if page.source]:
        while page.source:
            page = page.source
            pages[page] = None
    return pages


def _resident(owner: Owner) -> Iterable[Page]:
    return chain.from_iterable(owner.resident[priority] for priority in sorted(owner.resident))


def _search(pages: Callable[[], Iterable[Page]], fits: Callable[[Page], bool]) -> Iterator[Page]:
    """In batches, since each page that is taken changes what is being searched."""
    while batch := list(islice(filter(fits, pages()), BATCH)):
        yield from filter(fits, batch)


def _drop_expendable(owner: Owner) -> bool:
    expendable = list(owner.expendable)
    owner.expendable.clear()
    for sequence in expendable:
        sequence.truncate(0)
    return bool(expendable)
