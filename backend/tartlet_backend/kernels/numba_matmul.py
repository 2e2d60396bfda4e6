"""Matrix products in bfloat16 with AVX-512's dot-product instruction.

At a few rows, oneDNN waits for memory and then computes. This fetches the next weights meanwhile.
Weights lie in panels of COLUMNS outputs, as [inputs / 2, COLUMNS, 2], and are read front to back.
"""

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from tartlet_backend.kernels.threads import on_threads

COLUMNS = 32
ROW_BLOCK = 128  # Rows of the input that stay in the second-level cache while the panels pass by.
_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SUMS, _PAIRS = ir.VectorType(ir.FloatType(), 16), ir.VectorType(_INT, 16)


class _BFloat(ir.Type):
    def _to_string(self):
        return "bfloat"

    def __eq__(self, other):
        return isinstance(other, _BFloat)

    def __hash__(self):
        return hash(_BFloat)


@intrinsic(prefer_literal=True)
def _tile(typing, height, x, weights, out, pairs, out_stride, ahead, ahead_step):
    """`height` rows times one panel, with all sums in registers. Addresses are integers."""
    rows = range(height.literal_value)

    def generate(context, builder, signature, arguments):
        _, x, weights, out, pairs, out_stride, ahead, ahead_step = arguments
        halves, byte = ir.VectorType(_BFloat(), 32), ir.IntType(8)

        def function(name, result, *parameters):
            kind = ir.FunctionType(result, parameters)
            return cgutils.get_or_insert_function(builder.module, kind, name)

        def at(kind, address, *terms):
            for count, size in terms:
                address = builder.add(address, builder.mul(count, size))
            return builder.inttoptr(address, kind.as_pointer())

        dot = function("llvm.x86.avx512bf16.dpbf16ps.512", _SUMS, _SUMS, halves, halves)
        prefetch = function("llvm.prefetch.p0", ir.VoidType(), byte.as_pointer(), _INT, _INT, _INT)
        zero, nothing = ir.Constant(_SUMS, None), ir.Constant(_PAIRS, None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in rows]
        with cgutils.for_range(builder, pairs) as loop:
            columns = []
            for half in range(2):
                place = (loop.index, _LONG(128)), (_LONG(half), _LONG(64))
                loaded = builder.load(at(_PAIRS, weights, *place), align=4)
                columns.append(builder.bitcast(loaded, halves))
                line = at(byte, ahead, (loop.index, ahead_step), (_LONG(half), _LONG(64)))
                builder.call(prefetch, [line, _INT(0), _INT(2), _INT(1)])
            for row in rows:
                pair = builder.load(at(_INT, x, (loop.index, _LONG(4)), (pairs, _LONG(4 * row))))
                spread = builder.shuffle_vector(
                    builder.insert_element(nothing, pair, _INT(0)), nothing, nothing
                )
                for total, column in zip(sums[row], columns, strict=True):
                    operands = [builder.load(total), column, builder.bitcast(spread, halves)]
                    builder.store(builder.call(dot, operands), total)
        for row in rows:
            for half, total in enumerate(sums[row]):
                target = at(_SUMS, out, (out_stride, _LONG(row)), (_LONG(half), _LONG(64)))
                builder.store(builder.load(total), target, align=4)

    return types.void(height, *[types.int64] * 7), generate


@njit(error_model="numpy")
def _panels(thread, threads, x, weights, out):
    (rows, inputs), panels = x.shape, len(weights)
    pairs, panel_bytes, out_stride = inputs // 2, inputs * COLUMNS * 2, out.strides[0]
    for first in range(0, rows, ROW_BLOCK):
        end = min(first + ROW_BLOCK, rows)
        passes = -((first - end) // 8)
        for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
            start, row = types.int64(weights.ctypes.data) + panel * panel_bytes, first
            while row < end:
                source = types.int64(x.ctypes.data) + row * inputs * 2
                target = types.int64(out.ctypes.data) + row * out_stride + panel * COLUMNS * 4
                # Each pass over this panel fetches its share of the next.
                share = panel_bytes * ((row - first) // 8) // passes
                ahead, step = start + (panel_bytes + share if passes > 1 else 2048), 128 // passes
                if end - row >= 8:
                    _tile(8, source, start, target, pairs, out_stride, ahead, step)
                    row += 8
                elif end - row >= 4:
                    _tile(4, source, start, target, pairs, out_stride, ahead, step)
                    row += 4
                elif end - row >= 2:
                    _tile(2, source, start, target, pairs, out_stride, ahead, step)
                    row += 2
                else:
                    _tile(1, source, start, target, pairs, out_stride, ahead, step)
                    row += 1


@njit(cache=True, nogil=True)
def multiply(x, weights, out, threads):
    """`x` is bfloat16 as int16, and `out` is float32."""
    on_threads(_panels, threads, (x, weights, out))
