"""The operations on states in Triton. `kernels/recurrent.py` has the same arithmetic in torch.

A run of one row is a single fused step. A longer one is cut into *pieces* (Yang et al., 2025). One
kernel finds, for all pieces at once, how their rows act on each other. A second then carries each
state through its run's pieces in registers.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.checkpoint.config import Recurrence
from tartlet_backend.kernels.arrays import upload
from tartlet_backend.kernels.recurrent import NORM_EPS
from tartlet_backend.plan import DEPTH, TARGET, Numbers

PIECE_ROWS = 32
# The columns of a matrix don't act on each other. With so few in a program, one stream of 16 heads
# of 128 has a program for nearly each processor of an H100.
COLUMNS = 16
# The precision of the scan's products, its warps and its stages. It is twice as fast in plain TF32,
# which is as precise as float16. The states add up in float32 either way.
EXACT_SCAN = "tf32x3", 8, 2
FAST_SCAN = "tf32", 4, 3
LEAST_FOR_DOT = 16
CHANNELS = 512  # Of a convolution, in one program.
# TF32 keeps 10 bits, and three of its products about 21. A GPU without it multiplies in float32.
EXACT = tl.constexpr("tf32x3")
EPS = tl.constexpr(NORM_EPS)
# The factors of a row and head. Two scale its query and its key as they read the state before the
# piece, one scales its key in the state after the piece, and the last is the decay up to this row.
QUERY_READS, KEY_READS, KEY_WRITES, DECAY = map(tl.constexpr, range(4))
FACTORS = tl.constexpr(4)


class Runs(NamedTuple):
    depths: Tensor
    sources: Tensor
    targets: Tensor
    singles: Tensor  # The rows that are a run by themselves.
    pieces: Tensor | None = None  # Of the other runs: each one's first row, and its count of rows.
    piece_starts: Tensor | None = None  # For each of those runs, and one more.


def divide(runs: Numbers, device: torch.device) -> Runs:
    """A piece ends where a state is written, at the latest."""
    begins_run = runs[DEPTH] == 0
    is_single = begins_run & np.roll(begins_run, -1)
    parts = [*runs, np.flatnonzero(is_single)]
    if not is_single.all():
        follows_write = np.roll(runs[TARGET] != 0, 1)
        firsts = np.flatnonzero((runs[DEPTH] % PIECE_ROWS == 0) | follows_write)
        heights = np.diff(firsts, append=len(begins_run))
        pieces = np.column_stack([firsts, heights])[~is_single[firsts]]
        starts = np.flatnonzero(begins_run[pieces[:, 0]])
        parts += [pieces.flatten(), np.append(starts, len(pieces))]
    packed = upload(np.concatenate(parts), np.int64, device)
    return Runs(*packed.split([len(part) for part in parts]))


def convolve(
    product: Tensor,
    first: int,
    weights: Tensor,
    bias: Tensor,
    windows: Tensor,
    runs: Runs,
    gated: bool,
) -> Tensor:
    taps, channels = weights.shape
    out = product.new_empty(len(product), channels, dtype=product.dtype if gated else torch.float32)
    _convolve[len(product), triton.cdiv(channels, CHANNELS)](
        product,
        weights,
        bias,
        windows,
        out,
        runs.depths,
        runs.sources,
        runs.targets,
        windows.stride(0),
        STRIDE=product.stride(0),
        FIRST=first,
        WIDTH=channels,
        TAPS=taps,
        GATED=gated,
        BLOCK=CHANNELS,
    )
    return out


def recur(
    mixed: Tensor,
    product: Tensor,
    by_head: Tensor,
    matrices: Tensor,
    runs: Runs,
    rule: Recurrence,
    tensor_cores: bool,
) -> Tensor:
    rows = len(mixed)
    out = mixed.new_empty(rows, rule.width)
    blocks = triton.cdiv(rule.value_dim, COLUMNS)
    states = matrices, runs.sources, runs.targets, matrices.stride(0)
    gates = {"STRIDE": product.stride(0), "FIRST": product.shape[1] - rule.gates}
    shape = {
        "HEADS": rule.heads,
        "KEY_HEADS": rule.key_heads,
        "KEY_DIM": rule.key_dim,
        "VALUE_DIM": rule.value_dim,
        "DELTA": rule.delta,
    }
    block_k = triton.next_power_of_2(rule.key_dim)
    if len(runs.singles):
        _step[(len(runs.singles) * rule.heads * blocks,)](
            mixed,
            product,
            by_head,
            out,
            runs.singles,
            *states,
            BLOCK_K=block_k,
            BLOCK_V=COLUMNS,
            **gates,
            **shape,
        )
    if runs.pieces is None:
        return out

    factors = mixed.new_empty(rows, rule.heads, FACTORS.value)
    reads = mixed.new_empty(rows, rule.heads, PIECE_ROWS)
    inverses = torch.empty_like(reads) if rule.delta else reads
    relations = factors, reads, inverses, runs.pieces
    shape |= {"ROWS": PIECE_ROWS}
    _relate_rows[len(runs.pieces) // 2, rule.heads](
        mixed, product, by_head, *relations, BLOCK_K=LEAST_FOR_DOT, num_stages=2, **gates, **shape
    )
    precision, warps, stages = FAST_SCAN if tensor_cores and block_k <= 128 else EXACT_SCAN
    _scan_pieces[len(runs.piece_starts) - 1, rule.heads, blocks](
        mixed,
        by_head,
        out,
        *relations,
        runs.piece_starts,
        *states,
        PRECISION=precision,
        WARPS=warps,
        BLOCK_K=max(LEAST_FOR_DOT, block_k // warps),
        BLOCK_V=COLUMNS,
        num_warps=warps,
        num_stages=stages,
        **shape,
    )
    return out


# Triton compiles a variant for each alignment of a pointer, and these are slices of one upload.
@triton.jit(do_not_specialize_on_alignment=["depths", "sources", "targets"])
def _convolve(
    product,
    weights,
    bias,
    windows,
    out,
    depths,
    sources,
    targets,
    slot_stride,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each row and block of channels."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH
    # As vectors, since Triton's interpreter can't join a scalar's comparison to a mask.
    depth = tl.load(depths + row).broadcast_to(BLOCK)
    target = tl.load(targets + row).broadcast_to(BLOCK)
    old = windows + tl.load(sources + row) * slot_stride + channel
    new = windows + target * slot_stride + channel
    own = product + row * STRIDE + FIRST + channel
    total = tl.load(bias + channel, inside, 0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_run = inside & (depth >= back)
        x = tl.load(own - back * STRIDE, in_run, 0.0).to(tl.float32)
        if GATED:
            x *= tl.load(own - back * STRIDE + 2 * WIDTH, in_run, 0.0).to(tl.float32)
        x += tl.load(old + (tap + depth) * WIDTH, inside & (depth < back), 0.0)
        total += x * tl.load(weights + tap * WIDTH + channel, inside, 0.0)
        if tap > 0:
            tl.store(new + (tap - 1) * WIDTH, x, inside & (target != 0))
    if GATED:
        total *= tl.load(own + WIDTH, inside, 0.0).to(tl.float32)
    else:
        total *= tl.sigmoid(total)
    tl.store(out + row * WIDTH + channel, total, inside)


@triton.jit(do_not_specialize_on_alignment=["singles", "sources", "targets"])
def _step(
    mixed,
    product,
    by_head,
    out,
    singles,
    matrices,
    sources,
    targets,
    slot_stride,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """One program for each row, head and block of columns. Neighbours share lines of the cache."""
    blocks = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    row = tl.load(singles + tl.program_id(0) // (HEADS * blocks))
    head = tl.program_id(0) // blocks % HEADS
    column = tl.program_id(0) % blocks * BLOCK_V + tl.arange(0, BLOCK_V)
    dim = tl.arange(0, BLOCK_K)
    matrix = matrices + (head * KEY_DIM + dim[:, None]) * VALUE_DIM + column[None, :]
    inside = (dim < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    target = tl.load(targets + row)
    state = tl.load(matrix + tl.load(sources + row) * slot_stride, inside, 0.0)

    queries, keys, values = _locate(mixed, row, head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA)
    query = tl.load(queries + dim, dim < KEY_DIM, 0.0)
    key = tl.load(keys + dim, dim < KEY_DIM, 0.0)
    value = tl.load(values + column, column < VALUE_DIM, 0.0)
    strength, log_decay = _gates(product + row * STRIDE + FIRST, by_head, head, HEADS, DELTA)

    state *= tl.exp(log_decay)
    update = value
    if DELTA:
        query *= _inverse_length(query * query) * KEY_DIM**-0.5
        key *= _inverse_length(key * key)
        update -= tl.sum(key[:, None] * state, 0)
    state += key[:, None] * (strength * update)[None, :]
    if target != 0:
        tl.store(matrix + target * slot_stride, state, inside)
    read = tl.sum(query[:, None] * state, 0) + value * tl.load(by_head + 2 * HEADS + head)
    tl.store(out + (row * HEADS + head) * VALUE_DIM + column, read, column < VALUE_DIM)


@triton.jit(do_not_specialize_on_alignment=["pieces"])
def _relate_rows(
    mixed,
    product,
    by_head,
    factors,
    reads,
    inverses,
    pieces,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program for each piece and head. It finds all that depends on no state.

    `reads` has how much each row's query reads of each row's update. By the delta rule, `inverses`
    turns the errors of the state before the piece into the updates. The updates' strengths are
    folded into both, and into the factors.
    """
    head = tl.program_id(1)
    first = tl.load(pieces + 2 * tl.program_id(0))
    height = tl.load(pieces + 2 * tl.program_id(0) + 1)
    lane = tl.arange(0, ROWS)
    real = lane < height
    row = first + tl.minimum(lane, height - 1)
    queries, keys, _ = _locate(mixed, row, head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA)
    scores = tl.zeros([ROWS, ROWS], tl.float32)
    overlaps = tl.zeros([ROWS, ROWS], tl.float32)
    query_squares = tl.zeros([ROWS, BLOCK_K], tl.float32)
    key_squares = tl.zeros([ROWS, BLOCK_K], tl.float32)
    for start in range(0, KEY_DIM, BLOCK_K):
        dim = start + tl.arange(0, BLOCK_K)[None, :]
        query = tl.load(queries[:, None] + dim, dim < KEY_DIM, 0.0)
        key = tl.load(keys[:, None] + dim, dim < KEY_DIM, 0.0)
        scores = tl.dot(query, tl.trans(key), scores, input_precision=EXACT)
        if DELTA:
            overlaps = tl.dot(key, tl.trans(key), overlaps, input_precision=EXACT)
            query_squares += query * query
            key_squares += key * key

    query_scale = _inverse_length(query_squares) * KEY_DIM**-0.5 if DELTA else 1.0
    key_scale = _inverse_length(key_squares) if DELTA else 1.0
    strength, log_decay = _gates(product + row * STRIDE + FIRST, by_head, head, HEADS, DELTA)
    strength = tl.where(real, strength * key_scale, 0.0)
    log_decay = tl.where(real, log_decay, 0.0)

    # Summed from each row on, since the difference of two long sums would lose the small ones.
    later = tl.where(lane[:, None] > lane[None, :], log_decay[:, None], 0.0)
    between = tl.exp(tl.cumsum(later, 0)) * strength[None, :]
    between = tl.where(lane[:, None] >= lane[None, :], between, 0.0)
    since_start = tl.exp(tl.cumsum(log_decay, 0))
    own = factors + (row * HEADS + head) * FACTORS
    tl.store(own + QUERY_READS, since_start * query_scale, real)
    tl.store(own + KEY_READS, since_start * key_scale, real)
    tl.store(own + KEY_WRITES, tl.exp(tl.sum(later, 0)) * strength, real)
    tl.store(own + DECAY, since_start, real)

    square = (row * HEADS + head)[:, None] * ROWS + lane[None, :]
    if DELTA:
        scores *= query_scale[:, None]
    tl.store(reads + square, scores * between, real[:, None])
    if DELTA:
        inverse = _invert(overlaps * between * key_scale[:, None], ROWS)
        tl.store(inverses + square, inverse, real[:, None])


