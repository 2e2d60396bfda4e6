"""The operations of hooks on a GPU: torch's, but for the commonest passes over the vocabulary.

Nothing is compiled for a user's graph. So these are the passes that the backend adds to every
logits hook, and two reductions that torch is slow at for few, long rows.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tartlet_backend.graph.graph import LONG
from tartlet_backend.graph.types import FLOAT, Type
from tartlet_backend.hooks.lowering import LOWEST_LOGPROB, Lowered
from tartlet_backend.hooks.operations import Fused
from tartlet_backend.kernels.hook_operations import TorchOperations

BLOCK = 16384  # A row has one program, which must have many loads under way.
_LOWEST_LOGPROB = tl.constexpr(LOWEST_LOGPROB)


class TritonOperations(TorchOperations):
    def fuse(self, graph: Lowered, numbers: list[int]) -> list[int | Fused]:
        if graph.vocab < LONG:
            return list(numbers)
        work: dict[int, int | Fused] = {number: number for number in numbers}
        for number in numbers:
            name, inputs, sizes, _ = graph.nodes[number]
            if name in ("max", "std") and graph.types[inputs[0]] == Type(FLOAT, (graph.vocab,)):
                reduce = self._max if name == "max" else partial(self._std, *sizes)
                work[number] = Fused(reduce, inputs, (number,))
        functions: dict[str, Any] = {"logprobs": self._logprobs, "settle": self._settle}
        for name, inputs, outputs, nodes in graph.phrases:
            if nodes[-1] in work:
                for number in nodes[:-1]:
                    work.pop(number, None)  # A constant is no work.
                work[nodes[-1]] = Fused(functions[name], inputs, outputs)
        return list(work.values())

    def _max(self, x: Tensor) -> list[Tensor]:
        out = x.new_empty(len(x))
        self._launch(_row_max, x, out)
        return [out]

    def _std(self, correction: int, x: Tensor) -> list[Tensor]:
        out = x.new_empty(len(x))
        self._launch(_row_std, x, out, count=float(max(0, x.shape[1] - correction)))
        return [out]

    def _logprobs(self, logits: Tensor, normalisers: Tensor) -> list[Tensor]:
        out = logits.new_empty(logits.shape)
        self._launch(_row_logprobs, logits, normalisers, out)
        return [out]

    def _settle(self, new: Tensor, old: Tensor) -> list[Tensor]:
        new, old = self._alike(self.convert(new, FLOAT), old)
        out = old.new_empty(old.shape)
        is_sound = old.new_empty(len(old), dtype=torch.bool)
        self._launch(_row_settle, new, old, out, is_sound)
        return [out, is_sound]

    def _launch(self, kernel: Any, *arrays: Tensor, **more: float) -> None:
        """Views are copied, since Triton would compile a variant for one that is not aligned."""
        rows, width = arrays[0].shape
        plain = (x if x.is_contiguous() and not x.data_ptr() % 16 else self.copy(x) for x in arrays)
        kernel[(rows,)](*plain, **more, WIDTH=width, BLOCK=BLOCK, num_warps=32)


# Each kernel has one program for each row.


@triton.jit
def _row_max(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        own = tl.load(x + row * WIDTH + at, at < WIDTH, -float("inf"))
        peaks = tl.maximum(peaks, own, tl.PropagateNan.ALL)
    has_nan = tl.sum((peaks != peaks).to(tl.int32)) > 0
    tl.store(out + row, tl.where(has_nan, float("nan"), tl.max(peaks)))


@triton.jit
def _row_std(x, out, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + row * WIDTH + at, at < WIDTH, 0.0)
    mean = tl.sum(sums) / WIDTH
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        apart = tl.where(at < WIDTH, tl.load(x + row * WIDTH + at, at < WIDTH) - mean, 0.0)
        squares += apart * apart
    tl.store(out + row, tl.sqrt_rn(tl.sum(squares) / count))


@triton.jit
def _row_logprobs(logits, normalisers, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    normaliser = tl.load(normalisers + row)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        shifted = tl.load(logits + row * WIDTH + at, at < WIDTH) - normaliser
        logprobs = tl.maximum(shifted, _LOWEST_LOGPROB, tl.PropagateNan.ALL)
        tl.store(out + row * WIDTH + at, logprobs, at < WIDTH)


@triton.jit
def _row_settle(new, old, out, is_sound, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    faults = tl.zeros([BLOCK], tl.int32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        before = tl.load(old + row * WIDTH + at, at < WIDTH, -float("inf"))
        after = tl.load(new + row * WIDTH + at, at < WIDTH)
        logits = tl.where(before == -float("inf"), before, after)
        tl.store(out + row * WIDTH + at, logits, at < WIDTH)
        faults += tl.where(logits < float("inf"), 0, 1)
    tl.store(is_sound + row, tl.sum(faults) == 0)
