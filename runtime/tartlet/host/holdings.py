"""How much KV a run holds in one backend. What its forks share counts once."""

from tartlet.errors import TartletError
from tartlet.host.link import Link
from tartlet_backend.protocol.layout import PAGE_SIZE, Layout

MOST_BY_DEFAULT = 1 << 18  # Pages. Each costs the backend about a kilobyte besides its KV.


class Holdings:
    def __init__(self, link: Link, most_tokens: int | None) -> None:
        pool = link.info.pool_pages
        swap = link.info.swap_pages
        default = max(pool, min((pool + swap) // 2, MOST_BY_DEFAULT))
        self.state_pages = link.info.state_pages  # What each context's own state counts as.
        states = link.info.pool_states
        default += self.state_pages * max(states, (states + link.info.swap_states) // 2)
        self.limit = -(-most_tokens // PAGE_SIZE) if most_tokens else default
        self.pages = 0

    def check_room(self, pages: int) -> None:
        if self.pages + pages > self.limit:
            states = f", and a context's state counts as {self.state_pages * PAGE_SIZE:,}"
            raise TartletError(
                "limit-exceeded",
                f"a guest may hold the KV of {self.limit * PAGE_SIZE:,} tokens (--guest-tokens)"
                f"{states if self.state_pages else ''}. "
                "Close the contexts that are done, and fork those that start alike.",
            )

    def take(self, pages: int) -> list["Held"]:
        self.check_room(pages)
        return [Held(self) for _ in range(pages)]


class Held:
    """Stands for a page or a state, for as long as any layout has it."""

    __slots__ = ("_holdings", "_pages")

    def __init__(self, holdings: Holdings, pages: int = 1) -> None:
        self._holdings = holdings
        self._pages = pages
        holdings.pages += pages

    def __del__(self) -> None:
        self._holdings.pages -= self._pages


class HeldLayout(Layout):
    def __init__(self, holdings: Holdings) -> None:
        super().__init__()
        self.holdings = holdings
        self.held: list[Held | None] = []  # None for a gap.
        self._state: Held | None = None  # Forks share it until they grow or go back.

    def copy(self) -> "HeldLayout":
        other = HeldLayout(self.holdings)
        other.starts = self.starts[:]
        other.visible = self.visible[:]
        other.held = self.held[:]
        other._state = self._state
        other.recomputable_prefix = self.recomputable_prefix
        return other

    def check_room(self, tokens: int) -> None:
        if tokens:  # A shared last page or state counts anew only from the next call on.
            self.holdings.check_room(max(0, -((self.free_in_last_page() - tokens) // PAGE_SIZE)))
        elif self.holdings.state_pages:  # Only `truncate` leaves it further over the limit.
            self.holdings.check_room(-1 - self.holdings.state_pages)

    def grow(self, count: int) -> None:
        if count and self.free_in_last_page():  # If the page is shared, the backend copies it.
            self.held[-1] = Held(self.holdings)
        if count and self.holdings.state_pages:
            self._state = Held(self.holdings, self.holdings.state_pages)
        super().grow(count)

    def truncate(self, length: int) -> None:
        if length < len(self) and self.holdings.state_pages:
            self._state = Held(self.holdings, self.holdings.state_pages) if length else None
        super().truncate(length)

    def fill_in(self, starts: list[int], visible: list[int]) -> None:
        """For an empty one."""
        self.holdings.check_room(len(visible) - visible.count(0) + self.holdings.state_pages)
        self._state = Held(self.holdings, self.holdings.state_pages) if visible else None
        self.starts = starts
        self.visible = visible
        self.held = [Held(self.holdings) if bits else None for bits in visible]

    def adopt(self, other: "HeldLayout", number: int) -> None:
        self.end_recomputable(len(self))
        super().add_page(other.fill(number), other.visible[number])
        self.held.append(other.held[number])

    def add_page(self, fill: int, visible: int) -> None:
        super().add_page(fill, visible)
        self.held.append(Held(self.holdings))

    def _replace(self, first: int, end: int, gap: bool) -> None:
        self.held[first:end] = [None] * gap
