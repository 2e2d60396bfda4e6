"""The draws of `kernels/draw.py` in one Triton kernel, which a graph can hold.

It sorts nothing: the thresholds of top-k and top-p are found by bisection, with a pass over the row
for each try. A row that asks for neither skips those passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.kernels.draw import GROUP
from tartlet_backend.sampling.arrays import RESULT_FIELDS

_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}  # That differ, as float32.


def sample(logits: Tensor, settings: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """`settings` holds the bytes of a SAMPLER for each row, as 64-bit integers."""
    assert logits.is_contiguous()
    rows, width = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    results = logits.new_empty(rows, RESULT_FIELDS, dtype=torch.float32)
    # Rows that are not aligned are read a number at a time, which takes more registers.
    groups = 16 if width % 16 else 32
    _sample[(rows,)](
        logits,
        settings,
        tokens,
        results,
        WIDTH=width,
        VOCAB=vocab_size,
        BITS=_BITS[logits.dtype],
        GROUP=GROUP,
        GROUPS=min(groups, triton.next_power_of_2(triton.cdiv(width, GROUP))),
        num_warps=16,
    )
    return tokens, results


@triton.jit
def _mix(x):
    x = x * -7046029254386353131 + 1
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * -4658895280553007687
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * -7723592293110705685
    return x ^ ((x >> 31) & 0x1FFFFFFFF)


@triton.jit
def _gumbel(numbers):
    uniform = ((_mix(numbers) & 0xFFFFFFFFFFFFF).to(tl.float64) + 0.5) / 4503599627370496.0
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _rank(x):
    """An integer in the order of the floats."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _weights(logits, at, WIDTH: tl.constexpr, VOCAB: tl.constexpr, peak, temperature, lowest):
    """The weights of the tokens that count, and which those are: the ones from a rank on."""
    x = tl.load(logits + at, at < WIDTH, -float("inf")).to(tl.float32)  # Up to VOCAB is slower.
    counts = (_rank(x) >= lowest) & (at < VOCAB)
    return tl.where(counts, tl.exp((x - peak) / temperature), 0.0), counts


@triton.jit
def _total(
    logits,
    columns,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    peak,
    temperature,
    lowest,
    BY_WEIGHT: tl.constexpr,
):
    sums = tl.zeros(columns.shape, tl.float32)
    for start in range(0, VOCAB, columns.numel):
        weights, counts = _weights(logits, start + columns, WIDTH, VOCAB, peak, temperature, lowest)
        sums += weights if BY_WEIGHT else counts.to(tl.float32)
    return tl.sum(sums)


@triton.jit
def _threshold(
    logits,
    columns,
    bests,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    peak,
    temperature,
    needed,
    BITS: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
):
    """The highest rank from which on the tokens number, or weigh, as much as is needed.

    `bests` has each lane's highest logit, in registers. The threshold of those alone is no higher,
    and is the same if few tokens pass, since two of them then seldom share a lane.
    """
    ranks = _rank(bests)
    shares = tl.exp((bests - peak) / temperature) if BY_WEIGHT else 1.0
    shares = tl.where(bests > -float("inf"), shares, 0.0)
    low = tl.full([], -(1 << 31), tl.int64)
    step = tl.full([], 1 << 31, tl.int64)
    for _ in range(BITS):
        total = tl.sum(tl.where(ranks >= (low + step).to(tl.int32), shares, 0.0))
        low = tl.where((total >= needed) & (total > 0), low + step, low)
        step = step // 2

    UNIT: tl.constexpr = 1 << 32 - BITS
    high = (_rank(peak).to(tl.int64) & -UNIT) + UNIT  # No token has this rank.
    rank = low + UNIT
    while high - low > UNIT:
        total = _total(
            logits, columns, WIDTH, VOCAB, peak, temperature, rank.to(tl.int32), BY_WEIGHT
        )
        is_enough = (total >= needed) & (total > 0)
        low = tl.where(is_enough, rank, low)
        high = tl.where(is_enough, high, rank)
        rank = (low + high) >> 1 & -UNIT
    return low.to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["settings"])
