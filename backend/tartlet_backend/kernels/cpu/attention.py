"""Paged attention with an online softmax, over the spans that `spans.py` plans.

A *lane* is one query head of one row. Lanes that share a KV head go through a few pages together,
a tile of them at a time. A page's keys lie by dimension, so that one vector holds a dimension of
all its tokens and a score needs no sum across a vector. Its values lie by token.
"""

import numpy as np
from numba import njit

from tartlet_backend.kernels.cpu import simd
from tartlet_backend.kernels.cpu.simd import WIDE, add_outer, exp, f32, inner, narrow
from tartlet_backend.kernels.cpu.threads import claim, thread_range
from tartlet_backend.protocol.layout import PAGE_SIZE as PAGE

TALL = 8 if WIDE else 6  # Lanes in a tile. A lower one has 4.
STRIP = 32 if WIDE else 16  # Dimensions of the values in a tile.
STRETCH = 8  # Pages between two updates of the softmax.
TOKENS = STRETCH * PAGE
_ALL = (1 << PAGE) - 1
_MASKED = f32(-1e30)
_NO_PEAK = f32(-1e29)


@njit(inline="always")
def _bits_between(oldest, newest, page):
    """Which tokens of a page have an offset from `oldest` to `newest`."""
    low = min(max(oldest - page * PAGE, 0), PAGE)
    high = min(max(newest + 1 - page * PAGE, 0), PAGE)
    return (1 << high) - (1 << min(low, high))


@inner
def _score(zeros, queries, where, scores):
    """`pages` has a row for each: where its keys are, its bits, and what to fetch for later."""
    kv, pages, count, dim, to_values = where
    for page in range(count):
        keys = pages[page, 0]
        sums = zeros
        others = zeros
        for i in range(0, dim, 2):
            at = keys + i * PAGE
            simd.prefetch(kv, at + to_values)
            if kv.itemsize == 4:
                simd.prefetch(kv, at + to_values + PAGE)
            sums = add_outer(sums, simd.load(kv, at, zeros[0]), queries, i, dim)
            if WIDE:  # One vector to a lane is too few to keep the multipliers busy.
                others = add_outer(others, simd.load(kv, at + PAGE, zeros[0]), queries, i + 1, dim)
            else:
                sums = add_outer(sums, simd.load(kv, at + PAGE, zeros[0]), queries, i + 1, dim)
        simd.store_tile(scores, page * PAGE, TOKENS, simd.add_tiles(sums, others) if WIDE else sums)


@inner
def _mix(zeros, weights, where, part, width, mixed):
    """The weighted sums of `width` dimensions of the values."""
    kv, pages, count, dim, to_values = where
    sums = zeros
    for page in range(count):
        values = pages[page, 0] + to_values + part
        bits = pages[page, 1]
        later = pages[page, 2] + part * PAGE
        for token in range(PAGE):
            simd.prefetch(kv, later + token * width)
            if bits >> token & 1:  # The others may hold NaN, and 0 * NaN is NaN.
                value = simd.load(kv, values + token * dim, zeros[0])
                sums = add_outer(sums, value, weights, page * PAGE + token, TOKENS)
    simd.store_tile(mixed, part, dim, sums)


@inner
def _cap(scores, softcap):
    """softcap * tanh(score / softcap)"""
    for i in range(len(scores)):
        scores[i] = softcap - f32(2) * softcap / (exp(f32(2) * scores[i] / softcap) + f32(1))


@inner
def _soften(scores, pages, count, first_page, oldest, newest, state, dim):
    """Turns a lane's scores into weights. Returns by how much the earlier ones fade."""
    like = simd.tile(1, PAGE)[0]
    peaks = simd.keep(like, 0, state[dim])
    inside = oldest <= first_page * PAGE and newest >= (first_page + count) * PAGE - 1
    for page in range(count):
        bits = pages[page, 1]
        values = simd.load(scores, page * PAGE, like)
        if bits != _ALL or not inside:
            bits &= _bits_between(oldest, newest, first_page + page)
            values = simd.keep(values, bits, _MASKED)
            simd.store(scores, page * PAGE, values)
        peaks = simd.maximum(values, peaks)
    peak = simd.largest(peaks)
    total = f32(0)
    for i in range(count * PAGE):
        weight = exp(scores[i] - peak)
        scores[i] = weight
        total += weight
    fade = exp(state[dim] - peak)
    state[dim] = peak
    state[dim + 1] = state[dim + 1] * fade + total
    return fade


