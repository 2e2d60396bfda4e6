"""The Numba programs. `cpu.py` calls them.

A block of the cache is [2, kv_heads, page * dim]. Its keys lie by dimension, so that one vector
holds a dimension of all the page's tokens and a score needs no sum across lanes. Its values lie by
token. Compiled code is cached, and renewed when this file changes but not when its imports do.
"""

import numpy as np
from numba import njit

from tartlet_backend.kernels import simd
from tartlet_backend.kernels.simd import add_scaled, narrow, widen
from tartlet_backend.kernels.threads import on_threads
from tartlet_backend.protocol.layout import PAGE_SIZE as PAGE

LANES = 4  # Query heads that attend together, and so share each load of a key or a value.
# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_FAST = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
kernel = njit(cache=True, nogil=True, **_FAST)
inner = njit(**_FAST)
f32 = np.float32


@njit(inline="always")
def _exp(x):
    """e to the x in plain arithmetic, which vectorises. Good to 1e-6; 0 below -80."""
    clamped = f32(80) if x > f32(80) else x if x > f32(-80) else f32(-80)
    n = np.floor(clamped * f32(1.44269504) + f32(0.5))
    r = clamped - n * f32(0.693147181)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(0) if x < f32(-80) else series * simd.power_of_two(n) if x == x else x


