"""The tensors that hold the KV of all pages, and all states."""

import math

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.kernels.arrays import host_memory
from tartlet_backend.kv.page import RESERVED_BLOCKS
from tartlet_backend.protocol.layout import PAGE_SIZE


class KvCache:
    """Layers whose KV has the same shape form a *group*, and a block has a part in each group."""

    def __init__(
        self,
        config: ModelConfig,
        pages: int,
        device: torch.device,
        dtype: torch.dtype,
        states: int = 0,
    ) -> None:
        by_shape: dict[tuple[int, int], list[int]] = {}
        for number in config.kv_layers:
            layer = config.attention[number]
            by_shape.setdefault((layer.kv_heads, layer.head_dim), []).append(number)
        self.groups = []  # Each [layers, blocks, PAGE_SIZE, 2, kv_heads, head_dim].
        for shape, numbers in by_shape.items():
            blocks = len(numbers), RESERVED_BLOCKS + pages, PAGE_SIZE, 2, *shape
            self.groups.append(group := _allocate(blocks, dtype, device))
            group[:, :RESERVED_BLOCKS] = 0
        self._numbers = [number for numbers in by_shape.values() for number in numbers]
        self.stored = self.in_order(self.groups)
        slots = {n: x.flatten(0, 1) for n, x in zip(config.kv_layers, self.stored, strict=True)}
        size = config.states.size if config.states else 0
        sizes = 1 + states, len(config.state_layers), size
        # [slots, layers, numbers]. Slot 0 is the empty state.
        self.states = _allocate(sizes, torch.float32, device) if size else torch.empty(sizes)
        self.states[0] = 0
        of_states = dict(zip(config.state_layers, self.states.unbind(1), strict=True))
        self.by_layer = [
            of_states[n] if n in of_states else slots[config.kv_source(n)]
            for n in range(len(config.attention))
        ]

    def in_order(self, groups: list[Tensor]) -> list[Tensor]:
        """The blocks of each layer that stores KV."""
        layers = dict(zip(self._numbers, (x for group in groups for x in group), strict=True))
        return [layers[number] for number in sorted(layers)]


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return host_memory(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
