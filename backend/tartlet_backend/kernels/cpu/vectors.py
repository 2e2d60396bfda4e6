"""Passes over long vectors for hooks, a vector for each thread at a time.

They are compiled once, for all graphs. Elementwise operations come as a list of instructions, which
run on a block that fits the first-level cache before the next block is read.
"""

import hashlib
from pathlib import Path

import numpy as np
from numba import carray, njit

from tartlet_backend.hooks.operations import LOWEST_LOGPROB, QUANTILE_SLACK
from tartlet_backend.kernels.cpu.simd import exp, f32, inner, pointer, power_of_two
from tartlet_backend.kernels.cpu.threads import on_threads, thread_range

ELEMENTWISE, STD, SOFTMAX, LOG_SOFTMAX, ENTROPY, QUANTILE, HASH, LOGPROBS, SETTLE = range(9)
INSTRUCTIONS = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal"),
    *("greater", "greater_equal", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("where", "negative", "abs", "sqrt", "exp", "sigmoid", "isfinite", "bitwise_invert", "astype"),
)
ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, LESS, LESS_EQUAL = range(8)
GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL, AND, OR, XOR = range(8, 15)
WHERE, NEGATIVE, ABS, SQRT, EXP, SIGMOID, ISFINITE, INVERT = range(15, 23)
# An operand is a row of: its address, its strides in bytes between the step's rows and between a
# row's vectors, whether it is one number in place of a vector, and whether it holds bools.
ADDRESS, ROW_STRIDE, VECTOR_STRIDE, IS_NUMBER, IS_BOOL = range(OPERAND_FIELDS := 5)
BLOCK = 512
_BINS = 1 << 11
# Users' arithmetic keeps its order.
exact = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
u32 = np.uint32
u64 = np.uint64


@njit(inline="always")
def _at(address, count, like):
    return carray(pointer(address, like), count)


@njit(inline="always")
def _exp(x):
    """`simd.exp` over all of float32's range."""
    clamped = f32(89) if x > f32(89) else x if x > f32(-104) else f32(-104)
    n = np.floor(clamped * f32(1.44269504) + f32(0.5))
    r = clamped - n * f32(0.693359375) + n * f32(2.12194440e-4)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    half = np.floor(n * f32(0.5))
    # Below float32's normal numbers, many processors are a hundred times as slow.
    value = series * power_of_two(half) * power_of_two(n - half if x > f32(-87.3) else f32(0))
    return value if x > f32(-87.3) else f32(0) if x == x else x


@exact
def _instruction(code, out, a, b, c):
    """Bools are 0 and 1."""
    one = f32(1)
    zero = f32(0)
    if code == ADD:
        for i in range(len(out)):
            out[i] = a[i] + b[i]
    elif code == SUBTRACT:
        for i in range(len(out)):
            out[i] = a[i] - b[i]
    elif code in (MULTIPLY, AND):
        for i in range(len(out)):
            out[i] = a[i] * b[i]
    elif code == DIVIDE:
        for i in range(len(out)):
            out[i] = a[i] / b[i]
    elif code in (MAXIMUM, OR):
        for i in range(len(out)):
            x, y = a[i], b[i]
            out[i] = x if (x > y) | (x != x) else y
    elif code == MINIMUM:
        for i in range(len(out)):
            x, y = a[i], b[i]
            out[i] = x if (x < y) | (x != x) else y
    elif code in (LESS, GREATER):
        low, high = (a, b) if code == LESS else (b, a)
        for i in range(len(out)):
            out[i] = one if low[i] < high[i] else zero
    elif code in (LESS_EQUAL, GREATER_EQUAL):
        low, high = (a, b) if code == LESS_EQUAL else (b, a)
        for i in range(len(out)):
            out[i] = one if low[i] <= high[i] else zero
    elif code == EQUAL:
        for i in range(len(out)):
            out[i] = one if a[i] == b[i] else zero
    elif code in (NOT_EQUAL, XOR):
        for i in range(len(out)):
            out[i] = one if a[i] != b[i] else zero
    elif code == WHERE:
        for i in range(len(out)):
            x, y = b[i], c[i]
            out[i] = x if a[i] != 0 else y
    elif code == NEGATIVE:
        for i in range(len(out)):
            out[i] = -a[i]
    elif code == ABS:
        for i in range(len(out)):
            out[i] = abs(a[i])
    elif code == SQRT:
        for i in range(len(out)):
            out[i] = np.sqrt(a[i])
    elif code == EXP:
        for i in range(len(out)):
            out[i] = _exp(a[i])
    elif code == SIGMOID:
        for i in range(len(out)):
            out[i] = one / (one + _exp(-a[i]))
    elif code == ISFINITE:
        for i in range(len(out)):
            out[i] = one if abs(a[i]) < np.inf else zero
    elif code == INVERT:
        for i in range(len(out)):
            out[i] = one - a[i]
    else:
        for i in range(len(out)):
            out[i] = a[i]


