"""The rows of generations that are under way, kept from one step to the next.

Such a generation adds one token at each step, to a page of its own. So its row follows from the
last by adding 1, and its page table only grows, however long its context is.
"""

from array import array
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from tartlet_backend.kv.page import NOWHERE, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.plan import (
    FEED,
    OFFSET,
    POSITION,
    ROW_FIELDS,
    SLOT,
    TOKEN,
    WINDOW_START,
    Variant,
)
from tartlet_backend.plan.builder import Decoding, integers
from tartlet_backend.plan.readouts import GREEDY, SAMPLER, SAMPLER_FIELDS, Options
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.request import Request

# A row's numbers are those of a plan, and then its sampler, whose last is the index.
_WIDTH = ROW_FIELDS + SAMPLER_FIELDS
_NEXT_TOKEN = np.isin(np.arange(_WIDTH), (POSITION, SLOT, OFFSET, _WIDTH - 1)).astype(np.int64)


@dataclass(slots=True, eq=False)
class Row:
    number: int
    page_table: "array[int]"
    # The table is stale once the pool's count differs, or a copy has replaced its last page.
    moves: int
    last_page: Page


@dataclass(slots=True)
class Chosen:
    """The generations in one step. The dicts have what few of them need, by their order here."""

    requests: list[Request] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    feeds: list[int] = field(default_factory=list)
    tokens: dict[int, int] = field(default_factory=dict)  # Of those without a feed.
    window_starts: dict[int, int] = field(default_factory=dict)
    options: dict[int, Options] = field(default_factory=dict)
    embeddings: dict[int, bytes] = field(default_factory=dict)
    variants: dict[Variant, list[int]] = field(default_factory=dict)


class DecodeRows:
    def __init__(self, pool: Pool) -> None:
        self.rows: dict[Request, Row] = {}
        self._pool = pool
        self._numbers = np.zeros((0, _WIDTH), np.int64)
        self._free: list[int] = []
        self._leading: list[Row] = []  # The last step's. They come first in `_numbers`, in order.

    def make_row(self, request: Request) -> Row | None:
        """For its newest token. None if an earlier one is not computed, or not on the device."""
        self.release(request)
        sequence = request.sequence
        last = len(sequence.pages) - 1
        page = sequence.pages[last]
        # A last page that is still empty gets its block and its entry with its first token.
        listed = sequence.pages[: last + bool(page.computed)]
        blocks = [each.block for each in listed]
        only_newest_waits = (
            sequence.first_waiting_page() == last and sequence.fill(last) == page.computed + 1
        )
        if not (only_newest_waits and listed) or NOWHERE in blocks or request.spec.probes:
            return None
        number = self._take_number()
        index = request.spec.noise_index(len(sequence) - 1)
        sampler = np.array([(*(request.spec.sampling or GREEDY), index)], SAMPLER)
        numbers = self._numbers[number]
        numbers[:ROW_FIELDS] = 0
        numbers[POSITION] = page.positions[-1]
        numbers[SLOT] = page.block * PAGE_SIZE + page.computed
        numbers[OFFSET] = last * PAGE_SIZE + page.computed
        numbers[ROW_FIELDS:] = sampler.view(np.int64)
        pairs = zip(blocks, sequence.visible, strict=False)
        page_table = array("q", [block << PAGE_SIZE | visible for block, visible in pairs])
        row = self.rows[request] = Row(number, page_table, self._pool.moves, listed[-1])
        return row

    def release(self, request: Request) -> None:
        """For when it has ended, or has had a step in another way."""
        if row := self.rows.pop(request, None):
            self._free.append(row.number)

    def add_page(self, row: Row, page: Page) -> None:
        row.last_page = page
        row.page_table.append(page.block << PAGE_SIZE)
        self._numbers[row.number, SLOT] = page.block * PAGE_SIZE

    def advance(self, chosen: Chosen) -> Decoding:
        """Gives their part of a plan, and moves their rows on to the next token."""
        if chosen.rows != self._leading:
            self._lead_with(chosen.rows)
        count = len(chosen.rows)
        tables = [row.page_table for row in chosen.rows]
        # One array for two lists: making each costs more than filling it.
        packed = integers([*chosen.feeds, *accumulate(map(len, tables), initial=0)])
        numbers = self._numbers[:count]
        rows = numbers[:, :ROW_FIELDS].T.copy()
        rows[FEED] = packed[:count]
        for name, values in (TOKEN, chosen.tokens), (WINDOW_START, chosen.window_starts):
            if values:
                rows[name, list(values)] = list(values.values())
        page_starts = packed[count:]
        page_table = np.frombuffer(bytearray().join(tables), np.int64)
        samplers = np.frombuffer(numbers[:, ROW_FIELDS:].copy(), SAMPLER)
        numbers += _NEXT_TOKEN
        rare = chosen.options, chosen.embeddings, chosen.variants
        return Decoding(rows, page_starts, page_table, samplers, *rare)

    def _lead_with(self, rows: list[Row]) -> None:
        order = list(dict.fromkeys([*rows, *self.rows.values()]))
        self._numbers[: len(order)] = self._numbers[[row.number for row in order]]
        for number, row in enumerate(order):
            row.number = number
        self._free = list(range(len(order), len(self._numbers)))
        self._leading = rows

    def _take_number(self) -> int:
        if not self._free:
            count = len(self._numbers)
            self._numbers = np.resize(self._numbers, (2 * count + 1, _WIDTH))
            self._free += range(count, len(self._numbers))
        return self._free.pop()
