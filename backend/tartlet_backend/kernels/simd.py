"""Vectors of float32 for Numba. LLVM maps any width onto the registers that the processor has.

Arrays are flat, and hold float32, or bfloat16 as int16.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FLOAT, _SHORT, _INT = ir.FloatType(), ir.IntType(16), ir.IntType(32)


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


def _splat(builder, value, width):
    vector = ir.Constant(ir.VectorType(value.type, width), None)
    first = builder.insert_element(vector, value, _INT(0))
    return builder.shuffle_vector(first, vector, ir.Constant(ir.VectorType(_INT, width), None))


@intrinsic(prefer_literal=True)
def zeros(typing, width):
    vector = Vector(width.literal_value)
    return vector(width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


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
        shifted = builder.shl(wide, _splat(builder, _INT(16), lanes))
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
def add(typing, left, right):
    return left(left, right), lambda context, builder, signature, both: builder.fadd(*both)


@intrinsic
def add_scaled(typing, total, vector, array, index):
    """total + vector * array[index], with an array of float32."""

    def generate(context, builder, signature, arguments):
        factor = builder.load(_pointer(context, builder, array, *arguments[2:], _FLOAT))
        kind = arguments[0].type
        name = f"llvm.fmuladd.v{total.width}f32"
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(kind, [kind] * 3), name
        )
        return builder.call(
            fused, [arguments[1], _splat(builder, factor, total.width), arguments[0]]
        )

    return total(total, vector, array, types.intp), generate


@intrinsic
def keep(typing, vector, bits, otherwise):
    """The lanes whose bit is set. The others become `otherwise`, even if they held NaN."""

    def generate(context, builder, signature, arguments):
        bits = builder.trunc(arguments[1], ir.IntType(vector.width))
        mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), vector.width))
        return builder.select(mask, arguments[0], _splat(builder, arguments[2], vector.width))

    return vector(vector, types.int64, types.float32), generate


@intrinsic
def maximum(typing, left, right):
    def generate(context, builder, signature, both):
        return builder.select(builder.fcmp_ordered(">", *both), *both)

    return left(left, right), generate


@intrinsic
def widen(typing, value):
    """One stored number as float32."""

    def generate(context, builder, signature, arguments):
        if value == types.float32:
            return arguments[0]
        return builder.bitcast(builder.shl(builder.zext(arguments[0], _INT), _INT(16)), _FLOAT)

    return types.float32(value), generate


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
def power_of_two(typing, exponent):
    """For a float32 that holds a whole number from -126 to 127."""

    def generate(context, builder, signature, arguments):
        biased = builder.add(builder.fptosi(arguments[0], _INT), _INT(127))
        return builder.bitcast(builder.shl(biased, _INT(23)), _FLOAT)

    return types.float32(types.float32), generate