@exact
def _elementwise(operands, addresses, program, width, registers, where):
    """The last operand is the result. The others' registers come first, then the instructions'."""
    floats = registers[0]
    bools = np.empty(0, np.uint8)
    count = len(operands) - 1
    for number in range(len(where)):
        where[number] = registers[number].ctypes.data
        if number < count and operands[number, IS_NUMBER]:
            if operands[number, IS_BOOL]:
                registers[number] = _at(addresses[number], 1, bools)[0] != 0
            else:
                registers[number] = _at(addresses[number], 1, floats)[0]
    for start in range(0, width, BLOCK):
        size = min(BLOCK, width - start)
        for number in range(count):
            if operands[number, IS_NUMBER]:
                continue
            if operands[number, IS_BOOL]:
                given = _at(addresses[number] + start, size, bools)
                register = registers[number]
                for i in range(size):
                    register[i] = f32(1) if given[i] else f32(0)
            else:
                where[number] = addresses[number] + 4 * start
        if not operands[count, IS_BOOL]:
            where[-1] = addresses[count] + 4 * start
        for number in range(len(program)):
            _instruction(
                program[number, 0],
                _at(where[count + number], size, floats),
                _at(where[program[number, 1]], size, floats),
                _at(where[program[number, 2]], size, floats),
                _at(where[program[number, 3]], size, floats),
            )
        if operands[count, IS_BOOL]:
            out = _at(addresses[count] + start, size, bools)
            last = registers[-1]
            for i in range(size):
                out[i] = last[i] != 0


@njit(inline="always")
def _key(bits):
    """An unsigned integer that is ordered as the float with these bits is."""
    return u32(bits ^ (u32(np.int32(bits) >> 31) | u32(1 << 31)))


@njit(inline="always")
def _of_key(key):
    return u32(key ^ (u32(np.int32(~key) >> 31) | u32(1 << 31))).view(f32)


@inner
def _largest(x):
    """Whatever it makes of a NaN, the sum that follows is NaN."""
    bits = x.view(u32)
    key = u32(0)
    for i in range(len(bits)):
        key = max(key, _key(bits[i]))
    return _of_key(key)


@inner
def _std(x, correction):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    mean = f32(total / len(x))
    squares = f32(0)
    for i in range(len(x)):
        squares += (x[i] - mean) * (x[i] - mean)
    return np.sqrt(squares / (len(x) - correction))


@inner
def _softmax(kind, x, out):
    high = _largest(x)
    total = f32(0)
    if kind == SOFTMAX:
        for i in range(len(x)):
            out[i] = weight = exp(x[i] - high)
            total += weight
        for i in range(len(x)):
            out[i] /= total
    elif kind == LOG_SOFTMAX:
        for i in range(len(x)):
            total += exp(x[i] - high)
        _shift(x, high, np.log(total), out)
    else:
        weighted = f32(0)
        for i in range(len(x)):
            shifted = x[i] - high
            weight = exp(shifted)
            total += weight
            weighted += weight * (shifted if shifted > f32(LOWEST_LOGPROB) else f32(0))
        out[0] = np.log(total) - weighted / total


@exact
def _shift(x, first, second, out):
    for i in range(len(x)):
        out[i] = x[i] - first - second


