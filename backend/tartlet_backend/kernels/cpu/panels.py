"""Weights in the layout of `products.py`, and the operations that multiply by any panels."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import Activation, ExpertsConfig, ModelError
from tartlet_backend.checkpoint.quantized import widen
from tartlet_backend.checkpoint.stored import StoredTensor, in_panels
from tartlet_backend.kernels.cpu import program
from tartlet_backend.kernels.cpu.processor import Processor
from tartlet_backend.kernels.cpu.products import COLUMNS
from tartlet_backend.kernels.cpu.quantized.weights import QuantizedPanels
from tartlet_backend.kernels.experts import Stack
from tartlet_backend.kernels.operation import operation


class DensePanels:
    """One matrix or a stack of them, each padded to whole panels."""

    def __init__(self, cpu: Processor, weight: StoredTensor) -> None:
        *_, self.outputs, self.inputs = weight.shape
        if self.inputs % 2:
            raise ModelError(f"it has an odd width, {self.inputs:,}. Give --kernels torch.")
        self.columns = self.outputs + -self.outputs % COLUMNS
        self._dtype = dtype = cpu.weight_dtype(weight.dtype)
        memory = cpu.weight_memory(weight.matrices * self.columns * self.inputs * dtype.itemsize)
        # A pair of bfloat16 moves as one number of 32 bits. This view is [panels, COLUMNS, words].
        words = self.inputs * dtype.itemsize // 4
        self._words = memory.view(torch.int32).view(-1, words, COLUMNS).transpose(1, 2)
        for panels, rows in in_panels(weight, COLUMNS):
            given = widen(rows).to(dtype).contiguous()
            self._words[panels] = given.view(torch.int32).unflatten(0, (-1, COLUMNS))

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self._words, self._dtype.itemsize

    def look_up(self, rows: Tensor) -> Tensor:
        return self._words[rows // COLUMNS, rows % COLUMNS].contiguous().view(self._dtype)


class Product:
    """Panels of either kind, with their bias."""

    def __init__(self, cpu: Processor, weight: StoredTensor, bias: Tensor | None) -> None:
        self._cpu = cpu
        self.panels = QuantizedPanels(cpu, weight) if weight.layout else DensePanels(cpu, weight)
        self.outputs = self.panels.outputs
        self.columns = self.panels.columns  # With the padding.
        bias = torch.zeros(weight.matrices, self.outputs) if bias is None else bias.float()
        bias = functional.pad(bias, (0, self.columns - self.outputs))
        self._arguments = *self.panels.arguments, bias, self.panels.inputs, self.columns

    def issue(self, x: Tensor, out: Tensor, first: int) -> None:
        """It writes all its columns, from the column `first` of `out` on."""
        self._issue(program.PRODUCT, program.QUANTIZED, x, out, out.stride(0), first)

    def issue_for_experts(self, x: Tensor, out: Tensor, starts: Tensor) -> None:
        self._issue(program.EXPERTS, program.QUANTIZED_EXPERTS, x, out, starts, len(starts) - 1)

    def _issue(self, dense: int, quantized: int, x: Tensor, out: Tensor, *others: Any) -> None:
        panels = self.panels
        if isinstance(panels, DensePanels):
            return self._cpu.issue(dense, x, out, *self._arguments, *others)
        size = x.shape[1] // panels.inputs * panels.record_bytes
        records = torch.empty(len(x), size, dtype=torch.uint8)
        self._cpu.issue(quantized, x, out, *self._arguments, *others, records)


class PanelLinear:
    """One or more products of the same input, side by side."""

    def __init__(self, products: list[Product]) -> None:
        self.products = products
        *self._firsts, self._outputs = accumulate([0, *(each.outputs for each in products)])
        self._columns = self._outputs + max(each.columns - each.outputs for each in products)

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self._columns)
        for product, first in zip(self.products, self._firsts, strict=True):
            product.issue(x, out, first)  # The next one overwrites its padding.
        return out.narrow(1, 0, self._outputs)


class PanelMixture:
    def __init__(
        self,
        cpu: Processor,
        config: ExpertsConfig,
        stacks: tuple[Stack, Stack],
        scales: Tensor,
        activation: Activation,
    ) -> None:
        self._cpu = cpu
        self._config = config
        self._gate_up, self._down = (Product(cpu, *stack) for stack in stacks)
        self._scales = scales
        self._activation = activation
        self._starts = torch.empty(config.total + 1, dtype=torch.int64)

    @operation
    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """Each array has all pairs of a row as one row, so that a recording can size it."""
        count, chosen, width, normalised = self._config
        issue = self._cpu.issue
        starts = self._starts
        rows, hidden = x.shape

        def by_pair(columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(rows, chosen * columns, dtype=dtype)

        places = by_pair(1, torch.int64)
        weights = by_pair(1)
        inputs = by_pair(hidden, x.dtype)
        routing = router_logits, router_logits.stride(0), self._scales, normalised
        issue(program.ROUTE, x, inputs, *routing, places, weights, starts, count, chosen, hidden)
        gate_up = by_pair(self._gate_up.columns)
        self._gate_up.issue_for_experts(inputs, gate_up, starts)
        inner = by_pair(width, x.dtype)
        sizes = self._gate_up.columns, width, chosen
        issue(program.ACTIVATE, gate_up, inner, *sizes, *self._activation)
        outputs = by_pair(self._down.columns)
        self._down.issue_for_experts(inner, outputs, starts)
        out = torch.empty(rows, hidden)
        issue(program.COMBINE, outputs, places, weights, out, self._down.columns, chosen, hidden)
        return out
