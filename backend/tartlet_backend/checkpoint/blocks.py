"""The blocks of GGUF's quantized types, and how each maps onto our planes. The formats are ggml's.

A *reader* gets a function from an offset in a block to the word of 32 bits there, and gives each
plane's numbers for that block, as the lowest bits of words. It only shifts and masks, so it serves
twice: on NumPy's arrays of all blocks at once, and on the values of a compiler.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.checkpoint import layouts
from tartlet_backend.checkpoint.layouts import EACH_BYTE, NIBBLES, Layout, Word, pack_run

WordAt = Callable[[int], Word]
Numbers = dict[str, list[Word]]


class Format(NamedTuple):
    size: int  # The bytes of a block.
    read: Callable[[WordAt], Numbers]
    exponents: tuple[int, ...]  # The bytes that hold those of its floats,
    exponent_bits: int = 0x7C  # and which bits.


def planes_of(layout: Layout, data: NDArray[np.uint8]) -> dict[str, Tensor]:
    """`data` is [rows, bytes]."""
    size, read, *_ = FORMATS[layout]
    blocks = data.reshape(len(data), -1, size)

    @cache
    def word(offset: int) -> NDArray[Any]:
        return blocks[..., offset : offset + 4].view("<u4")[..., 0].copy()

    planes = {}
    for name, numbers in read(word).items():
        dtype = getattr(torch, layout.planes[name][1])
        stacked = torch.from_numpy(np.stack(numbers).astype(f"i{dtype.itemsize}", copy=False))
        planes[name] = stacked.permute(2, 0, 1).reshape(-1, len(data)).view(dtype)
    return planes


def has_finite_scales(layout: Layout, data: NDArray[np.uint8]) -> bool:
    size, _, exponents, bits = FORMATS[layout]
    return all((data[:, at::size] & bits).max() < bits for at in exponents)


def _q8_0(word: WordAt) -> Numbers:
    """A scale, and signed bytes."""
    return {"scales": [word(0)], "codes": [x ^ 128 * EACH_BYTE for x in _words(word, 2, 8)]}


def _q4_0(word: WordAt) -> Numbers:
    """A scale, and nibbles in our own order."""
    return {"scales": [word(0)], "codes": _words(word, 2, 4)}


def _mxfp4(word: WordAt) -> Numbers:
    """The exponent of a scale, and nibbles."""
    return {"scales": [(word(0) & 255) << 7], "codes": _words(word, 1, 4)}


def _q5_0(word: WordAt) -> Numbers:
    """A scale, a word whose bit n is the fifth of input n, and nibbles."""
    # The product copies bit k to bit 8k.
    fifths = (((word(2) >> 4 * n & 15) * 0x204081 & EACH_BYTE) << n for n in range(8))
    return {"scales": [word(0)], "codes": [*_words(word, 6, 4), reduce(or_, fifths)]}


def _q4_k(word: WordAt) -> Numbers:
    """A header, and then in each 32 bytes the nibbles of two runs."""
    runs = (_nibbles(word, 16 + 32 * (run // 2), run % 2) for run in range(8))
    return _k_header(word) | {"codes": [x for run in runs for x in pack_run(run, 4)]}


def _q5_k(word: WordAt) -> Numbers:
    """As Q4_K, with 32 bytes after the header. Each has the fifth bit of one input of each run."""
    codes = []
    for run in range(8):
        low = _nibbles(word, 48 + 32 * (run // 2), run % 2)
        fifths = [x >> run & EACH_BYTE for x in _words(word, 16, 8)]
        codes += pack_run(low, 5, fifths)
    return _k_header(word) | {"codes": codes}


def _q6_k(word: WordAt) -> Numbers:
    """Nibbles, the top two bits of four runs in each 32 bytes, multipliers, and a scale."""
    codes = []
    for half, run in (divmod(number, 4) for number in range(8)):
        low = _nibbles(word, 64 * half + 32 * (run % 2), run // 2)
        tops = [x >> 2 * run & 3 * EACH_BYTE for x in _words(word, 128 + 32 * half, 8)]
        codes += pack_run(low, 6, tops)
    return {
        "scales": [word(206) >> 16],
        "multipliers": _bytes(_words(word, 192, 4)),
        "codes": codes,
    }


def _k_header(word: WordAt) -> Numbers:
    """A scale, an offset, and in three words eight multipliers and eight minimums of six bits."""

    def six_bits(own: Word, shared: Word) -> list[Word]:
        return _bytes([own & 63 * EACH_BYTE, shared & NIBBLES | own >> 2 & 48 * EACH_BYTE])

    return {
        "scales": [word(0)],
        "multipliers": six_bits(word(4), word(12)),
        "offsets": [word(0) >> 16],
        "minimums": six_bits(word(8), word(12) >> 4),
    }


def _words(word: WordAt, offset: int, count: int) -> list[Word]:
    return [word(offset + 4 * n) for n in range(count)]


def _nibbles(word: WordAt, offset: int, which: int) -> list[Word]:
    """The low or the high ones of 32 bytes."""
    return [x >> 4 * which & NIBBLES for x in _words(word, offset, 8)]


def _bytes(words: list[Word]) -> list[Word]:
    return [x >> 8 * n for x in words for n in range(4)]


FORMATS = {
    layouts.Q8_0: Format(34, _q8_0, exponents=(1,)),
    layouts.Q4_0: Format(18, _q4_0, exponents=(1,)),
    layouts.Q5_0: Format(22, _q5_0, exponents=(1,)),
    layouts.MXFP4: Format(17, _mxfp4, exponents=(0,), exponent_bits=255),
    layouts.Q4_K: Format(144, _q4_k, exponents=(1, 3)),
    layouts.Q5_K: Format(176, _q5_k, exponents=(1, 3)),
    layouts.Q6_K: Format(210, _q6_k, exponents=(209,)),
}
