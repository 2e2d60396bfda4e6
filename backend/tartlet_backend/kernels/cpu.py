"""The decoder's operations on a CPU: Numba kernels, and oneDNN where its products are faster."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.batch import Batch
from tartlet_backend.kernels import Linear, numba_kernels, numba_matmul, threads
from tartlet_backend.kernels.numba_kernels import LANES
from tartlet_backend.kernels.reference import packed_linear
from tartlet_backend.models.config import ModelConfig
from tartlet_backend.protocol.layout import PAGE_SIZE

THREADED_ROWS = 16  # With fewer, the small kernels are done before a second thread has started.
_NO_NORMS = np.empty((0, 0), np.float32)


class Plan(NamedTuple):
    tiles: NDArray[np.int64]
    offsets: NDArray[np.int64]
    window_starts: tuple[NDArray[np.int64], NDArray[np.int64]]  # Without and with the window.
    blocks: NDArray[np.int64]
    visible: NDArray[np.int64]


class NumbaKernels:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self._threads = torch.get_num_threads()

    @staticmethod
    def supports(config: ModelConfig, dtype: torch.dtype) -> bool:
        return threads.AVAILABLE and dtype != torch.float16 and config.head_dim % 8 == 0

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        (outputs, inputs), columns = weight.shape, numba_matmul.COLUMNS
        if not _own_products(self.dtype) or outputs % columns or inputs % 2:
            return packed_linear(weight, bias, self.dtype)
        panels = weight.to(self.dtype).view(-1, columns, inputs // 2, 2).transpose(1, 2)
        packed = _array(panels.contiguous().flatten(1))

        def product(x: Tensor) -> Tensor:
            out = torch.empty(len(x), outputs)
            numba_matmul.multiply(_array(x), packed, out.numpy(), self._threads)
            return out if bias is None else out.add_(bias)

        return product

    def by_token(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        heads, dim = self.config.kv_heads, self.config.head_dim
        keys, values = blocks.flatten(-4).unflatten(-1, (2, heads, -1)).unbind(-3)
        keys, values = keys.unflatten(-1, (dim, -1)), values.unflatten(-1, (-1, dim))
        return keys.movedim(-1, -3), values.movedim(-2, -3)

    def plan(self, batch: Batch) -> Plan:
        share = self.config.heads // self.config.kv_heads
        tiles = [
            (head, min(LANES, end * share - head), page)
            for (first, end), page in zip(
                pairwise(batch.row_starts), batch.page_starts, strict=False
            )
            for head in range(first * share, end * share, LANES)
        ]
        starts = np.array(batch.window_starts)
        windows = np.zeros_like(starts), starts
        blocks, visible = np.array(batch.blocks), np.array(batch.visible)
        return Plan(np.array(tiles), np.array(batch.offsets), windows, blocks, visible)

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        out = torch.empty_like(residual, dtype=self.dtype)
        target = _array(out)
        added = residual.numpy()[:0] if update is None else _array(update)
        eps, team = self.config.norm_eps, self._threads_for(target)
        numba_kernels.add_and_norm(residual.numpy(), added, weight.numpy(), target, eps, team)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        turn: tuple[Tensor, Tensor],
        slots: Tensor,
        kv: Tensor,
    ) -> Any:
        config, source = self.config, _array(qkv)
        queries = np.empty((len(source), config.heads, config.head_dim), np.float32)
        numba_kernels.rotate_and_store(
            source,
            _NO_NORMS if norms is None else norms.numpy(),
            turn[0].numpy(),
            turn[1].numpy(),
            slots.numpy(),
            queries,
            self._blocks(kv),
            config.norm_eps,
            self._threads_for(source),
        )
        return queries

    def attend(self, queries: Any, kv: Tensor, plan: Plan, windowed: bool) -> Tensor:
        rows, heads, dim = queries.shape
        out = torch.empty(rows, heads * dim, dtype=self.dtype)
        tiles, offsets, starts, blocks, visible = plan
        tables = tiles, offsets, starts[windowed], blocks, visible
        numba_kernels.attend(queries, self._blocks(kv), _array(out), *tables, self._threads)
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        source = _array(gate_up)
        out = torch.empty(len(source), self.config.intermediate, dtype=self.dtype)
        numba_kernels.gate(source, _array(out), self._threads_for(source))
        return out

    def _blocks(self, kv: Tensor) -> NDArray[Any]:
        return _array(kv).reshape(-1, 2, self.config.kv_heads, PAGE_SIZE * self.config.head_dim)

    def _threads_for(self, rows: NDArray[Any]) -> int:
        return self._threads if len(rows) >= THREADED_ROWS else 1


def _own_products(dtype: torch.dtype) -> bool:
    """With AMX, oneDNN is far ahead."""
    native = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return dtype == torch.bfloat16 and native


def _array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
