"""Paged attention in Triton, with an online softmax.

A small batch has too few rows to fill the device, so each context is then split among several
programs, whose results a second kernel merges (Flash-Decoding; Dao et al., 2023).
"""

import triton
import triton.language as tl


# Triton compiles a variant for each alignment of a pointer, and these are slices of one upload.
@triton.jit(do_not_specialize_on_alignment=["tiles", "offsets", "window_starts", "table"])
def attend(
    queries,
    kv,
    sinks,
    out,
    tiles,
    offsets,
    window_starts,
    table,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SINKS: tl.constexpr,
    WINDOWED: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program for each tile of rows, KV head and split."""
    tile = tiles + tl.program_id(0) * 3
    kv_head = tl.program_id(1)
    first_row = tl.load(tile)
    count = tl.load(tile + 1)
    pages = table + tl.load(tile + 2)
    lane = tl.arange(0, BLOCK_M)
    dim = tl.arange(0, BLOCK_D)[None, :]
    real = lane // GROUP_SIZE < count
    row = first_row + tl.minimum(lane // GROUP_SIZE, count - 1)
    head = (row * KV_HEADS + kv_head) * GROUP_SIZE + lane % GROUP_SIZE
    query = tl.load(queries + head[:, None] * DIM + dim, dim < DIM, 0.0)
    newest = tl.load(offsets + row).to(tl.int32)
    begin = 0
    end = tl.max(newest) + 1
    if WINDOWED:
        oldest = tl.load(window_starts + row).to(tl.int32)
        begin = tl.min(oldest) // BLOCK_N * BLOCK_N
    if SPLIT:
        length = tl.cdiv(end - begin, tl.num_programs(2) * BLOCK_N) * BLOCK_N
        begin += tl.program_id(2) * length
        end = tl.minimum(end, begin + length)

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # Finite: a block may show a row nothing.
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        key_offset = start + tl.arange(0, BLOCK_N)
        entry = tl.load(pages + key_offset // PAGE, key_offset < end, 0)
        within = key_offset % PAGE
        seen = ((entry.to(tl.int32) >> within) & 1) != 0
        slot = (entry >> PAGE) * PAGE + within
        source = kv + (slot * 2 * KV_HEADS + kv_head)[:, None] * DIM + dim
        readable = seen[:, None] & (dim < DIM)
        keys = tl.load(source, readable, 0.0)
        values = tl.load(source + KV_HEADS * DIM, readable, 0.0)

        allowed = seen[None, :] & (key_offset[None, :] <= newest[:, None])
        if WINDOWED:
            allowed &= key_offset[None, :] >= oldest[:, None]
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        scores = tl.where(allowed, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        fade = tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )
        peak = new_peak

    inside = real[:, None] & (dim < DIM)
    if SPLIT:
        partial = out + (head * tl.num_programs(2) + tl.program_id(2)) * (DIM + 2)
        tl.store(partial[:, None] + dim, mixed, inside)
        tl.store(partial + DIM, peak, real)
        tl.store(partial + DIM + 1, total, real)
    else:
        if SINKS:
            total += tl.exp(tl.load(sinks + head % (KV_HEADS * GROUP_SIZE)) - peak)
        tl.store(out + head[:, None] * DIM + dim, mixed / tl.maximum(total, 1e-30)[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials,
    sinks,
    out,
    splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SINKS: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program for each row and head. A partial holds the sums, the peak and their total."""
    head = tl.program_id(0)
    split = tl.arange(0, BLOCK_S)
    dim = tl.arange(0, BLOCK_D)
    partial = partials + (head * splits + split) * (DIM + 2)
    real = split < splits
    peaks = tl.load(partial + DIM, real, -1e30)
    fades = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(tl.load(partial + DIM + 1, real, 0.0) * fades)
    if SINKS:
        total += tl.exp(tl.load(sinks + head % HEADS) - tl.max(peaks))
    mixed = tl.load(partial[:, None] + dim[None, :], real[:, None] & (dim < DIM)[None, :], 0.0)
    result = tl.sum(mixed * fades[:, None], 0) / tl.maximum(total, 1e-30)
    tl.store(out + head * DIM + dim, result, dim < DIM)
