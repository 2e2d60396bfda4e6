"""A mixture of experts in torch: the rows are sorted by expert, for two grouped products."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import ExpertsConfig
from tartlet_backend.checkpoint.quantized import widen
from tartlet_backend.checkpoint.stored import StoredTensor, gather_quantized
from tartlet_backend.kernels.linear import QuantizedLinear
from tartlet_backend.kernels.operation import operation

ALIGNMENT = 8  # Torch's grouped product takes only rows of a multiple of 16 bytes.


class Stack(NamedTuple):
    """One product of each expert."""

    weights: StoredTensor  # [experts, outputs, inputs]. It splits only into single experts.
    bias: Tensor | None = None  # [experts, outputs]


class Mixture(Protocol):
    def __call__(self, x: Tensor, router_logits: Tensor, /) -> Tensor:
        """An operation: the weighted sum of the outputs of each row's likeliest experts."""


class DenseStack:
    """A `Stack` on a device."""

    def __init__(self, stack: Stack, device: torch.device, dtype: torch.dtype) -> None:
        count, self.outputs, self.inputs = stack.weights.shape
        padded = (size + -size % ALIGNMENT for size in (self.outputs, self.inputs))
        self.weights = torch.zeros(count, *padded, dtype=dtype, device=device)
        for number, matrix in enumerate(stack.weights.split(self.outputs)):
            self.weights[number, : self.outputs, : self.inputs] = widen(matrix).to(device)
        self.bias = None if stack.bias is None else stack.bias.to(device, dtype)

    def multiply(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """`experts` has each row's, in ascending order, and `ends` where each one's rows end."""
        x = functional.pad(x, (0, -self.inputs % ALIGNMENT))
        out = torch._grouped_mm(x, self.weights.transpose(1, 2), ends)[:, : self.outputs]
        return out if self.bias is None else out + self.bias[experts]


class QuantizedStack:
    """The same, with the experts' rows one after another."""

    def __init__(self, stack: Stack, device: torch.device, dtype: torch.dtype) -> None:
        _, self.outputs, self.inputs = stack.weights.shape
        self.weights = gather_quantized(stack.weights, device)
        self.bias = None if stack.bias is None else stack.bias.to(device, dtype)

    def multiply(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """It asks which experts are chosen, so as to widen no others."""
        out = x.new_empty(len(x), self.outputs)
        for expert, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
            if first < end:
                own = self.weights[expert * self.outputs : (expert + 1) * self.outputs]
                out[first:end] = QuantizedLinear(own, None)(x[first:end])
        return out if self.bias is None else out + self.bias[experts]


DeviceStack = DenseStack | QuantizedStack


def on_device(stack: Stack, device: torch.device, dtype: torch.dtype) -> DeviceStack:
    return (QuantizedStack if stack.weights.layout else DenseStack)(stack, device, dtype)


class TorchMixture:
    def __init__(
        self,
        config: ExpertsConfig,
        gate_up: DeviceStack,
        down: DeviceStack,
        scales: Tensor,
        activate: Callable[[Tensor], Tensor],
    ) -> None:
        self._config = config
        self._gate_up = gate_up
        self._down = down
        self._scales = scales
        self._activate = activate

    @operation
    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        count, chosen, _, normalised = self._config
        logits = router_logits.float()
        best, experts = logits.topk(chosen)
        weights = best.softmax(-1) if normalised else logits.softmax(-1).gather(1, experts)
        weights = weights * self._scales[experts]

        experts, order = experts.flatten().sort()
        numbers = torch.arange(count, device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        inner = self._activate(self._gate_up.multiply(x[order // chosen], experts, ends))
        outputs = self._down.multiply(inner, experts, ends)[order.argsort()]
        return (outputs.view(len(x), chosen, -1) * weights[..., None]).sum(1).to(x.dtype)
