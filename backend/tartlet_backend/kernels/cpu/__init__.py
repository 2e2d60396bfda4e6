"""The layers' operations on a CPU, in Numba. Each runs at once, or is noted for a recording."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import (
    AttentionConfig,
    ExpertsConfig,
    ModelConfig,
    Recurrence,
)
from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.kernels.arrays import host_memory
from tartlet_backend.kernels.cpu import cache, program, recurrent, spans, threads
from tartlet_backend.kernels.cpu.hook_operations import NumbaOperations
from tartlet_backend.kernels.cpu.instructions import InstructionSet
from tartlet_backend.kernels.cpu.machine_code import Target
from tartlet_backend.kernels.cpu.panels import PanelLinear, PanelMixture, Product
from tartlet_backend.kernels.cpu.spans import Spans
from tartlet_backend.kernels.experts import Mixture, Stack
from tartlet_backend.kernels.linear import Linear
from tartlet_backend.kernels.operation import operation
from tartlet_backend.kernels.reference import Kernels, LookUp, LoraSlots
from tartlet_backend.plan import Numbers, StepPlan
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.readouts import Samplers
from tartlet_backend.sampling.arrays import RESULT_FIELDS

SLAB_BYTES = 64 << 20
_STORED = {torch.float32: np.float32, torch.bfloat16: np.int16}
Instruction = tuple[Tensor | float | None, ...]  # A code of `program`, and its arguments.


class NumbaKernels(Kernels):
    name = "numba"

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        native &= not config.layouts  # Inputs that are rounded to bytes are not rounded twice.
        self.rounds_inputs = bool(config.layouts)
        self.instructions = InstructionSet.best_for(Target.of_this_machine())
        self.input_dtype = dtype if native else torch.float32
        self.product_dtype = torch.float32
        # With AMX, oneDNN's products are far ahead.
        self.has_own_products = not (native and torch.cpu._is_amx_tile_supported())
        self._threads = torch.get_num_threads()
        self._likes = [np.empty(0, _STORED[each]) for each in (self.input_dtype, dtype)]
        self._noted: list[Instruction] | None = None
        self._slab = torch.empty(0, dtype=torch.uint8)
        one_row = PlanBuilder()
        one_row.add_row()
        one_row.end_chunk([0], [0])
        self._no_spans = self.prepare_attention(one_row.build())
        with cache.checked(program.run):
            self.run(assemble([]), 1, self._no_spans)
        self._hook_operations = NumbaOperations(self._threads)

    @staticmethod
    def supports(config: ModelConfig, dtype: torch.dtype) -> bool:
        widths = [config.hidden, config.intermediate, config.layer_input_width]
        widths += [config.experts.intermediate] if config.experts else []
        even = not any(width % 2 for width in widths)
        whole_strips = not any(layer.head_dim % 8 for layer in config.attention)
        if rule := config.states and config.states.recurrence:
            whole_strips &= not (rule.key_dim % recurrent.TALL or rule.value_dim % recurrent.LINE)
        return bool(threads.AVAILABLE) and dtype in _STORED and even and whole_strips

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Weights that are bfloat16 in the checkpoint stay so: widening them later is exact."""
        return stored if stored == torch.bfloat16 and self.has_own_products else self.dtype

    def dense_linear(self, weight: StoredTensor, bias: Tensor | None) -> Linear:
        if not self.has_own_products:
            return super().dense_linear(weight, bias)
        return PanelLinear([Product(self, weight, bias)])

    def quantized_linear(self, weight: StoredTensor, bias: Tensor | None) -> Linear:
        assert self.input_dtype == torch.float32
        return PanelLinear([Product(self, weight, bias)])

    def side_by_side(self, linears: list[Linear]) -> Linear:
        own = [linear for linear in linears if isinstance(linear, PanelLinear)]
        if own != linears:
            return super().side_by_side(linears)
        return PanelLinear([product for linear in own for product in linear.products])

    def tied_head(self, table: StoredTensor) -> tuple[Linear, LookUp]:
        if not self.has_own_products:
            return super().tied_head(table)
        head = Product(self, table, None)
        return PanelLinear([head]), head.panels.look_up

    def mixture(
        self, config: ExpertsConfig, stacks: tuple[Stack, Stack], scales: Tensor
    ) -> Mixture:
        return PanelMixture(self, config, stacks, scales, self.config.activation)

    def by_token(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        heads, dim = blocks.shape[-2:]
        keys, values = blocks.flatten(-4).unflatten(-1, (2, heads, -1)).unbind(-3)
        keys = keys.unflatten(-1, (dim, -1))
        values = values.unflatten(-1, (-1, dim))
        return keys.movedim(-1, -3), values.movedim(-2, -3)

    def prepare_attention(self, plan: StepPlan) -> Spans:
        return spans.divide(plan, self.config, self._threads)

    def prepare_runs(self, plan: StepPlan) -> Tensor:
        return torch.from_numpy(plan.runs.T.copy())

    def attention_shapes(self, config: AttentionConfig) -> list[tuple[int, int]]:
        return [(1, 1), (3, 1), (1, 20)]

    @operation
    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None
    ) -> Tensor:
        stride = 0 if update is None else update.stride(0)
        out = torch.empty(residual.shape, dtype=self.input_dtype)
        self.issue(program.NORM, residual, update, weight, out, residual.shape[1], stride)
        return out

    @operation
    def norm_in_place(self, x: Tensor, weight: Tensor, first: int) -> None:
        self.issue(program.NORM_IN_PLACE, x, weight, x.stride(0), first, len(weight))

    @operation
    def scale(self, x: Tensor, factor: float) -> None:
        self.issue(program.SCALE, x, x.stride(0), x.shape[1], factor)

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
        queries = torch.empty(len(qkv), config.heads, config.head_dim)
        arrays = qkv, norms, cos, sin, slots, queries, kv
        normed = 0 if norms is None else len(norms)
        sizes = qkv.stride(0), normed, cos.shape[1], len(config.projections)
        self.issue(program.ROPE, *arrays, *sizes, *config[:3])
        return queries

    @operation
    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        prepared: Spans,
        config: AttentionConfig,
        sinks: Tensor | None,
    ) -> Tensor:
        out = torch.empty(len(queries), queries.stride(0), dtype=self.input_dtype)
        settings = config.windowed, *config[:3], float(config.scale), float(config.softcap)
        self.issue(program.ATTEND, queries, kv, out, sinks, *settings, prepared=prepared)
        return out

    @operation
    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        out = torch.empty(len(x), len(columns))
        self.issue(program.SELECT, x, x.stride(0), 0, out, columns, len(columns))
        return out

    @operation
    def gate(self, x: Tensor, product: Tensor, columns: Tensor) -> None:
        self.issue(program.GATE, product, product.stride(0), 0, x, columns, len(columns))

    @operation
    def convolve(
        self,
        product: Tensor,
        first: int,
        weights: Tensor,
        bias: Tensor,
        windows: Tensor,
        runs: Tensor,
        gated: bool,
    ) -> Tensor:
        out = torch.empty(len(runs), len(bias), dtype=self.input_dtype if gated else torch.float32)
        arrays = out, weights, bias, windows, windows.stride(0), runs
        self.issue(
            program.CONVOLVE, product, product.stride(0), first, *arrays, *weights.shape, gated
        )
        return out

    @operation
    def recur(
        self,
        mixed: Tensor,
        product: Tensor,
        by_head: Tensor,
        matrices: Tensor,
        runs: Tensor,
        rule: Recurrence,
    ) -> Tensor:
        out = torch.empty(len(runs), rule.width)
        gates = product.stride(0), product.shape[1] - rule.gates
        arrays = mixed, out, by_head, matrices, matrices.stride(0), runs
        self.issue(program.RECUR, product, *gates, *arrays, *rule)
        return out

    @operation
    def gated_norm(
        self, x: Tensor, product: Tensor, first: int, weight: Tensor, group: int, gate_first: bool
    ) -> Tensor:
        out = torch.empty(x.shape, dtype=self.input_dtype)
        others = x, out, weight, len(weight), group, gate_first
        self.issue(program.GATED_NORM, product, product.stride(0), first, *others)
        return out

    @operation
    def activate_and_mul(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[1] // 2
        out = torch.empty(len(gate_up), width, dtype=self.input_dtype)
        sizes = gate_up.stride(0), width, 1
        self.issue(program.ACTIVATE, gate_up, out, *sizes, *self.config.activation)
        return out

    @operation
    def add_lora(self, out: Tensor, x: Tensor, slots: Tensor, lora: LoraSlots) -> None:
        _, parts, rank, inputs = lora.down.shape
        shrunk = torch.empty(len(x), parts * rank)
        weights = lora.down, lora.up, lora.ranks, lora.columns
        sizes = out.stride(0), inputs, parts, rank
        self.issue(program.LORA, out, x, slots, *weights, shrunk, *sizes)

    @operation
    def steer(self, residual: Tensor, slots: Tensor, vectors: Tensor) -> None:
        self.issue(program.STEER, residual, slots, vectors, residual.shape[1])

    def sample(self, logits: Tensor, samplers: Samplers, vocab_size: int) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        rows, width = logits.shape
        assert logits.stride(1) == 1
        settings = torch.from_numpy(samplers.view(np.int64))
        tokens = torch.empty(rows, dtype=torch.int64)
        results = torch.empty(rows, RESULT_FIELDS)
        sizes = logits.stride(0), width, vocab_size
        self.issue(program.SAMPLE, logits, settings, tokens, results, *sizes)
        return tokens, results

    def hook_operations(self) -> NumbaOperations:
        return self._hook_operations

    @contextmanager
    def noting(self) -> Iterator[list[Instruction]]:
        """Within it, instructions go to this list and don't run."""
        self._noted = []
        try:
            yield self._noted
        finally:
            self._noted = None

    def issue(self, code: int, first: Tensor, *others: Any, prepared: Spans | None = None) -> None:
        """`first` has the step's rows."""
        instruction: Instruction = (code, first, *others)
        if self._noted is None:
            self.run(assemble([instruction]), len(first), prepared or self._no_spans)
        else:
            self._noted.append(instruction)

    def run(self, instructions: Numbers, rows: int, prepared: Spans) -> None:
        *tables, windows = prepared
        eps = float(self.config.norm_eps)
        program.run(self._threads, instructions, rows, eps, tuple(tables), windows, *self._likes)

    def weight_memory(self, size: int) -> Tensor:
        """Bytes from a large slab, since small tensors by themselves would get no huge pages."""
        if size > len(self._slab):
            self._slab = host_memory(max(size, SLAB_BYTES))
        memory = self._slab[:size]
        self._slab = self._slab[size + -size % 64 :]
        return memory


def assemble(instructions: list[Instruction]) -> Numbers:
    """The result holds the tensors' addresses, and doesn't keep them alive."""
    table = np.zeros((len(instructions), program.FIELDS), np.int64)
    for row, given in zip(table, instructions, strict=True):
        row[: len(given)] = list(map(_field, given))
    return table


def _field(argument: Tensor | float | None) -> int:
    """A float travels as its bits."""
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int(np.float64(argument).view(np.int64))
    return argument or 0
