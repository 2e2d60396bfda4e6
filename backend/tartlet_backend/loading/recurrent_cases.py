"""The cases of `agreement.py` for a model with states."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.builder import PlanBuilder

Outputs = Callable[[Kernels], list[Tensor]]
# For each run: its source, and the target of each row.
STREAMS = [(1, [3]), (0, [4]), (1, [0])]
INPUTS = [(2, [0, 3]), (1, [0] * 37 + [4, 0, 0, 5]), (0, [6]), (0, [0] * 9)]
SLOTS = 7


class RecurrentCases:
    def __init__(self, kernels: Kernels) -> None:
        assert kernels.config.states
        self._config = kernels.config.states
        self._dtype = kernels.dtype
        self._attention = kernels.config.attention_kinds[0]
        self._generator = torch.Generator().manual_seed(0)

    def all(self) -> dict[str, Callable[[], Outputs]]:
        cases: dict[str, Callable[[], Outputs]] = {"select_columns and gate": self._columns}
        for name, runs in ("streams", STREAMS), ("inputs", INPUTS):
            cases[f"convolve, {name}"] = partial(self._convolve, _plan(runs))
            if self._config.recurrence:
                cases[f"recur, {name}"] = partial(self._recur, _plan(runs))
        return cases | ({"gated_norm": self._gated_norm} if self._config.recurrence else {})

    def _columns(self) -> Outputs:
        width = self._attention.heads * self._attention.head_dim
        x = self._random(3, width)
        product = self._random(3, 2 * width)
        columns = torch.randperm(2 * width, generator=self._generator)[:width]

        def outputs(kernels: Kernels) -> list[Tensor]:
            given = product.to(kernels.device, kernels.product_dtype), columns.to(kernels.device)
            kernels.gate(gated := x.to(kernels.device, kernels.input_dtype, copy=True), *given)
            return [kernels.select_columns(*given), gated]

        return outputs

    def _convolve(self, plan: StepPlan) -> Outputs:
        _, channels, taps, rule = self._config
        first = rule.width if rule and not rule.delta else 0
        product = self._random(plan.row_count, self._product_width)
        weights = self._random(taps, channels), self._random(channels)
        states = self._states()

        def outputs(kernels: Kernels) -> list[Tensor]:
            own = states.to(kernels.device, copy=True)
            windows = own[:, 1, self._config.matrix_size :]
            out = kernels.convolve(
                product.to(kernels.device, kernels.product_dtype),
                first,
                weights[0].to(kernels.device),
                weights[1].to(kernels.device),
                windows,
                kernels.prepare_runs(plan),
                rule is None,
            )
            return [out, own]

        return outputs

    def _recur(self, plan: StepPlan) -> Outputs:
        rule = self._config.recurrence
        assert rule
        mixed = self._random(plan.row_count, rule.channels) / 4
        product = 2 * self._random(plan.row_count, self._product_width)
        by_head = self._random(3, rule.heads)
        by_head[0] = -torch.linspace(-5, 3, rule.heads).exp()
        states = self._states()

        def outputs(kernels: Kernels) -> list[Tensor]:
            own = states.to(kernels.device, copy=True)
            out = kernels.recur(
                mixed.to(kernels.device),
                product.to(kernels.device, kernels.product_dtype),
                by_head.to(kernels.device),
                own[:, 1, : rule.size],
                kernels.prepare_runs(plan),
                rule,
            )
            return [out, own]

        return outputs

    def _gated_norm(self) -> Outputs:
        rule = self._config.recurrence
        assert rule
        x = self._random(3, rule.width)
        product = self._random(3, self._product_width)
        weight = self._random(rule.width)
        first = rule.channels if rule.delta else 0
        return lambda kernels: [
            kernels.gated_norm(
                x.to(kernels.device),
                product.to(kernels.device, kernels.product_dtype),
                first,
                weight.to(kernels.device),
                rule.norm_group,
                not rule.delta,
            )
        ]

    @property
    def _product_width(self) -> int:
        rule = self._config.recurrence
        return rule.channels + rule.width + rule.gates if rule else 3 * self._config.channels

    def _states(self) -> Tensor:
        """Of two layers, so that a kernel must follow their stride."""
        states = torch.zeros(SLOTS, 2, self._config.size)
        states[1:3, 1] = self._random(2, self._config.size)
        return states

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype).float()


def _plan(runs: list[tuple[int, list[int]]]) -> StepPlan:
    builder = PlanBuilder()
    rows = []
    for source, targets in runs:
        for depth, target in enumerate(targets):
            builder.add_row()
            rows.append((depth, source, target))
        builder.end_chunk([0], [1])
    plan = builder.build()
    plan.given_runs = np.array(rows, np.int64).T.copy()
    return plan