@triton.jit(do_not_specialize_on_alignment=["pieces", "piece_starts", "sources", "targets"])
def _scan_pieces(
    mixed,
    by_head,
    out,
    factors,
    reads,
    inverses,
    pieces,
    piece_starts,
    matrices,
    sources,
    targets,
    slot_stride,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
    WARPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program for each run, head and block of columns.

    Each warp has a slice of the key's dimensions, as one of a batch of products. In a plain product
    each would need all of the state in its registers, and would spill.
    """
    begin = tl.load(piece_starts + tl.program_id(0)).to(tl.int32)
    end = tl.load(piece_starts + tl.program_id(0) + 1).to(tl.int32)
    head = tl.program_id(1)
    column = (tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V))[None, :]
    dim = tl.arange(0, WARPS)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    lane = tl.arange(0, ROWS)
    matrix = (head * KEY_DIM + dim[:, :, None]) * VALUE_DIM + column
    inside = (dim < KEY_DIM)[:, :, None] & (column < VALUE_DIM)
    source = tl.load(sources + tl.load(pieces + 2 * begin))
    state = tl.load(matrices + source * slot_stride + matrix, inside, 0.0)
    skip = tl.load(by_head + 2 * HEADS + head)

    for piece in range(begin, end):
        first = tl.load(pieces + 2 * piece)
        last = first + tl.load(pieces + 2 * piece + 1) - 1
        row = (first + lane)[:, None]
        real = row <= last
        target = tl.load(targets + last)
        queries, keys, values = _locate(
            mixed, row, head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA
        )
        own = factors + (row * HEADS + head) * FACTORS
        square = (row * HEADS + head) * ROWS + lane[None, :]
        in_key = real & (dim < KEY_DIM)[:, None, :]
        in_value = real & (column < VALUE_DIM)

        key = tl.load(keys + dim[:, None, :], in_key, 0.0)
        value = tl.load(values + column, in_value, 0.0)
        updates = value
        if DELTA:
            known = tl.sum(tl.dot(key, state, input_precision=PRECISION), 0)
            errors = value - known * tl.load(own + KEY_READS, real, 0.0)
            inverse = tl.load(inverses + square, real, 0.0)
            updates = tl.dot(inverse, errors, input_precision=PRECISION)

        query = tl.load(queries + dim[:, None, :], in_key, 0.0)
        read = tl.sum(tl.dot(query, state, input_precision=PRECISION), 0)
        read = read * tl.load(own + QUERY_READS, real, 0.0) + value * skip
        read += tl.dot(tl.load(reads + square, real, 0.0), updates, input_precision=PRECISION)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, read, in_value)

        written = updates * tl.load(own + KEY_WRITES, real, 0.0)
        for_each_warp = written[None, :, :].broadcast_to(WARPS, ROWS, BLOCK_V)
        state *= tl.load(factors + (last * HEADS + head) * FACTORS + DECAY)
        state += tl.dot(tl.trans(key, 0, 2, 1), for_each_warp, input_precision=PRECISION)
        if target != 0:
            tl.store(matrices + target * slot_stride + matrix, state, inside)


@triton.jit
def _locate(mixed, row, head, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, DELTA):
    """Where a head's query, key and value begin, as in `Recurrence.columns`."""
    key_width = KEY_HEADS * KEY_DIM
    width = HEADS * VALUE_DIM
    key_head = head // (HEADS // KEY_HEADS)
    own = mixed + row * (2 * key_width + width)
    queries = own + (0 if DELTA else width + key_width) + key_head * KEY_DIM
    keys = own + (key_width if DELTA else width) + key_head * KEY_DIM
    values = own + (2 * key_width if DELTA else 0) + head * VALUE_DIM
    return queries, keys, values


@triton.jit
def _gates(gates, by_head, head, HEADS, DELTA):
    """The strength of an update, and the logarithm of the decay."""
    x = tl.load(gates + (HEADS if DELTA else 0) + head).to(tl.float32)
    step = _softplus(x + tl.load(by_head + HEADS + head))
    strength = tl.sigmoid(tl.load(gates + head).to(tl.float32)) if DELTA else step
    return strength, step * tl.load(by_head + head)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # Steps are often tiny, so the last term restores what that sum has lost.
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded


@triton.jit
def _inverse_length(squares):
    return tl.rsqrt(tl.sum(squares, -1) + EPS)


@triton.jit
def _invert(lower, ROWS: tl.constexpr):
    """The inverse of the identity plus what lies below the diagonal.

    Each round joins pairs of inverted blocks on the diagonal. A power series would take as few
    products, but its terms grow past float32's precision when a token repeats.
    """
    row = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, ROWS)[None, :]
    # The highest bit in which they differ is the size of the blocks that an entry joins.
    apart = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -lower, 0.0))
    size = 2
    while size < ROWS:
        joining = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        half = tl.dot(inverse, joining, input_precision=EXACT)
        inverse -= tl.dot(half, inverse, input_precision=EXACT)
        size *= 2
    return inverse
