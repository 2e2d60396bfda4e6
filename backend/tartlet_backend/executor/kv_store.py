"""Moves KV: to the swap space, and out of and into pages."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.executor.kv_cache import KvCache
from tartlet_backend.kernels.arrays import send, upload
from tartlet_backend.kernels.reference import rotate
from tartlet_backend.kv.page import NOWHERE
from tartlet_backend.kv.store import Address
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.protocol.layout import PAGE_SIZE

# A larger copy of KV goes through host memory a layer at a time, and the engine waits for it. No
# step could pass so long a transfer anyway, and pinned memory of that size would never go back.
ON_DEVICE_BYTES = 512 << 20
SLAB_BYTES = 256 << 20


class TensorStore:
    """KV outside the pages has a tensor for each storing layer: [2, tokens, kv_heads, head_dim]."""

    def __init__(
        self, decoder: Decoder, pages: int, swap_dir: str | None = None, states: int = 0
    ) -> None:
        config = decoder.config
        self._kernels = kernels = decoder.kernels
        self._device = device = kernels.device
        self._ropes = [decoder.ropes[config.attention[n].rotary] for n in config.kv_layers]
        self._token_bytes = config.kv_numbers * kernels.dtype.itemsize
        self.shifting_rounds = kernels.dtype != torch.float32
        self.cache = KvCache(config, pages, device, kernels.dtype, states)
        self._swap = _swap_space(device, swap_dir)
        self.states = TensorStateStore(self.cache.states, swap_dir) if states else None

    def swap_out(self, block: int, slot: int) -> None:
        self._swap.put(slot, torch.cat([group[:, block].flatten() for group in self.cache.groups]))

    def swap_in(self, slot: int, block: int) -> None:
        for group, part in zip(self.cache.groups, self._swapped(slot), strict=True):
            group[:, block : block + 1] = part

    def clear_swap(self) -> None:
        self._swap.clear()

    def read(self, addresses: list[Address]) -> list[Tensor]:
        count = len(addresses)
        fits = count * self._token_bytes <= ON_DEVICE_BYTES
        device = self._device if fits else torch.device("cpu")
        data = [x.new_empty(2, count, *x.shape[-2:], device=device) for x in self.cache.stored]
        by_slot = defaultdict(list)
        for number, (block, slot, at) in enumerate(addresses):
            by_slot[slot].append((number, max(block, 0), at))
        for slot, members in by_slot.items():
            layers = (
                self.cache.stored if slot == NOWHERE else self.cache.in_order(self._swapped(slot))
            )
            numbers = upload([number for number, _, _ in members], np.int64, device)
            _, blocks, within = upload(members, np.int64, self._device).T
            for halves, layer in zip(data, layers, strict=True):
                for half, view in zip(halves, self._kernels.by_token(layer), strict=True):
                    half[numbers] = view[blocks, within].to(device)
        return data

    def shift_keys(self, data: list[Tensor], shifts: list[int]) -> None:
        positions = upload(shifts, np.int64, self._device)
        angles = {rope: rope.shifting(positions) for rope in set(self._ropes)}
        for (keys, _), rope in zip(data, self._ropes, strict=True):
            keys.copy_(rotate(keys, *(part.to(keys.device) for part in angles[rope])))

    def write(self, data: Sequence[Iterable[Tensor]], slots: list[int]) -> None:
        where = upload(slots, np.int64, self._device)
        blocks = where // PAGE_SIZE
        within = where % PAGE_SIZE
        fits = len(slots) * self._token_bytes <= ON_DEVICE_BYTES
        for halves, layer in zip(data, self.cache.stored, strict=True):
            for half, view in zip(halves, self._kernels.by_token(layer), strict=True):
                view[blocks, within] = send(half, self._device) if fits else half.to(self._device)

    def _swapped(self, slot: int) -> list[Tensor]:
        """As groups of one block, on the device: the host can't tell if swapping has ended."""
        shapes = [group[:, :1].shape for group in self.cache.groups]
        sizes = [shape.numel() for shape in shapes]
        flat = torch.empty(sum(sizes), dtype=self._kernels.dtype, device=self._device)
        self._swap.get_into(slot, flat)
        return [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]


class TensorStateStore:
    """A state outside its slot is a tensor of [layers, numbers]."""

    def __init__(self, states: Tensor, swap_dir: str | None) -> None:
        self._states = states
        self._swap = _swap_space(states.device, swap_dir)

    def swap_out(self, slot: int, swap_slot: int) -> None:
        self._swap.put(swap_slot, self._states[slot].flatten())

    def swap_in(self, swap_slot: int, slot: int) -> None:
        self._swap.get_into(swap_slot, self._states[slot].flatten())

    def clear_swap(self) -> None:
        self._swap.clear()

    def read(self, slot: int, swap_slot: int) -> Tensor:
        if slot != NOWHERE:
            return self._states[slot].clone()
        state = torch.empty_like(self._states[0])
        self._swap.get_into(swap_slot, state.flatten())
        return state

    def write(self, data: Tensor, slot: int) -> None:
        self._states[slot] = send(data, self._states.device)


def _swap_space(device: torch.device, folder: str | None) -> "_SwapFile | _SwapMemory":
    return _SwapFile(folder) if device.type == "cpu" else _SwapMemory()


class _SwapFile:
    """For a CPU, whose pool already is the host's memory. The file has no name, so none is left."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def put(self, slot: int, block: Tensor) -> None:
        data = block.view(torch.uint8).numpy().data
        if os.pwrite(self._file.fileno(), data, slot * block.nbytes) != block.nbytes:
            raise OSError("the disk is full")

    def get_into(self, slot: int, block: Tensor) -> None:
        data = block.view(torch.uint8).numpy().data
        if os.preadv(self._file.fileno(), [data], slot * block.nbytes) != block.nbytes:
            raise OSError("the swap file is cut short")

    def clear(self) -> None:
        """Gives the disk's space back."""
        with suppress(OSError):  # Then it stays as it is.
            self._file.truncate(0)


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

    def get_into(self, slot: int, block: Tensor) -> None:
        block.copy_(self._slots[slot], non_blocking=True)

    def clear(self) -> None:
        """It stays, since pinning memory again would stall a step."""
