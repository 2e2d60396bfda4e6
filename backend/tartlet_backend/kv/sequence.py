"""A token history as a list of views of pages."""

from bisect import bisect_right
from collections.abc import Iterable

from tartlet_backend.kv.pool import PAGE_SIZE, Page, Pool


class Sequence:
    """Changes take effect at once and can't fail: none of them needs device memory."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pages: list[Page] = []
        self.starts = [0]  # The index of each page's first token, and then the length.
        self.visible: list[int] = []  # For each page, a bit for each token that later ones see.
        self._computed_pages = 0  # At least so many leading pages are computed, in `_epoch`.
        self._epoch = pool.epoch

    def __len__(self) -> int:
        return self.starts[-1]

    def fill(self, number: int) -> int:
        return self.starts[number + 1] - self.starts[number]

    def page_of(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def offset_of(self, index: int) -> int:
        """Where a token lies when the pages are laid end to end, gaps included."""
        number = self.page_of(index)
        return number * PAGE_SIZE + index - self.starts[number]

    def first_waiting_page(self) -> int:
        """The number of the first page with a token to compute, or else the number of pages."""
        number = self._computed_pages if self._epoch == self.pool.epoch else 0
        while number < len(self.pages) and self.pages[number].computed >= self.fill(number):
            number += 1
        self._computed_pages, self._epoch = number, self.pool.epoch
        return number

    def append(self, tokens: Iterable[int], positions: Iterable[int] = ()) -> None:
        tokens = list(tokens)
        if not (positions := list(positions)):
            first = self.pages[-1].positions[self.fill(len(self.pages) - 1) - 1] + 1 if self else 0
            positions = list(range(first, first + len(tokens)))
        done = 0
        while done < len(tokens):
            page = self._writable_page()
            fill = len(page.tokens)
            count = min(PAGE_SIZE - fill, len(tokens) - done)
            page.tokens += tokens[done : done + count]
            page.positions += positions[done : done + count]
            self.visible[-1] |= ((1 << count) - 1) << fill
            self.starts[-1] += count
            done += count

    def fork(self, length: int) -> "Sequence":
        branch = Sequence(self.pool)
        branch.pages, branch.starts = self.pages.copy(), self.starts.copy()
        branch.visible = self.visible.copy()
        branch._computed_pages, branch._epoch = self._computed_pages, self._epoch
        for page in branch.pages:
            page.references += 1
        branch.truncate(length)
        return branch

    def truncate(self, length: int) -> None:
        kept = self.page_of(length - 1) + 1
        for page in reversed(self.pages[kept:]):
            self.pool.release(page)
        del self.pages[kept:], self.visible[kept:]
        self.starts[kept:] = [length]
        if kept:
            self.visible[-1] &= (1 << self.fill(kept - 1)) - 1
        self._computed_pages = min(self._computed_pages, kept)

    def _writable_page(self) -> Page:
        """The last page, made private and cut to this sequence's view of it, or a new one."""
        last = len(self.pages) - 1
        if last < 0 or (fill := self.fill(last)) == PAGE_SIZE:
            self.pages.append(Page())
            self.starts.append(self.starts[-1])
            self.visible.append(0)
            return self.pages[-1]
        self._computed_pages = min(self._computed_pages, last)
        page = self.pages[last]
        if page.references > 1:
            page = self.pages[last] = self.pool.copy_on_write(page, fill)
        elif fill < len(page.tokens):
            del page.tokens[fill:], page.positions[fill:]
            page.computed = min(page.computed, fill)
            page.inherited = min(page.inherited, fill)
        return page