@inner
def attend(queries, kv, shape, scaling, division, window_starts, counter):
    """Leaves, for each member of a span and each head: the sums, the peak and the total weight."""
    heads, kv_heads, dim = shape
    spans, members, _, _, offsets, table, partials = division
    group = heads // kv_heads
    head_size = PAGE * dim
    scale, softcap = scaling
    to_values = kv_heads * head_size
    most = TALL
    for span in range(len(spans)):
        most = max(most, spans[span, 1] * group + TALL)
    packed = np.zeros(most * dim, f32)
    scores = np.zeros(TALL * TOKENS, f32)
    mixed = np.empty(TALL * dim, f32)
    pages = np.empty((STRETCH, 3), np.int64)
    fades = np.empty(TALL, f32)
    lanes = np.empty((most, 3), np.int64)  # Its partial, and its oldest and newest offsets.
    while True:
        item = claim(counter)
        if item >= len(spans) * kv_heads:
            return
        span = item // kv_heads
        kv_head = item % kv_heads
        count = spans[span, 1] * group
        first_entry = spans[span, 2]
        low = 1 << 62
        high = 0
        for lane in range(count):
            member = spans[span, 0] + lane // group
            head = kv_head * group + lane % group
            row = members[member]
            partial = member * heads + head
            lanes[lane, 0] = partial
            lanes[lane, 1] = window_starts[row]
            lanes[lane, 2] = offsets[row]
            low = min(low, window_starts[row])
            high = max(high, offsets[row])
            source = queries[row, head * dim :]
            target = packed[lane * dim :]
            state = partials[partial]
            for i in range(dim):
                target[i] = source[i] * scale
                state[i] = 0
            state[dim] = _NO_PEAK
            state[dim + 1] = 0
        end = min(spans[span, 4], high // PAGE + 1)

        for first in range(max(spans[span, 3], low // PAGE), end, STRETCH):
            stretch = min(STRETCH, end - first)
            for page in range(stretch):
                entry = table[first_entry + first + page]
                later = table[first_entry + min(first + page + STRETCH, end - 1)]
                pages[page, 0] = (entry >> PAGE) * 2 * to_values + kv_head * head_size
                pages[page, 1] = entry & _bits_between(low, high, first + page)
                pages[page, 2] = (later >> PAGE) * 2 * to_values + kv_head * head_size
            where = (kv, pages, stretch, dim, to_values)
            lane = 0
            while lane < count:
                tall = count - lane > 4 and (WIDE or count - lane not in (7, 8))
                height = min(TALL if tall else 4, count - lane)
                if tall:
                    _score(simd.tile(TALL, PAGE), packed[lane * dim :], where, scores)
                else:
                    _score(simd.tile(4, PAGE), packed[lane * dim :], where, scores)
                for n in range(height):
                    oldest = lanes[lane + n, 1]
                    newest = lanes[lane + n, 2]
                    state = partials[lanes[lane + n, 0]]
                    own = scores[n * TOKENS :]
                    if softcap:
                        _cap(own[: stretch * PAGE], softcap)
                    fades[n] = _soften(own, pages, stretch, first, oldest, newest, state, dim)
                for part in range(0, dim - STRIP + 1, STRIP):
                    if tall:
                        _mix(simd.tile(TALL, STRIP), scores, where, part, STRIP, mixed)
                    else:
                        _mix(simd.tile(4, STRIP), scores, where, part, STRIP, mixed)
                for part in range(dim // STRIP * STRIP, dim, 8):
                    _mix(simd.tile(TALL, 8), scores, where, part, 8, mixed)
                for n in range(height):
                    state = partials[lanes[lane + n, 0]]
                    added = mixed[n * dim :]
                    fade = fades[n]
                    for i in range(dim):
                        state[i] = state[i] * fade + added[i]
                lane += height


@inner
def merge(thread, threads, shape, division, sinks, out):
    """Joins each row's partial results."""
    heads, _, dim = shape
    _, _, by_row, row_starts, _, _, partials = division
    for item in thread_range(len(out) * heads, thread, threads):
        row = item // heads
        head = item % heads
        joined = partials[by_row[row_starts[row]] * heads + head]
        for at in range(row_starts[row] + 1, row_starts[row + 1]):
            other = partials[by_row[at] * heads + head]
            peak = max(joined[dim], other[dim])
            mine = exp(joined[dim] - peak)
            theirs = exp(other[dim] - peak)
            for i in range(dim + 2):
                joined[i] = joined[i] * mine + other[i] * theirs
            joined[dim] = peak
        target = out[row, head * dim :]
        sink = exp(sinks[0, head] - joined[dim]) if sinks.size else f32(0)
        inverse = f32(1) / (joined[dim + 1] + sink)
        for i in range(dim):
            target[i] = narrow(joined[i] * inverse, target)
