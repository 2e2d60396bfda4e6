"""Quantized weights in panels, with the compiled functions for their layout."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tartlet_backend.checkpoint.quantized import Blocks, Quantized, as_planes
from tartlet_backend.checkpoint.stored import StoredTensor, in_panels
from tartlet_backend.kernels.cpu import program
from tartlet_backend.kernels.cpu.machine_code import Function, compile_here
from tartlet_backend.kernels.cpu.processor import Processor
from tartlet_backend.kernels.cpu.quantized.records import write_rounding
from tartlet_backend.kernels.cpu.quantized.repacking import write_repacking
from tartlet_backend.kernels.cpu.quantized.scheme import Scheme
from tartlet_backend.kernels.cpu.quantized.tiles import write_tile


class QuantizedPanels:
    """One matrix or a stack of them, each padded to whole panels."""

    def __init__(self, cpu: Processor, weight: StoredTensor) -> None:
        assert weight.layout
        self._layout = layout = weight.layout
        self._scheme = scheme = Scheme(layout, cpu.instructions)
        self._width = width = cpu.instructions.columns
        *_, self.outputs, self.inputs = weight.shape
        self.columns = self.outputs + -self.outputs % width
        blocks = self.inputs // layout.block
        self.record_bytes = blocks * scheme.record_bytes  # For one row of inputs.
        panels = weight.matrices * self.columns // width
        self._memory = cpu.weight_memory(panels * blocks * scheme.block_bytes).view(
            panels, blocks, -1
        )
        parts = self._memory.split(list(scheme.plane_bytes.values()), -1)
        self._planes = {  # Views, each [panels, width, blocks, numbers].
            name: part.view(getattr(torch, dtype)).unflatten(-1, (count, width)).movedim(-1, 1)
            for part, (name, (count, dtype)) in zip(parts, layout.planes.items(), strict=True)
        }
        for panels_here, rows in in_panels(weight, width):
            if isinstance(rows, Blocks):
                source = rows.data.contiguous()
                sizes = source.shape[1], blocks, width, scheme.block_bytes
                cpu.issue(
                    program.REPACK, self._memory[panels_here], source, _repacking(scheme), *sizes
                )
                continue
            for name, plane in as_planes(rows).planes.items():
                target = self._planes[name][panels_here]
                target.copy_(plane.T.unflatten(0, (-1, width)).unflatten(-1, (blocks, -1)))

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self._memory, table_of(self._scheme)

    def look_up(self, rows: Tensor) -> Tensor:
        index = rows // self._width, rows % self._width
        planes = {name: plane[index].flatten(1).T for name, plane in self._planes.items()}
        return Quantized(self._layout, planes).widen().contiguous()


def functions_of(scheme: Scheme) -> list[Function]:
    """The one that rounds, and a tile for each of `heights_of`."""
    tiles = [
        Function(partial(write_tile, scheme, height), pointers=5, integers=3)
        for height in heights_of(scheme)
    ]
    return [Function(partial(write_rounding, scheme), pointers=2), *tiles]


def heights_of(scheme: Scheme) -> list[int]:
    return [height for height in (8, 4, 2, 1) if height <= scheme.instructions.tall]


@cache
def table_of(scheme: Scheme) -> Tensor:
    """What `quantized_products` needs to know."""
    rounding, *tiles = compile_here(functions_of(scheme))
    sizes = scheme.layout.block, scheme.record_bytes, scheme.block_bytes
    pairs = zip(heights_of(scheme), tiles, strict=True)
    return torch.tensor([*sizes, scheme.instructions.columns, rounding, *sum(pairs, ())])


@cache
def _repacking(scheme: Scheme) -> int:
    return compile_here([Function(partial(write_repacking, scheme), pointers=2, integers=1)])[0]
