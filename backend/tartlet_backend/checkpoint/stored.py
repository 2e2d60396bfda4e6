"""Tensors that are read a few rows at a time, since they may be too large to have twice."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from tartlet_backend.checkpoint.layouts import RUN, Layout
from tartlet_backend.checkpoint.quantized import (
    Quantized,
    Rows,
    as_planes,
    concatenate,
    round_to,
    widen,
    with_zero_rows,
)

PART_NUMBERS = 1 << 20  # So much of a matrix is on its way at a time.


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Reads it, about so many rows at a time. All its axes but the last count as rows.
    split: Callable[[int], Iterator[Rows]]
    layout: Layout | None = None
    order: Tensor | None = None  # As in `Quantized`.

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])


Matrix = Tensor | Quantized | StoredTensor


def as_stored(matrix: Matrix) -> StoredTensor:
    if isinstance(matrix, Quantized):
        return StoredTensor(matrix.shape, torch.float32, matrix.split, matrix.layout, matrix.order)
    if isinstance(matrix, Tensor):
        flat = matrix.reshape(-1, matrix.shape[-1])
        return StoredTensor(tuple(matrix.shape), matrix.dtype, lambda rows: iter(flat.split(rows)))
    return matrix


def parts_of(matrix: StoredTensor) -> Iterator[Rows]:
    numbers = PART_NUMBERS * (4 if matrix.layout else 1)
    return matrix.split(max(1, numbers // matrix.shape[-1] // 32) * 32)


def joined(parts: Iterable[StoredTensor]) -> list[StoredTensor]:
    """Their rows one after another, in as few matrices as their layouts allow."""
    groups: list[list[StoredTensor]] = []
    for part in parts:
        if groups and _are_alike(groups[-1][0], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    return list(map(_join, groups))


def rounded(matrix: Matrix, layout: Layout | None) -> StoredTensor:
    """Quantized as it is read, if there is a layout and its rows are whole runs."""
    matrix = as_stored(matrix)
    if not layout or matrix.shape[-1] % RUN:
        return matrix
    return matrix._replace(
        split=lambda rows: (round_to(layout, widen(x)) for x in matrix.split(rows)), layout=layout
    )


def gather(matrix: StoredTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Widened, if it is quantized."""
    whole = torch.empty(math.prod(matrix.shape[:-1]), matrix.shape[-1], dtype=dtype, device=device)
    first = 0
    for part in parts_of(matrix):
        whole[first : first + len(part)] = widen(part).to(device)
        first += len(part)
    return whole.view(matrix.shape)


def gather_quantized(matrix: StoredTensor, device: torch.device) -> Quantized:
    """Its columns stay in their `order`."""
    layout = matrix.layout
    assert layout
    rows = math.prod(matrix.shape[:-1])
    blocks = matrix.shape[-1] // layout.block
    planes = {
        name: torch.empty(blocks * count, rows, dtype=getattr(torch, dtype), device=device)
        for name, (count, dtype) in layout.planes.items()
    }
    first = 0
    for part in parts_of(matrix):
        for name, plane in as_planes(part).planes.items():
            planes[name][:, first : first + len(part)] = plane.to(device)
        first += len(part)
    return Quantized(layout, planes)


def in_panels(weight: StoredTensor, width: int) -> Iterator[tuple[slice, Rows]]:
    """Its rows in whole panels of `width`, with their numbers. Zeros fill each matrix's last."""
    outputs = weight.shape[-2]
    panel = 0
    seen = 0
    waiting: list[Rows] = []  # Fewer rows than a panel has.
    for part in weight.split(outputs) if weight.matrices > 1 else parts_of(weight):
        seen += len(part)
        rows = concatenate([*waiting, part]) if waiting else part
        if not seen % outputs:
            rows = with_zero_rows(rows, -len(rows) % width)
        count = len(rows) // width
        waiting = [rows[count * width :]] if len(rows) % width else []
        if count:
            yield slice(panel, panel + count), rows[: count * width]
        panel += count


def _are_alike(first: StoredTensor, second: StoredTensor) -> bool:
    if first.order is None or second.order is None:
        return first.layout == second.layout and first.order is second.order
    return first.layout == second.layout and first.order.equal(second.order)


def _join(parts: list[StoredTensor]) -> StoredTensor:
    return parts[0]._replace(
        shape=(sum(part.shape[0] for part in parts), parts[0].shape[1]),
        dtype=reduce(torch.promote_types, (part.dtype for part in parts)),
        split=lambda rows: (x for part in parts for x in part.split(rows)),
    )
