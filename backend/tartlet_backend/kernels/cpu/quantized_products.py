"""Divides a product of quantized weights among the threads. See the folder `quantized`.

A *table* has a layout's sizes, the address of the function that rounds a block of inputs, and then
the height and the address of each tile, the tallest first.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tartlet_backend.kernels.cpu.simd import inner
from tartlet_backend.kernels.cpu.threads import thread_range

BLOCK, RECORD_BYTES, BLOCK_BYTES, COLUMNS, ROUNDING, TILES = range(6)
INPUT_BYTES = 192 << 10  # Records that stay in the second-level cache while the panels pass by.
AHEAD = 1024  # The bytes by which prefetching leads, when a panel is read only once.


@intrinsic
def _call(typing, address, arguments):
    """With a tuple of integers. Pointers travel in the same registers."""

    def generate(context, builder, signature, values):
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.void(types.int64, arguments), generate


@inner
def repack(thread, threads, function, source, target, sizes):
    """From rows of GGUF's blocks to panels."""
    panels, row_bytes, blocks, width, block_bytes = sizes
    for panel in thread_range(panels, thread, threads):
        for block in range(blocks):
            first = source + panel * width * row_bytes + block * (row_bytes // blocks)
            _call(function, (first, target + (panel * blocks + block) * block_bytes, row_bytes))


@inner
def round_inputs(thread, threads, table, x, count, records):
    """`count` floats. `x` and `records` are addresses, as all arrays below."""
    for block in thread_range(count // table[BLOCK], thread, threads):
        source = x + 4 * block * table[BLOCK]
        _call(table[ROUNDING], (source, records + block * table[RECORD_BYTES]))


@inner
def multiply(thread, threads, table, shape, records, weights, bias, out, out_stride):
    rows, inputs, outputs = shape
    blocks = inputs // table[BLOCK]
    row_bytes = blocks * table[RECORD_BYTES]
    panel_bytes = blocks * table[BLOCK_BYTES]
    tall = table[TILES]
    most = max(4, INPUT_BYTES // row_bytes // tall) * tall
    for first in range(0, rows, most):
        end = min(first + most, rows)
        passes = -((first - end) // tall)
        advance = -(-table[BLOCK_BYTES] // passes)
        for panel in thread_range(outputs // table[COLUMNS], thread, threads):
            start = weights + panel * panel_bytes
            column = 4 * panel * table[COLUMNS]
            row = first
            tile = TILES
            while row < end:
                while table[tile] > end - row:
                    tile += 2
                # Each pass over this panel fetches its share of the next.
                fetched = (row - first) // tall * blocks * advance
                ahead = start + (AHEAD if passes == 1 else panel_bytes + fetched)
                target = out + row * out_stride + column
                places = records + row * row_bytes, start, bias + column, target, ahead
                _call(table[tile + 1], (*places, blocks, out_stride, advance))
                row += table[tile]


@inner
def multiply_experts(thread, threads, table, starts, inputs, outputs, records, weights, bias, out):
    """As `experts.multiply`."""
    blocks = inputs // table[BLOCK]
    expert_bytes = outputs // table[COLUMNS] * blocks * table[BLOCK_BYTES]
    for expert in range(len(starts) - 1):
        first = starts[expert]
        multiply(
            (thread + expert) % threads,
            threads,
            table,
            (starts[expert + 1] - first, inputs, outputs),
            records + first * blocks * table[RECORD_BYTES],
            weights + expert * expert_bytes,
            bias + 4 * expert * outputs,
            out + 4 * first * outputs,
            4 * outputs,
        )
