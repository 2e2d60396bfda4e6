"""Quantized matrices with random codes, for checking kernels."""

import torch
from torch import Tensor

from tartlet_backend.checkpoint.layouts import Layout
from tartlet_backend.checkpoint.quantized import Quantized, pack_rows


def random_quantized(
    layout: Layout, rows: int, inputs: int, generator: torch.Generator
) -> Quantized:
    """Its weights are about 1 in size."""
    blocks = inputs // layout.block

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator)

    codes = integers(0, 2**layout.bits, rows, inputs)
    if layout.values == "fp8":
        codes = codes.where(codes & 127 != 127, 0)  # That one is NaN.
    planes = {"codes": pack_rows(codes.to(torch.uint8), layout.bits)}
    size = 2.0 ** (1 - layout.bits) / (1 if layout.block == layout.group else 32)
    for name, (count, dtype) in layout.planes.items():
        if name != "codes":
            numbers = integers(-63, 64, blocks * count, rows)
            if name == "minimums" and count == 1:  # Zero points, which lie among the codes.
                numbers = integers(0, 2**layout.bits, blocks, rows) - layout.zero
            numbers = numbers if dtype == "int8" else numbers * size / 32
            planes[name] = numbers.to(getattr(torch, dtype))
    if layout.has_minimums and layout.block == layout.group:
        planes["offsets"] = planes["scales"]
    return Quantized(layout, planes)