@inner
def _share(count, thread, threads):
    return range(count * thread // threads, count * (thread + 1) // threads)


@inner
def _add_and_norm_rows(thread, threads, residual, update, weight, out, eps):
    for row in _share(len(residual), thread, threads):
        x, y, squares = residual[row], out[row], f32(0)
        if len(update):
            added = update[row]
            for i in range(len(x)):
                x[i] += widen(added[i])
        for i in range(len(x)):
            squares += x[i] * x[i]
        scale = f32(1) / np.sqrt(squares / f32(len(x)) + f32(eps))
        for i in range(len(x)):
            y[i] = narrow(x[i] * scale * weight[i], y)


@kernel
def add_and_norm(residual, update, weight, out, eps, threads):
    on_threads(_add_and_norm_rows, threads, (residual, update, weight, out, eps))


@inner
def _gate_rows(thread, threads, gate_up, out):
    width = out.shape[1]
    for row in _share(len(out), thread, threads):
        gates, ups, y = gate_up[row, :width], gate_up[row, width:], out[row]
        for i in range(width):
            x = widen(gates[i])
            y[i] = narrow(x / (f32(1) + _exp(-x)) * widen(ups[i]), y)


@kernel
def gate(gate_up, out, threads):
    on_threads(_gate_rows, threads, (gate_up, out))


@inner
def _rotate_rows(thread, threads, qkv, norms, cos, sin, slots, queries, kv, eps):
    (_, heads, dim), kv_heads = queries.shape, kv.shape[2]
    twice, turned = np.empty(2 * dim, f32), np.empty(dim, f32)
    swapped = twice[dim // 2 :]
    for row in _share(len(qkv), thread, threads):
        block, place = kv[slots[row] // PAGE], slots[row] % PAGE
        cosines, sines = cos[row], sin[row]
        for head in range(heads + kv_heads):
            source, squares = qkv[row, head * dim :], f32(0)
            for i in range(dim):
                twice[i] = widen(source[i])
                squares += twice[i] * twice[i]
            if len(norms):
                scale = f32(1) / np.sqrt(squares / f32(dim) + f32(eps))
                for i in range(dim):
                    twice[i] *= scale * norms[head, i]
            for i in range(dim // 2):
                twice[dim + i] = twice[i]
            target = queries[row, head] if head < heads else turned
            for i in range(dim):
                target[i] = twice[i] * cosines[i] + swapped[i] * sines[i]
            if head >= heads:
                keys, values = block[0, head - heads], block[1, head - heads, place * dim :]
                source = qkv[row, (head + kv_heads) * dim :]
                for i in range(dim):
                    keys[i * PAGE + place] = narrow(turned[i], keys)
                    values[i] = narrow(widen(source[i]), values)


@kernel
def rotate_and_store(qkv, norms, cos, sin, slots, queries, kv, eps, threads):
    on_threads(_rotate_rows, threads, (qkv, norms, cos, sin, slots, queries, kv, eps))


@njit(inline="always")
def _bits_between(oldest, newest, page):
    """Which tokens of a page have an offset from `oldest` to `newest`."""
    low, high = min(max(oldest - page * PAGE, 0), PAGE), min(max(newest + 1 - page * PAGE, 0), PAGE)
    return (1 << high) - (1 << min(low, high))


@inner
def _score_page(queries, kv, keys, dim):
    """The products of four queries with a page's keys. Eight sums keep the multipliers busy."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = simd.zeros(PAGE)
    for i in range(0, dim, 2):
        even, odd = simd.load(kv, keys + i * PAGE, a0), simd.load(kv, keys + (i + 1) * PAGE, a0)
        at = i * LANES
        a0, b0 = add_scaled(a0, even, queries, at), add_scaled(b0, odd, queries, at + 4)
        a1, b1 = add_scaled(a1, even, queries, at + 1), add_scaled(b1, odd, queries, at + 5)
        a2, b2 = add_scaled(a2, even, queries, at + 2), add_scaled(b2, odd, queries, at + 6)
        a3, b3 = add_scaled(a3, even, queries, at + 3), add_scaled(b3, odd, queries, at + 7)
    return simd.add(a0, b0), simd.add(a1, b1), simd.add(a2, b2), simd.add(a3, b3)


@inner
def _softmax(scores):
    """Turns scores into weights in place, and returns their sum."""
    peaks, lanes = simd.load(scores, 0, simd.zeros(PAGE)), np.empty(PAGE, f32)
    for at in range(PAGE, len(scores), PAGE):
        peaks = simd.maximum(peaks, simd.load(scores, at, peaks))
    simd.store(lanes, 0, peaks)
    peak, total = lanes.max(), f32(0)
    for i in range(len(scores)):
        weight = _exp(scores[i] - peak)
        scores[i] = weight
        total += weight
    return total


@inner
def _mix(zero, where, weights, mixed, part):
    """For four queries, the weighted sum of as many dimensions of the values as `zero` has."""
    kv, first_values, block_size, (blocks, visible), low, high = where
    dim, stride = len(mixed) // LANES, len(weights) // LANES
    a0 = a1 = a2 = a3 = zero
    for page in range(low // PAGE, high // PAGE + 1):
        values = blocks[page] * block_size + first_values + part
        bits = visible[page] & _bits_between(low, high, page)
        for place in range(PAGE):
            if bits >> place & 1:  # The others may hold NaN, and 0 * NaN is NaN.
                value, at = simd.load(kv, values + place * dim, zero), page * PAGE + place
                a0 = add_scaled(a0, value, weights, at)
                a1 = add_scaled(a1, value, weights, at + stride)
                a2 = add_scaled(a2, value, weights, at + 2 * stride)
                a3 = add_scaled(a3, value, weights, at + 3 * stride)
    simd.store(mixed, part, a0)
    simd.store(mixed, part + dim, a1)
    simd.store(mixed, part + 2 * dim, a2)
    simd.store(mixed, part + 3 * dim, a3)


@inner
def _attend_tiles(
    thread, threads, queries, kv, out, tiles, offsets, window_starts, blocks, visible
):
    (_, heads, dim), kv_heads, flat = queries.shape, kv.shape[2], kv.reshape(-1)
    share, head_size, scale = heads // kv_heads, PAGE * dim, f32(dim**-0.5)
    longest = (offsets.max() // PAGE + 1) * PAGE
    packed, mixed = np.empty(dim * LANES, f32), np.empty(LANES * dim, f32)
    scores, totals = np.zeros(LANES * longest, f32), np.empty(LANES, f32)
    oldest, newest = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    for item in range(thread, len(tiles) * kv_heads, threads):
        kv_head, tile = item // len(tiles), item % len(tiles)
        first, count, table = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        low, high = longest, 0
        for lane in range(LANES):
            row, head = divmod(first + min(lane, count - 1), share)
            oldest[lane], newest[lane] = window_starts[row], offsets[row]
            low, high = min(low, oldest[lane]), max(high, newest[lane])
            for i in range(dim):
                packed[i * LANES + lane] = queries[row, kv_head * share + head, i] * scale
        begin, end = low // PAGE, high // PAGE + 1

        for page in range(begin, end):
            keys = (blocks[table + page] * 2 * kv_heads + kv_head) * head_size
            products = _score_page(packed, flat, keys, dim)
            for lane in range(count):
                bits = visible[table + page] & _bits_between(oldest[lane], newest[lane], page)
                masked = simd.keep(products[lane], bits, f32(-1e30))
                simd.store(scores, lane * longest + page * PAGE, masked)
        for lane in range(count):
            start = lane * longest
            totals[lane] = _softmax(scores[start + begin * PAGE : start + end * PAGE])

        table_of = blocks[table:], visible[table:]
        first_values = (kv_heads + kv_head) * head_size
        where = flat, first_values, 2 * kv_heads * head_size, table_of, low, high
        for part in range(0, dim - 63, 64):
            _mix(simd.zeros(64), where, scores, mixed, part)
        for part in range(dim // 64 * 64, dim, 8):
            _mix(simd.zeros(8), where, scores, mixed, part)
        for lane in range(count):
            row, head = divmod(first + lane, share)
            target, source = out[row, (kv_head * share + head) * dim :], mixed[lane * dim :]
            inverse = f32(1) / totals[lane]
            for i in range(dim):
                target[i] = narrow(source[i] * inverse, target)


@kernel
def attend(queries, kv, out, tiles, offsets, window_starts, blocks, visible, threads):
    """A tile is up to LANES query heads of a chunk: the first, their count, and its first page.

    Heads are counted row by row, within those that share a KV head. Their size is a multiple of 8.
    """
    tables = tiles, offsets, window_starts, blocks, visible
    on_threads(_attend_tiles, threads, (queries, kv, out, *tables))
