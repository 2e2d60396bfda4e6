"""One step as a transaction: the batch, and how to commit it or take it back."""

from collections.abc import Callable
from typing import NamedTuple

from tartlet_backend.batch import Batch
from tartlet_backend.kv.pool import NO_BLOCK, PAGE_SIZE, SCRAP_SLOT, Page, Pool
from tartlet_backend.request import Request


class Chunk(NamedTuple):
    request: Request
    rows: int
    readouts: range  # Its part of the batch's readouts.
    last: bool  # Nothing more of the request is left to launch.


class Step:
    """Pages count as computed from the moment their rows join the batch.

    Each layer stores the KV of all rows before it attends, so a chunk can already read what
    another chunk of the same batch writes.
    """

    def __init__(self, number: int, pool: Pool, window: int | None) -> None:
        self.number, self.pool, self.window = number, pool, window
        self.batch = Batch()
        self.chunks: list[Chunk] = []
        self._computed_before: list[tuple[Page, int]] = []
        self._copied: list[Page] = []

    def add(
        self, request: Request, rows: int, readouts: int, place: Callable[[Page], bool]
    ) -> None:
        """Adds as much of a request as the limits allow, and as `place` finds blocks for."""
        sequence, batch = request.sequence, self.batch
        first_row, first_readout = len(batch.tokens), len(batch.readouts)
        wanted = request.wanted(readouts + 1)
        # Tokens stop short of a readout that has no room: it would have to be run again.
        end = wanted.pop() if len(wanted) > readouts else len(sequence)
        wanted.reverse()
        number = sequence.first_waiting_page()
        if wanted:
            number = min(number, sequence.page_of(wanted[-1]))
        blocks = [page.block for page in sequence.pages[:number]]

        for own in sequence.pages[number:]:
            room, start = first_row + rows - len(batch.tokens), sequence.starts[number]
            if room <= 0 or start >= end:
                break
            fill = min(sequence.starts[number + 1], end) - start
            page, fill = self._prepare(own, fill, place)
            if not fill:
                break
            blocks.append(page.block)
            again: list[int] = []
            for index in reversed(wanted):
                if index >= start + min(page.computed, fill):
                    break
                again.append(index - start)
            for at in [*again, *range(page.computed, fill)][:room]:
                self._add_row(request, page, number, at)
                if wanted and wanted[-1] == start + at:
                    request.last_readout = len(batch.readouts)
                    row = len(batch.tokens) - 1
                    batch.readouts.append(request.launch_readout(row, wanted.pop()))
            if page is not own:
                break
            number += 1

        request.fully_launched = request.launched == request.total and (
            sequence.first_waiting_page() == len(sequence.pages)
        )
        if count := len(batch.tokens) - first_row:
            last_page, last_at = divmod(batch.offsets[-1], PAGE_SIZE)
            batch.blocks += blocks[: last_page + 1]
            batch.visible += sequence.visible[: last_page + 1]
            batch.visible[-1] &= (2 << last_at) - 1  # Later slots may not be written yet.
            batch.row_starts.append(len(batch.tokens))
            batch.page_starts.append(len(batch.blocks))
        if count or request.fully_launched:
            mine = range(first_readout, len(batch.readouts))
            self.chunks.append(Chunk(request, count, mine, request.fully_launched))

    def commit(self) -> None:
        for page in self._copied:
            self.pool.release_source(page)

    def roll_back(self) -> None:
        for page, computed in self._computed_before:
            page.computed = min(page.computed, computed)
        self.pool.epoch += 1

    def _prepare(self, page: Page, fill: int, place: Callable[[Page], bool]) -> tuple[Page, int]:
        """The page to work on and how far; 0 if the work must wait.

        A copy needs its source computed by an earlier step. Until then the work is the source.
        """
        while (source := page.source) is not None and page.computed == 0:
            needed = min(fill, page.inherited)
            if source.computed < needed:
                page, fill = source, needed
                continue
            if source.written_in == self.number or (page.block == NO_BLOCK and not place(page)):
                return page, 0
            self.batch.copies.append((source.block, page.block))
            self._copied.append(page)
            self._write(page, min(page.inherited, source.computed))
        return page, fill if page.block != NO_BLOCK or place(page) else 0

    def _add_row(self, request: Request, page: Page, number: int, at: int) -> None:
        batch, sequence = self.batch, request.sequence
        batch.tokens.append(page.tokens[at])
        batch.positions.append(page.positions[at])
        batch.offsets.append(number * PAGE_SIZE + at)
        if at < page.computed:  # Run again for a readout. Its KV may be shared, and stays as it is.
            batch.slots.append(SCRAP_SLOT)
        else:
            batch.slots.append(page.block * PAGE_SIZE + at)
            self._write(page, at + 1)
        oldest = sequence.starts[number] + at + 1 - self.window if self.window else 0
        batch.window_starts.append(sequence.offset_of(oldest) if oldest > 0 else 0)

    def _write(self, page: Page, computed: int) -> None:
        if page.written_in != self.number:
            page.written_in = self.number
            self._computed_before.append((page, page.computed))
        page.computed = computed
