"""Products of quantized weights in Triton.

Few rows are bound by memory, so the weights are widened in registers as they are read. Many rows
are bound by the tensor cores, so a slice of the weights at a time is widened for cuBLAS.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.checkpoint.quantized import FP4_MAGNITUDES, Quantized

SHORT, TALL = 16, 64  # The rows of a tile. With more than one tall tile, cuBLAS takes over.
BLOCK_N = 64
BLOCK_K = 64
SLICE_NUMBERS = 1 << 24  # So many weights are wide at a time.
_FP4_MAGNITUDES = tl.constexpr(FP4_MAGNITUDES >> 4)  # Without that of code 0, to fit an int32.


class TritonLinear:
    def __init__(
        self, weight: Quantized, bias: Tensor | None, programs: int, tensor_cores: bool
    ) -> None:
        """`programs` is as many as keep the memory busy."""
        self._outputs, self._inputs = weight.shape
        self._arguments = arguments_of(weight)
        self._bias = bias
        self._most_rows = TALL if tensor_cores else SHORT
        self._tiles = triton.cdiv(self._outputs, BLOCK_N)
        # Few outputs give too few programs, so each takes a part of the inputs.
        rounds = triton.cdiv(self._inputs, BLOCK_K)
        self._split_size = BLOCK_K * max(4, rounds * self._tiles // (2 * programs))
        self._splits = triton.cdiv(self._inputs, self._split_size)

    def __call__(self, x: Tensor) -> Tensor:
        rows = len(x)
        out = x.new_empty(rows, self._outputs)
        if rows > self._most_rows:
            return self._multiply_wide(x, out)
        partial = x.new_empty(self._splits, rows, self._outputs, dtype=torch.float32)
        _quantized_product[self._tiles, self._splits](
            x.contiguous(),
            partial,
            rows,
            self._inputs,
            self._outputs,
            self._split_size,
            **self._arguments,
            BLOCK_M=SHORT if rows <= SHORT else TALL,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
            num_warps=8,
        )
        bias = out if self._bias is None else self._bias
        _add_splits[rows, triton.cdiv(self._outputs, 512)](
            partial, bias, out, self._outputs, self._splits, BIAS=self._bias is not None, BLOCK=512
        )
        return out

    def _multiply_wide(self, x: Tensor, out: Tensor) -> Tensor:
        width = BLOCK_N * min(self._tiles, triton.cdiv(SLICE_NUMBERS, self._inputs * BLOCK_N))
        wide = x.new_empty(self._inputs, width)
        for first in range(0, self._outputs, width):
            count = min(width, self._outputs - first)
            _widen[triton.cdiv(count, BLOCK_N), triton.cdiv(self._inputs, BLOCK_K)](
                wide,
                self._inputs,
                self._outputs,
                first // BLOCK_N,
                width,
                **self._arguments,
                BLOCK_N=BLOCK_N,
                BLOCK_K=BLOCK_K,
                num_warps=8,
            )
            torch.mm(x, wide[:, :count], out=out[:, first : first + count])
        return out if self._bias is None else out.add_(self._bias)


def arguments_of(weight: Quantized) -> dict[str, Any]:
    """For a kernel that calls `widened`. A plane that the layout lacks is never read."""
    layout = weight.layout
    names = "codes", "scales", "multipliers", "offsets", "minimums"
    return {name: weight.planes.get(name, weight.planes["scales"]) for name in names} | {
        "BITS": layout.bits,
        "BLOCK": layout.block,
        "GROUP": layout.group,
        "ZERO": layout.zero,
        "MINIMUMS": layout.has_minimums,
        "VALUES": layout.values,
    }


@triton.jit
def _fields(words, BITS: tl.constexpr):
    """Those of each byte, lowest first: [words, columns] to [words, 8 / BITS, 4, columns]."""
    shifts = BITS * tl.arange(0, 8 // BITS)[:, None] + 8 * tl.arange(0, 4)[None, :]
    return (words[:, None, None, :] >> shifts[None, :, :, None]) & ((1 << BITS) - 1)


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
        words = _words(codes + column, run, runs, stride, inside, 8, 0, 8, RUNS)
        code = tl.reshape(_fields(words, 8), [K, N])
    else:
        words = _words(codes + column, run, runs, stride, inside, BITS, 0, 4, RUNS)
        nibbles = tl.reshape(_fields(words, 4), [RUNS, 4, 2, 4, N])
        code = tl.reshape(tl.permute(nibbles, [0, 2, 1, 3, 4]), [K, N])
        if BITS > 4:
            rest = _words(codes + column, run, runs, stride, inside, BITS, 4, BITS - 4, RUNS)
            code |= tl.reshape(_fields(rest, BITS - 4), [K, N]) << 4

    if VALUES == "fp4":
        magnitude = tl.where(code & 7 == 0, 0, (_FP4_MAGNITUDES >> ((code - 1) & 7) * 4) & 15)
        value = tl.where(code < 8, magnitude, -magnitude).to(tl.float32) * 0.5
    elif VALUES == "fp8":  # As a float16, since older GPUs have no FP8.
        bits = ((code & 127) << 7 | (code & 128) << 8).to(tl.int16)
        value = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        value = (code - ZERO).to(tl.float32)

    SPAN: tl.constexpr = 16 if GROUP == 16 else 32  # Inputs that surely share a group.
    start = (first + SPAN * tl.arange(0, K // SPAN)).to(tl.int64)[:, None]
    real = (start < inputs) & inside
    of_block = start // BLOCK * stride + column
    of_group = start // GROUP * stride + column
    factor = tl.load(scales + of_block, real, 0.0).to(tl.float32)
    if GROUP < BLOCK:
        factor *= tl.load(multipliers + of_group, real, 0).to(tl.float32)
    weights = tl.reshape(value, [K // SPAN, SPAN, N]) * factor[:, None, :]
    if MINIMUMS:
        offset = tl.load(offsets + of_block, real, 0.0).to(tl.float32)
        weights -= (offset * tl.load(minimums + of_group, real, 0).to(tl.float32))[:, None, :]
    return tl.reshape(weights, [K, N])


@triton.jit(do_not_specialize=["rows"])
def _quantized_product(
    x,
    partial,
    rows,
    inputs,
    outputs,
    split_size,
    codes,
    scales,
    multipliers,
    offsets,
    minimums,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO: tl.constexpr,
    MINIMUMS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """One program for each block of columns, and part of the inputs."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = column < outputs
    split = tl.program_id(1)
    row = tl.arange(0, BLOCK_M)[:, None]
    along = tl.arange(0, BLOCK_K)[None, :]
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(split * split_size, tl.minimum((split + 1) * split_size, inputs), BLOCK_K):
        given = tl.load(
            x + row * inputs + first + along, (row < rows) & (first + along < inputs), 0.0
        )
        weights = widened(
            first, inputs, column, inside, outputs, codes, scales, multipliers, offsets, minimums,
            BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, BLOCK_K, BLOCK_N,
        )  # fmt: skip
        sums = tl.dot(given, weights.to(given.dtype), sums, input_precision="ieee")
    target = partial + (split * rows + row).to(tl.int64) * outputs + column[None, :]
    tl.store(target, sums, (row < rows) & inside[None, :])


@triton.jit(do_not_specialize=["splits"])
def _add_splits(partial, bias, out, outputs, splits, BIAS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < outputs
    total = tl.zeros([BLOCK], tl.float32)
    if BIAS:
        total += tl.load(bias + column, inside, 0.0).to(tl.float32)
    for split in range(splits):
        total += tl.load(
            partial + (split * tl.num_programs(0) + row) * outputs + column, inside, 0.0
        )
    tl.store(out + row * outputs + column, total, inside)


@triton.jit(do_not_specialize=["first_tile"])
def _widen(
    wide,
    inputs,
    outputs,
    first_tile,
    width,
    codes,
    scales,
    multipliers,
    offsets,
    minimums,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO: tl.constexpr,
    MINIMUMS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    place = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    column = first_tile * BLOCK_N + place
    first = tl.program_id(1) * BLOCK_K
    weights = widened(
        first, inputs, column, column < outputs, outputs, codes, scales, multipliers, offsets,
        minimums, BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, BLOCK_K, BLOCK_N,
    )  # fmt: skip
    along = first + tl.arange(0, BLOCK_K)[:, None]
    tl.store(wide + along * width + place[None, :], weights, along < inputs)
