"""What Triton kernels call to read quantized weights. `checkpoint/layouts.py` has the formats."""

from typing import Any

import triton
import triton.language as tl

from tartlet_backend.checkpoint.quantized import Quantized

# For a kernel that calls `widened`: its columns and its warps, by whether tensor cores multiply.
TILINGS = {True: (128, 4), False: (64, 8)}
# For one that calls `row_product`. With so few columns, even a small matrix has a program for each
# processor. A wide one has enough anyway, and is faster with whole lines of the cache.
ROW_TILING = {"RUNS": 32, "BLOCK_N": 16, "num_warps": 4}
WIDE_ROW_TILING = {"RUNS": 16, "BLOCK_N": 32, "num_warps": 4}
_SIGN = tl.constexpr(-(1 << 31))


def arguments_of(weight: Quantized) -> dict[str, Any]:
    """Those that the functions here end with. A plane that the layout lacks is never read."""
    layout = weight.layout
    names = "codes", "scales", "multipliers", "offsets", "minimums"
    return {name: weight.planes.get(name, weight.planes["scales"]) for name in names} | {
        "code_mask": 2**layout.bits - 1,
        "BITS": layout.bits,
        "BLOCK": layout.block,
        "GROUP": layout.group,
        "ZERO": layout.zero,
        "MINIMUMS": layout.has_minimums,
        "VALUES": layout.values,
    }


