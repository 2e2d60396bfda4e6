"""A mixture of experts in Triton. A *pair* is a row and one of its experts.

Every grid follows from the count of rows alone, so the host never waits and a graph can hold it.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.kernels.experts import DenseStack, DeviceStack, QuantizedStack, TorchMixture
from tartlet_backend.kernels.gpu.planes import TILINGS, WIDE_ROW_TILING, arguments_of, widened
from tartlet_backend.kernels.gpu.quantized import multiply_rows

TALL_FROM = 16  # Pairs for each expert, on average, from which a tile has 64 and not 16.


class TritonMixture(TorchMixture):
    def __init__(self, *parts: Any, tensor_cores: bool) -> None:
        super().__init__(*parts)
        self._tensor_cores = tensor_cores
        self._block_e = triton.next_power_of_2(self._config.total)
        self._is_quantized = all(isinstance(x, QuantizedStack) for x in (self._gate_up, self._down))

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        count, chosen, _, normalised = self._config
        rows, hidden = x.shape
        experts = x.new_empty(rows * chosen, dtype=torch.int32)
        weights = x.new_empty(rows * chosen, dtype=torch.float32)
        _choose[(rows,)](
            router_logits,
            self._scales,
            experts,
            weights,
            EXPERTS=count,
            CHOSEN=chosen,
            NORMALISED=normalised,
            BLOCK_E=self._block_e,
            num_warps=1,
        )
        if self._is_quantized and len(experts) <= count:  # Few pairs then share an expert.
            multiply = partial(_multiply_pairs, experts)
        else:
            members = experts.new_empty(count, rows)
            counts = experts.new_empty(count)
            _group[(count,)](experts, members, counts, rows, CHOSEN=chosen, BLOCK=512)
            multiply = partial(self._multiply_groups, members, counts)
        inner = self._activate(multiply(x, self._gate_up, chosen))
        outputs = multiply(inner, self._down, 1)
        out = torch.empty_like(x)
        _combine[rows, triton.cdiv(hidden, 512)](
            outputs, weights, out, WIDTH=hidden, CHOSEN=chosen, BLOCK=512
        )
        return out

    def _multiply_groups(
        self, members: Tensor, counts: Tensor, x: Tensor, stack: DeviceStack, pairs_per_row: int
    ) -> Tensor:
        count, rows = members.shape
        pairs = rows * self._config.chosen
        is_tall = self._tensor_cores and pairs >= TALL_FROM * count
        block_m = 64 if is_tall else 16
        block_n = 128 if is_tall else 64
        tiles = min(pairs, pairs // block_m + count)  # However the pairs fall.
        out = x.new_empty(pairs, stack.outputs)
        block_k = (64 if is_tall else 128) if self._tensor_cores else 32
        if isinstance(stack, DenseStack):
            weights = {"dense": stack.weights, "EXPERT_STRIDE": stack.weights.stride(0)}
            weights["ROW_STRIDE"] = stack.weights.stride(1)
        else:
            block_n, warps = TILINGS[self._tensor_cores]
            block_k = min(block_k, 64)
            weights = arguments_of(stack.weights) | {"num_warps": warps}
        _grouped_product[tiles, triton.cdiv(stack.outputs, block_n)](
            x,
            out if stack.bias is None else stack.bias,
            members,
            counts,
            out,
            rows,
            EXPERTS=count,
            INPUTS=stack.inputs,
            OUTPUTS=stack.outputs,
            PAIRS_PER_ROW=pairs_per_row,
            BIAS=stack.bias is not None,
            BLOCK_E=self._block_e,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            **weights,
        )
        return out


def _multiply_pairs(
    experts: Tensor, x: Tensor, stack: QuantizedStack, pairs_per_row: int
) -> Tensor:
    out = x.new_empty(len(experts), stack.outputs)
    weight = arguments_of(stack.weights)
    multiply_rows(x, weight, stack.bias, out, WIDE_ROW_TILING, experts, pairs_per_row)
    return out


@triton.jit
def _choose(
    logits,
    scales,
    experts,
    weights,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """One program for each row. Even with NaN it takes distinct experts, and so harms no other."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK_E)
    real = expert < EXPERTS
    x = tl.load(logits + row * EXPERTS + expert, real, -float("inf")).to(tl.float32)
    left = tl.where(real, tl.where(x > -3e38, x, -3e38), -float("inf"))
    place = tl.full([BLOCK_E], -1, tl.int32)
    for number in range(CHOSEN):
        is_best = expert == tl.argmax(left, 0)
        place = tl.where(is_best, number, place)
        left = tl.where(is_best, -float("inf"), left)
    taken = place >= 0
    shares = tl.exp(x - tl.max(x))
    total = tl.sum(tl.where(taken, shares, 0.0)) if NORMALISED else tl.sum(shares)
    tl.store(experts + row * CHOSEN + place, expert, taken)
    tl.store(weights + row * CHOSEN + place, shares / total * tl.load(scales + expert, real), taken)


