"""The small operations in Triton, each fused into one launch."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    residual,
    update,
    weight,
    out,
    eps,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0)
    if ADD:
        x += tl.load(update + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    if NORM:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + columns, inside)
    tl.store(out + at, x, inside)


@triton.jit
def norm_in_place(
    rows,
    weight,
    eps,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = rows + tl.program_id(0).to(tl.int64) * STRIDE + FIRST + columns
    x = tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(
        at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + columns, inside), inside
    )


@triton.jit
def activate_and_mul(
    gate_up,
    out,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    if LIMIT > 0:  # Unlike a minimum, this keeps NaN.
        x = tl.where(x > LIMIT, LIMIT, x)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    share = tl.sigmoid(x * (SLOPE + CUBIC * x * x))
    tl.store(out + row * WIDTH + columns, x * share * (up + OFFSET), inside)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def apply_rope_and_store(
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
    GIVEN: tl.constexpr,
    RESULTS: tl.constexpr,
    NORMED: tl.constexpr,
    DIM: tl.constexpr,
    ROTATING: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """One program for each row and block of heads: query heads, then key heads, then values.

    If fewer heads are given than result, the values come from the keys.
    """
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    partner = (dim + ROTATING // 2) % ROTATING
    inside = (head < RESULTS) & (dim < DIM)
    rotates = inside & (head < HEADS + KV_HEADS) & (dim < ROTATING)

    source = qkv + (row * GIVEN + tl.where(head < GIVEN, head, head - KV_HEADS)) * DIM
    x = tl.load(source + dim, inside, 0.0).to(tl.float32)
    swapped = tl.load(source + partner, rotates, 0.0).to(tl.float32)
    if NORMED > 0:
        normed = inside & (head < NORMED)
        scale = tl.where(head < NORMED, tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None], 1.0)
        x = x * scale * tl.load(norms + head * DIM + dim, normed, 1.0)
        swapped = swapped * scale * tl.load(norms + head * DIM + partner, normed, 1.0)
    rotated = x * tl.load(cos + row * ROTATING + dim, dim < ROTATING, 0.0)
    rotated += swapped * tl.load(sin + row * ROTATING + dim, dim < ROTATING, 0.0)
    result = tl.where(rotates, rotated, x)

    tl.store(queries + (row * HEADS + head) * DIM + dim, result, inside & (head < HEADS))
    slot = tl.load(slots + row).to(tl.int64)
    target = kv + (slot * 2 * KV_HEADS + head - HEADS) * DIM + dim
    tl.store(target, result, inside & (head >= HEADS))


@triton.jit
def gate(x, product, columns, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = own < WIDTH
    gates = tl.load(product + row * stride + tl.load(columns + own, inside, 0), inside, 0.0)
    at = x + row * WIDTH + own
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) * tl.sigmoid(gates.to(tl.float32)), inside)


@triton.jit
def gated_norm(
    rows,
    product,
    weight,
    out,
    eps,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each row and group."""
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, BLOCK)
    x = tl.load(rows + row * WIDTH + columns, inside, 0.0)
    gates = tl.load(product + row * STRIDE + FIRST + columns, inside, 0.0).to(tl.float32)
    gated = x * gates * tl.sigmoid(gates)
    measured = gated if GATE_FIRST else x
    gated *= tl.rsqrt(tl.sum(measured * measured) / GROUP + eps) * tl.load(weight + columns, inside)
    tl.store(out + row * WIDTH + columns, gated, inside)
