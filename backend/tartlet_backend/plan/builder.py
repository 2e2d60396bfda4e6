"""Collects a step's plan a row at a time, and joins the rows that are arrays already."""

import struct
from typing import NamedTuple

import numpy as np

from tartlet_backend.plan import NO_FEED, ROW_FIELDS, Numbers, StepPlan, Variant
from tartlet_backend.plan.readouts import GREEDY, SAMPLER, Options, Readouts, Samplers, Sampling
from tartlet_backend.protocol.layout import PAGE_SIZE


class Decoding(NamedTuple):
    """Rows that each are a chunk and have a readout. They are numbered among themselves."""

    rows: Numbers
    page_starts: Numbers
    page_table: Numbers
    samplers: Samplers
    options: dict[int, Options]
    embeddings: dict[int, bytes]
    variants: dict[Variant, list[int]]


class PlanBuilder:
    def __init__(self) -> None:
        self.row_count = 0
        self.readout_count = 0
        self.copies: list[tuple[int, int]] = []
        self.embeddings: dict[int, bytes] = {}
        self.variants: dict[Variant, list[int]] = {}
        self._rows: list[int] = []  # ROW_FIELDS numbers for each.
        self._row_starts = [0]
        self._page_starts = [0]
        self._blocks: list[int] = []
        self._visible: list[int] = []
        self._readout_rows: list[int] = []
        self._samplers: list[tuple[float, ...]] = []
        self._options: dict[int, Options] = {}

    @property
    def chunk_is_open(self) -> bool:
        return self.row_count > self._row_starts[-1]

    def of_last_row(self, field: int) -> int:
        return self._rows[field - ROW_FIELDS]

    def add_row(
        self,
        token: int = 0,
        position: int = 0,
        slot: int = 0,
        offset: int = 0,
        window_start: int = 0,
        feed: int = NO_FEED,
    ) -> None:
        self._rows += token, feed, position, slot, offset, window_start
        self.row_count += 1

    def add_readout(
        self, index: int, sampling: Sampling = GREEDY, options: Options | None = None
    ) -> None:
        """For the last row. `index` is that of the token to be drawn."""
        if options:
            self._options[self.readout_count] = options
        self._readout_rows.append(self.row_count - 1)
        self._samplers.append((*sampling, index))
        self.readout_count += 1

    def end_chunk(self, blocks: list[int], visible: list[int]) -> None:
        """The rows since the last chunk attend to these pages."""
        self._blocks += blocks
        self._visible += visible
        self._row_starts.append(self.row_count)
        self._page_starts.append(len(self._blocks))

    def build(self, decoding: Decoding | None = None) -> StepPlan:
        """`decoding` comes after the other rows."""
        if decoding and not self.row_count:
            return self._only(decoding)
        rows = integers(self._rows).reshape(-1, ROW_FIELDS).T.copy()
        row_starts = integers(self._row_starts)
        page_starts = integers(self._page_starts)
        page_table = integers(self._blocks) << PAGE_SIZE | integers(self._visible)
        readout_rows = integers(self._readout_rows)
        samplers = np.array(self._samplers, SAMPLER)
        options = self._options
        variants = self.variants
        if decoding:
            numbers = self.row_count + np.arange(len(decoding.samplers))
            rows = np.concatenate([rows, decoding.rows], axis=1)
            row_starts = np.concatenate([row_starts, numbers + 1])
            page_starts = np.concatenate([page_starts, decoding.page_starts[1:] + len(page_table)])
            page_table = np.concatenate([page_table, decoding.page_table])
            readout_rows = np.concatenate([readout_rows, numbers])
            samplers = np.concatenate([samplers, decoding.samplers])
            options |= {self.readout_count + n: each for n, each in decoding.options.items()}
            self.embeddings |= {self.row_count + n: x for n, x in decoding.embeddings.items()}
            for variant, own in decoding.variants.items():
                variants.setdefault(variant, []).extend(self.row_count + n for n in own)
        readouts = Readouts(readout_rows, samplers, options)
        tables = rows, row_starts, page_starts, page_table
        return StepPlan(*tables, readouts, self.copies, self.embeddings, variants)

    def _only(self, decoding: Decoding) -> StepPlan:
        """The usual step, with nothing copied."""
        numbers = np.arange(len(decoding.samplers) + 1)
        readouts = Readouts(numbers[:-1], decoding.samplers, decoding.options)
        tables = decoding.rows, numbers, decoding.page_starts, decoding.page_table
        return StepPlan(*tables, readouts, self.copies, decoding.embeddings, decoding.variants)


def integers(values: list[int]) -> Numbers:
    """Several times as fast as `np.array`."""
    return np.frombuffer(bytearray(struct.pack(f"{len(values)}q", *values)), np.int64)
