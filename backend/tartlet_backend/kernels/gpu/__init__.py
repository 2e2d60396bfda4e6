"""The layers' operations as Triton kernels."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tartlet_backend.checkpoint.config import (
    AttentionConfig,
    ExpertsConfig,
    ModelConfig,
    Recurrence,
)
from tartlet_backend.checkpoint.quantized import Quantized
from tartlet_backend.kernels.arrays import upload
from tartlet_backend.kernels.experts import Mixture, Stack, on_device
from tartlet_backend.kernels.gpu import attention, recurrent, rowwise, sampler, variants
from tartlet_backend.kernels.gpu.experts import TALL_FROM, TritonMixture
from tartlet_backend.kernels.gpu.hook_operations import TritonOperations
from tartlet_backend.kernels.gpu.quantized import MOST_IN_TILES, SHORT, SINGLE, TritonLinear
from tartlet_backend.kernels.linear import Linear
from tartlet_backend.kernels.reference import Kernels, LoraSlots
from tartlet_backend.plan import OFFSET, WINDOW_START, Numbers, StepPlan
from tartlet_backend.plan.readouts import Samplers
from tartlet_backend.protocol.layout import PAGE_SIZE

MAX_SPLITS = 32
# The keys in one round of attention's loop, and its warps. Each takes less shared memory or fewer
# registers than the one before. How much they take depends on the GPU and on Triton's version.
TILINGS = ((64, 4), (64, 8), (32, 8), (16, 8))
MAX_SPILLS = 8  # Words for each thread. So few are not worth a smaller tiling.
# Triton 3.9 warns unless this is set, and later ones would stop fusing multiplications and sums.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class Tiles(NamedTuple):
    """A tile is a few rows of one chunk: its first row, their count, and the chunk's first page."""

    by_height: dict[int, Tensor]  # By the most rows in a tile. Decoding has only 1.
    offsets: Tensor
    window_starts: Tensor
    table: Tensor


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        self.programs = 1  # As many as keep the memory busy. Triton's interpreter runs one.
        self._tensor_cores = dtype != torch.float32
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.programs = 2 * properties.multi_processor_count
            self._tensor_cores &= properties.major >= 8  # Triton uses no older ones.
        self._tilings: dict[tuple[AttentionConfig, int, bool], tuple[int, int]] = {}  # By variant.

    def linear_of_planes(self, weight: Quantized, bias: Tensor | None) -> Linear:
        return TritonLinear(weight, bias, self.programs, self._tensor_cores)

    def mixture(
        self, config: ExpertsConfig, stacks: tuple[Stack, Stack], scales: Tensor
    ) -> Mixture:
        gate_up, down = (on_device(stack, self.device, self.dtype) for stack in stacks)
        return TritonMixture(
            config, gate_up, down, scales, self.activate_and_mul, tensor_cores=self._tensor_cores
        )

    def prepare_attention(self, plan: StepPlan) -> Tiles:
        heights = (
            [1] if plan.is_decoding else list(set(map(self._height, self.config.attention_kinds)))
        )
        parts = [plan.rows[OFFSET], plan.rows[WINDOW_START], plan.page_table]
        parts += [_tiles(plan, height) for height in heights]
        packed = upload(np.concatenate(parts), np.int64, self.device)
        offsets, window_starts, table, *tiles = packed.split([len(part) for part in parts])
        return Tiles(dict(zip(heights, tiles, strict=True)), offsets, window_starts, table)

    def prepare_runs(self, plan: StepPlan) -> recurrent.Runs:
        return recurrent.divide(plan.runs, self.device)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None
    ) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual, dtype=self.dtype)
        rowwise.add_and_norm[(rows,)](
            residual,
            out if update is None else update,
            residual if weight is None else weight,
            out,
            self.config.norm_eps,
            WIDTH=width,
            ADD=update is not None,
            NORM=weight is not None,
            BLOCK=triton.next_power_of_2(width),
            num_warps=8,
        )
        return out

    def norm_in_place(self, x: Tensor, weight: Tensor, first: int) -> None:
        rowwise.norm_in_place[(len(x),)](
            x,
            weight,
            self.config.norm_eps,
            STRIDE=x.stride(0),
            FIRST=first,
            WIDTH=len(weight),
            BLOCK=triton.next_power_of_2(len(weight)),
            num_warps=8,
        )

    def apply_rope_and_store(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
        kv: Tensor,
        config: AttentionConfig,
    ) -> Tensor:
        block_h = 8
        queries = qkv.new_empty(len(qkv), config.heads, config.head_dim)
        results = config.count_heads("q" if config.projections == "q" else "qkv")
        rowwise.apply_rope_and_store[len(qkv), triton.cdiv(results, block_h)](
            qkv,
            cos if norms is None else norms,
            cos,
            sin,
            slots,
            queries,
            kv,
            self.config.norm_eps,
            HEADS=config.heads,
            KV_HEADS=config.kv_heads,
            GIVEN=config.count_heads(config.projections),
            RESULTS=results,
            NORMED=0 if norms is None else len(norms),
            DIM=config.head_dim,
            ROTATING=cos.shape[1],
            BLOCK_H=block_h,
            BLOCK_D=_block_d(config),
        )
        return queries

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        prepared: Tiles,
        config: AttentionConfig,
        sinks: Tensor | None,
    ) -> Tensor:
        rows, heads, dim = queries.shape
        out = torch.empty_like(queries)
        height = self._height(config) if self._height(config) in prepared.by_height else 1
        lanes = max(16, triton.next_power_of_2(height * config.group_size))
        tiles = len(prepared.by_height[height]) // 3
        # From the batch's size alone, since a graph's grid can't follow its contexts.
        splits = max(1, min(MAX_SPLITS, self.programs // (tiles * config.kv_heads)))
        partials = (
            out.new_empty(rows * heads, splits, dim + 2, dtype=torch.float32) if splits > 1 else out
        )
        for_both = {"DIM": dim, "SINKS": sinks is not None, "BLOCK_D": _block_d(config)}
        sinks = out if sinks is None else sinks

        def launch(keys: int, warps: int) -> Any:
            return attention.attend[tiles, config.kv_heads, splits](
                queries,
                kv,
                sinks,
                partials,
                prepared.by_height[height],
                *prepared[1:],
                float(config.scale),
                KV_HEADS=config.kv_heads,
                GROUP_SIZE=config.group_size,
                PAGE=PAGE_SIZE,
                SOFTCAP=float(config.softcap),
                WINDOWED=config.windowed,
                SPLIT=splits > 1,
                BLOCK_M=lanes,
                BLOCK_N=keys,
                num_warps=warps,
                num_stages=2,
                **for_both,
            )

        if tiling := self._tilings.get(variant := (config, lanes, splits > 1)):
            launch(*tiling)
        else:
            self._tilings[variant] = self._launch_largest_that_fits(launch, lanes, _block_d(config))
        if splits > 1:
            attention.merge[(rows * heads,)](
                partials, sinks, out, splits, HEADS=heads, BLOCK_S=MAX_SPLITS, **for_both
            )
        return out.flatten(1)

    def gate(self, x: Tensor, product: Tensor, columns: Tensor) -> None:
        rows, width = x.shape
        block = 512
        rowwise.gate[rows, triton.cdiv(width, block)](
            x, product, columns, product.stride(0), WIDTH=width, BLOCK=block
        )

    def convolve(
        self,
        product: Tensor,
        first: int,
        weights: Tensor,
        bias: Tensor,
        windows: Tensor,
        runs: recurrent.Runs,
        gated: bool,
    ) -> Tensor:
        return recurrent.convolve(product, first, weights, bias, windows, runs, gated)

    def recur(
        self,
        mixed: Tensor,
        product: Tensor,
        by_head: Tensor,
        matrices: Tensor,
        runs: recurrent.Runs,
        rule: Recurrence,
    ) -> Tensor:
        return recurrent.recur(mixed, product, by_head, matrices, runs, rule, self._tensor_cores)

    def gated_norm(
        self, x: Tensor, product: Tensor, first: int, weight: Tensor, group: int, gate_first: bool
    ) -> Tensor:
        rows, width = x.shape
        out = torch.empty_like(x, dtype=self.dtype)
        rowwise.gated_norm[rows, width // group](
            x,
            product,
            weight,
            out,
            self.config.norm_eps,
            STRIDE=product.stride(0),
            FIRST=first,
            WIDTH=width,
            GROUP=group,
            GATE_FIRST=gate_first,
            BLOCK=triton.next_power_of_2(group),
            num_warps=1 if group <= 256 else 8,
        )
        return out

    def activate_and_mul(self, gate_up: Tensor) -> Tensor:
        rows = len(gate_up)
        width = gate_up.shape[1] // 2
        block = 1024
        out = gate_up.new_empty(rows, width)
        rowwise.activate_and_mul[rows, triton.cdiv(width, block)](
            gate_up, out, *self.config.activation, WIDTH=width, BLOCK=block
        )
        return out

    def add_lora(self, out: Tensor, x: Tensor, slots: Tensor, lora: LoraSlots) -> None:
        variants.add_lora(out, x, slots, lora)

    def steer(self, residual: Tensor, slots: Tensor, vectors: Tensor) -> None:
        variants.steer(residual, slots, vectors)

    def sample(self, logits: Tensor, samplers: Samplers, vocab_size: int) -> tuple[Tensor, Tensor]:
        settings = upload(samplers.view(np.int64), np.int64, self.device)
        return sampler.sample(logits.contiguous(), settings, vocab_size)

    def hook_operations(self) -> TritonOperations:
        return TritonOperations(self.device)

    def attention_shapes(self, config: AttentionConfig) -> list[tuple[int, int]]:
        """Decoding and reading input, each with its context split and whole."""
        tiles = self.programs // (2 * config.kv_heads) + 1  # The fewest that are not split.
        return [(1, 1), (tiles, 1), (1, 2), (1, tiles * self._height(config) + 1)]

    def warm_up_rows(self) -> list[int]:
        counts = [1, 2, SINGLE + 1, SHORT + 1, MOST_IN_TILES + 1] if self.config.layouts else [1, 2]
        if experts := self.config.experts:
            if self.config.layouts:  # The fewest whose pairs are grouped.
                counts.append(experts.total // experts.chosen + 1)
            counts.append(-(-TALL_FROM * experts.total // experts.chosen))
        return counts

    def _height(self, config: AttentionConfig) -> int:
        """The rows of a tile of input. Each query head of each is a *lane*, with registers."""
        lanes = 64 if config.head_dim <= (256 if self._tensor_cores else 128) else 16
        return max(1, lanes // config.group_size)

    def _launch_largest_that_fits(
        self, launch: Callable[[int, int], Any], lanes: int, block_d: int
    ) -> tuple[int, int]:
        # A tiling that is sure to spill is skipped, since it takes long to compile.
        first = int(lanes * block_d > 64 * 128) if self._tensor_cores and block_d <= 256 else 2
        for tiling in TILINGS[first:-1]:
            with suppress(OutOfResources):
                compiled = launch(*tiling)
                if compiled is None or compiled.n_spills <= MAX_SPILLS:  # None: it is interpreted.
                    return tiling
        launch(*TILINGS[-1])
        return TILINGS[-1]


def _block_d(config: AttentionConfig) -> int:
    return int(max(16, triton.next_power_of_2(config.head_dim)))


def _tiles(plan: StepPlan, height: int) -> Numbers:
    chunks = zip(pairwise(plan.row_starts.tolist()), plan.page_starts.tolist(), strict=False)
    tiles = []
    for (first, end), page in chunks:
        # The last rows see the most, and so go first.
        for row in reversed(range(first, end, height)):
            tiles += [row, min(height, end - row), page]
    return np.array(tiles)
