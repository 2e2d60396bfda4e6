"""Matrix products in torch. There is a class for each layout of the weights."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.quantized import Quantized
from tartlet_backend.kernels.operation import operation

WIDE_NUMBERS = 1 << 22  # So many quantized weights are widened at a time.


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor:
        """An operation: x @ weight.T + bias."""


class DenseLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)


class OneDnnLinear:
    """Laid out once for oneDNN, which is about twice as fast as `functional.linear` on a CPU."""

    def __init__(self, weight: Tensor, bias: Tensor | None, result_dtype: torch.dtype) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self._bias = bias
        self._result_dtype = result_dtype

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        if dtype == torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        out: Tensor = product(x, self._packed, self._bias, "none", [], "")
        return out.to(self._result_dtype)


class WideningLinear:
    """Without instructions for 16 bits, many rows multiply several times as fast in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, result_dtype: torch.dtype) -> None:
        self._weight = weight
        self._bias = bias
        self._result_dtype = result_dtype

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        has_instructions = x.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        if len(x) < 6 or x.dtype == torch.float32 or has_instructions:
            return functional.linear(x, self._weight, self._bias).to(self._result_dtype)
        wide = x.float()
        parts = [functional.linear(wide, part.float()) for part in self._weight.split(1024)]
        out = torch.cat(parts, -1)
        return (out if self._bias is None else out.add_(self._bias)).to(self._result_dtype)


class QuantizedLinear:
    """Widens the weights in each step, a slice at a time. That is exact, and slow."""

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    @operation
    def __call__(self, x: Tensor) -> Tensor:
        slices = self._weight.split(max(1, WIDE_NUMBERS // x.shape[1]))
        wide = x.float()
        out = torch.cat([functional.linear(wide, each.widen()) for each in slices], -1)
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)


class Reordered:
    """For weights whose columns are not in the order of the inputs."""

    def __init__(self, linear: Linear, order: Tensor) -> None:
        self._linear = linear
        self._order = order

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(_columns(x, self._order))


class SideBySide:
    def __init__(self, linears: list[Linear]) -> None:
        self._linears = linears

    def __call__(self, x: Tensor) -> Tensor:
        return _concatenate(*(linear(x) for linear in self._linears))


@operation
def _columns(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(1, order)


@operation
def _concatenate(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)
