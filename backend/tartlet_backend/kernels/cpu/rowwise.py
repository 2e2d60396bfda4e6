"""The small operations, which work on each row by itself. Each thread takes some of the rows."""

import numpy as np

from tartlet_backend.kernels.cpu.simd import exp, f32, inner, narrow, widen
from tartlet_backend.kernels.cpu.threads import thread_range
from tartlet_backend.protocol.layout import PAGE_SIZE as PAGE


@inner
def _inverse_rms(x, eps):
    squares = f32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    return f32(1) / np.sqrt(squares / f32(len(x)) + f32(eps))


@inner
def add_and_norm(thread, threads, residual, update, weight, out, eps):
    for row in thread_range(len(residual), thread, threads):
        x = residual[row]
        y = out[row]
        if update.size:
            added = update[row]
            for i in range(len(x)):
                x[i] += added[i]
        if weight.size:
            factor = _inverse_rms(x, eps)
            for i in range(len(x)):
                y[i] = narrow(x[i] * factor * weight[0, i], y)
        else:
            for i in range(len(x)):
                y[i] = narrow(x[i], y)


@inner
def norm_in_place(thread, threads, rows, weight, eps):
    for row in thread_range(len(rows), thread, threads):
        x = rows[row, : len(weight)]
        factor = _inverse_rms(x, eps)
        for i in range(len(x)):
            x[i] *= factor * weight[i]


@inner
def scale(thread, threads, rows, width, factor):
    for row in thread_range(len(rows), thread, threads):
        x = rows[row]
        for i in range(width):
            x[i] *= f32(factor)


@inner
def select_columns(thread, threads, rows, columns, out):
    for row in thread_range(len(out), thread, threads):
        for i in range(len(columns)):
            out[row, i] = rows[row, np.uint64(columns[i])]


@inner
def gate(thread, threads, rows, gates, columns):
    chosen = np.empty(len(columns), f32)
    for row in thread_range(len(rows), thread, threads):
        for i in range(len(columns)):
            chosen[i] = gates[row, np.uint64(columns[i])]
        x = rows[row]
        for i in range(len(x)):
            x[i] = narrow(widen(x[i]) / (f32(1) + exp(-chosen[i])), x)


@inner
def move_output(thread, threads, residual, update, own, writes):
    """Copies a layer's output, which is the sum of the first two, to a hook's array or back."""
    for row in thread_range(len(own), thread, threads):
        x = residual[row]
        added = update[row]
        y = own[row]
        if writes:
            for i in range(len(y)):
                x[i] = y[i]
                added[i] = 0
        else:
            for i in range(len(y)):
                y[i] = x[i] + added[i]


@inner
def activate_and_mul(thread, threads, gate_up, out, activation):
    width = out.shape[1]
    slope, cubic, offset = f32(activation[0]), f32(activation[1]), f32(activation[2])
    limit = f32(activation[3] or np.inf)
    for row in thread_range(len(out), thread, threads):
        gates = gate_up[row, :width]
        ups = gate_up[row, width:]
        y = out[row]
        for i in range(width):
            x = limit if gates[i] > limit else gates[i]
            up = limit if ups[i] > limit else -limit if ups[i] < -limit else ups[i]
            y[i] = narrow(x / (f32(1) + exp(-x * (slope + cubic * x * x))) * (up + offset), y)


@inner
def apply_rope_and_store(thread, threads, qkv, norms, cos, sin, slots, queries, kv, shape, eps):
    """A block of `kv` is [2, kv_heads, PAGE * dim]: keys by dimension, then values by token."""
    heads, kv_heads, dim, projections = shape
    half = cos.shape[1] // 2
    first_value = heads + kv_heads
    scratch = np.empty(dim, f32)
    for row in thread_range(len(qkv), thread, threads):
        block = slots[row, 0] // PAGE * 2 * kv_heads
        at = slots[row, 0] % PAGE
        cosines = cos[row]
        sines = sin[row, half:]
        for head in range(first_value + kv_heads if projections > 1 else heads):
            given = head - kv_heads if head >= first_value and projections == 2 else head
            source = qkv[row, given * dim : (given + 1) * dim]
            x = queries[row, head * dim :] if head < heads else scratch
            if head < len(norms):
                factor = _inverse_rms(source, eps)
                for i in range(dim):
                    x[i] = source[i] * factor * norms[head, i]
            else:
                for i in range(dim):
                    x[i] = source[i]
            partners = x[half:]
            for i in range(half if head < first_value else 0):
                own = x[i]
                partner = partners[i]
                x[i] = own * cosines[i] - partner * sines[i]
                partners[i] = partner * cosines[i] + own * sines[i]
            if head >= first_value:
                values = kv[block + head - heads, at * dim :]
                for i in range(dim):
                    values[i] = narrow(x[i], values)
            elif head >= heads:
                keys = kv[block + head - heads]
                for i in range(dim):
                    keys[i * PAGE + at] = narrow(x[i], keys)
