"""How a sequence's tokens lie in pages. A worker and its backend must agree, so both use this."""

import sys
from bisect import bisect_right
from collections.abc import Iterable

PAGE_SIZE = 16
ALL = sys.maxsize


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Layout:
    """A page in which nothing is visible is a *gap*: it has no KV, and may be of any length."""

    def __init__(self) -> None:
        self.starts = [0]  # The index of each page's first token, and then the length.
        self.visible: list[int] = []  # For each page, a bit for each token that later ones see.
        # Before this index, the KV follows from the token ids alone. Only that part can be taken
        # from the prefix cache, or be computed again after a backend's restart.
        self.recomputable_prefix = ALL

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def is_plain(self) -> bool:
        return self.recomputable_prefix >= len(self)

    def fill(self, number: int) -> int:
        return self.starts[number + 1] - self.starts[number]

    def page_of(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def is_visible(self, index: int) -> bool:
        number = self.page_of(index)
        return bool(self.visible[number] >> index - self.starts[number] & 1)

    def visible_indices(self) -> list[int]:
        pages = zip(self.starts, self.visible, strict=False)
        return [start + at for start, bits in pages for at in range(PAGE_SIZE) if bits >> at & 1]

    def visible_count(self) -> int:
        return sum(map(int.bit_count, self.visible))

    def free_in_last_page(self) -> int:
        """How many more tokens the last page takes."""
        if not self.visible or not self.visible[-1]:
            return 0
        return PAGE_SIZE - (self.starts[-1] - self.starts[-2])

    def pages_with(self, more: int) -> int:
        """The pages that it would need with more tokens."""
        new = pages_for(max(0, more - self.free_in_last_page()))
        return len(self.visible) - self.visible.count(0) + new

    def grow(self, count: int) -> None:
        while count:
            if not (free := self.free_in_last_page()):
                self.add_page(0, 0)
                free = PAGE_SIZE
            taken = min(free, count)
            self.visible[-1] |= ((1 << taken) - 1) << PAGE_SIZE - free
            self.starts[-1] += taken
            count -= taken

    def add_page(self, fill: int, visible: int) -> None:
        self.starts.append(self.starts[-1] + fill)
        self.visible.append(visible)

    def end_recomputable(self, index: int) -> None:
        """For a token with a mask, an embedding, or KV that was computed in another context."""
        self.recomputable_prefix = min(self.recomputable_prefix, index)

    def note_positions(self, positions: Iterable[int]) -> None:
        """For tokens that are about to be appended. One that is not at its index is special."""
        numbered = enumerate(positions, len(self))
        self.end_recomputable(next((i for i, position in numbered if position != i), ALL))

    def truncate(self, length: int) -> None:
        if length <= self.recomputable_prefix:
            self.recomputable_prefix = ALL
        kept = self.page_of(length - 1) + 1
        self._replace(kept, len(self.visible), gap=False)
        del self.visible[kept:]
        self.starts[kept:] = [length]
        if kept:
            self._mask(kept - 1, ~(-1 << min(self.fill(kept - 1), PAGE_SIZE)))

    def hide(self, start: int, stop: int) -> None:
        if start < stop:
            self.end_recomputable(start)
        while start < stop:
            number = self.page_of(start)
            first = self.starts[number]
            end = min(stop, self.starts[number + 1])
            if self.visible[number]:
                self._mask(number, ~((1 << end - first) - (1 << start - first)))
            start = end

    def _mask(self, number: int, bits: int) -> None:
        self.visible[number] &= bits
        if not self.visible[number]:  # It joins the gaps beside it.
            first = number - (number > 0 and not self.visible[number - 1])
            end = number + 1 + (self.visible[number + 1 : number + 2] == [0])
            self._replace(first, end, gap=True)
            self.visible[first:end] = [0]
            del self.starts[first + 1 : end]

    def _replace(self, first: int, end: int, gap: bool) -> None:
        """Called before these pages go, for one gap or for nothing."""
