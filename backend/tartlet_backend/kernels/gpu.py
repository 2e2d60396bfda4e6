"""The decoder's operations as Triton kernels."""

from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from tartlet_backend.batch import Batch
from tartlet_backend.kernels import Linear, triton_kernels, upload
from tartlet_backend.models.config import ModelConfig
from tartlet_backend.protocol.layout import PAGE_SIZE


class Plan(NamedTuple):
    """A tile is a few rows of one chunk: its first row, their count, and the chunk's first page."""

    tile_lanes: int  # Query heads in a tile: its rows, times the heads that share a KV head.
    tiles: Tensor
    offsets: Tensor
    window_starts: Tensor
    blocks: Tensor
    visible: Tensor


class TritonKernels:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self._share = config.heads // config.kv_heads
        self._block_d = max(16, triton.next_power_of_2(config.head_dim))

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return lambda x: functional.linear(x, weight, bias)

    def by_token(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks[..., 0, :, :], blocks[..., 1, :, :]

    def plan(self, batch: Batch) -> Plan:
        lanes, lists = self.layout(batch)
        packed = upload(list(chain.from_iterable(lists)), np.int32, self.device)
        return Plan(lanes, *packed.split([len(values) for values in lists]))

    def layout(self, batch: Batch) -> tuple[int, list[list[int]]]:
        """The fields of a plan, still on the host."""
        decoding = len(batch.tokens) == len(batch.row_starts) - 1
        lanes = max(16 if decoding else 64, triton.next_power_of_2(self._share))
        height, tiles = lanes // self._share, []
        for (first, end), page in zip(pairwise(batch.row_starts), batch.page_starts, strict=False):
            for row in range(first, end, height):
                tiles += [row, min(height, end - row), page]
        return lanes, [tiles, batch.offsets, batch.window_starts, batch.blocks, batch.visible]

    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual, dtype=self.dtype)
        triton_kernels.add_and_norm[(rows,)](
            residual,
            out if update is None else update,
            weight,
            out,
            self.config.norm_eps,
            WIDTH=width,
            ADD=update is not None,
            BLOCK=triton.next_power_of_2(width),
            num_warps=8,
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        turn: tuple[Tensor, Tensor],
        slots: Tensor,
        kv: Tensor,
    ) -> Tensor:
        config, block_h = self.config, 8
        queries = qkv.new_empty(len(qkv), config.heads, config.head_dim)
        grid = len(qkv), triton.cdiv(config.heads + 2 * config.kv_heads, block_h)
        triton_kernels.rotate_and_store[grid](
            qkv,
            turn[0] if norms is None else norms,
            *turn,
            slots,
            queries,
            kv,
            config.norm_eps,
            HEADS=config.heads,
            KV_HEADS=config.kv_heads,
            DIM=config.head_dim,
            NORM=norms is not None,
            BLOCK_H=block_h,
            BLOCK_D=self._block_d,
        )
        return queries

    def attend(self, queries: Tensor, kv: Tensor, plan: Plan, windowed: bool) -> Tensor:
        config, out = self.config, torch.empty_like(queries)
        triton_kernels.attend[len(plan.tiles) // 3, config.kv_heads](
            queries,
            kv,
            out,
            *plan[1:],
            config.head_dim**-0.5,
            KV_HEADS=config.kv_heads,
            SHARE=self._share,
            DIM=config.head_dim,
            PAGE=PAGE_SIZE,
            WINDOWED=windowed,
            BLOCK_M=plan.tile_lanes,
            BLOCK_N=128 // self.dtype.itemsize,
            BLOCK_D=self._block_d,
            num_stages=2,
        )
        return out.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, width, block = len(gate_up), self.config.intermediate, 1024
        out = gate_up.new_empty(rows, width)
        triton_kernels.gate[rows, triton.cdiv(width, block)](gate_up, out, WIDTH=width, BLOCK=block)
        return out
