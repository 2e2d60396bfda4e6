"""Convolutions and recurrences over a step's runs. `runs` has a row of the plan's numbers for each.

A recurrence takes a few rows at a time, a *piece*, in two passes over a head's matrix: one reads it
with all their queries and keys, and one adds all their updates. A stream's row is a piece of one.
"""

import numpy as np
from numba import njit

from tartlet_backend.kernels.cpu import simd
from tartlet_backend.kernels.cpu.simd import WIDE, add_outer, exp, f32, inner, narrow
from tartlet_backend.kernels.cpu.threads import thread_range
from tartlet_backend.kernels.recurrent import NORM_EPS
from tartlet_backend.plan import DEPTH, SOURCE, TARGET

TALL = 8  # The rows of a piece, and those of the matrix in a tile.
LANES = 16 if WIDE else 8
STEP_LANES = 4 * LANES  # One row has only two sums to a vector.
LINE = 16  # Numbers in a cache line. Each row of a matrix must be whole lines.


@njit(inline="always")
def _silu(x):
    return x / (f32(1) + exp(-x))


@inner
def _add_scaled(total, factor, x):
    for i in range(len(total)):
        total[i] += factor * x[i]


@inner
def _set_scaled(out, factor, x):
    for i in range(len(out)):
        out[i] = factor * x[i]


@inner
def _dot(left, right):
    total = f32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@inner
def convolve(thread, threads, product, weights, bias, windows, runs, plain_out, gated_out):
    """Each thread takes some channels of all rows. One of the two outputs is empty."""
    taps, channels = weights.shape
    own = thread_range(channels, thread, threads)
    first, end = own.start, own.stop
    ring = np.empty((taps, end - first), f32)  # The last inputs, by their depth.
    total = np.empty(end - first, f32)
    for row in range(len(runs)):
        depth = runs[row, DEPTH]
        for tap in range(taps - 1 if depth == 0 else 0):
            _set_scaled(ring[tap], f32(1), windows[runs[row, SOURCE], tap * channels + first :])
        newest = ring[(depth + taps - 1) % taps]
        _set_scaled(newest, f32(1), product[row, first:])
        if gated_out.size:
            others = product[row, 2 * channels + first :]
            for i in range(len(newest)):
                newest[i] *= others[i]
        _set_scaled(total, f32(1), bias[first:])
        for tap in range(taps):
            x = ring[(depth + tap) % taps]
            weight = weights[tap, first:]
            for i in range(len(total)):
                total[i] += weight[i] * x[i]
            if tap and runs[row, TARGET]:
                at = (tap - 1) * channels
                _set_scaled(windows[runs[row, TARGET], at + first : at + end], f32(1), x)
        if gated_out.size:
            gates = product[row, channels + first :]
            narrowed = gated_out[row, first:]
            for i in range(len(total)):
                narrowed[i] = narrow(gates[i] * total[i], narrowed)
        else:
            out = plain_out[row, first:]
            for i in range(len(total)):
                out[i] = _silu(total[i])


@inner
def _read(zeros, lanes, matrix, dims, vectors, reads, apart):
    """vectors @ matrix, for as many as the tile has rows. They and their results are `apart`."""
    key_dim, value_dim = dims
    for part in range(0, value_dim, lanes):
        sums = zeros
        for i in range(key_dim):
            numbers = simd.load(matrix, i * value_dim + part, zeros[0])
            sums = add_outer(sums, numbers, vectors, i, apart * key_dim)
        simd.store_tile(reads, part, apart * value_dim, sums)


@inner
def _update(matrix, dims, decay, keys, updates, count, target, is_slot):
    """target = decay * matrix + keys.T @ updates. Meanwhile the next head's matrix is fetched."""
    key_dim, value_dim = dims
    zeros = simd.tile(TALL, LANES)
    ahead = key_dim * value_dim
    for i in range(0, key_dim, TALL):
        for part in range(0, value_dim, LANES):
            at = i * value_dim + part
            sums = simd.load_tile(matrix, at, value_dim, decay, zeros)
            for row in range(count):
                update = simd.load(updates, row * value_dim + part, zeros[0])
                sums = add_outer(sums, update, keys, row * key_dim + i, 1)
            if is_slot:
                for line in range(0, TALL * LANES, LINE):
                    simd.prefetch(matrix, ahead + line)
                ahead += TALL * LANES
                simd.stream_tile(target, at, value_dim, sums)
            else:
                simd.store_tile(target, at, value_dim, sums)


