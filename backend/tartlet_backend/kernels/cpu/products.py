"""Matrix products that fetch the next weights while they compute, which oneDNN's don't.

Weights lie in panels of COLUMNS outputs and are read front to back: float32 as [inputs, COLUMNS],
bfloat16 as [inputs / 2, COLUMNS, 2]. With inputs in bfloat16 a pair goes to AVX-512's dot-product
instruction. With inputs in float32 it is widened by a shift and a mask, which any processor has.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tartlet_backend.kernels.cpu.simd import WIDE, fetch, inner, multiply_add, splat
from tartlet_backend.kernels.cpu.threads import thread_range

COLUMNS = 32
TALL = 8 if WIDE else 6  # The most rows whose sums fit in the registers.
INPUT_BYTES = 192 << 10  # Rows that stay in the second-level cache while the panels pass by.
_INT = ir.IntType(32)
_LONG = ir.IntType(64)
_FLOAT = ir.FloatType()
_SUMS = ir.VectorType(_FLOAT, 16)
_PAIRS = ir.VectorType(_INT, 16)


class _BFloat(ir.Type):
    def _to_string(self):
        return "bfloat"

    def __eq__(self, other):
        return isinstance(other, _BFloat)

    def __hash__(self):
        return hash(_BFloat)


def _at(builder, kind, address, *terms):
    """A pointer to the address plus some products."""
    for count, size in terms:
        count, size = (_LONG(x) if isinstance(x, int) else x for x in (count, size))
        address = builder.add(address, builder.mul(count, size))
    return builder.inttoptr(address, kind.as_pointer())


def _dot(builder, left, right, total):
    halves = ir.VectorType(_BFloat(), 32)
    kind = ir.FunctionType(_SUMS, [_SUMS, halves, halves])
    dot = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(dot, [total, builder.bitcast(left, halves), builder.bitcast(right, halves)])


def _columns(builder, weights, size, dot, strip):
    """For two inputs, the weights of 16 outputs: as pairs, or as a vector for each input."""
    if size == 4:
        pointers = (_at(builder, _SUMS, weights, (2 * n + strip, 64)) for n in range(2))
        return [builder.load(pointer, align=4) for pointer in pointers]
    pairs = builder.load(_at(builder, _PAIRS, weights, (strip, 64)), align=4)
    if dot:
        return [pairs]
    even = builder.shl(pairs, _PAIRS([16] * 16))
    odd = builder.and_(pairs, _PAIRS([-65536] * 16))
    return [builder.bitcast(even, _SUMS), builder.bitcast(odd, _SUMS)]


@intrinsic(prefer_literal=True)
def _tile(typing, height, weight_size, like_x, where):
    """`height` rows times one panel, with all sums in registers."""
    rows = range(height.literal_value)
    dot = like_x.dtype == types.int16
    size = 2 if dot else weight_size.literal_value
    number, combine = (_INT, _dot) if dot else (_FLOAT, multiply_add)
    together = WIDE or len(rows) <= 2

    def generate(context, builder, signature, arguments):
        x, x_stride, weights, bias, out, out_stride, pairs, ahead, line_step = cgutils.unpack_tuple(
            builder, arguments[-1]
        )
        for strips in [(0, 1)] if together else [(0,), (1,)]:
            sums = {}
            lines = len(strips) * size // 2
            for strip in strips:
                first = builder.load(_at(builder, _SUMS, bias, (strip, 64)), align=4)
                sums |= {(row, strip): cgutils.alloca_once_value(builder, first) for row in rows}
            with cgutils.for_range(builder, pairs) as loop:
                here = builder.add(weights, builder.mul(loop.index, _LONG(2 * COLUMNS * size)))
                columns = [_columns(builder, here, size, dot, strip) for strip in strips]
                for line in range(lines):
                    count = builder.add(builder.mul(loop.index, _LONG(lines)), _LONG(line))
                    fetch(builder, _at(builder, _INT, ahead, (count, line_step)))
                for part, vectors in enumerate(zip(*columns, strict=True)):
                    for row in rows:
                        terms = (loop.index, 4 if dot else 8), (part, 4), (row, x_stride)
                        spread = splat(builder, builder.load(_at(builder, number, x, *terms)), 16)
                        for strip, vector in zip(strips, vectors, strict=True):
                            total = sums[row, strip]
                            builder.store(
                                combine(builder, vector, spread, builder.load(total)), total
                            )
            for (row, strip), total in sums.items():
                target = _at(builder, _SUMS, out, (row, out_stride), (strip, 64))
                builder.store(builder.load(total), target, align=4)
            ahead = builder.add(ahead, builder.mul(builder.mul(pairs, _LONG(lines)), line_step))

    return types.void(height, weight_size, like_x, where), generate


@inner
def _rows(left, size, x, where):
    """Multiplies as many of the rows that are left as one tile takes, and counts them."""
    if left >= TALL:
        _tile(TALL, 2, x, where) if size == 2 else _tile(TALL, 4, x, where)
        return TALL
    if left >= 4:
        _tile(4, 2, x, where) if size == 2 else _tile(4, 4, x, where)
        return 4
    if left >= 2:
        _tile(2, 2, x, where) if size == 2 else _tile(2, 4, x, where)
        return 2
    _tile(1, 2, x, where) if size == 2 else _tile(1, 4, x, where)
    return 1


@inner
def multiply(thread, threads, x, weights, size, bias, out, outputs):
    """Into the first columns of `out`. `weights` and `bias` are addresses. `size` is in bytes."""
    rows, inputs = x.shape
    x_stride = x.strides[0]
    out_stride = out.strides[0]
    panel_bytes = inputs * COLUMNS * size
    block = max(8, INPUT_BYTES // x_stride // TALL) * TALL
    for first in range(0, rows, block):
        end = min(first + block, rows)
        passes = -((first - end) // TALL)
        streams = passes == 1 and (WIDE or end - first <= 2)
        for panel in thread_range(outputs // COLUMNS, thread, threads):
            start = weights + panel * panel_bytes
            column = panel * COLUMNS * 4
            row = first
            while row < end:
                source = types.int64(x.ctypes.data) + row * x_stride
                target = types.int64(out.ctypes.data) + row * out_stride + column
                # Each pass over this panel fetches its share of the next.
                fetched = panel_bytes * ((row - first) // TALL) // passes
                ahead = start + (2048 if streams else panel_bytes + fetched)
                pairs = inputs // 2
                step = -(-64 // passes)
                sums = bias + column
                where = source, x_stride, start, sums, target, out_stride, pairs, ahead, step
                row += _rows(end - row, size, x, where)