def _sample(
    logits,
    settings,
    tokens,
    results,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """One program for each row. Columns from VOCAB on are padding: counted, but never chosen."""
    row = tl.program_id(0).to(tl.int64)
    logits = logits + row * WIDTH
    settings = settings + row * 6
    temperature = tl.load(settings).to(tl.float64, bitcast=True).to(tl.float32)
    top_p = tl.load(settings + 1).to(tl.float64, bitcast=True).to(tl.float32)
    min_p = tl.load(settings + 2).to(tl.float64, bitcast=True).to(tl.float32)
    top_k = tl.load(settings + 3)
    noise = _mix(_mix(tl.load(settings + 4)) + tl.load(settings + 5))

    columns = tl.arange(0, GROUPS * GROUP)
    highs = tl.full(columns.shape, -1e30, tl.float32)
    sums = tl.zeros(columns.shape, tl.float32)
    bests = tl.full(columns.shape, -float("inf"), tl.float32)
    best_at = columns * 0
    for start in range(0, WIDTH, GROUPS * GROUP):
        at = start + columns
        x = tl.load(logits + at, at < WIDTH, -float("inf")).to(tl.float32)
        higher = tl.maximum(highs, x)
        sums = sums * tl.exp(highs - higher) + tl.exp(x - higher)
        highs = higher
        better = (x > bests) & (at < VOCAB)
        bests = tl.where(better, x, bests)
        best_at = tl.where(better, at, best_at)
    high = tl.max(highs)
    peak = tl.max(bests)
    normaliser = high + tl.log(tl.sum(sums * tl.exp(highs - high)))
    token = tl.min(tl.where(bests == peak, best_at, VOCAB - 1))
    sampled = tl.abs(peak * 0.0)  # NaN where no token is left.

    if temperature > 0:
        lowest = tl.full([], -(1 << 31), tl.int32)
        if (top_k > 0) & (top_k < VOCAB):
            count = top_k.to(tl.float32)
            lowest = _threshold(
                logits, columns, bests, WIDTH, VOCAB, peak, temperature, count, BITS, False
            )
        if top_p < 1:
            mass = top_p * _total(logits, columns, WIDTH, VOCAB, peak, temperature, lowest, True)
            rank = _threshold(
                logits, columns, bests, WIDTH, VOCAB, peak, temperature, mass, BITS, True
            )
            lowest = tl.maximum(lowest, rank)

        member = tl.arange(0, GROUP)
        number = tl.arange(0, GROUPS)
        scores = tl.full([GROUPS], -float("inf"), tl.float32)
        groups = number * 0
        totals = tl.zeros([GROUPS], tl.float32)
        for first in range(0, tl.cdiv(VOCAB, GROUP), GROUPS):
            block = (first + number)[:, None] * GROUP + member[None, :]
            weights, _ = _weights(logits, block, WIDTH, VOCAB, peak, temperature, lowest)
            masses = tl.sum(tl.where(weights >= min_p, weights, 0.0), 1)
            score = tl.log(masses) + _gumbel(noise + GROUP + first + number)
            groups = tl.where(score > scores, first + number, groups)
            scores = tl.maximum(scores, score)
            totals = totals + masses
        group = tl.max(tl.where(scores == tl.max(scores), groups, 0))
        own, _counts = _weights(
            logits, group * GROUP + member, WIDTH, VOCAB, peak, temperature, lowest
        )
        logs = tl.log(tl.where(own >= min_p, own, 0.0))
        chosen = tl.argmax(logs + _gumbel(noise + member), 0)
        token = tl.minimum(group * GROUP + chosen, VOCAB - 1)
        sampled += tl.sum(tl.where(member == chosen, logs, 0.0)) - tl.log(tl.sum(totals))

    tl.store(tokens + row, token)
    tl.store(results + row * 4, token.to(tl.float32))
    tl.store(results + row * 4 + 1, tl.load(logits + token).to(tl.float32) - normaliser)
    tl.store(results + row * 4 + 2, sampled)
    tl.store(results + row * 4 + 3, normaliser)
