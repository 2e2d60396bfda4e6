"""The Triton programs. `gpu.py` launches them and says what their arguments hold."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    residual, update, weight, out, eps, WIDTH: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0)
    if ADD:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + at, x * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def gate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x * tl.sigmoid(x) * up, inside)


@triton.jit
def rotate_and_store(
    qkv,
    norms,
    cos,
    sin,
    slots,
    queries,
    kv,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program for each row and block of heads: query heads, then key heads, then values."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    partner = (dim + DIM // 2) % DIM
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)
    turns = inside & (head < HEADS + KV_HEADS)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    plain = tl.load(source + dim, inside, 0.0).to(tl.float32)
    x, swapped = plain, tl.load(source + partner, turns, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x = x * scale * tl.load(norms + head * DIM + dim, turns, 0.0)
        swapped = swapped * scale * tl.load(norms + head * DIM + partner, turns, 0.0)
    turned = x * tl.load(cos + row * DIM + dim, dim < DIM, 0.0)
    turned += swapped * tl.load(sin + row * DIM + dim, dim < DIM, 0.0)
    result = tl.where(turns, turned, plain)

    tl.store(queries + (row * HEADS + head) * DIM + dim, result, inside & (head < HEADS))
    slot = tl.load(slots + row).to(tl.int64)
    target = kv + (slot * 2 * KV_HEADS + head - HEADS) * DIM + dim
    tl.store(target, result, inside & (head >= HEADS))


# Triton compiles a variant for each alignment of a pointer, and these are slices of one upload.
@triton.jit(
    do_not_specialize_on_alignment=["tiles", "offsets", "window_starts", "blocks", "visible"]
)
def attend(
    queries,
    kv,
    out,
    tiles,
    offsets,
    window_starts,
    blocks,
    visible,
    scale,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOWED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Paged attention with an online softmax. One program for each tile of rows and KV head."""
    tile, kv_head = tiles + tl.program_id(0) * 3, tl.program_id(1)
    first_row, count, first_page = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    lane, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    real = lane // SHARE < count
    row = first_row + tl.minimum(lane // SHARE, count - 1)
    at = ((row.to(tl.int64) * KV_HEADS + kv_head) * SHARE + lane % SHARE)[:, None] * DIM + dim
    query = tl.load(queries + at, dim < DIM, 0.0)
    newest = tl.load(offsets + row)
    begin, end = 0, tl.max(newest) + 1
    if WINDOWED:
        oldest = tl.load(window_starts + row)
        begin = tl.min(oldest) // BLOCK_N * BLOCK_N

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # Finite: a block may show a row nothing.
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_N):
        key_offset = start + tl.arange(0, BLOCK_N)
        page, within = first_page + key_offset // PAGE, key_offset % PAGE
        bits = tl.load(visible + page, key_offset < end, 0)
        seen = ((bits >> within) & 1) != 0
        slot = tl.load(blocks + page, key_offset < end, 0).to(tl.int64) * PAGE + within
        source = kv + (slot * 2 * KV_HEADS + kv_head)[:, None] * DIM + dim
        readable = seen[:, None] & (dim < DIM)
        keys = tl.load(source, readable, 0.0)
        values = tl.load(source + KV_HEADS * DIM, readable, 0.0)

        allowed = seen[None, :] & (key_offset[None, :] <= newest[:, None])
        if WINDOWED:
            allowed &= key_offset[None, :] >= oldest[:, None]
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(allowed, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )
        peak = new_peak
    tl.store(out + at, mixed / tl.maximum(total, 1e-30)[:, None], real[:, None] & (dim < DIM))
