"""Reads tensors from GGUF files, as the original checkpoint had them but still quantized."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

from tartlet_backend.checkpoint.blocks import FORMATS, has_finite_scales
from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.gguf.header import Header
from tartlet_backend.checkpoint.gguf.names import ROPE_TENSORS, layer_of, no_place, usual_name
from tartlet_backend.checkpoint.gguf.tiling import TILED, tiled_columns, tiled_rows
from tartlet_backend.checkpoint.layouts import Layout
from tartlet_backend.checkpoint.quantized import Blocks, Rows, as_planes, widen
from tartlet_backend.checkpoint.stored import StoredTensor, joined
from tartlet_backend.checkpoint.weights import FLOATS, Entry, Weights, not_finite

# For these, llama.cpp's converter puts each row of a head's queries and keys beside the one that it
# rotates with. Originally they are half a head apart.
PAIRED_ROWS = ("llama", "mistral3", "granite", "granitehybrid", "granitemoe", "smollm3")
_LAYOUTS = {layout.name: layout for layout in FORMATS}


class GgufWeights(Weights):
    is_plain = False

    def __init__(self, header: Header, config: ModelConfig) -> None:
        self._architecture = architecture = header.settings["general.architecture"]
        self._tensors = header.tensors
        self._paired_head = config.attention[0].head_dim if architecture in PAIRED_ROWS else 0
        rule = config.states.recurrence if config.states else None
        self._tiled = rule if rule and architecture in TILED and rule.group_size > 1 else None
        self._one_product = ["_exps"]  # What follows ffn_gate and ffn_up, where these are joined.
        if config.family == "granitemoehybrid":
            self._one_product += ["_shexp", ".weight"]
        super().__init__(_usual_entries(header, config))
        entries = list(self.entries.values())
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
        if name.endswith(".shared_mlp.input_linear.weight"):
            rows, inputs = shape
            halves = (name.replace("input_linear", half) for half in ("gate", "up"))
            (whole,) = joined(self.open(half, rows // 2, inputs) for half in halves)
            return whole
        found = self._entry(name).shape
        # The converter drops axes of one.
        is_squeezed = [n for n in found if n != 1] == [n for n in shape if n != 1]
        entry = self._entry(name, found if is_squeezed and found[-1] == shape[-1] else shape)
        layout = self._layout(entry)
        head = self._paired_head if name.split(".")[-2] in ("q_proj", "k_proj") else 0
        sources = tiled_rows(self._tiled, name) if self._tiled else None

        def split(rows: int) -> Iterator[Rows]:
            if sources is not None:
                yield from in_order(rows, sources)
                return
            for data in self._rows(name, math.ceil(rows / head) * head if head else rows):
                if head and len(shape) == 1:  # A bias is one row, with a number for each output.
                    data = _unpaired(data.reshape(shape[0], -1), head).reshape(1, -1)
                elif head:
                    data = _unpaired(data, head)
                yield _decode(data, entry, layout)

        def in_order(rows: int, sources: Tensor) -> Iterator[Rows]:
            (data,) = self._rows(name, entry.size)
            if len(shape) == 1:
                yield widen(_decode(data, entry, layout))[:, sources]
            else:
                yield from (_decode(data[x.numpy()], entry, layout) for x in sources.split(rows))

        stored = StoredTensor(shape, FLOATS.get(entry.dtype, torch.float32), split, layout)
        order = tiled_columns(self._tiled, name) if self._tiled else None
        return stored if order is None else _with_columns(stored, entry, order)

    def refuse_unused(self) -> None:
        """Call it after loading. In GGUF, a tensor's presence alone makes it part of the model."""
        if unused := self.unused():
            raise no_place(unused[0], self._architecture)

    def _float_type(self, entry: Entry) -> torch.dtype | None:
        return None if self._layout(entry) else FLOATS.get(entry.dtype, torch.float32)

    def _layout(self, entry: Entry) -> Layout | None:
        """Gates and ups that are one product stay quantized only if they are alike."""
        for kind in self._one_product:
            for own, other in permutations([f"ffn_gate{kind}", f"ffn_up{kind}"]):
                if self._tensors.get(entry.name.replace(own, other), entry).dtype != entry.dtype:
                    return None
        return _LAYOUTS.get(entry.dtype) if len(entry.shape) > 1 else None


def _usual_entries(header: Header, config: ModelConfig) -> Iterator[tuple[str, Entry]]:
    architecture = header.settings["general.architecture"]
    drafting = range(config.layers, header.settings[f"{architecture}.block_count"])
    for entry in header.tensors.values():
        if entry.name in ROPE_TENSORS or layer_of(entry.name) in drafting:
            continue
        name = usual_name(entry.name, architecture, config.family)
        if "+" in name:
            yield from _apart(name, entry, config)
        elif name.endswith((".mamba.A", ".mamba.D", ".mamba.norm.weight")):  # With a second axis.
            yield name, entry._replace(shape=(math.prod(entry.shape),))
        elif name.endswith((".conv1d.weight", ".conv.conv.weight")):  # Without its middle one.
            yield name, entry._replace(shape=(math.prod(entry.shape[:-1]), 1, entry.shape[-1]))
        else:
            yield name, entry


def _apart(name: str, entry: Entry, config: ModelConfig) -> Iterator[tuple[str, Entry]]:
    """The two projections of Gated DeltaNet whose rows it holds, one after the other."""
    scope, both, kind = name.rsplit(".", 2)
    rule = config.states.recurrence if config.states else None
    if not rule:
        raise ModelError(f"it has a tensor {entry.name}, and no recurrent layer. Fetch it again.")
    sizes = (rule.channels, rule.width) if "qkv" in both else (rule.heads, rule.heads)
    if entry.shape != (shape := (sum(sizes), config.hidden)):
        raise ModelError(f"{entry.name} has shape {entry.shape}; its config says {shape}.")
    start = entry.start
    for part, rows in zip(both.split("+"), sizes, strict=True):
        size = entry.size // sum(sizes) * rows
        own = entry._replace(shape=(rows, config.hidden), start=start, size=size)
        yield f"{scope}.{part}.{kind}", own
        start += size


def _with_columns(stored: StoredTensor, entry: Entry, order: Tensor) -> StoredTensor:
    """For a matrix whose columns multiply the inputs in that order."""
    sources = order.argsort()
    if not stored.layout:
        return stored._replace(
            split=lambda rows: (widen(x)[:, sources] for x in stored.split(rows))
        )

    block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[entry.dtype]]
    firsts = sources[::block]
    if not sources.view(-1, block).equal(firsts[:, None] + torch.arange(block)):
        # A block of the K types spans two heads, so the inputs are reordered in each step.
        def ordered(rows: int) -> Iterator[Rows]:
            return (replace(as_planes(x), order=order) for x in stored.split(rows))

        return stored._replace(split=ordered, order=order)

    def moved(rows: int) -> Iterator[Rows]:
        for part in stored.split(rows):
            assert isinstance(part, Blocks)
            blocks = part.data.view(len(part), -1, block_bytes)[:, firsts // block]
            yield Blocks(part.layout, blocks.flatten(1))

    return stored._replace(split=moved)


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