@triton.jit(do_not_specialize=["rows"])
def _group(experts, members, counts, rows, CHOSEN: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each expert, which lists its pairs. It has at most one for each row."""
    expert = tl.program_id(0)
    count = 0
    for first in range(0, rows * CHOSEN, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(experts + pair, pair < rows * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(members + expert * rows + count + tl.cumsum(own, 0) - 1, pair, own != 0)
        count += tl.sum(own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    x,
    bias,
    members,
    counts,
    out,
    rows,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    dense=None,
    EXPERT_STRIDE: tl.constexpr = 0,
    ROW_STRIDE: tl.constexpr = 0,
    codes=None,
    scales=None,
    multipliers=None,
    offsets=None,
    minimums=None,
    code_mask=None,
    BITS: tl.constexpr = 0,
    BLOCK: tl.constexpr = 0,
    GROUP: tl.constexpr = 0,
    ZERO: tl.constexpr = 0,
    MINIMUMS: tl.constexpr = False,
    VALUES: tl.constexpr = "",
):
    """One program for each tile of one expert's pairs, and block of columns. Spare ones end.

    The weights are either `dense`, with two strides, or quantized as the arguments after them say.
    """
    tile = tl.program_id(0)
    all_experts = tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(tl.load(counts + all_experts, all_experts < EXPERTS, 0), BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < EXPERTS:
        member = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        real = member < tl.load(counts + expert)
        pair = tl.load(members + expert * rows + member, real, 0).to(tl.int64)
        column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        inside = column < OUTPUTS
        along = tl.arange(0, BLOCK_K)
        source = x + (pair // PAIRS_PER_ROW * INPUTS)[:, None] + along[None, :]
        if BITS == 0:
            own = dense + expert.to(tl.int64) * EXPERT_STRIDE
            own += column[None, :] * ROW_STRIDE + along[:, None]
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, INPUTS, BLOCK_K):
            within = first + along < INPUTS
            given = tl.load(source + first, real[:, None] & within[None, :], 0.0)
            if BITS == 0:
                factors = tl.load(own + first, within[:, None] & inside[None, :], 0.0)
            else:
                factors = widened(
                    first, INPUTS, expert * OUTPUTS + column, inside, EXPERTS * OUTPUTS,
                    codes, scales, multipliers, offsets, minimums, code_mask,
                    BITS, BLOCK, GROUP, ZERO, MINIMUMS, VALUES, BLOCK_K, BLOCK_N,
                ).to(given.dtype)  # fmt: skip
            sums = tl.dot(given, factors, sums, input_precision="ieee")
        if BIAS:
            sums += tl.load(bias + expert * OUTPUTS + column, inside, 0.0).to(tl.float32)[None, :]
        target = out + pair[:, None] * OUTPUTS + column[None, :]
        tl.store(target, sums, real[:, None] & inside[None, :])


@triton.jit
def _combine(outputs, weights, out, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for number in tl.static_range(CHOSEN):
        pair = row * CHOSEN + number
        output = tl.load(outputs + pair * WIDTH + columns, inside, 0.0)
        total += tl.load(weights + pair) * output.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, inside)
