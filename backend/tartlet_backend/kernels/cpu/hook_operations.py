"""The operations of hooks on a CPU: NumPy for short vectors, and `vectors.py` for long ones."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.types import BOOL, FLOAT, INT, Type
from tartlet_backend.hooks.operations import LARGEST_HIDDEN, Fused, Operations
from tartlet_backend.kernels.cpu import cache, vectors
from tartlet_backend.kernels.hook_operations import TorchOperations

LONG = 1024  # For a shorter vector, starting the threads takes longer than NumPy does.
Array = NDArray[Any]
_NO_PROGRAM = np.zeros((1, 4), np.int64)


class NumbaOperations(Operations):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._torch = TorchOperations(torch.device("cpu"))
        with cache.checked(vectors.run):
            self.softmax(np.zeros((1, LONG), np.float32))

    def adopt(self, x: Tensor) -> Array:
        return x.numpy()

    def release(self, x: Array) -> Tensor:
        return torch.from_numpy(x if x.flags.writeable else x.copy())

    def fuse(self, graph: Graph) -> dict[int, Fused]:
        """Each tree of elementwise operations over one shape becomes one pass."""
        fusable = {number for number in range(len(graph.nodes)) if _is_fusable(graph, number)}
        users = Counter(number for node in graph.nodes for number in set(node.inputs))
        absorbed = {
            source
            for number in fusable
            for source in graph.nodes[number].inputs
            if source in fusable
            and users[source] == 1
            and graph.types[source].shape == graph.types[number].shape
        }
        return {root: self._fuse_tree(graph, root, absorbed) for root in fusable - absorbed}

    def product(self, left: Array, right: Array) -> Any:
        """NumPy's BLAS would start threads of its own."""
        if right.shape[-1] == 1 and left.size < 1 << 16:
            return np.einsum("...mk,...kn->...mn", left, right)
        return (self.release(left) @ self.release(right)).numpy()

    def top_k(self, x: Array, k: int) -> Any:
        return self._torch.top_k(self.release(x), k).numpy()

    def std(self, x: Array, correction: int) -> Any:
        if x.shape[-1] < LONG:
            return super().std(x, correction)
        return self._along(vectors.STD, x, reduces=True, program=_NO_PROGRAM + correction)

    def softmax(self, x: Array) -> Any:
        return super().softmax(x) if x.shape[-1] < LONG else self._along(vectors.SOFTMAX, x)

    def log_softmax(self, x: Array) -> Any:
        return super().log_softmax(x) if x.shape[-1] < LONG else self._along(vectors.LOG_SOFTMAX, x)

    def entropy(self, x: Array) -> Any:
        if x.shape[-1] < LONG:
            return super().entropy(x)
        return self._along(vectors.ENTROPY, x, reduces=True)

    def quantile(self, x: Array, q: Array, weights: Array | None = None) -> Any:
        if x.shape[-1] < LONG or x.dtype != np.float32:
            return super().quantile(x, q, weights)
        others = [q] if weights is None else [q, weights]
        return self._along(vectors.QUANTILE, x, *others, reduces=True)

    def hash(self, a: Array, b: Array) -> Any:
        if b.ndim != 2 or a.shape[1] != 1 or b.shape[1] < LONG:
            return super().hash(a, b)
        out = np.empty((max(len(a), len(b)), b.shape[1]), np.float32)
        self._run(vectors.HASH, [a, b, out], b.shape[1])
        return out

    def logprobs(self, logits: Array, normalisers: Array) -> Any:
        return self._along(vectors.LOGPROBS, logits, normalisers)

    def settle_logits(self, before: Array, after: Array) -> tuple[Any, Any]:
        sound = np.empty(len(before), np.bool_)
        return self._along(vectors.SETTLE, before, after, sound), sound

    def settle_vectors(self, before: Array, after: Array) -> tuple[Any, Any]:
        if np.abs(after).max() < LARGEST_HIDDEN:
            return after, np.ones(len(after), np.bool_)
        return super().settle_vectors(before, after)

    def _fuse_tree(self, graph: Graph, root: int, absorbed: set[int]) -> Fused:
        tree = [root]
        for number in tree:
            tree += [n for n in set(graph.nodes[number].inputs) if n in absorbed]
        tree.sort()
        sources = (source for number in tree for source in graph.nodes[number].inputs)
        leaves = tuple(dict.fromkeys(source for source in sources if source not in absorbed))
        registers = {number: register for register, number in enumerate((*leaves, *tree))}
        program = np.zeros((len(tree), 4), np.int64)
        for row, number in zip(program, tree, strict=True):
            name, inputs, _, _ = graph.nodes[number]
            row[: 1 + len(inputs)] = (
                vectors.INSTRUCTIONS.index(name),
                *(registers[n] for n in inputs),
            )
        function = partial(self._elementwise, program, graph.types[root])
        return Fused(function, leaves, set(tree) - {root})

    def _elementwise(self, program: Array, result: Type, *inputs: Array) -> Array:
        out = np.empty((max(map(len, inputs)), *result.shape), result.dtype)
        operands = [x.astype(np.float32) if x.dtype == np.int64 else x for x in inputs]
        self._run(vectors.ELEMENTWISE, [*operands, out], result.shape[-1], program)
        return out

    def _along(
        self,
        kind: int,
        x: Array,
        *others: Array,
        reduces: bool = False,
        program: Array = _NO_PROGRAM,
    ) -> Array:
        """Each of the others has the shape of `x`, or is a number for each row."""
        *leading, width = x.shape
        leading[0] = max(map(len, (x, *others)))
        out = np.empty((*leading, 1 if reduces else width), np.float32)
        operands = [x, *others, out]
        if x.ndim > 3:
            operands = [y.reshape(len(y), -1, y.shape[-1]) if y.ndim > 1 else y for y in operands]
        self._run(kind, operands, width, program)
        return out[..., 0] if reduces else out

    def _run(
        self, kind: int, operands: list[Array], width: int, program: Array = _NO_PROGRAM
    ) -> None:
        """Each has up to three axes, which broadcast. The last is the result."""
        table = []
        for number, x in enumerate(operands):
            is_number = x.ndim == 1 or x.shape[-1] == 1
            if not is_number and x.strides[-1] != x.itemsize:
                operands[number] = x = np.ascontiguousarray(x)
            row_stride = x.strides[0] if len(x) > 1 else 0
            vector_stride = x.strides[1] if x.ndim == 3 and x.shape[1] > 1 else 0
            table.append((x.ctypes.data, row_stride, vector_stride, is_number, x.itemsize == 1))
        out = operands[-1]
        count = out.shape[1] if out.ndim == 3 else 1
        threads = min(self._threads, len(out) * count)
        vectors.run(threads, kind, np.array(table, np.int64), program, len(out), count, width)


def _is_fusable(graph: Graph, number: int) -> bool:
    name, inputs, _, _ = graph.nodes[number]
    dtype, shape = graph.types[number]
    if name not in vectors.INSTRUCTIONS or len(shape) not in (1, 2) or shape[-1] < LONG:
        return False
    # Between two instructions a bool is 0 or 1, so no other number can be converted to one.
    narrows = name == "astype" and dtype == BOOL and graph.types[inputs[0]].dtype != BOOL
    return not narrows and dtype in (BOOL, FLOAT) and INT not in graph.operands[number]
