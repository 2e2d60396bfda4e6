"""Writes the function that rounds one block of inputs into a record.

Codes of 8 bits on AVX2 take the most care. Its instruction multiplies unsigned codes by signed
inputs, and adds each *pair* of neighbours in 16 bits. So the scale must keep a pair's sum within
128, as 255 times that just fits. The tile then shifts each such term by three bits, so that eight
of them fit too. The record's starts make up for the codes' zero, and for what the shifts cut off.
"""

import math
from functools import reduce

from tartlet_backend.checkpoint.layouts import RUN
from tartlet_backend.kernels.cpu.machine_code import F32, I8, I16, I32, Code, Value, Vector
from tartlet_backend.kernels.cpu.quantized.scheme import Scheme
from tartlet_backend.kernels.cpu.simd import multiply_add, splat

# Added to a small float, this leaves the nearest integer in its lowest bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000
SHARES = (1, 0.985, 0.97, 0.955)  # How much of a byte's range each scale that is tried uses.


def write_rounding(scheme: Scheme, code: Code, source: Value, record: Value) -> None:
    size = scheme.stretch
    floats = Vector(F32, size)
    integers = Vector(I32, size)
    stretches = [code.read(floats, source, 4 * n) for n in range(0, scheme.layout.block, size)]
    if scheme.layout.values == "fp8":
        for number, x in enumerate(stretches):
            code.write(x, record, 4 * size * number)
        return

    peak = _peak(scheme, code, stretches)
    if scheme.shift and len(stretches) == 1:
        peak = _best_peak(code, stretches[0], peak)
    halving = 2 if scheme.layout.values == "fp4" else 1  # Its values are doubled, to be whole.
    code.write(code.fmul(peak, F32(1 / 127 / halving)), record, scheme.scale_at)
    factor = splat(code, code.fdiv(F32(127), code.fadd(peak, F32(1e-30))), size)
    rounded = []
    for number, x in enumerate(stretches):
        shifted = multiply_add(code, x, factor, floats(ROUNDER))
        rounded.append(code.sub(code.bitcast(shifted, integers), integers(ROUNDER_BITS)))
        code.write(code.trunc(rounded[-1], Vector(I8, size)), record, size * number)
        if scheme.zero:
            code.write(_start(scheme, code, rounded[-1]), record, scheme.starts_at + 4 * number)
    if scheme.layout.has_minimums:
        each = scheme.layout.group // size
        for group in range(scheme.groups):
            total = code.reduce("add", reduce(code.add, rounded[group * each :][:each]))
            code.write(code.trunc(total, I16), record, scheme.sums_at + 2 * group)


def _peak(scheme: Scheme, code: Code, stretches: list[Value]) -> Value:
    """What becomes 127. It is NaN if any input is, since floats are compared by their bits."""
    if scheme.shift:
        stretches = stretches + [code.fadd(x, _partners(code, x)) for x in stretches]
    kind = Vector(I32, scheme.stretch)
    peak = kind(None)
    for x in stretches:
        magnitude = code.and_(code.bitcast(x, kind), kind(2**31 - 1))
        peak = code.intrinsic(f"smax.v{kind.count}i32", kind, peak, magnitude)
    return code.bitcast(code.reduce("smax", peak), F32)


def _best_peak(code: Code, x: Value, least: Value) -> Value:
    """Tries a few slightly larger peaks, and takes the one whose rounding errs least.

    That wins back about half of the precision that the limit on pairs costs.
    """
    floats = x.type
    factor = splat(code, code.fdiv(F32(127), code.fadd(least, F32(1e-30))), floats.count)
    scaled = code.fmul(x, factor)
    best = least
    smallest = F32(math.inf)
    for share in SHARES:
        shifted = multiply_add(code, scaled, floats(share), floats(ROUNDER))
        error = multiply_add(code, scaled, floats(share), code.fsub(floats(ROUNDER), shifted))
        squares = code.fmul(error, error)
        while (half := squares.type.count // 2) > 0:
            halves = range(half), range(half, 2 * half)
            squares = code.fadd(*(code.pick(squares, lanes) for lanes in halves))
        total = code.fmul(code.extract_element(squares, I32(0)), F32(share**-2))
        is_better = code.fcmp_ordered("<", total, smallest)
        best = code.select(is_better, code.fmul(least, F32(1 / share)), best)
        smallest = code.select(is_better, total, smallest)
    return best


def _start(scheme: Scheme, code: Code, rounded: Value) -> Value:
    """What a stretch's sums start from: minus the zero, times the inputs that each one gets."""
    factor = I32(-scheme.zero >> scheme.shift)
    if not scheme.instructions.has_short_sums:
        return code.mul(code.reduce("add", rounded), factor)
    starts = Vector(I16, 2)(None)
    for half in 0, 1:  # A lane's first short sum has two of each four inputs.
        own = code.pick(rounded, [n for n in range(scheme.stretch) if n // 2 % 2 == half])
        start = code.mul(code.reduce("add", own), factor)
        if scheme.shift and half:
            start = code.add(start, _lost_by_shifts(code, rounded))
        starts = code.insert_element(starts, code.trunc(start, I16), I32(half))
    return starts


def _lost_by_shifts(code: Code, rounded: Value) -> Value:
    """The mean of what shifts by three bits cut from a run's 16 pairs, in units of what remains.

    If g is the greatest divisor of 8 and both inputs, a pair's lowest bits are any multiple of g
    below 8. Their mean is (8 - g) / 2.
    """
    bits = code.or_(code.or_(rounded, _partners(code, rounded)), rounded.type(8))
    twice_the_divisors = code.reduce("add", code.and_(bits, code.neg(bits)))
    four_times_lost = code.sub(I32(RUN * 8), twice_the_divisors)
    return code.ashr(code.add(four_times_lost, I32(15)), I32(5))  # By 4 and by 8, to the nearest.


def _partners(code: Code, vector: Value) -> Value:
    return code.pick(vector, [lane ^ 1 for lane in range(vector.type.count)])
