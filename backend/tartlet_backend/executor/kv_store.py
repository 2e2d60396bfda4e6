"""The KV tensors, and moving their contents: to the swap space, and out of and into pages."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.kernels.arrays import host_memory, send, upload
from tartlet_backend.kv.page import NOWHERE, RESERVED_BLOCKS
from tartlet_backend.kv.store import Address
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.protocol.layout import PAGE_SIZE

# A larger copy of KV goes through host memory a layer at a time, and the engine waits for it. No
# step could pass so long a transfer anyway, and pinned memory of that size would never go back.
ON_DEVICE_BYTES = 512 << 20
SLAB_BYTES = 256 << 20


class TensorStore:
    """KV outside the pages is [2, layers, tokens, kv_heads, head_dim]: keys, then values."""

    def __init__(self, decoder: Decoder, pages: int, swap_dir: str | None = None) -> None:
        config = decoder.config
        self._kernels = decoder.kernels
        self._rope = decoder.rope
        self._device = device = self._kernels.device
        self.shifting_rounds = self._kernels.dtype != torch.float32
        shape = (
            config.layers,
            RESERVED_BLOCKS + pages,
            PAGE_SIZE,
            2,
            config.kv_heads,
            config.head_dim,
        )
        self.blocks = _allocate(shape, self._kernels.dtype, device)
        self.blocks[:, :RESERVED_BLOCKS] = 0
        self._swap = _SwapFile(swap_dir) if device.type == "cpu" else _SwapMemory()

    def swap_out(self, block: int, slot: int) -> None:
        self._swap.put(slot, self.blocks[:, block].contiguous())

    def swap_in(self, slot: int, block: int) -> None:
        self.blocks[:, block].copy_(self._swapped(slot), non_blocking=True)

    def read(self, addresses: list[Address]) -> Tensor:
        layers, _, _, _, heads, dim = self.blocks.shape
        size = 2 * layers * len(addresses) * heads * dim * self.blocks.itemsize
        device = self._device if size <= ON_DEVICE_BYTES else torch.device("cpu")
        data = self.blocks.new_empty(2, layers, len(addresses), heads, dim, device=device)
        by_slot = defaultdict(list)
        for number, (block, slot, at) in enumerate(addresses):
            by_slot[slot].append((number, max(block, 0), at))
        for slot, members in by_slot.items():
            source = self.blocks
            if slot != NOWHERE:  # Read on the device, since swapping it out may not have ended.
                source = send(self._swapped(slot), self._device)[:, None]
            numbers = upload([number for number, _, _ in members], np.int64, device)
            _, blocks, within = upload(members, np.int64, self._device).T
            for half, view in zip(data, self._kernels.by_token(source), strict=True):
                for target, layer in zip(half, view, strict=True):
                    target[numbers] = layer[blocks, within].to(device)
        return data

    def shift_keys(self, data: Tensor, shifts: list[int]) -> None:
        cos, sin = self._rope(upload(shifts, np.int64, self._device))
        # The keys have the rope's magnitude in them already.
        cos, sin = (x[:, None].to(data.device) / self._rope.magnitude for x in (cos, sin))
        for keys in data[0]:
            keys.copy_(keys * cos + keys.roll(keys.shape[-1] // 2, -1) * sin)

    def write(self, data: Tensor | Sequence[Sequence[Tensor]], slots: list[int]) -> None:
        where = upload(slots, np.int64, self._device)
        blocks = where // PAGE_SIZE
        within = where % PAGE_SIZE
        for half, view in zip(data, self._kernels.by_token(self.blocks), strict=True):
            for source, layer in zip(half, view, strict=True):
                if 2 * len(view) * source.nbytes <= ON_DEVICE_BYTES:
                    source = send(source, self._device)
                layer[blocks, within] = source.to(self._device)

    def _swapped(self, slot: int) -> Tensor:
        return self._swap.get(slot, like=self.blocks[:, 0])


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return host_memory(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class _SwapFile:
    """For a CPU, whose pool already is the host's memory. The file has no name, so none is left."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def put(self, slot: int, block: Tensor) -> None:
        data = block.view(torch.uint8).numpy().data
        if os.pwrite(self._file.fileno(), data, slot * block.nbytes) != block.nbytes:
            raise OSError("the disk is full")

    def get(self, slot: int, like: Tensor) -> Tensor:
        block = torch.empty(like.shape, dtype=like.dtype)
        data = block.view(torch.uint8).numpy().data
        if os.preadv(self._file.fileno(), [data], slot * block.nbytes) != block.nbytes:
            raise OSError("the swap file is cut short")
        return block


class _SwapMemory:
    """For a GPU: pinned host memory, which grows to the most that was ever swapped.

    Only the device reads and writes it, in the order of its stream, so nothing has to wait.
    """

    def __init__(self) -> None:
        self._slots: list[Tensor] = []

    def put(self, slot: int, block: Tensor) -> None:
        while slot >= len(self._slots):
            # In slabs, since torch rounds the size of pinned memory up to a power of two.
            shape = max(1, SLAB_BYTES // block.nbytes), *block.shape
            try:
                self._slots += torch.empty(shape, dtype=block.dtype, pin_memory=True)
            except RuntimeError as error:
                raise OSError("host memory is full") from error
        self._slots[slot].copy_(block, non_blocking=True)

    def get(self, slot: int, like: Tensor) -> Tensor:
        return self._slots[slot]
