"""Divides a batch's attention into *spans*: some rows, and a range of pages that they all read.

Forks attend to their common pages in one span, so that those are read once. A long range is cut
into several spans, so that every thread has work.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.plan import OFFSET, WINDOW_START, Numbers, StepPlan

SPAN_ROWS = 16
WORTH_SHARING = 2  # Pages.
WORTH_CUTTING = 16  # Pages.


class Spans(NamedTuple):
    # For each: its first member, their count, the table's entry for page 0, its range of pages.
    spans: Numbers
    members: Numbers  # The rows of each span in turn.
    by_row: Numbers  # The members' numbers in the order of their rows,
    row_starts: Numbers  # and where those of each row begin.
    offsets: Numbers
    table: Numbers
    partials: NDArray[np.float32]  # Space for each member's result for each head.
    window_starts: Numbers  # A row for layers without the window, and one for those with it.


class _Range(NamedTuple):
    chunks: list[int]
    first: int
    end: int


def divide(plan: StepPlan, config: ModelConfig, threads: int) -> Spans:
    starts = plan.row_starts.tolist()
    page_starts = plan.page_starts.tolist()
    pieces = []
    for chunks, first, end in _ranges(plan.page_table, page_starts):
        rows = [row for chunk in chunks for row in range(starts[chunk], starts[chunk + 1])]
        entry = page_starts[chunks[0]]
        # The last rows see the most, and so go first.
        for at in reversed(range(0, len(rows), SPAN_ROWS)):
            pieces.append((rows[at : at + SPAN_ROWS], entry, first, end))
    pages = sum(end - first for *_, first, end in pieces)
    kinds = config.attention_kinds
    kv_heads = min(kind.kv_heads for kind in kinds)
    heads = max(kind.heads for kind in kinds)
    head_dim = max(kind.head_dim for kind in kinds)
    longest = max(WORTH_CUTTING, -(-pages * kv_heads // (4 * threads)))
    spans = []
    members = list[int]()
    for rows, entry, first, end in pieces:
        for at in range(first, end, longest):
            spans.append((len(members), len(rows), entry, at, min(at + longest, end)))
            members += rows
    owners = np.array(members, np.int64)
    by_row = owners.argsort(kind="stable")
    window_starts = np.zeros((2, plan.row_count), np.int64)
    window_starts[1] = plan.rows[WINDOW_START]
    return Spans(
        np.array(spans, np.int64),
        owners,
        by_row,
        owners[by_row].searchsorted(np.arange(plan.row_count + 1)),
        plan.rows[OFFSET],
        plan.page_table,
        np.empty((len(members) * heads, head_dim + 2), np.float32),
        window_starts,
    )


def _ranges(table: Numbers, page_starts: list[int]) -> Iterator[_Range]:
    """The branches of the tree in which the chunks' tables part."""
    tables = [table[first:end] for first, end in pairwise(page_starts)]
    order = sorted(range(len(tables)), key=lambda chunk: tables[chunk].tobytes())
    common = [_common_length(tables[a], tables[b]) for a, b in pairwise(order)]
    branches = [(0, len(order), 0)]
    while branches:
        low, high, first = branches.pop()
        alone = high - low == 1
        end = len(tables[order[low]]) if alone else min(common[low : high - 1])
        if end - first >= (1 if alone else WORTH_SHARING):
            yield _Range(order[low:high], first, end)
            first = end
        if not alone:
            cuts = [low, *(at + 1 for at in range(low, high - 1) if common[at] == end), high]
            branches += [(a, b, first) for a, b in pairwise(cuts)]


def _common_length(a: Numbers, b: Numbers) -> int:
    if a[0] != b[0]:
        return 0
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
