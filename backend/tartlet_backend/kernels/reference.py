"""Each operation in plain torch. This is its definition: the fast forms are held against it."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.kernels import draw, padded_attention
from tartlet_backend.kernels.hook_operations import TorchOperations
from tartlet_backend.kernels.linear import DenseLinear, Linear, OneDnnLinear, WideningLinear
from tartlet_backend.kernels.operation import operation
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.readouts import Samplers


class LoraSlots(NamedTuple):
    """What the adapters in the slots add to one product, whose *parts* are adapted separately.

    Slot 0 means none, so slot 1 comes first. Past a part's own rank lies garbage.
    """

    down: Tensor  # [slots, parts, rank, inputs]
    up: Tensor  # [slots, rank, outputs]
    ranks: Tensor  # [slots, parts]
    columns: Tensor  # Where each part's outputs begin, and then their count.
    host_columns: tuple[int, ...]  # The same.


class Kernels:
    """A set of fast kernels is a subclass. What it leaves out or declines runs as it is here.

    A layer's cache `kv` has the shape [slots, 2, kv_heads, head_dim]. How the numbers lie within a
    block is up to the set, which therefore replaces `by_token`, `apply_rope_and_store` and `attend`
    together if it has a layout of its own.
    """

    name = "torch"

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype  # Of the weights and the KV.
        self.input_dtype = dtype  # What products take,
        self.product_dtype = dtype  # and what they give.
        self.lora_dtype = torch.float32 if device.type == "cpu" else dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepares a weight matrix, [outputs, inputs], for this device."""
        weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if self.device.type != "cpu":
            return DenseLinear(weight, bias)
        layout = OneDnnLinear if OneDnnLinear.supports(self.dtype) else WideningLinear
        return layout(weight, bias, self.product_dtype)

    def by_token(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Views of some blocks' keys and values, each [..., PAGE_SIZE, kv_heads, head_dim]."""
        return blocks[..., 0, :, :], blocks[..., 1, :, :]

    def prepare_attention(self, plan: StepPlan) -> Any:
        """What `attend` needs to know of a step, worked out once for all layers."""
        return padded_attention.group_chunks(plan, self.config, self.device, self.dtype)

    def attention_shapes(self) -> list[tuple[int, int]]:
        """A count of chunks, and of the rows in each, for every path that `attend` can take."""
        return [(3, 1), (1, 20)]

    @operation
    def add_and_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Adds to the residual in place, and returns its RMS norm."""
        if update is not None:
            residual += update
        return self._norm(residual).mul_(weight).to(self.input_dtype)

    @operation
    def apply_rope_and_store(
        self, qkv: Tensor, norms: Tensor | None, cos: Tensor, sin: Tensor, slots: Tensor, kv: Tensor
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and returns the queries."""
        config = self.config
        qkv = qkv.view(len(qkv), -1, config.head_dim)
        rotating = qkv[:, : config.heads + config.kv_heads]
        x = rotating.float() if norms is None else self._norm(rotating.float()).mul_(norms)
        swapped = x.roll(config.head_dim // 2, -1)
        rotating.copy_((x * cos[:, None]).addcmul_(swapped, sin[:, None]))
        kv.index_copy_(0, slots, qkv[:, config.heads :].unflatten(1, (2, -1)))
        return qkv[:, : config.heads]

    @operation
    def attend(self, queries: Tensor, kv: Tensor, prepared: Any, windowed: bool) -> Tensor:
        """[rows, heads, head_dim] to [rows, heads * head_dim]. Reads no invisible slot."""
        return padded_attention.attend(queries, kv, prepared, windowed)

    @operation
    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half, times the second."""
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate).mul_(up).to(self.input_dtype)

    @operation
    def add_lora(self, out: Tensor, x: Tensor, slots: Tensor, lora: LoraSlots) -> None:
        """Adds to each row of a product what the adapter in the row's slot makes of its input."""
        ranks = torch.arange(lora.up.shape[1], device=self.device)[:, None]
        for slot in range(len(lora.down)):
            for part, (first, end) in enumerate(pairwise(lora.host_columns)):
                real = ranks < lora.ranks[slot, part]
                down = lora.down[slot, part].where(real, 0)
                up = lora.up[slot, :, first:end].where(real, 0)
                delta = x.to(down.dtype) @ down.T @ up
                out[:, first:end] += delta.where(slots[:, None] == slot + 1, 0)

    @operation
    def steer(self, residual: Tensor, slots: Tensor, vectors: Tensor) -> None:
        """Adds to each row the vector of its slot. That of slot 0 is zero."""
        residual += vectors[slots]

    def sample(self, logits: Tensor, samplers: Samplers, vocab_size: int) -> tuple[Tensor, Tensor]:
        """A `sampling.arrays.SampleKernel`."""
        return draw.sample(logits, samplers, vocab_size)

    def hook_operations(self) -> Operations:
        return TorchOperations(self.device)

    def _norm(self, x: Tensor) -> Tensor:
        squares: Tensor = torch.linalg.vecdot(x, x).unsqueeze_(-1)
        return x * squares.div_(x.shape[-1]).add_(self.config.norm_eps).rsqrt_()
