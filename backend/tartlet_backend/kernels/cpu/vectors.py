"""Passes over vectors, for hooks. They are compiled once for all graphs, and driven by tables.

Elementwise operations come as a list of instructions, which all run on a block that fits the
first-level cache before the next block is read.
"""

import hashlib
from pathlib import Path

import numpy as np
from numba import carray, njit

from tartlet_backend.hooks.lowering import LOWEST_LOGPROB
from tartlet_backend.hooks.operations import QUANTILE_SLACK
from tartlet_backend.kernels.cpu.simd import exp, f32, inner, pointer, power_of_two, rank, sum_of
from tartlet_backend.kernels.cpu.threads import on_threads, thread_range

ELEMENTWISE, HASH, MAX, MIN, SUM, MEAN, STD, DOT, SOFTMAX, LOG_SOFTMAX, ENTROPY, QUANTILE = range(
    12
)
PASSES = {"max": MAX, "min": MIN, "sum": SUM, "mean": MEAN, "std": STD, "matmul": DOT}
PASSES |= {"softmax": SOFTMAX, "log_softmax": LOG_SOFTMAX, "entropy": ENTROPY, "quantile": QUANTILE}
INSTRUCTIONS = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal"),
    *("greater", "greater_equal", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("where", "negative", "abs", "sqrt", "exp", "sigmoid", "isfinite", "bitwise_invert", "log"),
    "astype",
)
ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, LESS, LESS_EQUAL = range(8)
GREATER, GREATER_EQUAL, EQUAL, NOT_EQUAL, AND, OR, XOR = range(8, 15)
WHERE, NEGATIVE, ABS, SQRT, EXP, SIGMOID, ISFINITE, INVERT, LOG = range(15, 24)
# A value has an address, or an offset in the thread's scratch, and strides in bytes between the
# step's rows and between a row's vectors. With a width of 1 it is one number, which broadcasts.
ADDRESS, ROW_STRIDE, VECTOR_STRIDE, WIDTH, IS_BOOL = range(VALUE_FIELDS := 5)
PASS_FIELDS = 7
CONSTANTS = LOWEST_LOGPROB, QUANTILE_SLACK  # What is compiled in from other packages.
BLOCK = 512
_BINS = 1 << 11
# Users' arithmetic keeps its order.
exact = njit(
    fastmath={"contract"}, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
i32 = np.int32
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


@njit(inline="always")
def _log(x):
    """In plain arithmetic, which vectorises: 2 atanh((m - 1) / (m + 1)) for a mantissa near 1."""
    is_tiny = x < f32(2.0**-126)
    bits = f32(x * (f32(2.0**24) if is_tiny else f32(1))).view(i32)
    exponent = i32(i32(bits - 0x3F3504F3) >> 23)  # From the root of a half on, it is 0.
    mantissa = i32(bits - (exponent << 23)).view(f32)
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    z = s * s
    series = f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9))))
    value = s * series + (f32(exponent) - (f32(24) if is_tiny else f32(0))) * f32(0.693147181)
    special = f32(-np.inf) if x == 0 else x if x > 0 else f32(np.nan)
    return value if (x > 0) & (x < np.inf) else special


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
    elif code == LOG:
        for i in range(len(out)):
            out[i] = _log(a[i])
    elif code == INVERT:
        for i in range(len(out)):
            out[i] = one - a[i]
    else:
        for i in range(len(out)):
            out[i] = a[i]


@exact
def _elementwise(values, addresses, operands, program, width, registers, where):
    """The last operand is the result. The others' registers come first, then the instructions'."""
    floats = registers[0]
    bools = _at(0, 0, floats.view(np.uint8))
    count = len(operands) - 1
    result = operands[count]
    last = count + len(program) - 1
    for number in range(last + 1):
        where[number] = registers[number].ctypes.data
    for number in range(count):
        value = operands[number]
        if values[value, WIDTH] == 1:
            if values[value, IS_BOOL]:
                number_itself = f32(_at(addresses[value], 1, bools)[0] != 0)
            else:
                number_itself = _at(addresses[value], 1, floats)[0]
            register = registers[number]
            for i in range(min(width, BLOCK)):
                register[i] = number_itself
    for start in range(0, width, BLOCK):
        size = min(BLOCK, width - start)
        for number in range(count):
            value = operands[number]
            if values[value, WIDTH] == 1:
                continue
            if values[value, IS_BOOL]:
                given = _at(addresses[value] + start, size, bools)
                register = _at(where[number], size, floats)
                for i in range(size):
                    register[i] = f32(1) if given[i] else f32(0)
            else:
                where[number] = addresses[value] + 4 * start
        if not values[result, IS_BOOL]:
            where[last] = addresses[result] + 4 * start
        for number in range(len(program)):
            _instruction(
                program[number, 0],
                _at(where[count + number], size, floats),
                _at(where[program[number, 1]], size, floats),
                _at(where[program[number, 2]], size, floats),
                _at(where[program[number, 3]], size, floats),
            )
        if values[result, IS_BOOL]:
            out = _at(addresses[result] + start, size, bools)
            register = _at(where[last], size, floats)
            for i in range(size):
                out[i] = register[i] != 0


