"""A quantized matrix in memory, and the definition of what it stands for.

It is a few *planes*, each [numbers, rows], so that a vector can hold one number of several rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.blocks import planes_of
from tartlet_backend.checkpoint.layouts import NIBBLES, RUN, Layout, pack_run

FP4_MAGNITUDES = 0xC8643210  # Doubled, with that of code n in nibble n. The fourth bit is the sign.


@dataclass(frozen=True)
class Quantized:
    """Its rows can be counted, indexed and split as a tensor's."""

    layout: Layout
    planes: dict[str, Tensor]
    order: Tensor | None = None  # The input that each column multiplies, if not its own.

    @property
    def shape(self) -> tuple[int, int]:
        blocks, rows = self.planes["scales"].shape
        return rows, blocks * self.layout.block

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self.map(lambda plane: plane[:, rows])

    def split(self, rows: int) -> Iterator["Quantized"]:
        return (self[first : first + rows] for first in range(0, len(self), rows))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return replace(self, planes={name: change(plane) for name, plane in self.planes.items()})

    def widen(self) -> Tensor:
        """In float32, [rows, inputs]."""
        layout = self.layout
        rows, inputs = self.shape

        def by_group(name: str, of_block: str) -> Tensor:
            floats = self.planes[of_block].float()[:, None]
            if name in self.planes:
                floats = floats * self.planes[name].unflatten(0, (len(floats), -1))
            return floats.flatten(0, 1)[:, None]

        values = _values(layout, _unpack(self.planes["codes"], layout.bits))
        weights = values.view(-1, layout.group, rows) * by_group("multipliers", "scales")
        if layout.has_minimums:
            weights -= by_group("minimums", "offsets")
        weights = weights.view(inputs, rows)
        return (weights if self.order is None else weights[self.order.argsort()]).T


@dataclass(frozen=True)
class Blocks:
    """The same, as GGUF stores it. A CPU's kernels repack it without the planes in between."""

    layout: Layout
    data: Tensor  # [rows, bytes]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Tensor) -> "Blocks":
        return Blocks(self.layout, self.data[rows])


Rows = Tensor | Quantized | Blocks


def as_planes(rows: Rows) -> Quantized:
    if isinstance(rows, Blocks):
        return Quantized(rows.layout, planes_of(rows.layout, rows.data.numpy()))
    assert isinstance(rows, Quantized)
    return rows


def widen(rows: Rows) -> Tensor:
    return rows if isinstance(rows, Tensor) else as_planes(rows).widen()


def concatenate(parts: Sequence[Rows]) -> Rows:
    """They are of one kind and layout."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(map(widen, parts)))
    if isinstance(first, Blocks):
        return Blocks(first.layout, torch.cat([cast(Blocks, part).data for part in parts]))
    planes = {
        name: torch.cat([as_planes(x).planes[name] for x in parts], 1) for name in first.planes
    }
    return replace(first, planes=planes)


def with_zero_rows(rows: Rows, count: int) -> Rows:
    if not count:
        return rows
    if isinstance(rows, Quantized):
        return rows.map(lambda plane: functional.pad(plane, (0, count)))
    if isinstance(rows, Blocks):
        return Blocks(rows.layout, functional.pad(rows.data, (0, 0, 0, count)))
    return functional.pad(rows, (0, 0, 0, count))


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """The plane of codes, from one to a byte: [rows, inputs]."""
    words = codes.contiguous().view(torch.int32).T.contiguous()
    if bits == 8:
        return words
    runs = words.unflatten(0, (-1, RUN // 4)).transpose(0, 1)
    low, high = (runs & NIBBLES, runs >> 4 & NIBBLES) if bits > 4 else (runs, runs[:0])
    return torch.stack(pack_run(low.unbind(), bits, high.unbind()), 1).flatten(0, 1)


def round_to(layout: Layout, rows: Tensor) -> Quantized:
    """To the nearest in Q8_0 or Q4_0, with the scales that llama.cpp chooses."""
    runs = rows.float().reshape(len(rows), -1, RUN)
    lowest, highest = runs.amin(-1, keepdim=True), runs.amax(-1, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)
    scales = extreme.abs() / 127 if layout.bits == 8 else extreme / -layout.zero
    codes = runs * (1 / scales).where(scales != 0, 0)
    codes = codes.add_(layout.zero + 0.5).clamp_(0, 2**layout.bits - 1).to(torch.uint8)
    planes = {"scales": scales[..., 0].T.half(), "codes": pack_rows(codes.flatten(1), layout.bits)}
    return Quantized(layout, planes)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """To bytes: [inputs, rows]."""
    rows = words.shape[1]
    runs = words.contiguous().flatten().view(torch.uint8).view(-1, bits, rows, 4).transpose(2, 3)
    if bits < 8:
        low, high = runs[:, :4], runs[:, 4:, None]
        runs = torch.cat([low & 15, low >> 4], 1)
        if extra := bits - 4:
            shifts = torch.arange(0, 8, extra, dtype=torch.uint8, device=words.device)
            runs |= (high >> shifts[:, None, None] & 2**extra - 1).flatten(1, 2) << 4
    return runs.contiguous().view(-1, rows)


def _values(layout: Layout, codes: Tensor) -> Tensor:
    if layout.values == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if layout.values == "fp4":
        magnitudes = (FP4_MAGNITUDES >> 4 * (codes & 7).long() & 15) / 2
        return magnitudes.where(codes < 8, -magnitudes)
    return codes.float().sub_(layout.zero)
