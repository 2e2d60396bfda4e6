"""The draws of `kernels/draw.py`, a row for each thread at a time.

As on a GPU, it sorts nothing: the thresholds of top-k and top-p are found bit by bit.
"""

import numpy as np
from numba import njit

from tartlet_backend.kernels.cpu.simd import exp, f32, inner, rank, sum_of
from tartlet_backend.kernels.draw import GROUP

i32 = np.int32
u64 = np.uint64
_LOWEST = -(1 << 31)


@njit(inline="always")
def _mix(x):
    x = x * u64(0x9E3779B97F4A7C15) + u64(1)
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


@inner
def _pick(weights, noise):
    """The index whose log-weight is the largest, with Gumbel noise added."""
    best = 0
    best_score = -np.inf
    for i in range(len(weights)):
        if weights[i] > 0:
            uniform = (np.int64(_mix(noise + u64(i)) & u64((1 << 52) - 1)) + 0.5) / (1 << 52)
            score = np.log(weights[i]) + f32(-np.log(-np.log(uniform)))
            if score > best_score:
                best = i
                best_score = score
    return best


@inner
def _largest_rank(bits):
    largest = i32(_LOWEST)
    for i in range(len(bits)):
        largest = max(largest, rank(bits[i]))
    return largest


@inner
def _argmax(bits, peaks):
    """The first of the largest. It leaves the bits of each group's largest in `peaks`."""
    best = 0
    for group in range(len(peaks)):
        peaks[group] = rank(_largest_rank(bits[group * GROUP : (group + 1) * GROUP]))
        if rank(peaks[group]) > rank(peaks[best]):
            best = group
    token = best * GROUP
    while bits[token] != peaks[best]:
        token += 1
    return token


@inner
def _sum_of_exps(logits, high):
    total = f32(0)
    for i in range(len(logits)):
        total += exp(logits[i] - high)
    return total


@inner
def _weigh(scores, peak, temperature, weights):
    for i in range(len(scores)):
        weights[i] = exp((scores[i] - peak) / temperature)


@inner
def _keep_best(weights, bits, amounts, needed):
    """Keeps the fewest weights of the highest ranks whose amounts add up to what is needed."""
    lowest = _LOWEST
    for bit in range(31, -1, -1):
        bound = i32(lowest + (1 << bit))
        total = f32(0)
        for i in range(len(bits)):
            amount = amounts[i]
            total += amount if rank(bits[i]) >= bound else f32(0)
        if total >= needed and total > 0:
            lowest = bound
    for i in range(len(bits)):
        weight = weights[i]
        weights[i] = weight if rank(bits[i]) >= i32(lowest) else f32(0)


@inner
def sample(logits, vocab_size, settings, numbers, scratch, results):
    """One row. `settings` and `numbers` are its SAMPLER as float64 and as integers."""
    scores = logits[:vocab_size]
    # After a grammar or a hook, most groups have no token left, and need no exponentials.
    peaks = scratch[1, : -(-vocab_size // GROUP)]
    token = _argmax(scores.view(i32), peaks.view(i32))
    peak = scores[token]
    high = peak
    for x in logits[vocab_size:]:
        high = max(high, x)
    total = _sum_of_exps(logits[vocab_size:], high)
    for group in range(len(peaks)):
        if peaks[group] != -np.inf:
            total += _sum_of_exps(scores[group * GROUP : (group + 1) * GROUP], high)
    normaliser = high + np.log(total)
    sampled = f32(0) if np.isfinite(peak) else f32(np.nan)

    temperature = f32(settings[0])
    top_p = f32(settings[1])
    min_p = f32(settings[2])
    top_k = numbers[3]
    seed = u64(numbers[4])
    index = u64(numbers[5])
    if temperature > 0 and np.isfinite(peak):
        weights = scratch[0, :vocab_size]
        for group in range(len(peaks)):
            members = slice(group * GROUP, (group + 1) * GROUP)
            if peaks[group] != -np.inf:
                _weigh(scores[members], peak, temperature, weights[members])
            else:
                weights[members] = 0
        if 0 < top_k < vocab_size:
            ones = scratch[1, :vocab_size]
            ones[:] = 1
            _keep_best(weights, scores.view(i32), ones, f32(top_k))
        if top_p < 1:
            _keep_best(weights, weights.view(i32), weights, top_p * sum_of(weights))
        if min_p > 0:
            for i in range(vocab_size):
                weight = weights[i]
                weights[i] = weight if weight >= min_p else f32(0)
        masses = scratch[1, : len(peaks)]
        for group in range(len(masses)):
            masses[group] = sum_of(weights[group * GROUP : (group + 1) * GROUP])
        noise = _mix(_mix(seed) + index)
        first = _pick(masses, noise + u64(GROUP)) * GROUP
        token = first + _pick(weights[first : first + GROUP], noise)
        sampled = np.log(weights[token]) - np.log(sum_of(masses))

    results[0] = token
    results[1] = logits[token] - normaliser
    results[2] = sampled
    results[3] = normaliser
    return token
