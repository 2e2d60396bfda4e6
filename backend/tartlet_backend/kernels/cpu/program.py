"""Runs a list of instructions in one call, on one team of threads, without Python in between.

An instruction is a row of numbers: its code, and then the addresses and sizes that it needs.
"""

import hashlib
from pathlib import Path

import numpy as np
from numba import carray, njit

from tartlet_backend.kernels.cpu import attention, products, rowwise, sampler, variants
from tartlet_backend.kernels.cpu.simd import WIDE, inner, pointer
from tartlet_backend.kernels.cpu.threads import barrier, on_threads
from tartlet_backend.plan.readouts import SAMPLER_FIELDS
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.arrays import RESULT_FIELDS

NORM, PRODUCT, ROPE, ATTEND, SILU, LORA, STEER, SAMPLE = range(8)
FIELDS = 13
_ENDLESS = 1 << 32
_NOT_COMPILED_IN = ("vectors", "fusion", "hook_operations", "recording", "cache")


@inner
def _view(address, rows, width, like):
    return carray(pointer(address, like), (rows if address else 0, width))


@inner
def _run(thread, threads, program, counters, rows, shape, eps, spans, windows, like_x, like_kv):
    heads, kv_heads, dim = shape
    floats = spans[-1]
    for number in range(len(program)):
        code = program[number, 0]
        given = program[number, 1:]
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
        elif code == PRODUCT:
            x, panels, bias, out, inputs, outputs, size = given[:7]
            source = _view(x, rows, inputs, like_x)
            target = _view(out, rows, outputs, floats)
            products.multiply(thread, threads, source, panels, size, bias, target)
        elif code == ROPE:
            qkv, norms, cos, sin, slots, queries, kv, stride = given[:8]
            rowwise.apply_rope_and_store(
                thread,
                threads,
                _view(qkv, rows, stride, floats),
                _view(norms, heads + kv_heads, dim, floats),
                _view(cos, rows, dim, floats),
                _view(sin, rows, dim, floats),
                _view(slots, rows, 1, counters),
                _view(queries, rows, heads * dim, floats),
                _view(kv, _ENDLESS, PAGE_SIZE * dim, like_kv),
                shape,
                eps,
            )
        elif code == ATTEND:
            queries, kv, out, windowed = given[:4]
            source = _view(queries, rows, heads * dim, floats)
            cache = _view(kv, 1, _ENDLESS, like_kv)[0]
            attention.attend(source, cache, shape, spans, windows[windowed], counters[number:])
            barrier()
            attention.merge(thread, threads, shape, spans, _view(out, rows, heads * dim, like_x))
        elif code == SILU:
            gate_up, out, stride, width = given[:4]
            source = _view(gate_up, rows, stride, floats)
            rowwise.silu_and_mul(thread, threads, source, _view(out, rows, width, like_x))
        elif code == LORA:
            out, x, slots, down, up, ranks, columns, shrunk, stride, inputs, parts, rank = given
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
            residual, slots, vectors, width = given[:4]
            variants.steer(
                thread,
                threads,
                _view(residual, rows, width, floats),
                _view(slots, 1, rows, counters)[0],
                _view(vectors, _ENDLESS, width, floats),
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
    version = hashlib.sha256(b"".join(sources)).hexdigest(), PAGE_SIZE, WIDE, sampler.GROUP

    @njit(cache=True, nogil=True)
    def run(threads, instructions, rows, shape, eps, spans, windows, like_x, like_kv):
        """`like_x` and `like_kv` are arrays of the types of products' inputs and of the cache."""
        counters = np.zeros(len(instructions) + len(version), np.int64)
        arguments = instructions, counters, rows, shape, eps, spans, windows, like_x, like_kv
        on_threads(_run, threads, arguments)

    return run


run = _compile()
