"""Each operation in plain torch. This is its definition: the fast forms are held against it."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import (
    SILU,
    AttentionConfig,
    ExpertsConfig,
    ModelConfig,
    Recurrence,
)
from tartlet_backend.checkpoint.quantized import Quantized
from tartlet_backend.checkpoint.stored import (
    Matrix,
    StoredTensor,
    as_stored,
    gather,
    gather_quantized,
)
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.kernels import draw, padded_attention, recurrent
from tartlet_backend.kernels.experts import Mixture, Stack, TorchMixture, on_device
from tartlet_backend.kernels.hook_operations import TorchOperations
from tartlet_backend.kernels.linear import (
    DenseLinear,
    Linear,
    OneDnnLinear,
    QuantizedLinear,
    Reordered,
    SideBySide,
    WideningLinear,
)
from tartlet_backend.kernels.operation import operation
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.readouts import Samplers

LookUp = Callable[[Tensor], Tensor]  # From tokens to their rows of a table.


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
    rounds_inputs = False  # To bytes, for the products of quantized weights.

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype  # Of the weights and the KV.
        self.input_dtype = dtype  # What products take,
        self.product_dtype = dtype  # and what they give.
        self.lora_dtype = torch.float32 if device.type == "cpu" else dtype

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """In which a matrix of this type is kept."""
        return self.dtype

    def linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        """Prepares a weight matrix, [outputs, inputs], for this device."""
        weight = as_stored(weight)
        if not weight.layout:
            return self.dense_linear(weight, bias)
        linear = self.quantized_linear(weight, bias)
        return linear if weight.order is None else Reordered(linear, weight.order.to(self.device))

    def dense_linear(self, weight: StoredTensor, bias: Tensor | None) -> Linear:
        whole = gather(weight, self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype)
        if self.device.type != "cpu":
            return DenseLinear(whole, bias)
        layout = OneDnnLinear if OneDnnLinear.supports(self.dtype) else WideningLinear
        return layout(whole, bias, self.product_dtype)

    def quantized_linear(self, weight: StoredTensor, bias: Tensor | None) -> Linear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return self.linear_of_planes(gather_quantized(weight, self.device), bias)

    def linear_of_planes(self, weight: Quantized, bias: Tensor | None) -> Linear:
        """For weights and a bias that are on the device already."""
        return QuantizedLinear(weight, bias)

    def side_by_side(self, linears: list[Linear]) -> Linear:
        """For parts of one product whose layouts differ."""
        return SideBySide(linears)

    def table(self, table: StoredTensor) -> LookUp:
        if table.layout:
            return partial(_widened_rows, gather_quantized(table, self.device))
        return partial(gather(table, self.device, self.weight_dtype(table.dtype)).index_select, 0)

    def tied_head(self, table: StoredTensor) -> tuple[Linear, LookUp]:
        """The head and the `table`, in the same memory."""
        if table.layout:
            quantized = gather_quantized(table, self.device)
            return self.linear_of_planes(quantized, None), partial(_widened_rows, quantized)
        whole = gather(table, self.device, self.dtype)
        look_up = partial(whole.index_select, 0)
        if self.device.type != "cpu":
            return DenseLinear(whole, None), look_up
        return WideningLinear(whole, None, self.product_dtype), look_up

    def mixture(
        self, config: ExpertsConfig, stacks: tuple[Stack, Stack], scales: Tensor
    ) -> Mixture:
        """`stacks` are the gates with the ups, and the downs. `scales` weigh each expert."""
        gate_up, down = (on_device(stack, self.device, self.dtype) for stack in stacks)
        return TorchMixture(config, gate_up, down, scales, partial(Kernels.activate_and_mul, self))

    def by_token(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Views of some blocks' keys and values, each [..., PAGE_SIZE, kv_heads, head_dim]."""
        return blocks[..., 0, :, :], blocks[..., 1, :, :]

    def prepare_attention(self, plan: StepPlan) -> Any:
        """What `attend` needs to know of a step, worked out once for all layers."""
        return padded_attention.group_chunks(plan, self.config, self.device, self.dtype)

    def prepare_runs(self, plan: StepPlan) -> Any:
        """Likewise, for `convolve` and `recur`."""
        return recurrent.divide(plan.runs, self.device)

    def attention_shapes(self, config: AttentionConfig) -> list[tuple[int, int]]:
        """A count of chunks, and of the rows in each, for every path that `attend` can take."""
        return [(3, 1), (1, 20)]

    def warm_up_rows(self) -> list[int]:
        """Counts of rows, for every path that a step's products can take."""
        return [1, 2]

    @operation
    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None
    ) -> Tensor:
        """Adds to the residual in place, and returns its RMS norm, or without a weight a copy."""
        if update is not None:
            residual += update
        if weight is None:
            return residual.to(self.input_dtype, copy=True)
        return self.rms_norm(residual).mul_(weight).to(self.input_dtype)

    @operation
    def norm_in_place(self, x: Tensor, weight: Tensor, first: int) -> None:
        """For as many columns of a product as there are weights."""
        part = x[:, first : first + len(weight)]
        part.copy_(self.rms_norm(part.float()).mul_(weight))

    @operation
    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    @operation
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
        """Norms heads, rotates queries and keys, stores keys and values, and returns the queries.

        `norms` has a row for each head that is normed.
        """
        x = qkv.reshape(len(qkv), -1, config.head_dim).to(torch.float32, copy=True)
        if config.projections == "qk":
            x = torch.cat([x, x[:, config.heads :]], 1)
        if norms is not None:
            x[:, : len(norms)] = self.rms_norm(x[:, : len(norms)]) * norms
        rotating = x[:, : config.count_heads("qk")]
        rotating.copy_(rotate(rotating, cos, sin))
        x = x.to(qkv.dtype)
        if config.projections != "q":
            kv.index_copy_(0, slots, x[:, config.heads :].unflatten(1, (2, -1)))
        return x[:, : config.heads]

    @operation
    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        prepared: Any,
        config: AttentionConfig,
        sinks: Tensor | None,
    ) -> Tensor:
        """[rows, heads, head_dim] to [rows, heads * head_dim]. Reads no invisible slot.

        A head's *sink* is one more score in its softmax, which has no value.
        """
        return padded_attention.attend(queries, kv, prepared, config, sinks)

    @operation
    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """Of a product."""
        return x.index_select(1, columns)

    @operation
    def gate(self, x: Tensor, product: Tensor, columns: Tensor) -> None:
        """Multiplies attention's output in place by the sigmoid of these columns of a product."""
        x.copy_(x.float() * product.index_select(1, columns).float().sigmoid())

    @operation
    def convolve(
        self,
        product: Tensor,
        first: int,
        weights: Tensor,
        bias: Tensor,
        windows: Tensor,
        runs: Any,
        gated: bool,
    ) -> Tensor:
        """silu(convolution(x)) in float32. Its channels x are the columns from `first` on.

        If it is `gated` those have three parts, and c * convolution(b * x) is a product's input.
        `weights` is [taps, channels], the last for the row itself. `windows` has for each state the
        inputs of its last tokens, [taps - 1, channels] in one row.
        """
        parts = product[:, first:].float().split(len(bias), 1)
        if not gated:
            return functional.silu(recurrent.convolve(parts[0], weights, bias, windows, runs))
        b, c, x = parts[:3]
        return recurrent.convolve(b * x, weights, bias, windows, runs).mul_(c).to(self.input_dtype)

    @operation
    def recur(
        self,
        mixed: Tensor,
        product: Tensor,
        by_head: Tensor,
        matrices: Tensor,
        runs: Any,
        rule: Recurrence,
    ) -> Tensor:
        """From `convolve`'s queries, keys and values to [rows, heads * value_dim], in float32.

        The rule's gates are the product's last columns. `by_head` has three rows: a step is
        softplus(gate + the second), a decay exp(step * the first), and the third times the value is
        added to the output. `matrices` has for each state [heads, key_dim, value_dim] in one row.
        """
        gates = product[:, -rule.gates :].float()
        return recurrent.recur(mixed, gates, by_head, matrices, runs, rule)

    @operation
    def gated_norm(
        self, x: Tensor, product: Tensor, first: int, weight: Tensor, group: int, gate_first: bool
    ) -> Tensor:
        """The RMS norm of each `group` of columns, times silu of the product's from `first` on."""
        gates = functional.silu(product[:, first : first + len(weight)].float())
        groups = (x * gates if gate_first else x).unflatten(1, (-1, group))
        normed = self.rms_norm(groups).flatten(1) * weight
        return (normed if gate_first else normed * gates).to(self.input_dtype)

    @operation
    def activate_and_mul(self, gate_up: Tensor) -> Tensor:
        """The model's activation of the first half, times the second."""
        if (activation := self.config.activation) == SILU:
            gate, up = gate_up.chunk(2, -1)
            return functional.silu(gate).mul_(up).to(self.input_dtype)
        gate, up = gate_up.float().chunk(2, -1)
        slope, cubic, offset, limit = activation
        if limit:
            gate = gate.clamp(max=limit)
            up = up.clamp(-limit, limit)
        share = (gate * (slope + cubic * gate * gate)).sigmoid()
        return (gate * share * (up + offset)).to(self.input_dtype)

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

    def rms_norm(self, x: Tensor) -> Tensor:
        squares: Tensor = torch.linalg.vecdot(x, x).unsqueeze_(-1)
        return x * squares.div_(x.shape[-1]).add_(self.config.norm_eps).rsqrt_()


def _widened_rows(table: Quantized, tokens: Tensor) -> Tensor:
    return table[tokens].widen().contiguous()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first numbers of each head of [rows, heads, head_dim], as many as `cos` has columns."""
    dims = cos.shape[1]
    part = x[..., :dims]
    rotated = part * cos[:, None] + part.roll(dims // 2, -1) * sin[:, None]
    return rotated if dims == x.shape[-1] else torch.cat([rotated, x[..., dims:]], -1)
