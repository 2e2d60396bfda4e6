"""A mixture of experts. A *pair* is a row and one of its experts, and they are sorted by expert."""

import numpy as np

from tartlet_backend.kernels.cpu import products
from tartlet_backend.kernels.cpu.simd import exp, f32, inner
from tartlet_backend.kernels.cpu.threads import thread_range


@inner
def choose(thread, threads, logits, scales, normalised, experts, weights):
    """Even with NaN a row gets distinct experts, so that it harms no other."""
    count = len(scales)
    taken = np.empty(count, np.bool_)
    for row in thread_range(len(experts), thread, threads):
        x = logits[row]
        own = experts[row]
        taken[:] = False
        for place in range(len(own)):
            best = -1
            for expert in range(count):
                if not taken[expert] and (best < 0 or x[expert] > x[best]):
                    best = expert
            taken[best] = True
            own[place] = best
        peak = x[own[0]]
        total = f32(0)
        for expert in range(count):
            if taken[expert] or not normalised:
                total += exp(x[expert] - peak)
        for place in range(len(own)):
            weights[row, place] = exp(x[own[place]] - peak) / total * scales[own[place]]


@inner
def sort(pairs, starts):
    """Replaces each pair's expert by its place, and leaves where each expert's pairs begin."""
    starts[:] = 0
    for expert in pairs:
        starts[expert] += 1
    for expert in range(1, len(starts)):
        starts[expert] += starts[expert - 1]
    for pair in range(len(pairs) - 1, -1, -1):
        starts[pairs[pair]] -= 1
        pairs[pair] = starts[pairs[pair]]


@inner
def spread(thread, threads, x, places, out):
    """Copies each row to the places of its pairs."""
    for row in thread_range(len(x), thread, threads):
        source = x[row]
        for place in places[row]:
            target = out[place]
            for i in range(len(source)):
                target[i] = source[i]


@inner
def multiply(thread, threads, x, starts, weights, size, bias, out):
    """As `products.multiply`, with each expert's weights for its pairs. No others are read."""
    outputs = out.shape[1]
    for expert in range(len(starts) - 1):
        own = slice(starts[expert], starts[expert + 1])
        panels = weights + expert * outputs * x.shape[1] * size
        # Panels don't divide evenly, so the threads take turns at the larger parts.
        part = (thread + expert) % threads
        products.multiply(
            part, threads, x[own], panels, size, bias + expert * outputs * 4, out[own], outputs
        )


@inner
def combine(thread, threads, outputs, places, weights, out):
    for row in thread_range(len(out), thread, threads):
        target = out[row]
        target[:] = 0
        for number in range(places.shape[1]):
            source = outputs[places[row, number]]
            weight = weights[row, number]
            for i in range(len(target)):
                target[i] += weight * source[i]
