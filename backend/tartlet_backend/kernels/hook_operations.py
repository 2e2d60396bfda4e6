"""The operations of hooks in torch. None of them makes the host wait for a GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tartlet_backend.graph.types import Type
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.kernels.arrays import TorchArrays, send
from tartlet_backend.sampling.arrays import Key


class TorchOperations(Operations):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays = TorchArrays(device)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return send(torch.from_numpy(values), self._device)

    def download(self, arrays: Mapping[Key, Tensor]) -> Callable[[], Mapping[Key, NDArray[Any]]]:
        return self._arrays.download(arrays)

    def allocate(self, data: bytearray, type: Type) -> Tensor:
        if self._device.type == "cpu":
            return torch.from_numpy(super().allocate(data, type))
        return torch.empty((1, *type.shape), dtype=getattr(torch, type.dtype), device=self._device)

    def fill(self, array: Tensor, offset: int, data: bytes) -> None:
        if self._device.type != "cpu":
            part = torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)).pin_memory()
            target = array.view(-1).view(torch.uint8)[offset : offset + len(data)]
            target.copy_(part, non_blocking=True)

    def convert(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def copy(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def fill_rows(self, x: Tensor, rows: Tensor | slice, number: int) -> None:
        """Assigning a number through an index would upload it, and wait for that."""
        if isinstance(rows, slice):
            x[rows].fill_(number)
        else:
            x.index_fill_(0, rows, number)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)[None]

    def permute_dims(self, x: Tensor, *axes: int) -> Tensor:
        return x.permute(0, *(axis + 1 for axis in axes))

    def take_along_axis(self, x: Tensor, indices: Tensor) -> Tensor:
        source, clamped = self._alike(x, indices.clip(0, x.shape[-1] - 1))
        return torch.gather(source, -1, clamped)

    def take_shared(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[:, indices[None]][:, 0]  # An index without axes would be read by the host.

    def top_k(self, x: Tensor, k: int) -> Tensor:
        _, indices = self._arrays.top(x.reshape(-1, x.shape[-1]), k)
        return indices.reshape(*x.shape[:-1], k)

    def scatter(self, indices: Tensor, values: Tensor, size: int, adds: bool) -> Tensor:
        out = values.new_full((len(values), size), 0 if adds else -torch.inf)
        return out.scatter_reduce_(1, indices, values, "sum" if adds else "amax")

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)
