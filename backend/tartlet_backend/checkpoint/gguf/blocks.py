"""From the blocks of GGUF's quantized types to our planes. The formats are those of ggml.

Each reader gets bytes, [rows, blocks, bytes of a block], and takes their fields with the rows last.
From there on one operation on a word moves four weights, in all rows at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.checkpoint import layouts
from tartlet_backend.checkpoint.layouts import Layout
from tartlet_backend.checkpoint.quantized import (
    EACH_BYTE,
    Quantized,
    Words,
    pack,
    powers_of_two,
    transposed,
)

Bytes = NDArray[np.uint8]
Planes = dict[str, Tensor]
NIBBLES = 15 * EACH_BYTE


def read_blocks(layout: Layout, rows: Bytes) -> Quantized:
    _, size = GGML_QUANT_SIZES[GGMLQuantizationType[layout.name]]
    return Quantized(layout, READERS[layout](rows.reshape(len(rows), -1, size)))


def _q8_0(blocks: Bytes) -> Planes:
    """A scale, and signed bytes."""
    codes = _field(blocks, 2, 34) ^ 128 * EACH_BYTE
    return {"scales": _halves(blocks, 0), "codes": _plane(codes, np.int32)}


def _q4_0(blocks: Bytes) -> Planes:
    """A scale, and nibbles in our own order."""
    return {"scales": _halves(blocks, 0), "codes": _plane(_field(blocks, 2, 18), np.int32)}


def _mxfp4(blocks: Bytes) -> Planes:
    scales = powers_of_two(_plane(_field(blocks, 0, 1, np.uint8), np.uint8))
    return {"scales": scales, "codes": _plane(_field(blocks, 1, 17), np.int32)}


def _q5_0(blocks: Bytes) -> Planes:
    """A scale, a word whose bit n is the fifth of input n, and nibbles."""
    words = _field(blocks, 2, 22)
    fifths = words[:, :1] >> _steps(4, 8) & 15
    by_byte = fifths * 0x204081 & EACH_BYTE  # The product copies bit k to bit 8k.
    high = np.bitwise_or.reduce(by_byte << _steps(1, 8), 1, keepdims=True)
    codes = np.concatenate([words[:, 1:], high], 1)
    return {"scales": _halves(blocks, 0), "codes": _plane(codes, np.int32)}


def _q4_k(blocks: Bytes) -> Planes:
    words = _field(blocks, 0, 144)
    return _k_header(blocks, words) | {"codes": pack(_nibbles(words[:, 4:], 8), 4)}


def _q5_k(blocks: Bytes) -> Planes:
    """After the header, bit g of byte n is the fifth of input n in group g."""
    words = _field(blocks, 0, 176)
    fifths = words[:, None, 4:12] >> _steps(1, 8)[:, None] & EACH_BYTE
    codes = _nibbles(words[:, 12:], 8) | fifths.reshape(len(words), 64, -1) << 4
    return _k_header(blocks, words) | {"codes": pack(codes, 5)}


def _q6_k(blocks: Bytes) -> Planes:
    """Nibbles; for each half, the top two bits of four runs in each byte; multipliers; a scale."""
    words = _field(blocks, 0, 192)
    tops = words[:, 32:].reshape(len(words), 2, 1, 8, -1) >> _steps(2, 4)[:, None] & 3 * EACH_BYTE
    codes = _nibbles(words[:, :32], 16) | tops.reshape(len(words), 64, -1) << 4
    return {
        "scales": _halves(blocks, 208),
        "multipliers": _plane(_field(blocks, 192, 208, np.uint8), np.int8),
        "codes": pack(codes, 6),
    }


def _k_header(blocks: Bytes, words: Words) -> Planes:
    """A scale, an offset, and in three words eight multipliers and minimums of six bits."""
    first, second, rest = words[:, 1], words[:, 2], words[:, 3]

    def plane(word: Words, low_bits: NDArray[Any]) -> Tensor:
        early = word & 63 * EACH_BYTE
        late = low_bits & NIBBLES | word >> 2 & 48 * EACH_BYTE
        by_group = np.stack([early, late], 1)[:, :, None] >> _steps(8, 4)
        return _plane(by_group.astype(np.uint8), np.int8)

    return {
        "scales": _halves(blocks, 0),
        "multipliers": plane(first, rest),
        "offsets": _halves(blocks, 2),
        "minimums": plane(second, rest >> 4),
    }


def _nibbles(words: Words, count: int) -> Words:
    """One to a byte. The low nibbles of each `count` words come before their high ones."""
    blocks, _, rows = words.shape
    chunks = words.reshape(blocks, -1, 1, count, rows)
    nibbles: Words = chunks >> _steps(4, 2)[:, None]
    nibbles &= NIBBLES
    return nibbles.reshape(blocks, -1, rows)


def _field(blocks: Bytes, start: int, end: int, dtype: type[Any] = np.uint32) -> NDArray[Any]:
    """Those bytes of each block, as [blocks, numbers, rows]."""
    rows, count, _ = blocks.shape
    # As one item, so that NumPy copies them in one move.
    items = np.ascontiguousarray(blocks[..., start:end].view(f"V{end - start}"))
    return transposed(items.view(dtype).reshape(rows, -1)).reshape(count, -1, rows)


def _halves(blocks: Bytes, start: int) -> Tensor:
    return _plane(_field(blocks, start, start + 2, np.uint16), np.float16)


def _plane(numbers: NDArray[Any], dtype: type[Any]) -> Tensor:
    return torch.from_numpy(numbers.reshape(-1, numbers.shape[-1]).view(dtype))


def _steps(size: int, count: int) -> Words:
    """Shifts, along the axis before the rows."""
    return np.arange(0, size * count, size, dtype=np.uint32)[:, None]


READERS: dict[Layout, Callable[[Bytes], Planes]] = {
    layouts.Q8_0: _q8_0,
    layouts.Q4_0: _q4_0,
    layouts.Q5_0: _q5_0,
    layouts.MXFP4: _mxfp4,
    layouts.Q4_K: _q4_k,
    layouts.Q5_K: _q5_k,
    layouts.Q6_K: _q6_k,
}