@inner
def _extremes(x):
    """The least and the largest, or NaN."""
    bits = x.view(i32)
    low = high = rank(bits[0])
    for i in range(len(bits)):
        low = min(low, rank(bits[i]))
        high = max(high, rank(bits[i]))
    least = rank(low).view(f32)
    largest = rank(high).view(f32)
    if least != least or largest != largest:
        return f32(np.nan), f32(np.nan)
    return least, largest


@inner
def _dot(x, y):
    total = f32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inner
def _std(x, correction):
    mean = sum_of(x) / f32(len(x))
    squares = f32(0)
    for i in range(len(x)):
        squares += (x[i] - mean) * (x[i] - mean)
    return np.sqrt(squares / (len(x) - correction))


@inner
def _softmax(kind, x, out):
    _, high = _extremes(x)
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


@njit(inline="always")
def _bin(key, shift):
    return (key + (1 << 31)) >> shift & _BINS - 1


@inner
def _quantile(x, q, weights, keys, amounts):
    """Narrows the candidates by a histogram of 11 bits at a time. `weights` may be empty."""
    bits = x.view(i32)
    total = 0.0
    faults = 0
    for i in range(len(x)):
        weight = weights[i] if len(weights) else f32(1)
        amounts[i] = weight = f32(0) if weight < 0 else weight
        total += weight
        keys[i] = rank(bits[i])
        faults += x[i] != x[i]
    needed = total * (1.0 if q >= 1 else q * QUANTILE_SLACK)
    if faults or needed != needed:
        return f32(np.nan)
    if needed <= 0:
        return rank(keys.min()).view(f32)
    count = len(x)
    histogram = np.empty(_BINS)
    for shift in (21, 10, 0):
        histogram[:] = 0
        for i in range(count):
            histogram[_bin(keys[i], shift)] += amounts[i]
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
            if _bin(keys[i], shift) == chosen:
                keys[kept] = keys[i]
                amounts[kept] = amounts[i]
                kept += 1
        count = kept
    return rank(keys[0]).view(f32)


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
        out[i] = f32(i32(_split_mix(first + b[i]) >> u64(40))) * f32(2.0**-24)


@exact
def run_passes(thread, threads, values, passes, operands, instructions, sizes, rows, vectors):
    """`sizes` are: how many values are given, the bytes of the scratch in which the others lie, the
    most registers of a pass, and the width of the widest quantile.

    A pass is its kind, its width, the starts and the ends of its operands and its instructions, and
    std's correction. Its last operand is its result.
    """
    given, size, register_count, quantile_width = sizes
    addresses = np.empty(len(values), np.int64)
    registers = np.empty((register_count, BLOCK), f32)
    where = np.empty(len(registers), np.int64)
    floats = registers[0]
    scratch = np.empty(size + 64, np.uint8)
    for value in range(given, len(values)):
        addresses[value] = np.int64(scratch.ctypes.data) // 64 * 64 + 64 + values[value, ADDRESS]
    candidates = np.empty((2, quantile_width), f32)
    for item in thread_range(rows * vectors, thread, threads):
        for value in range(given):
            address, row_stride, vector_stride = values[value, :WIDTH]
            addresses[value] = (
                address + item // vectors * row_stride + item % vectors * vector_stride
            )
        for number in range(len(passes)):
            kind, width, start, first, end, last, correction = passes[number]
            own = operands[start:end]
            x = _at(addresses[own[0]], width, floats)
            y = _at(addresses[own[1]], width, floats)
            out = _at(addresses[own[-1]], width, floats)
            if kind == ELEMENTWISE:
                program = instructions[first:last]
                _elementwise(values, addresses, own, program, width, registers, where)
            elif kind in (MIN, MAX):
                out[0] = _extremes(x)[1 if kind == MAX else 0]
            elif kind in (SUM, MEAN):
                out[0] = sum_of(x) / f32(width if kind == MEAN else 1)
            elif kind == STD:
                out[0] = _std(x, correction)
            elif kind == DOT:
                out[0] = _dot(x, y)
            elif kind == QUANTILE:
                weights = _at(addresses[own[2]], width if len(own) > 3 else 0, floats)
                keys = candidates[0, :width].view(i32)
                out[0] = _quantile(x, y[0], weights, keys, candidates[1])
            elif kind == HASH:
                words = addresses.view(u64)
                _hash(_at(addresses[0], 1, words)[0], _at(addresses[1], width, words), out)
            else:
                _softmax(kind, x, out)
    scratch[0] = 0  # Numba would free it after its last use by name.


def _compile():
    here = Path(__file__)
    sources = [here.with_name(name).read_bytes() for name in ("simd.py", "threads.py")]
    # Numba renews its cache when this file or a closure changes, but not for an imported module.
    version = hashlib.sha256(b"".join(sources)).hexdigest(), CONSTANTS

    @njit(cache=True, nogil=True)
    def run(threads, values, passes, operands, instructions, sizes, rows, vectors):
        if len(version):
            tables = values, passes, operands, instructions, sizes, rows, vectors
            on_threads(run_passes, threads, tables)

    return run


run = _compile()
