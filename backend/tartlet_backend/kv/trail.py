"""The checkpoints that one sequence holds. A checkpoint's *index* counts the tokens before it.

Such a sequence has no gaps, and all its pages but the last are full.
"""

from tartlet_backend.kv.page import Checkpoint, Page
from tartlet_backend.kv.states import States
from tartlet_backend.protocol.layout import PAGE_SIZE, pages_for


class Trail:
    def __init__(self, states: States) -> None:
        self.states = states
        # The one that it would go on from, and those after it. They are worth swapping.
        self.ahead: dict[int, Checkpoint] = {}
        self.behind: dict[int, Checkpoint] = {}  # A few that it may well come back to.
        self._anchor = 0  # Where its latest request first read out.

    def hold(self, pages: list[Page], index: int) -> Checkpoint:
        """If it is empty, the first request to pass there fills it."""
        number, at = divmod(index - 1, PAGE_SIZE)
        checkpoint = pages[number].checkpoint(at + 1)
        self.states.count(checkpoint, 1, 1)
        self._release(index)
        self.ahead[index] = checkpoint
        return checkpoint

    def expect(self, pages: list[Page], first_readout: int, last: int) -> None:
        """For a request. The prefix cache can keep only checkpoints at the end of a page."""
        self._anchor = first_readout
        for index in {first_readout, _page_start(first_readout), _page_start(last)} - {0}:
            self.hold(pages, index)

    def advance(self, index: int) -> None:
        """It needs nothing before this index. What a step in flight writes may yet be lost."""
        settled = self.states.settled
        base = 0
        for each, checkpoint in self.ahead.items():
            if base < each <= index and checkpoint.is_filled and checkpoint.written_in <= settled:
                base = each
        kept = self._anchor, _page_start(self._anchor), _page_start(base)
        for each in [each for each in self.behind if each not in kept]:
            self._release(each)
        for each in [each for each in self.ahead if each < base]:
            if each in kept:
                self.behind[each] = self.ahead.pop(each)
                self.states.count(self.behind[each], 0, -1)
            else:
                self._release(each)

    def copy(self) -> "Trail":
        other = Trail(self.states)
        other.ahead = self.ahead.copy()
        other.behind = self.behind.copy()
        other._anchor = self._anchor
        for held, resumers in (self.ahead, 1), (self.behind, 0):
            for checkpoint in held.values():
                self.states.count(checkpoint, 1, resumers)
        return other

    def truncate(self, length: int) -> None:
        for index in [index for index in (*self.ahead, *self.behind) if index > length]:
            self._release(index)
        if self.behind and not any(index < length for index in self.ahead):
            index = max(self.behind)
            self.ahead[index] = self.behind.pop(index)
            self.states.count(self.ahead[index], 0, 1)

    def leave_to_cache(self, pages: list[Page]) -> None:
        """Before its sequence ends."""
        for index, checkpoint in (self.ahead | self.behind).items():
            page = pages[(index - 1) // PAGE_SIZE]
            if index % PAGE_SIZE == 0 and page.parent is not None and checkpoint.is_filled:
                self.states.pin(page)

    def _release(self, index: int) -> None:
        if index in self.ahead:
            self.states.count(self.ahead.pop(index), -1, -1)
        elif index in self.behind:
            self.states.count(self.behind.pop(index), -1, 0)


def nearest(
    pages: list[Page], index: int, latest_step: float = float("inf")
) -> tuple[int, Checkpoint | None]:
    """The last filled checkpoint up to an index, whoever holds it. Else 0, for the empty state."""
    for number in reversed(range(pages_for(index))):
        if pages[number].checkpoints or pages[number].source:
            found = pages[number].checkpoints_within(index - number * PAGE_SIZE)
            for at in sorted(found, reverse=True):
                if found[at].is_filled and found[at].written_in <= latest_step:
                    return number * PAGE_SIZE + at, found[at]
    return 0, None


def _page_start(index: int) -> int:
    return index - index % PAGE_SIZE
