"""Reads safetensors checkpoints in FP8, AWQ, GPTQ and MXFP4.

Each quantized matrix is several tensors there. It goes by the name that it had in 16 bits.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from tartlet_backend.checkpoint import layouts
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.layouts import MXFP4, RUN, Layout
from tartlet_backend.checkpoint.quantization_config import Quantization
from tartlet_backend.checkpoint.quantized import Quantized, pack_rows
from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.checkpoint.weights import FLOATS, Entry, Weights, not_finite

# Scales for engines that also round activations and KV to FP8.
_NOT_FOR_WEIGHTS = ("input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight rows lies.
Opener = Callable[[tuple[int, ...]], StoredTensor]


class QuantizedWeights(Weights):
    is_plain = False

    def __init__(self, entries: Iterable[tuple[str, Entry]], quantization: Quantization) -> None:
        super().__init__(each for each in entries if not each[0].endswith(_NOT_FOR_WEIGHTS))
        self._quantization = quantization
        self._openers: dict[str, Opener] = {}
        method = quantization.method
        for name, entry in self.entries.items():
            if method == "fp8" and entry.dtype == "F8_E4M3":
                layout = self._plan_fp8(name)
            elif method == "mxfp4" and name.endswith("_blocks"):
                layout = MXFP4
                usual = name.removesuffix("_blocks")
                self._openers[usual] = partial(self._open_mxfp4, usual)
            elif method in ("awq", "gptq", "gptq_v2") and name.endswith(".qweight"):
                layout = self._plan_integers(name.removesuffix(".qweight"))
            else:
                continue
            if layout.block < RUN:
                raise ModelError(
                    f"the groups of {entry.name} are no multiple of {RUN} weights. Use the "
                    "original checkpoint, with --quantize if you like."
                )
            self.layouts.add(layout)

    def __contains__(self, name: str) -> bool:
        return name in self._openers or super().__contains__(name)

    def open(self, name: str, *shape: int) -> StoredTensor:
        opener = self._openers.get(name)
        return opener(shape) if opener else super().open(name, *shape)

    def _plan_fp8(self, name: str) -> Layout:
        """Despite its name, weight_scale_inv multiplies too."""
        entry = self.entries[name]
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self.entries else f"{name}_scale"
        found = self._entry(scales).shape
        *stack, rows, inputs = (1, 1, *entry.shape)[-max(2, len(entry.shape)) :]
        for height, width in (*self._quantization.blocks, (1, inputs), (rows, inputs)):
            grid = [*stack, -(-rows // max(height, 1)), -(-inputs // max(width, 1))]
            if [size for size in grid if size != 1] == [size for size in found if size != 1]:
                layout = layouts.fp8(math.gcd(width, inputs))
                self._openers[name] = partial(self._open_fp8, name, scales, layout, height, width)
                return layout
        raise ModelError(f"{scales} has shape {found}, which fits no blocks of {entry.shape}.")

    def _open_fp8(
        self,
        name: str,
        scales: str,
        layout: Layout,
        height: int,
        width: int,
        shape: tuple[int, ...],
    ) -> StoredTensor:
        """`height` rows and `width` inputs share a scale."""
        entry = self._entry(name, shape)
        *_, outputs, inputs = shape

        def split(rows: int) -> Iterator[Quantized]:
            grid = self._whole(scales).float().view(-1, -(-outputs // height), -(-inputs // width))
            columns = torch.arange(0, inputs, layout.block)[:, None] // width
            for number, data in enumerate(self._rows(name, rows)):
                row = number * rows + torch.arange(len(data))
                planes = {"scales": grid[row // outputs, row % outputs // height, columns]}
                planes["codes"] = pack_rows(torch.from_numpy(data), 8)
                yield _checked(Quantized(layout, planes), entry)

        return StoredTensor(shape, torch.float32, split, layout)

    def _open_mxfp4(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        runs = *shape[:-1], math.ceil(shape[-1] / RUN)
        entry = self._typed(f"{name}_blocks", "U8", (*runs, RUN // 2))
        self._typed(f"{name}_scales", "U8", runs)

        def split(rows: int) -> Iterator[Quantized]:
            parts = self._rows(f"{name}_blocks", rows, 2), self._rows(f"{name}_scales", rows)
            for pairs, exponents in (map(torch.from_numpy, x) for x in zip(*parts, strict=True)):
                planes = {"scales": (exponents.T.short() << 7).view(torch.bfloat16)}
                planes["codes"] = pack_rows(_fields(pairs, 4), 4)
                yield _checked(Quantized(MXFP4, planes), entry)

        return StoredTensor(shape, torch.float32, split, MXFP4)

    def _plan_integers(self, module: str) -> Layout:
        """The bits and the groups may differ from module to module."""
        codes, scales, zeros = (
            self._entry(f"{module}.{x}") for x in ("qweight", "scales", "qzeros")
        )
        if any(len(entry.shape) != 2 or not entry.size for entry in (codes, scales, zeros)):
            raise ModelError(f"the tensors of {module} are not all matrices. Fetch it again.")
        groups, outputs = scales.shape
        bits = 32 * zeros.shape[1] // outputs
        is_awq = self._quantization.method == "awq"
        if bits not in ((4,) if is_awq else (4, 8)):
            raise ModelError(f"{module} has {bits} bits. Use a checkpoint of 4 bits, or GPTQ of 8.")
        inputs = codes.shape[0] * (1 if is_awq else 32 // bits)
        if inputs % groups:
            raise ModelError(
                f"the {inputs:,} inputs of {module} don't divide into {groups} groups."
            )
        layout = layouts.with_zero_points(bits, inputs // groups, scales.dtype == "F16")
        self._openers[f"{module}.weight"] = partial(self._open_integers, module, layout, groups)
        return layout

    def _open_integers(
        self, module: str, layout: Layout, groups: int, shape: tuple[int, ...]
    ) -> StoredTensor:
        """Both formats are transposed. AWQ packs rows into a word, and GPTQ inputs."""
        outputs, inputs = shape
        bits = layout.bits
        method = self._quantization.method
        packed = (inputs, outputs // 8) if method == "awq" else (inputs * bits // 32, outputs)
        entry = self._typed(f"{module}.qweight", "I32", packed)
        self._typed(f"{module}.qzeros", "I32", (groups, outputs * bits // 32))
        self._entry(f"{module}.scales", (groups, outputs))
        order = self._order(f"{module}.g_idx", groups, inputs)

        def by_row(words: Tensor) -> Tensor:
            fields = _fields(words, bits)
            if method == "awq":
                fields = fields.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
            return fields

        def split(rows: int) -> Iterator[Quantized]:
            rows += -rows % 8
            words = self._whole(f"{module}.qweight")
            zeros = by_row(self._whole(f"{module}.qzeros")).int()
            if method == "gptq":  # Its first version stores one less.
                zeros = zeros + 1 & 2**bits - 1
            scales = self._whole(f"{module}.scales").to(getattr(torch, layout.scale_type))
            of_block = torch.arange(0, inputs, layout.block) // (inputs // groups)
            minimums = (zeros - layout.zero).to(torch.int8)
            for first in range(0, outputs, rows):
                own = slice(first, first + rows)
                if method == "awq":
                    codes = by_row(words[:, first // 8 : own.stop // 8]).T
                else:
                    codes = _fields(words[:, own].T, bits)
                planes = dict.fromkeys(("scales", "offsets"), scales[of_block, own])
                planes["minimums"] = minimums[of_block, own]
                planes["codes"] = pack_rows(codes if order is None else codes[:, order], bits)
                yield _checked(Quantized(layout, planes, order), entry)

        return StoredTensor(shape, torch.float32, split, layout, order)

    def _order(self, name: str, groups: int, inputs: int) -> Tensor | None:
        """With desc_act, GPTQ scatters each group among the inputs. This order gathers them."""
        if name not in self.entries:
            return None
        self._typed(name, "I32", (inputs,))
        group_of = self._whole(name).long()
        order: Tensor = group_of.argsort(stable=True)
        if not group_of[order].equal(torch.arange(inputs) // (inputs // groups)):
            raise ModelError(f"{name} doesn't make {groups} groups of one size.")
        return None if order.equal(torch.arange(inputs)) else order

    def _typed(self, name: str, dtype: str, shape: tuple[int, ...]) -> Entry:
        if (entry := self._entry(name, shape)).dtype != dtype:
            raise ModelError(f"{entry.name} is {entry.dtype}, and not {dtype}.")
        return entry

    def _whole(self, name: str) -> Tensor:
        entry = self.entries[name]
        if not (dtype := (FLOATS | {"I32": torch.int32}).get(entry.dtype)):
            raise ModelError(f"{entry.name} is {entry.dtype}, and not a float of 16 or 32 bits.")
        (data,) = self._rows(name, entry.size)
        return torch.from_numpy(data).view(dtype).view(entry.shape)


def _checked(rows: Quantized, entry: Entry) -> Quantized:
    if not rows.planes["scales"].isfinite().all():
        raise not_finite(entry)
    return rows


def _fields(words: Tensor, bits: int) -> Tensor:
    """The numbers of 4 or 8 bits within each row, lowest first, as bytes."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)