@inner
def _quantile(x, q, weights, keys, amounts):
    """Narrows the candidates by a histogram of 11 bits at a time. `weights` may be empty."""
    bits = x.view(u32)
    total = 0.0
    faults = 0
    for i in range(len(x)):
        weight = weights[i] if len(weights) else f32(1)
        amounts[i] = weight = f32(0) if weight < 0 else weight
        total += weight
        keys[i] = _key(bits[i])
        faults += x[i] != x[i]
    needed = total * (1.0 if q >= 1 else q * QUANTILE_SLACK)
    if faults or needed != needed:
        return f32(np.nan)
    if needed <= 0:
        return _of_key(keys.min())
    count = len(x)
    histogram = np.empty(_BINS)
    for shift in (21, 10, 0):
        histogram[:] = 0
        for i in range(count):
            histogram[keys[i] >> shift & _BINS - 1] += amounts[i]
        # If rounding leaves the sum short, the last bin with any weight is it.
        chosen = 0
        left = needed
        for number in range(_BINS):
            if histogram[number] > 0:
                chosen = number
                needed = left
                if histogram[number] >= left:
                    break
                left -= histogram[number]
        kept = 0
        for i in range(count):
            if keys[i] >> shift & _BINS - 1 == chosen:
                keys[kept] = keys[i]
                amounts[kept] = amounts[i]
                kept += 1
        count = kept
    return _of_key(keys[0])


@njit(inline="always")
def _split_mix(x):
    x = x + u64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


@exact
def _hash(a, b, out):
    first = _split_mix(a)
    for i in range(len(out)):
        out[i] = f32(np.int32(_split_mix(first + b[i]) >> u64(40))) * f32(2.0**-24)


@exact
def _logprobs(logits, normaliser, out):
    for i in range(len(out)):
        value = logits[i] - normaliser
        out[i] = f32(LOWEST_LOGPROB) if value < f32(LOWEST_LOGPROB) else value


@exact
def _settle(before, after, out):
    faults = np.int32(0)
    for i in range(len(out)):
        old, new = before[i], after[i]
        out[i] = value = old if old == -np.inf else new
        faults |= np.int32(not value < f32(np.inf))
    return faults == 0


@exact
def _run(thread, threads, kind, operands, program, rows, vectors, width):
    count = len(operands)
    addresses = np.empty(count, np.int64)
    registers = np.empty((count - 1 + len(program), BLOCK), f32)
    where = np.empty(len(registers), np.int64)
    floats = registers[0]
    scratch = np.empty((2, width if kind == QUANTILE else 0), f32)
    for item in thread_range(rows * vectors, thread, threads):
        for number in range(count):
            address, row_stride, vector_stride = operands[number, :IS_NUMBER]
            addresses[number] = (
                address + item // vectors * row_stride + item % vectors * vector_stride
            )
        x = _at(addresses[0], width, floats)
        y = _at(addresses[1], width, floats)
        out = _at(addresses[-1], width, floats)
        if kind == ELEMENTWISE:
            _elementwise(operands, addresses, program, width, registers, where)
        elif kind == STD:
            out[0] = _std(x, program[0, 0])
        elif kind == QUANTILE:
            weights = _at(addresses[2], width if count > 3 else 0, floats)
            out[0] = _quantile(x, y[0], weights, scratch[0].view(u32), scratch[1])
        elif kind == HASH:
            words = np.empty(0, u64)
            _hash(_at(addresses[0], 1, words)[0], _at(addresses[1], width, words), out)
        elif kind == LOGPROBS:
            _logprobs(x, y[0], out)
        elif kind == SETTLE:
            _at(addresses[2], 1, np.empty(0, np.uint8))[0] = _settle(x, y, out)
        else:
            _softmax(kind, x, out)


def _compile():
    here = Path(__file__)
    sources = [here.with_name(name).read_bytes() for name in ("simd.py", "threads.py")]
    # Numba renews its cache when this file or a closure changes, but not for an imported module.
    version = hashlib.sha256(b"".join(sources)).hexdigest(), LOWEST_LOGPROB, QUANTILE_SLACK

    @njit(cache=True, nogil=True)
    def run(threads, kind, operands, program, rows, vectors, width):
        if len(version):
            on_threads(_run, threads, (kind, operands, program, rows, vectors, width))

    return run


run = _compile()
