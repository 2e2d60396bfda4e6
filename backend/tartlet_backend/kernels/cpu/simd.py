"""Vectors of float32 for Numba. LLVM maps any width onto the registers that the processor has.

Arrays are flat, and hold float32, or bfloat16 as int16.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# With 32 registers of 16 numbers. Other processors get tiles that fit 16 registers of 8.
WIDE = torch.cpu._is_avx512_supported()
# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
inner = njit(
    fastmath={"reassoc", "contract", "nsz", "arcp"},
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)
f32 = np.float32
_FLOAT = ir.FloatType()
_SHORT = ir.IntType(16)
_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, width):
        self.width = width
        super().__init__(name=f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _pointer(context, builder, array_type, array, index, pointee):
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


@intrinsic
def pointer(typing, address, like):
    """To numbers of the type of the array `like`."""
    kind = types.CPointer(like.dtype)

    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, like), generate


def splat(builder, value, width):
    vector = ir.Constant(ir.VectorType(value.type, width), None)
    first = builder.insert_element(vector, value, _INT(0))
    return builder.shuffle_vector(first, vector, ir.Constant(ir.VectorType(_INT, width), None))


def multiply_add(builder, left, right, total):
    kind = total.type
    fused = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.v{kind.count}f32"
    )
    return builder.call(fused, [left, right, total])


def fetch(builder, address):
    """Into the second-level cache. Any address will do."""
    byte = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, byte), _INT(0), _INT(2), _INT(1)])


@intrinsic
def prefetch(typing, array, index):
    def generate(context, builder, signature, arguments):
        fetch(builder, _pointer(context, builder, array, *arguments, _FLOAT))

    return types.void(array, types.intp), generate


@intrinsic(prefer_literal=True)
def tile(typing, height, width):
    """A tuple of vectors of zeros, which stays in registers."""
    rows = types.UniTuple(Vector(width.literal_value), height.literal_value)
    return rows(height, width), lambda context, *_: ir.Constant(context.get_value_type(rows), None)


@intrinsic
def add_outer(typing, sums, vector, array, index, stride):
    """For each row of a tile: sums[row] + vector * array[index + row * stride]."""

    def generate(context, builder, signature, arguments):
        totals, factors, numbers, first, step = arguments
        for row in range(sums.count):
            at = builder.add(first, builder.mul(step, step.type(row)))
            number = builder.load(_pointer(context, builder, array, numbers, at, _FLOAT))
            spread = splat(builder, number, vector.width)
            total = builder.extract_value(totals, row)
            totals = builder.insert_value(
                totals, multiply_add(builder, factors, spread, total), row
            )
        return totals

    return sums(sums, vector, array, types.intp, types.intp), generate


def _tile_rows(context, builder, array, sums, numbers, first, step):
    """A pointer to each row of a tile in an array of float32."""
    kind = context.get_value_type(sums.dtype)
    starts = (builder.add(first, builder.mul(step, step.type(row))) for row in range(sums.count))
    return [_pointer(context, builder, array, numbers, at, kind) for at in starts]


@intrinsic
def load_tile(typing, array, index, stride, factor, like):
    """Times a factor."""

    def generate(context, builder, signature, arguments):
        factors = splat(builder, arguments[3], like.dtype.width)
        rows = _tile_rows(context, builder, array, like, *arguments[:3])
        scaled = [builder.fmul(builder.load(row, align=4), factors) for row in rows]
        return context.make_tuple(builder, like, scaled)

    return like(array, types.intp, types.intp, types.float32, like), generate


@intrinsic
def store_tile(typing, array, index, stride, sums):
    def generate(context, builder, signature, arguments):
        for number, row in enumerate(_tile_rows(context, builder, array, sums, *arguments[:3])):
            builder.store(builder.extract_value(arguments[3], number), row, align=4)

    return types.void(array, types.intp, types.intp, sums), generate


@intrinsic
def stream_tile(typing, array, index, stride, sums):
    """`store_tile` past the caches, which would first read each line. Its rows must be aligned."""

    def generate(context, builder, signature, arguments):
        for number, row in enumerate(_tile_rows(context, builder, array, sums, *arguments[:3])):
            total = builder.extract_value(arguments[3], number)
            stored = builder.store(total, row, align=4 * sums.dtype.width)
            stored.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(array, types.intp, types.intp, sums), generate


@intrinsic
def add_tiles(typing, left, right):
    def generate(context, builder, signature, both):
        rows = zip(*(cgutils.unpack_tuple(builder, each) for each in both), strict=True)
        return context.make_tuple(builder, left, [builder.fadd(a, b) for a, b in rows])

    return left(left, right), generate


@intrinsic
def largest(typing, vector):
    def generate(context, builder, signature, arguments):
        value = arguments[0]
        width = vector.width
        while width := width // 2:
            order = [lane ^ width for lane in range(vector.width)]
            other = builder.shuffle_vector(value, value, ir.VectorType(_INT, vector.width)(order))
            value = builder.select(builder.fcmp_ordered(">", value, other), value, other)
        return builder.extract_element(value, _INT(0))

    return types.float32(vector), generate


@intrinsic
def load(typing, array, index, like):
    """As many numbers as the vector `like` has."""
    lanes = like.width

    def generate(context, builder, signature, arguments):
        stored = ir.VectorType(_FLOAT if array.dtype == types.float32 else _SHORT, lanes)
        value = builder.load(_pointer(context, builder, array, *arguments[:2], stored), align=2)
        if array.dtype == types.float32:
            return value
        wide = builder.zext(value, ir.VectorType(_INT, lanes))
        shifted = builder.shl(wide, splat(builder, _INT(16), lanes))
        return builder.bitcast(shifted, ir.VectorType(_FLOAT, lanes))

    return like(array, types.intp, like), generate


@intrinsic
def store(typing, array, index, vector):
    """Into an array of float32."""

    def generate(context, builder, signature, arguments):
        target = _pointer(context, builder, array, *arguments[:2], arguments[2].type)
        builder.store(arguments[2], target, align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def keep(typing, vector, bits, otherwise):
    """The lanes whose bit is set. The others become `otherwise`, even if they held NaN."""

    def generate(context, builder, signature, arguments):
        bits = builder.trunc(arguments[1], ir.IntType(vector.width))
        mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), vector.width))
        return builder.select(mask, arguments[0], splat(builder, arguments[2], vector.width))

    return vector(vector, types.int64, types.float32), generate


@intrinsic
def maximum(typing, left, right):
    def generate(context, builder, signature, both):
        return builder.select(builder.fcmp_ordered(">", *both), *both)

    return left(left, right), generate


@intrinsic
def narrow(typing, value, array):
    """One float32 as the array stores it, rounded to the nearest even."""

    def generate(context, builder, signature, arguments):
        if array.dtype == types.float32:
            return arguments[0]
        bits = builder.bitcast(arguments[0], _INT)
        odd = builder.and_(builder.lshr(bits, _INT(16)), _INT(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _INT(0x7FFF)), odd), _INT(16))
        is_nan = builder.fcmp_unordered("uno", arguments[0], arguments[0])
        return builder.select(is_nan, _SHORT(0x7FC0), builder.trunc(rounded, _SHORT))

    return array.dtype(types.float32, array), generate


@intrinsic
def widen(typing, value):
    """One stored number as float32."""

    def generate(context, builder, signature, arguments):
        if value == types.float32:
            return arguments[0]
        return builder.bitcast(builder.shl(builder.zext(arguments[0], _INT), _INT(16)), _FLOAT)

    return types.float32(value), generate


@intrinsic
def power_of_two(typing, exponent):
    """For a float32 that holds a whole number from -126 to 127."""

    def generate(context, builder, signature, arguments):
        biased = builder.add(builder.fptosi(arguments[0], _INT), _INT(127))
        return builder.bitcast(builder.shl(biased, _INT(23)), _FLOAT)

    return types.float32(types.float32), generate


@njit(inline="always")
def exp(x):
    """e to the x in plain arithmetic, which vectorises. Good to 1e-6; 0 below -80."""
    clamped = f32(80) if x > f32(80) else x if x > f32(-80) else f32(-80)
    n = np.floor(clamped * f32(1.44269504) + f32(0.5))
    r = clamped - n * f32(0.693147181)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(0) if x < f32(-80) else series * power_of_two(n) if x == x else x


@inner
def sum_of(values):
    total = f32(0)
    for i in range(len(values)):
        total += values[i]
    return total


@njit(inline="always")
def rank(bits):
    """An int32 that is ordered as the float with these bits is, and the reverse.

    Integers have a vectorised maximum, and floats with NaN don't.
    """
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))
