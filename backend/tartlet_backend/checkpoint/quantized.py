"""A quantized matrix in memory, and the definition of what it stands for.

It is a few *planes*, each [numbers, rows], so that a vector can hold one number of several rows.
The codes of a run of 32 weights take `bits` words, in which byte k is about inputs k, 4 + k, ...:

- With 8 bits, word n has inputs 4n to 4n + 3.
- Otherwise words 0 to 3 have the lowest four bits: of inputs 0 to 15 in their low nibbles, and of
  inputs 16 to 31 in their high ones. The words after them have the remaining bits, lowest first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.checkpoint.layouts import RUN, Layout

Words = NDArray[np.uint32]
EACH_BYTE = 0x01010101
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


Rows = Tensor | Quantized


def widen(rows: Rows) -> Tensor:
    return rows.widen() if isinstance(rows, Quantized) else rows


def concatenate(parts: Sequence[Rows]) -> Rows:
    """They have one layout."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized:
        return torch.cat(list(map(widen, parts)))
    first = quantized[0]
    planes = {name: torch.cat([x.planes[name] for x in quantized], 1) for name in first.planes}
    return replace(first, planes=planes)


def transposed(array: NDArray[Any]) -> NDArray[Any]:
    """A copy, for which torch is several times as fast as NumPy."""
    signed = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return signed.T.contiguous().numpy().view(array.dtype)


def pack(codes: Words, bits: int) -> Tensor:
    """The plane of codes. They come one to a byte: [inputs / 4, rows]."""
    rows = codes.shape[-1]
    runs: NDArray[Any] = codes.reshape(-1, RUN // 4, rows)
    if bits < 8:
        low = runs & 15 * EACH_BYTE if bits > 4 else runs
        words = [low[:, :4] | low[:, 4:] << 4]
        if extra := bits - 4:
            high = (runs >> 4 & 15 * EACH_BYTE).reshape(len(runs), extra, -1, rows)
            high <<= np.arange(0, 8, extra, dtype=np.uint32)[:, None]
            words.append(np.bitwise_or.reduce(high, 2))
        runs = np.concatenate(words, 1) if extra else words[0]
    return torch.from_numpy(runs.reshape(-1, rows).view(np.int32))


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """The same, from bytes: [rows, inputs]."""
    return pack(transposed(codes.contiguous().numpy().view(np.uint32)), bits)


def powers_of_two(exponents: Tensor) -> Tensor:
    """The scales of MXFP4, from their bytes (E8M0). They are halved, as its values are doubled."""
    scales = torch.exp2(exponents.double() - 128).where(exponents != 255, torch.nan)
    return scales.to(torch.bfloat16)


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
        magnitudes = (FP4_MAGNITUDES >> 4 * (codes & 7).long() & 15).float()
        return magnitudes.where(codes < 8, -magnitudes)
    return codes.float().sub_(layout.zero)
