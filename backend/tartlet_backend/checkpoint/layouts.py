"""The layouts in which quantized weights stay in memory. Every file format maps onto one of them.

    weight = scale * multiplier * (value of its code - zero) - offset * minimum

A *block* of a row's weights shares a scale and an offset, which are floats. A *group* within it
shares a multiplier and a minimum, which are small integers.

The codes of a *run* of 32 weights take `bits` words, whose byte k is about inputs k, 4 + k, ...:

- With 8 bits, word n has inputs 4n to 4n + 3.
- Otherwise words 0 to 3 have the lowest four bits: of inputs 0 to 15 in their low nibbles, and of
  inputs 16 to 31 in their high ones. The words after them have the remaining bits, lowest first.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, Literal, NamedTuple

RUN = 32  # A block is one or more runs.
EACH_BYTE = 0x01010101
NIBBLES = 15 * EACH_BYTE
Word = Any  # Of 32 bits: anything that has the operators of integers.


class Layout(NamedTuple):
    name: str
    bits: int  # Of a code.
    block: int = RUN
    group: int = RUN  # If it is the whole block, there are no multipliers.
    zero: int = 0
    has_minimums: bool = False  # And offsets.
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    # A code's value: itself, a float of 4 bits (E2M1), or a float of 8 bits (E4M3).
    values: Literal["integer", "fp4", "fp8"] = "integer"

    @property
    def planes(self) -> dict[str, tuple[int, str]]:
        """The arrays that hold it: for each, its count of numbers in a block, and their type."""
        groups = self.block // self.group
        planes = {"scales": (1, str(self.scale_type))}
        if groups > 1:
            planes["multipliers"] = groups, "int8"
        if self.has_minimums:
            planes["offsets"] = 1, self.scale_type
            planes["minimums"] = groups, "int8"
        return planes | {"codes": (self.block * self.bits // 32, "int32")}


Q8_0 = Layout("Q8_0", 8, zero=128)
Q5_0 = Layout("Q5_0", 5, zero=16)
Q4_0 = Layout("Q4_0", 4, zero=8)
Q4_K = Layout("Q4_K", 4, block=256, has_minimums=True)
Q5_K = Layout("Q5_K", 5, block=256, has_minimums=True)
Q6_K = Layout("Q6_K", 6, block=256, group=16, zero=32)
MXFP4 = Layout("MXFP4", 4, scale_type="bfloat16", values="fp4")
ROUNDINGS = {"int8": Q8_0, "int4": Q4_0}  # For --quantize.


def fp8(width: int) -> Layout:
    """For rows in which `width` weights share a scale."""
    block = math.gcd(width, 128)
    return Layout("FP8", 8, block, block, scale_type="float32", values="fp8")


def with_zero_points(bits: int, width: int, is_half: bool) -> Layout:
    """scale * (code - zero point), where `width` weights share both. The offset is the scale."""
    block = math.gcd(width, 128)
    zero = 128 if bits == 8 else 0  # So that a minimum fits in a signed byte.
    return Layout(f"INT{bits}", bits, block, block, zero, True, "float16" if is_half else "float32")


def pack_run(low: Sequence[Word], bits: int, high: Sequence[Word] = ()) -> list[Word]:
    """From eight words with a code's lowest four bits in each byte, and eight with its others."""
    words = [low[n] | low[4 + n] << 4 for n in range(4)]
    extra = bits - 4
    for number in range(extra):
        own = high[8 * number // extra :][: 8 // extra]
        words.append(reduce(or_, (x << extra * n for n, x in enumerate(own))))
    return words
