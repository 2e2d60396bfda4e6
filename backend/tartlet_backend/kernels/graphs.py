"""CUDA graphs for steps of one token per sequence, where launching kernels is most of the time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.batch import Batch
from tartlet_backend.kernels import Rows, upload
from tartlet_backend.kernels.gpu import Plan, TritonKernels
from tartlet_backend.kv.page import SCRAP_SLOT

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
MAX_PAGES = 1 << 19  # In the page tables of one batch. A larger batch runs without a graph.

Forward = Callable[[], Tensor]


class CudaCapture:
    """Turns a function into the replay of its kernels. All graphs share their memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        forward()  # Compiling a kernel is not allowed during a capture.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Graphs:
    """A graph reads its inputs from fixed addresses, so a batch is padded and copied there."""

    def __init__(
        self,
        kernels: TritonKernels,
        forward: Callable[[Rows, Plan], Tensor],
        capture: Callable[[Forward], Forward],
        sizes: tuple[int, ...] = SIZES,
    ) -> None:
        self._kernels, self._sizes = kernels, sizes
        largest, device = sizes[-1], kernels.device
        self._rows = torch.zeros(3, largest, dtype=torch.int64, device=device)
        self._rows[2] = SCRAP_SLOT
        lengths = [3 * largest, largest, largest, MAX_PAGES, MAX_PAGES]
        self._plan = [torch.zeros(n, dtype=torch.int32, device=device) for n in lengths]
        self._replays: dict[int, Forward] = {}
        for size in reversed(sizes):  # Largest first: the others then fit in its memory.
            lanes = self._write_plan(Batch(), size)
            rows = Rows(*self._rows[:, :size])
            plan = Plan(lanes, self._plan[0][: 3 * size], *self._plan[1:])
            self._replays[size] = capture(lambda rows=rows, plan=plan: forward(rows, plan))  # type: ignore[misc]

    def fits(self, batch: Batch) -> bool:
        rows = len(batch.tokens)
        decoding = rows == len(batch.row_starts) - 1
        return decoding and rows <= self._sizes[-1] and len(batch.blocks) < MAX_PAGES

    def run(self, batch: Batch, rows: Tensor) -> Tensor:
        """`rows` is [3, rows]. The result is overwritten by the next run."""
        count = len(batch.tokens)
        size = next(size for size in self._sizes if size >= count)
        self._rows[:, :count] = rows
        self._rows[2, count:size] = SCRAP_SLOT
        self._write_plan(batch, size)
        return self._replays[size]()[:count]

    def _write_plan(self, batch: Batch, size: int) -> int:
        """Padding rows attend to one page in which nothing is visible."""
        zeros = [0] * (size - len(batch.tokens))
        padded = replace(
            batch,
            tokens=batch.tokens + zeros,
            offsets=batch.offsets + zeros,
            window_starts=batch.window_starts + zeros,
            row_starts=list(range(size + 1)),
            page_starts=batch.page_starts + [len(batch.blocks)] * len(zeros),
            blocks=[*batch.blocks, 0],
            visible=[*batch.visible, 0],
        )
        lanes, lists = self._kernels.layout(padded)
        for buffer, values in zip(self._plan, lists, strict=True):
            buffer[: len(values)] = upload(values, np.int32, self._kernels.device)
        return lanes