@triton.jit
def widened(
    first,
    inputs,
    column,
    inside,
    stride,
    codes,
    scales,
    multipliers,
    offsets,
    minimums,
    code_mask,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO: tl.constexpr,
    MINIMUMS: tl.constexpr,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
):
    """The weights of K inputs from `first` on, for N columns of the planes: [K, N] in float32."""
    RUNS: tl.constexpr = K // 32
    column = column[None, :]
    inside = inside[None, :]
    run = first // 32
    runs = inputs // 32
    if BITS == 8:
        fours = _words(codes + column, run, runs, stride, inside, 8, 0, 8, RUNS)
    else:
        words = _words(codes + column, run, runs, stride, inside, BITS, 0, 4, RUNS)
        halves = tl.reshape(words, [RUNS, 1, 4, N]) >> 4 * tl.arange(0, 2)[None, :, None, None]
        fours = tl.reshape(halves, [RUNS * 8, N])
        if BITS > 4:
            EXTRA: tl.constexpr = BITS - 4
            rest = _words(codes + column, run, runs, stride, inside, BITS, 4, EXTRA, RUNS)
            shifts = EXTRA * tl.arange(0, 8 // EXTRA)[None, :, None]
            fours = _with_high_bits(
                fours, tl.reshape(rest[:, None, :] >> shifts, fours.shape), EXTRA
            )
    code = fours[:, None, :] >> 8 * tl.arange(0, 4)[None, :, None]
    value = _value(code, code_mask, 0, ZERO, VALUES)

    SPAN: tl.constexpr = 16 if GROUP == 16 else 32  # Inputs that surely share a group.
    start = (first + SPAN * tl.arange(0, K // SPAN))[:, None]
    factor, offset = _factors(
        start, column, (start < inputs) & inside, stride, scales, multipliers, offsets, minimums,
        BLOCK, GROUP, MINIMUMS,
    )  # fmt: skip
    weights = tl.reshape(value, [K // SPAN, SPAN, N]) * factor[:, None, :]
    if MINIMUMS:
        weights -= offset[:, None, :]
    return tl.reshape(weights, [K, N])


@triton.jit
def row_product(
    x,
    inputs,
    column,
    inside,
    stride,
    codes,
    scales,
    multipliers,
    offsets,
    minimums,
    code_mask,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO: tl.constexpr,
    MINIMUMS: tl.constexpr,
    VALUES: tl.constexpr,
    RUNS: tl.constexpr,
    N: tl.constexpr,
):
    """One row times N columns of the planes, in float32, RUNS runs at a time.

    A thread takes a whole run of a few columns, so that it scales a group's sum and not each
    weight. That is four instructions for a weight, where a tile for the tensor cores takes nine.
    """
    SPAN: tl.constexpr = 16 if GROUP == 16 else 32
    column = column[None, :]
    sums = tl.zeros([RUNS, N], tl.float32)
    for first in tl.range(0, inputs // 32, RUNS, num_stages=3):
        run = (first + tl.arange(0, RUNS))[:, None]
        in_row = run < inputs // 32
        real = in_row & inside[None, :]
        words = codes + run.to(tl.int64) * BITS * stride + column
        for span in tl.static_range(0, 32, SPAN):
            products = tl.zeros([RUNS, N], tl.float32)
            total = tl.zeros([RUNS, 1], tl.float32)
            for word in tl.static_range(span // 4, (span + SPAN) // 4):
                four = _four_codes(words, stride, real, word, BITS)
                for byte in tl.static_range(4):
                    given = _input(x, run, in_row, 4 * word + byte)
                    half = four >> byte // 2 * 16
                    products += given * _value(half, code_mask, byte % 2 * 8, ZERO, VALUES)
                    total += given
            factor, offset = _factors(
                run * 32 + span, column, real, stride, scales, multipliers, offsets, minimums,
                BLOCK, GROUP, MINIMUMS,
            )  # fmt: skip
            sums += products * factor
            if MINIMUMS:
                sums -= total * offset
    return tl.sum(sums, 0)


@triton.jit
def _input(x, run, real, NUMBER: tl.constexpr):
    """One input of each run. It is cut from 8 bytes, since the compiler then joins the loads."""
    SIZE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = 64 // SIZE
    several = tl.load(
        x.to(tl.pointer_type(tl.int64)) + run * (32 // COUNT) + NUMBER // COUNT, real, 0
    )
    bits = (several >> NUMBER % COUNT * SIZE).to(tl.int16 if SIZE == 16 else tl.int32)
    return bits.to(x.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def _words(
    codes,
    run,
    runs,
    stride,
    inside,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    RUNS: tl.constexpr,
):
    """COUNT words from each of RUNS runs."""
    each = tl.arange(0, RUNS * COUNT)
    own = run + each // COUNT
    word = (own * BITS + FIRST + each % COUNT).to(tl.int64)
    return tl.load(codes + word[:, None] * stride, (own < runs)[:, None] & inside, 0)


@triton.jit
def _four_codes(words, stride, real, WORD: tl.constexpr, BITS: tl.constexpr):
    """Those of a run's inputs from 4 * WORD on, each in the lowest bits of a byte."""
    stride = tl.cast(stride, tl.int64)
    if BITS == 8:
        four = tl.load(words + WORD * stride, real, 0)
    else:
        four = tl.load(words + WORD % 4 * stride, real, 0) >> WORD // 4 * 4
        if BITS > 4:
            EXTRA: tl.constexpr = BITS - 4
            rest = tl.load(words + (4 + WORD * EXTRA // 8) * stride, real, 0)
            four = _with_high_bits(four, rest >> WORD * EXTRA % 8, EXTRA)
    return four


@triton.jit
def _with_high_bits(low, high, COUNT: tl.constexpr):
    """In each byte: four bits of the one, and above them COUNT of the other."""
    return low & 0x0F0F0F0F | (high & ((1 << COUNT) - 1) * 0x01010101) << 4


@triton.jit
def _value(word, code_mask, SHIFT: tl.constexpr, ZERO: tl.constexpr, VALUES: tl.constexpr):
    """Of the code that begins at bit SHIFT, less the zero.

    An integer becomes the mantissa of a float in which that bit counts 1. This is one instruction
    as long as the mask is no constant, and is faster than a conversion.
    """
    if VALUES == "integer":
        bits = word & code_mask << SHIFT | (150 - SHIFT) << 23
        value = bits.to(tl.float32, bitcast=True) - float((1 << 23 - SHIFT) + ZERO)
    # A short float becomes one of 32 bits with the same exponent field, and so a far smaller one.
    elif VALUES == "fp4":
        bits = word << 28 - SHIFT >> 6 & (_SIGN | 7 << 22)
        value = bits.to(tl.float32, bitcast=True) * 2.0**126
    else:
        bits = word << 24 - SHIFT >> 4 & (_SIGN | 127 << 20)
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
    return value


@triton.jit
def _factors(
    start,
    column,
    real,
    stride,
    scales,
    multipliers,
    offsets,
    minimums,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    MINIMUMS: tl.constexpr,
):
    """For the group of the input `start`: weight = factor * value - offset."""
    of_block = (start // BLOCK).to(tl.int64) * stride + column
    of_group = (start // GROUP).to(tl.int64) * stride + column
    factor = tl.load(scales + of_block, real, 0.0).to(tl.float32)
    if GROUP < BLOCK:
        factor *= tl.load(multipliers + of_group, real, 0).to(tl.float32)
    offset = 0.0
    if MINIMUMS:
        offset = tl.load(offsets + of_block, real, 0.0).to(tl.float32)
        offset *= tl.load(minimums + of_group, real, 0).to(tl.float32)
    return factor, offset
