"""Weights in the layout of `products.py`, and the operations that multiply by them."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import Activation, ExpertsConfig, ModelError
from tartlet_backend.kernels.cpu import program
from tartlet_backend.kernels.cpu.products import COLUMNS
from tartlet_backend.kernels.experts import Stack
from tartlet_backend.kernels.linear import Matrix, parts_of
from tartlet_backend.kernels.operation import operation


class Processor(Protocol):
    """What they need of `NumbaKernels`."""

    input_dtype: torch.dtype

    @property
    def issue(self) -> Callable[..., None]: ...

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype: ...

    def weight_memory(self, size: int) -> Tensor: ...


class Panels:
    """One or more matrices of one shape, each padded to whole panels."""

    def __init__(
        self, cpu: Processor, matrices: Iterable[Matrix], bias: Tensor | None, count: int = 1
    ) -> None:
        for number, matrix in enumerate(matrices):
            if not number:
                self.outputs, self.inputs = matrix.shape
                if self.inputs % 2:
                    raise ModelError(f"it has an odd width, {self.inputs:,}. Give --kernels torch.")
                self.columns = self.outputs + -self.outputs % COLUMNS
                self.dtype = cpu.weight_dtype(matrix.dtype)
                memory = cpu.weight_memory(count * self.columns * self.inputs * self.dtype.itemsize)
                # A pair of bfloat16 moves as one number of 32 bits.
                self.words = memory.view(torch.int32).view(
                    count, self.columns // COLUMNS, -1, COLUMNS
                )
            self._fill(self.words[number].transpose(1, 2), matrix)
        bias = torch.zeros(count, self.outputs) if bias is None else bias.float()
        self.bias = functional.pad(bias, (0, self.columns - self.outputs))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """For the instructions that multiply."""
        return self.words, self.bias, self.inputs, self.columns, self.dtype.itemsize

    def _fill(self, panels: Tensor, matrix: Matrix) -> None:
        """`panels` is a view, [panels, COLUMNS, words]."""
        done = 0
        waiting = torch.empty(0, self.inputs, dtype=self.dtype)  # Fewer rows than a panel has.

        def write(rows: Tensor) -> None:
            nonlocal done
            count = len(rows) // COLUMNS
            panels[done : done + count] = rows.view(torch.int32).unflatten(0, (count, COLUMNS))
            done += count

        for part in parts_of(matrix):
            rows = part.to(self.dtype).contiguous()
            rows = torch.cat([waiting, rows]) if len(waiting) else rows
            whole = len(rows) // COLUMNS * COLUMNS
            write(rows[:whole])
            waiting = rows[whole:]
        if len(waiting):
            write(functional.pad(waiting, (0, 0, 0, COLUMNS - len(waiting))))


class PanelLinear:
    def __init__(self, cpu: Processor, weight: Matrix, bias: Tensor | None) -> None:
        self._cpu = cpu
        self._panels = Panels(cpu, [weight], bias)

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self._panels.columns)
        self._cpu.issue(program.PRODUCT, x, out, *self._panels.arguments)
        return out.narrow(1, 0, self._panels.outputs)

    def look_up(self, rows: Tensor) -> Tensor:
        """Those of the weight matrix."""
        words = self._panels.words[0, rows // COLUMNS, :, rows % COLUMNS]
        return words.contiguous().view(self._panels.dtype)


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
        self._gate_up, self._down = (Panels(cpu, *stack, config.total) for stack in stacks)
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
        issue(program.EXPERTS, inputs, gate_up, *self._gate_up.arguments, starts, count)
        inner = by_pair(width, x.dtype)
        sizes = self._gate_up.columns, width, chosen
        issue(program.ACTIVATE, gate_up, inner, *sizes, *self._activation)
        outputs = by_pair(self._down.columns)
        issue(program.EXPERTS, inner, outputs, *self._down.arguments, starts, count)
        out = torch.empty(rows, hidden)
        issue(program.COMBINE, outputs, places, weights, out, self._down.columns, chosen, hidden)
        return out
