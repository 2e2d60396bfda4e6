"""Reads tensors from GGUF files, as the original checkpoint had them but still quantized."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from tartlet_backend.checkpoint.blocks import FORMATS, has_finite_scales
from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.gguf.header import Header
from tartlet_backend.checkpoint.gguf.names import ROPE_TENSORS, usual_name
from tartlet_backend.checkpoint.layouts import Layout
from tartlet_backend.checkpoint.quantized import Blocks, Rows
from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.checkpoint.weights import FLOATS, Entry, Weights, not_finite

# For these, llama.cpp's converter puts each row of a head's queries and keys beside the one that it
# rotates with. Originally they are half a head apart.
PAIRED_ROWS = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_LAYOUTS = {layout.name: layout for layout in FORMATS}


class GgufWeights(Weights):
    is_plain = False

    def __init__(self, header: Header, config: ModelConfig) -> None:
        architecture = header.settings["general.architecture"]
        self._tensors = header.tensors
        self._paired_head = config.attention[0].head_dim if architecture in PAIRED_ROWS else 0
        entries = [entry for entry in header.tensors.values() if entry.name not in ROPE_TENSORS]
        super().__init__((usual_name(entry.name, architecture), entry) for entry in entries)
        self.layouts = set(filter(None, map(self._layout, entries)))
        # Those that have no kernels, and so take the memory of 16-bit ones.
        self.widened = [x for x in entries if x.dtype not in FLOATS and not self._layout(x)]
        for dtype, entry in {entry.dtype: entry for entry in self.widened}.items():
            kind = GGMLQuantizationType[dtype]
            try:
                quants.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
            except NotImplementedError:
                raise ModelError(
                    f"{entry.name} is {dtype}, which the gguf package can't read. "
                    "Choose another quantization, such as Q4_K_M."
                ) from None

    def open(self, name: str, *shape: int) -> StoredTensor:
        found = self._entry(name).shape
        # The converter drops axes of one.
        is_squeezed = [n for n in found if n != 1] == [n for n in shape if n != 1]
        entry = self._entry(name, found if is_squeezed and found[-1] == shape[-1] else shape)
        layout = self._layout(entry)
        head = self._paired_head if name.split(".")[-2] in ("q_proj", "k_proj") else 0

        def split(rows: int) -> Iterator[Rows]:
            for data in self._rows(name, math.ceil(rows / head) * head if head else rows):
                if head and len(shape) == 1:  # A bias is one row, with a number for each output.
                    data = _unpaired(data.reshape(shape[0], -1), head).reshape(1, -1)
                elif head:
                    data = _unpaired(data, head)
                yield _decode(data, entry, layout)

        return StoredTensor(shape, FLOATS.get(entry.dtype, torch.float32), split, layout)

    def _float_type(self, entry: Entry) -> torch.dtype | None:
        return None if self._layout(entry) else FLOATS.get(entry.dtype, torch.float32)

    def _layout(self, entry: Entry) -> Layout | None:
        """The experts' gates and ups are one product, so they stay quantized only if alike."""
        for own, other in ("_gate_exps", "_up_exps"), ("_up_exps", "_gate_exps"):
            if self._tensors.get(entry.name.replace(own, other), entry).dtype != entry.dtype:
                return None
        return _LAYOUTS.get(entry.dtype) if len(entry.shape) > 1 else None


def _decode(data: np.ndarray, entry: Entry, layout: Layout | None) -> Rows:
    if entry.dtype in FLOATS:
        return torch.from_numpy(data).view(FLOATS[entry.dtype])
    if layout:
        if not has_finite_scales(layout, data):
            raise not_finite(entry)
        return Blocks(layout, torch.from_numpy(data))
    with np.errstate(all="ignore"):
        wide = quants.dequantize(data, GGMLQuantizationType[entry.dtype])
    if not np.isfinite(wide).all():
        raise not_finite(entry)
    return torch.from_numpy(wide)


def _unpaired(rows: np.ndarray, head: int) -> np.ndarray:
    return rows.reshape(-1, head // 2, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
