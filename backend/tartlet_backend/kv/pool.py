"""Pages, and the blocks of device memory that hold them."""

from dataclasses import dataclass, field

PAGE_SIZE = 16
NO_BLOCK = -1
# Block 0 belongs to no page. One of its slots always holds zeros, for attention to read in place of
# an invisible token; another takes the writes that nobody wants.
ZERO_SLOT, SCRAP_SLOT = 0, 1


@dataclass(eq=False, slots=True)
class Page:
    """Up to PAGE_SIZE tokens. It exists, and can be shared, before it has a block or any KV.

    All holders see the same tokens before it, so whichever runs first computes it for all.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    computed: int = 0  # Leading tokens whose KV is written, or will be by a launched step.
    block: int = NO_BLOCK
    references: int = 1
    # Copy-on-write is lazy too: the first `inherited` tokens are copied from `source` when needed.
    source: "Page | None" = None
    inherited: int = 0
    written_in: int = -1  # The number of the last step that wrote to it.


class Pool:
    """Counts references to pages and hands out blocks."""

    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that the same memory is used again and the rest is never touched.
        self.free = list(range(total, 0, -1))
        # Raised whenever KV that counted as computed is lost.
        self.epoch = 0

    def place(self, page: Page) -> bool:
        """Gives the page a block, if one is free."""
        if not self.free:
            return False
        page.block = self.free.pop()
        return True

    def copy_on_write(self, page: Page, fill: int) -> Page:
        """Trades a reference to a shared page for a private page with its first tokens."""
        return Page(page.tokens[:fill], page.positions[:fill], source=page, inherited=fill)

    def release(self, page: Page) -> None:
        page.references -= 1
        if page.references == 0:
            if page.block != NO_BLOCK:
                self.free.append(page.block)
                page.block = NO_BLOCK
            self.release_source(page)

    def release_source(self, page: Page) -> None:
        source, page.source = page.source, None
        if source is not None:
            self.release(source)
