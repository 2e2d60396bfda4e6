"""Matrix products in torch. There is a class for each layout of the weights."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.weights import StoredTensor
from tartlet_backend.kernels.operation import operation

Matrix = Tensor | StoredTensor
PART_NUMBERS = 1 << 20  # So much of a matrix is on its way at a time.


def parts_of(matrix: Matrix) -> Iterable[Tensor]:
    return matrix.split(max(1, PART_NUMBERS // matrix.shape[1] // 32) * 32)


def gather(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(matrix.shape, dtype=dtype, device=device)
    first = 0
    for part in parts_of(matrix):
        whole[first : first + len(part)] = part.to(device)
        first += len(part)
    return whole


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
        if len(x) < 6 or x.dtype == torch.float32:
            return functional.linear(x, self._weight, self._bias).to(self._result_dtype)
        wide = x.float()
        parts = [functional.linear(wide, part.float()) for part in self._weight.split(1024)]
        out = torch.cat(parts, -1)
        return (out if self._bias is None else out.add_(self._bias)).to(self._result_dtype)