@inner
def _piece(matrix, mixed, gates, out, head, rule, by_head, space):
    """Gives its rows' outputs and its whole decay, and leaves `_update`'s arrays in `space`."""
    heads, key_heads, key_dim, value_dim, delta = rule
    vectors, reads, updates, fades = space  # The first two have the queries' and then the keys'.
    count = len(mixed)
    dims = key_dim, value_dim
    key_head = head // (heads // key_heads)
    key_width = key_heads * key_dim
    first_key = (key_width if delta else heads * value_dim) + key_head * key_dim
    first_query = first_key - key_width if delta else first_key + key_width
    first_value = (2 * key_width if delta else 0) + head * value_dim
    for row in range(count):
        for place, first, scale in (row, first_query, key_dim), (TALL + row, first_key, 1):
            x = mixed[row, first : first + key_dim]
            factor = (
                f32(1) / np.sqrt((_dot(x, x) + f32(NORM_EPS)) * f32(scale)) if delta else f32(1)
            )
            _set_scaled(vectors[place], factor, x)
    if count == 1 and value_dim % STEP_LANES == 0:
        _read(simd.tile(2, STEP_LANES), STEP_LANES, matrix, dims, vectors, reads, TALL)
    else:
        for first in range(0, TALL * (1 + delta), TALL):
            _read(simd.tile(TALL, LANES), LANES, matrix, dims, vectors[first:], reads[first:], 1)

    whole_decay = f32(1)
    for row in range(count):
        gate = gates[row, heads * delta + head] + by_head[1, head]
        strength = step = gate if gate > f32(20) else np.log1p(exp(gate))
        decay = exp(step * by_head[0, head])
        whole_decay *= decay
        for earlier in range(row):
            fades[earlier] *= decay
        fades[row] = 1
        value = mixed[row, first_value : first_value + value_dim]
        update = updates[row]
        if delta:
            strength = f32(1) / (f32(1) + exp(-gates[row, head]))
        _set_scaled(update, strength, value)
        if delta:
            _add_scaled(update, -strength * whole_decay, reads[TALL + row])
            for earlier in range(row):
                overlap = _dot(vectors[TALL + row], vectors[TALL + earlier])
                _add_scaled(update, -strength * fades[earlier] * overlap, updates[earlier])
        result = out[row, head * value_dim : (head + 1) * value_dim]
        _set_scaled(result, by_head[2, head], value)
        _add_scaled(result, whole_decay, reads[row])
        for earlier in range(row + 1):
            overlap = _dot(vectors[row], vectors[TALL + earlier])
            _add_scaled(result, fades[earlier] * overlap, updates[earlier])
    for row in range(count):
        _set_scaled(updates[row], fades[row], updates[row])
    return whole_decay


@inner
def recur(thread, threads, mixed, gates, by_head, matrices, runs, out, rule):
    """Each thread takes some heads of each run."""
    heads, _, key_dim, value_dim, _ = rule
    dims = key_dim, value_dim
    size = key_dim * value_dim
    vectors = np.zeros((2 * TALL, key_dim), f32)
    updates = np.empty((TALL, value_dim), f32)
    space = vectors, np.empty((2 * TALL, value_dim), f32), updates, np.empty(TALL, f32)
    padded = np.empty(size + LINE, f32)
    scratch = padded[-np.int64(padded.ctypes.data) // 4 % LINE :]
    for start in range(len(runs)):
        if runs[start, DEPTH]:
            continue
        thread = (thread + 1) % threads  # Their shares may be unequal.
        for head in thread_range(heads, thread, threads):
            matrix = matrices[runs[start, SOURCE], head * size :]
            row = start
            goes_on = True
            while goes_on:
                first = row
                slot = 0
                while goes_on and not slot and row < first + TALL:
                    slot = runs[row, TARGET]
                    row += 1
                    goes_on = row < len(runs) and runs[row, DEPTH] > 0
                rows = mixed[first:row], gates[first:row], out[first:row]
                decay = _piece(matrix, *rows, head, rule, by_head, space)
                if goes_on or slot:
                    target = matrices[slot, head * size :] if slot else scratch
                    _update(matrix, dims, decay, vectors[TALL:], updates, row - first, target, slot)
                    matrix = target


@inner
def gated_norm(thread, threads, rows, gates, weight, out, group, gate_first, eps):
    groups = len(weight) // group
    gated = np.empty(group, f32)
    for item in thread_range(len(out) * groups, thread, threads):
        row = item // groups
        first = item % groups * group
        x = rows[row, first : first + group]
        z = gates[row, first:]
        for i in range(group):
            gated[i] = x[i] * _silu(z[i])
        normed = gated if gate_first else x
        factor = f32(1) / np.sqrt(_dot(normed, normed) / f32(group) + f32(eps))
        y = out[row, first:]
        own = weight[first:]
        for i in range(group):
            y[i] = narrow(gated[i] * factor * own[i], y)
