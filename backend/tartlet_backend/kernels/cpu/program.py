"""Runs a list of instructions in one call, on one team of threads, without Python in between.

An instruction is a row of numbers: its code, and then the addresses and sizes that it needs.
"""

import hashlib
from pathlib import Path

import numpy as np
from numba import carray, njit

from tartlet_backend.kernels.cpu import (
    attention,
    experts,
    products,
    quantized_products,
    recurrent,
    rowwise,
    sampler,
    variants,
    vectors,
)
from tartlet_backend.kernels.cpu.simd import WIDE, inner, pointer
from tartlet_backend.kernels.cpu.threads import barrier, on_threads
from tartlet_backend.plan import RUN_FIELDS
from tartlet_backend.plan.readouts import SAMPLER_FIELDS
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.arrays import RESULT_FIELDS

NORM, NORM_IN_PLACE, SCALE, PRODUCT, ROPE, ATTEND, ACTIVATE = range(7)
ROUTE, EXPERTS, COMBINE, LORA, STEER, MOVE_OUTPUT, PASSES, SAMPLE = range(7, 15)
QUANTIZED, QUANTIZED_EXPERTS, REPACK = range(15, 18)
SELECT, GATE, CONVOLVE, RECUR, GATED_NORM = range(18, 23)
FIELDS = 15
_ENDLESS = 1 << 32
_NOT_COMPILED_IN = {"fusion", "hook_operations", "recording", "cache", "panels", "processor"}
_NOT_COMPILED_IN |= {"instructions", "machine_code"}


@inner
def _view(address, rows, width, like):
    return carray(pointer(address, like), (rows if address else 0, width))


@inner
def _run_hybrid(thread, threads, code, given, rows, eps, floats, integers, like_x):
    """The instructions of hybrid models. Each reads a product, from its first column or another."""
    product = _view(given[0] + 4 * given[2], rows, given[1], floats)
    if code in (SELECT, GATE):
        x, columns, width = given[3:6]
        chosen = _view(columns, 1, width, integers)[0]
        if code == SELECT:
            rowwise.select_columns(thread, threads, product, chosen, _view(x, rows, width, floats))
        else:
            rowwise.gate(thread, threads, _view(x, rows, width, like_x), product, chosen)
    elif code == CONVOLVE:
        out, weights, bias, windows, stride, runs, taps, channels, gated = given[3:12]
        recurrent.convolve(
            thread,
            threads,
            product,
            _view(weights, taps, channels, floats),
            _view(bias, 1, channels, floats)[0],
            _view(windows, _ENDLESS, stride, floats),
            _view(runs, rows, RUN_FIELDS, integers),
            _view(0 if gated else out, rows, channels, floats),
            _view(out if gated else 0, rows, channels, like_x),
        )
    elif code == RECUR:
        mixed, out, by_head, matrices, stride, runs = given[3:9]
        heads, key_heads, key_dim, value_dim, delta = given[9:14]
        recurrent.recur(
            thread,
            threads,
            _view(mixed, rows, 2 * key_heads * key_dim + heads * value_dim, floats),
            product,
            _view(by_head, 3, heads, floats),
            _view(matrices, _ENDLESS, stride, floats),
            _view(runs, rows, RUN_FIELDS, integers),
            _view(out, rows, heads * value_dim, floats),
            (heads, key_heads, key_dim, value_dim, delta),
        )
    else:
        x, out, weight, width, group, gate_first = given[3:9]
        source = _view(x, rows, width, floats)
        target = _view(out, rows, width, like_x)
        weights = _view(weight, 1, width, floats)[0]
        recurrent.gated_norm(
            thread, threads, source, product, weights, target, group, gate_first, eps
        )


