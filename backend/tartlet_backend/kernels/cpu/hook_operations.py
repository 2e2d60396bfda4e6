"""The operations of hooks on a CPU: fused passes over long vectors, and NumPy for the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache as once
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.graph.graph import LONG
from tartlet_backend.hooks.lowering import Lowered
from tartlet_backend.hooks.operations import Fused, Operations
from tartlet_backend.kernels.cpu import cache, fusion, program, vectors
from tartlet_backend.kernels.hook_operations import TorchOperations

Array = NDArray[Any]


class Deferred(NamedTuple):
    instructions: list[tuple[int, ...]]
    arrays: list[object]  # They must live until those have run.


class NumbaOperations(Operations):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._deferred: Deferred | None = None
        self._torch = TorchOperations(torch.device("cpu"))
        with cache.checked(vectors.run):
            self._hash(np.zeros((1, 1), np.int64), self.arange(1))

    def adopt(self, x: Tensor | Array) -> Array:
        return x if isinstance(x, np.ndarray) else x.numpy()

    def release(self, x: Array) -> Tensor:
        return torch.from_numpy(x if x.flags.writeable else x.copy())

    def fuse(self, graph: Lowered, numbers: list[int]) -> list[int | Fused]:
        _keep_freed_memory()
        return fusion.fuse(graph, numbers, self._launch)

    @contextmanager
    def deferring(self) -> Iterator[Deferred]:
        """Within it, fused work becomes instructions of `program`, and arrays stay empty.

        Python between two layers finds its caches cold, and takes several times as long.
        """
        self._deferred = Deferred([], [])
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def read_output(self, residual: Array, update: Array | None, rows: Any) -> Any:
        if not self._deferred:
            return super().read_output(residual, update, rows)
        return self._defer_move(residual[rows], update, rows, np.empty_like(residual[rows]), False)

    def write_output(self, residual: Array, update: Array | None, rows: Any, new: Array) -> None:
        if not self._deferred:
            return super().write_output(residual, update, rows, new)
        self._defer_move(residual[rows], update, rows, new, True)

    def _defer_move(
        self, residual: Array, update: Array | None, rows: slice, own: Array, writes: bool
    ) -> Array:
        assert self._deferred and update is not None
        assert own.shape == residual.shape and own.flags.c_contiguous
        addresses = (x.ctypes.data for x in (residual, update[rows], own))
        sizes = *own.shape, update.strides[0] // update.itemsize
        self._deferred.instructions.append((program.MOVE_OUTPUT, *addresses, *sizes, writes))
        self._deferred.arrays.append(own)
        return own

    def _launch(self, threads: int, arguments: tuple[Any, ...], arrays: object) -> None:
        if not self._deferred:
            vectors.run(min(threads, self._threads), *arguments)
            return
        shared, passes, operands, instructions, sizes, rows, count = arguments
        values = shared.copy()  # Another group may run the same segment.
        addresses = (x.ctypes.data for x in (values, passes, operands, instructions))
        counts = len(values), len(passes), *sizes, rows, count
        self._deferred.instructions.append((program.PASSES, *addresses, *counts))
        self._deferred.arrays.append((values, arrays))

    def product(self, left: Array, right: Array) -> Any:
        """NumPy's BLAS would start threads of its own."""
        return (self.release(left) @ self.release(right)).numpy()

    def top_k(self, x: Array, k: int) -> Any:
        return self._torch.top_k(self.release(x), k).numpy()

    def scatter(self, indices: Array, values: Array, size: int, adds: bool) -> Any:
        return self._torch.scatter(self.release(indices), self.release(values), size, adds).numpy()

    def hash(self, a: Array, b: Array) -> Any:
        if b.ndim != 2 or a.shape[1] != 1 or b.shape[1] < LONG:
            return super().hash(a, b)
        return self._hash(a, np.ascontiguousarray(b))

    def _hash(self, a: Array, b: Array) -> Array:
        """A number and a vector for each row. Segments hold no integers, so it is one by itself."""
        rows = max(len(a), len(b))
        out = np.empty((rows, b.shape[1]), np.float32)
        values = np.zeros((3, vectors.VALUE_FIELDS), np.int64)
        for row, x in zip(values, (a, b, out), strict=True):
            row[:2] = x.ctypes.data, x.strides[0] if len(x) > 1 else 0
        passes = np.array([[vectors.HASH, b.shape[1], 0, 0, 3, 0, 0]])
        tables = values, passes, np.arange(3), np.zeros((0, 4), np.int64)
        vectors.run(min(self._threads, rows), *tables, (3, 0, 1, 0), rows, 1)
        return out


@once
def _keep_freed_memory() -> None:
    """Else a step's arrays go back to the system, and their page faults cost more than the work.

    glibc keeps twice the size of the largest block below 32 MiB that it has ever unmapped.
    """
    np.empty(31 << 20, np.uint8)
