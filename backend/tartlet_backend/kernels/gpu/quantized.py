"""Products of quantized weights in Triton.

Few rows are bound by memory, so the weights are widened in registers as they are read: for each
row by itself, or for a tile of rows on the tensor cores. Many rows are bound by the tensor cores,
so a slice of the weights at a time is widened for cuBLAS.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.checkpoint.quantized import Quantized
from tartlet_backend.kernels.gpu.planes import (
    ROW_TILING,
    TILINGS,
    WIDE_ROW_TILING,
    arguments_of,
    row_product,
    widened,
)

SINGLE = 2  # So many rows are faster one by one than in a tile.
SHORT, TALL = 16, 64  # The rows of a tile.
MOST_IN_TILES = 2 * TALL
BLOCK_N = 64
BLOCK_K = 64
SLICE_NUMBERS = 1 << 24  # So many weights are wide at a time.


class TritonLinear:
    def __init__(
        self, weight: Quantized, bias: Tensor | None, programs: int, tensor_cores: bool
    ) -> None:
        """`programs` is as many as keep the memory busy."""
        self._outputs, self._inputs = weight.shape
        self._arguments = arguments_of(weight)
        self._bias = bias
        self._most_rows = MOST_IN_TILES if tensor_cores else SHORT
        self._columns, self._warps = TILINGS[tensor_cores]
        self._row_tiling = WIDE_ROW_TILING if self._outputs >= 64 * programs else ROW_TILING
        self._tiles = triton.cdiv(self._outputs, self._columns)
        # Few outputs give too few programs, so each takes a part of the inputs.
        rounds = triton.cdiv(self._inputs, BLOCK_K)
        self._split_size = BLOCK_K * max(4, rounds * self._tiles // (2 * programs))
        self._splits = triton.cdiv(self._inputs, self._split_size)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._outputs)
        if len(x) > self._most_rows:
            return self._multiply_wide(x, out)
        if len(x) <= SINGLE:
            multiply_rows(x.contiguous(), self._arguments, self._bias, out, self._row_tiling)
        else:
            self._multiply_tiles(x.contiguous(), out)
        return out

    def _multiply_tiles(self, x: Tensor, out: Tensor) -> None:
        rows = len(x)
        height = SHORT if rows <= SHORT else TALL
        partial = x.new_empty(self._splits, rows, self._outputs, dtype=torch.float32)
        _quantized_product[triton.cdiv(rows, height), self._tiles, self._splits](
            x,
            partial,
            rows,
            self._inputs,
            self._outputs,
            self._split_size,
            **self._arguments,
            BLOCK_M=height,
            BLOCK_N=self._columns,
            BLOCK_K=BLOCK_K,
            num_warps=self._warps,
        )
        bias = out if self._bias is None else self._bias
        _add_splits[rows, triton.cdiv(self._outputs, 512)](
            partial, bias, out, self._outputs, self._splits, BIAS=self._bias is not None, BLOCK=512
        )

    def _multiply_wide(self, x: Tensor, out: Tensor) -> Tensor:
        columns = min(self._outputs, triton.cdiv(SLICE_NUMBERS, self._inputs))
        width = BLOCK_N * triton.cdiv(columns, BLOCK_N)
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


def multiply_rows(
    x: Tensor,
    weight: dict[str, Any],
    bias: Tensor | None,
    out: Tensor,
    tiling: dict[str, int],
    experts: Tensor | None = None,
    pairs_per_row: int = 1,
) -> None:
    """Each row of `out` by itself. With `experts`, those are pairs, and `weight` is a stack."""
    rows, outputs = out.shape
    _quantized_row[rows, triton.cdiv(outputs, tiling["BLOCK_N"])](
        x,
        out if bias is None else bias,
        experts,
        out,
        x.shape[1],
        outputs,
        weight["codes"].shape[1],
        pairs_per_row,
        **weight,
        BIAS=bias is not None,
        **tiling,
    )


@triton.jit(do_not_specialize=["pairs_per_row"])
def _quantized_row(
    x,
    bias,
    experts,
    out,
    inputs,
    outputs,
    stride,
    pairs_per_row,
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
    BIAS: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """One program for each row and block of columns."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = column < outputs
    if experts is None:
        source = row
        own = column
    else:
        source = row // pairs_per_row
        own = tl.load(experts + row) * outputs + column
    sums = row_product(
        x + source * inputs, inputs, own, inside, stride, codes, scales, multipliers, offsets,
        minimums, code_mask, BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, RUNS, BLOCK_N,
    )  # fmt: skip
    if BIAS:
        sums += tl.load(bias + own, inside, 0.0).to(tl.float32)
    tl.store(out + row * outputs + column, sums, inside)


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
    code_mask,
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
    """One program for each tile of rows, block of columns, and part of the inputs."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = column < outputs
    split = tl.program_id(2)
    along = tl.arange(0, BLOCK_K)[None, :]
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(split * split_size, tl.minimum((split + 1) * split_size, inputs), BLOCK_K):
        given = tl.load(
            x + row * inputs + first + along, (row < rows) & (first + along < inputs), 0.0
        )
        weights = widened(
            first, inputs, column, inside, outputs, codes, scales, multipliers, offsets, minimums,
            code_mask, BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, BLOCK_K, BLOCK_N,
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
    code_mask,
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
        minimums, code_mask, BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, BLOCK_K, BLOCK_N,
    )  # fmt: skip
    along = first + tl.arange(0, BLOCK_K)[:, None]
    tl.store(wide + along * width + place[None, :], weights, along < inputs)