@inner
def _run(thread, threads, program, counters, rows, eps, spans, windows, like_x, like_kv):
    floats = spans[-1]
    for number in range(len(program)):
        code = program[number, 0]
        given = program[number, 1:]
        reals = given.view(np.float64)
        if code == NORM:
            residual, update, weight, out, width, stride = given[:6]
            rowwise.add_and_norm(
                thread,
                threads,
                _view(residual, rows, width, floats),
                _view(update, rows, stride, floats),
                _view(weight, 1, width, floats),
                _view(out, rows, width, like_x),
                eps,
            )
        elif code >= SELECT:
            _run_hybrid(thread, threads, code, given, rows, eps, floats, counters, like_x)
        elif code == NORM_IN_PLACE:
            x, weight, stride, first, width = given[:5]
            target = _view(x + 4 * first, rows, stride, floats)
            rowwise.norm_in_place(thread, threads, target, _view(weight, 1, width, floats)[0], eps)
        elif code == SCALE:
            x, stride, width = given[:3]
            rowwise.scale(thread, threads, _view(x, rows, stride, floats), width, reals[3])
        elif code == PRODUCT:
            x, out, panels, size, bias, inputs, outputs, stride, first = given[:9]
            source = _view(x, rows, inputs, like_x)
            target = _view(out + 4 * first, rows, stride, floats)
            products.multiply(thread, threads, source, panels, size, bias, target, outputs)
        elif code == QUANTIZED:
            x, out, panels, layout, bias, inputs, outputs, stride, first, records = given[:10]
            table = _view(layout, 1, _ENDLESS, counters)[0]
            quantized_products.round_inputs(thread, threads, table, x, rows * inputs, records)
            barrier()
            sizes = rows, inputs, outputs
            quantized_products.multiply(
                thread, threads, table, sizes, records, panels, bias, out + 4 * first, 4 * stride
            )
        elif code == QUANTIZED_EXPERTS:
            x, out, panels, layout, bias, inputs, outputs, starts, count, records = given[:10]
            table = _view(layout, 1, _ENDLESS, counters)[0]
            firsts = _view(starts, 1, count + 1, counters)[0]
            numbers = firsts[count] * inputs
            quantized_products.round_inputs(thread, threads, table, x, numbers, records)
            barrier()
            quantized_products.multiply_experts(
                thread, threads, table, firsts, inputs, outputs, records, panels, bias, out
            )
        elif code == REPACK:
            panels, source, function, row_bytes, blocks, width, block_bytes = given[:7]
            sizes = rows, row_bytes, blocks, width, block_bytes
            quantized_products.repack(thread, threads, function, source, panels, sizes)
        elif code == ROPE:
            qkv, norms, cos, sin, slots, queries, kv = given[:7]
            stride, normed, rotating, projections, heads, kv_heads, dim = given[7:14]
            rowwise.apply_rope_and_store(
                thread,
                threads,
                _view(qkv, rows, stride, floats),
                _view(norms, normed, dim, floats),
                _view(cos, rows, rotating, floats),
                _view(sin, rows, rotating, floats),
                _view(slots, rows, 1, counters),
                _view(queries, rows, heads * dim, floats),
                _view(kv, _ENDLESS, PAGE_SIZE * dim, like_kv),
                (heads, kv_heads, dim, projections),
                eps,
            )
        elif code == ATTEND:
            queries, kv, out, sinks, windowed, heads, kv_heads, dim = given[:8]
            shape = heads, kv_heads, dim
            source = _view(queries, rows, heads * dim, floats)
            cache = _view(kv, 1, _ENDLESS, like_kv)[0]
            scaling = np.float32(reals[8]), np.float32(reals[9])
            oldest = windows[windowed]
            attention.attend(source, cache, shape, scaling, spans, oldest, counters[number:])
            barrier()
            target = _view(out, rows, heads * dim, like_x)
            attention.merge(thread, threads, shape, spans, _view(sinks, 1, heads, floats), target)
        elif code == ACTIVATE:
            gate_up, out, stride, width, repeats = given[:5]
            source = _view(gate_up, rows * repeats, stride, floats)
            target = _view(out, rows * repeats, width, like_x)
            rowwise.activate_and_mul(thread, threads, source, target, reals[5:9])
        elif code == ROUTE:
            x, out, logits, stride, scales, normalised, places, weights, starts = given[:9]
            count, chosen, width = given[9:12]
            pairs = _view(places, rows, chosen, counters)
            experts.choose(
                thread,
                threads,
                _view(logits, rows, stride, floats),
                _view(scales, 1, count, floats)[0],
                normalised,
                pairs,
                _view(weights, rows, chosen, floats),
            )
            barrier()
            if thread == 0:
                all_pairs = _view(places, 1, rows * chosen, counters)[0]
                experts.sort(all_pairs, _view(starts, 1, count + 1, counters)[0])
            barrier()
            target = _view(out, rows * chosen, width, like_x)
            experts.spread(thread, threads, _view(x, rows, width, like_x), pairs, target)
        elif code == EXPERTS:
            x, out, panels, size, bias, inputs, outputs, starts, count = given[:9]
            firsts = _view(starts, 1, count + 1, counters)[0]
            source = _view(x, firsts[count], inputs, like_x)
            target = _view(out, firsts[count], outputs, floats)
            experts.multiply(thread, threads, source, firsts, panels, size, bias, target)
        elif code == COMBINE:
            x, places, weights, out, stride, chosen, width = given[:7]
            experts.combine(
                thread,
                threads,
                _view(x, rows * chosen, stride, floats),
                _view(places, rows, chosen, counters),
                _view(weights, rows, chosen, floats),
                _view(out, rows, width, floats),
            )
        elif code == LORA:
            out, x, slots, down, up, ranks, columns, shrunk = given[:8]
            stride, inputs, parts, rank = given[8:12]
            row_slots = _view(slots, 1, rows, counters)[0]
            slot_ranks = _view(ranks, _ENDLESS, parts, counters)
            starts = _view(columns, 1, parts + 1, counters)[0]
            low = _view(shrunk, rows, parts * rank, floats)
            downs = _view(down, _ENDLESS, inputs, floats)
            source = _view(x, rows, inputs, like_x)
            variants.shrink(thread, threads, source, row_slots, slot_ranks, downs, low)
            barrier()
            ups = _view(up, _ENDLESS, starts[parts], floats)
            target = _view(out, rows, stride, floats)
            variants.expand(thread, threads, low, row_slots, slot_ranks, ups, starts, target)
        elif code == STEER:
            residual, slots, steering, width = given[:4]
            variants.steer(
                thread,
                threads,
                _view(residual, rows, width, floats),
                _view(slots, 1, rows, counters)[0],
                _view(steering, _ENDLESS, width, floats),
            )
        elif code == MOVE_OUTPUT:
            residual, update, own, count, width, stride, writes = given[:7]
            rowwise.move_output(
                thread,
                threads,
                _view(residual, count, width, floats),
                _view(update, count, stride, floats),
                _view(own, count, width, floats),
                writes,
            )
        elif code == PASSES:
            values, passes, operands, instructions, value_count, pass_count = given[:6]
            vectors.run_passes(
                thread,
                threads,
                _view(values, value_count, vectors.VALUE_FIELDS, counters),
                _view(passes, pass_count, vectors.PASS_FIELDS, counters),
                _view(operands, 1, _ENDLESS, counters)[0],
                _view(instructions, _ENDLESS, 4, counters),
                (given[6], given[7], given[8], given[9]),
                given[10],
                given[11],
            )
        else:
            logits, samplers, tokens, results, stride, width, vocab_size = given[:7]
            scratch = np.empty((2, vocab_size), np.float32)
            settings = _view(samplers, rows, SAMPLER_FIELDS, np.empty(0))
            numbers = _view(samplers, rows, SAMPLER_FIELDS, counters)
            for row in range(thread, rows, threads):
                _view(tokens, rows, 1, counters)[row, 0] = sampler.sample(
                    _view(logits + 4 * stride * row, 1, width, floats)[0],
                    vocab_size,
                    settings[row],
                    numbers[row],
                    scratch,
                    _view(results, rows, RESULT_FIELDS, floats)[row],
                )
        barrier()


def _compile():
    paths = sorted(Path(__file__).parent.glob("*.py"))
    sources = [path.read_bytes() for path in paths if path.stem not in _NOT_COMPILED_IN]
    # Numba renews its cache when this file or a closure changes, but not for an imported module.
    version = (
        hashlib.sha256(b"".join(sources)).hexdigest(),
        PAGE_SIZE,
        WIDE,
        sampler.GROUP,
        vectors.CONSTANTS,
        recurrent.NORM_EPS,
    )

    @njit(cache=True, nogil=True)
    def run(threads, instructions, rows, eps, spans, windows, like_x, like_kv):
        """`like_x` and `like_kv` are arrays of the types of products' inputs and of the cache."""
        counters = np.zeros(len(instructions) + len(version), np.int64)
        arguments = instructions, counters, rows, eps, spans, windows, like_x, like_kv
        on_threads(_run, threads, arguments)

    return run


run = _compile()
