"""Adapters and steering on the device, in two forms.

A replay has fixed addresses, so its rows gather them from *slots*, by a number that is 0 for none.
A step that is not replayed multiplies each adapter's rows together, at any rank.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.checkpoint.adapters import Adapter, Delta
from tartlet_backend.executor import inputs
from tartlet_backend.kernels.arrays import send, upload
from tartlet_backend.kernels.reference import Kernels, LoraSlots
from tartlet_backend.layers.scope import ProductShape
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.plan import ADAPTER_SLOTS, STEERING_SLOTS, Numbers, Steering, StepPlan
from tartlet_backend.plan.slots import Slots

MAX_SLOT_RANK = 64  # Of the operator's adapters.


class Varied(IntEnum):
    """There is a replay for each, so that no step runs kernels that none of its rows needs."""

    NOT = 0
    STEERED = 1
    ADAPTED = 2  # And maybe steered.

    @staticmethod
    def of(plan: StepPlan) -> "Varied":
        has_adapters = any(variant.adapter for variant in plan.variants)
        return Varied.ADAPTED if has_adapters else Varied(bool(plan.variants))


@dataclass
class SlottedVariants:
    kernels: Kernels
    loras: dict[str, LoraSlots]  # By product.
    vectors: Tensor  # [layers, slots, hidden]
    adapter_slots: Tensor  # For each row.
    steering_slots: Tensor

    def adapt(self, product: str, out: Tensor, x: Tensor) -> None:
        if lora := self.loras.get(product):
            self.kernels.add_lora(out, x, self.adapter_slots, lora)

    def steer(self, layer: int, residual: Tensor) -> None:
        self.kernels.steer(residual, self.steering_slots, self.vectors[layer])


@dataclass
class VariantsByRows:
    products: dict[str, ProductShape]
    adapted: list[tuple[Tensor, Adapter]]  # Each with its rows.
    steered: list[tuple[Tensor, dict[int, Tensor]]]

    def adapt(self, product: str, out: Tensor, x: Tensor) -> None:
        parts = self.products[product].parts
        for rows, adapter in self.adapted:
            for part, columns in parts.items():
                if delta := adapter.deltas.get(part):
                    added = x[rows].to(delta.down.dtype) @ delta.down.T @ delta.up
                    out[:, columns].index_add_(0, rows, added.to(out.dtype))

    def steer(self, layer: int, residual: Tensor) -> None:
        for rows, vectors in self.steered:
            if layer in vectors:
                residual[rows] += vectors[layer]


class VariantStore:
    def __init__(self, decoder: Decoder, adapters: dict[str, Adapter], upload_rank: int) -> None:
        """The slots fit the operator's `adapters` up to the limits, and any upload to that rank."""
        config = decoder.config
        self.adapters = adapters
        self.uploads: dict[str, Adapter] = {}  # On the host. They compute only from a slot.
        self._kernels = decoder.kernels
        self._device = decoder.kernels.device
        self._products = decoder.products
        most_rank = max(MAX_SLOT_RANK, upload_rank)
        self.slotted = {name: each for name, each in adapters.items() if each.rank <= most_rank}
        count = ADAPTER_SLOTS if upload_rank else min(ADAPTER_SLOTS, len(self.slotted))
        self.loras = self._make_loras(count, upload_rank)
        self.kinds = list(Varied) if count else [Varied.NOT, Varied.STEERED]
        self._in_slots: dict[int, Adapter] = {}  # Views of them.
        shape = config.layers, 1 + STEERING_SLOTS, config.hidden
        self._vectors = torch.zeros(shape, device=self._device)
        self._adapter_slots = Slots[str](count)
        self._steering_slots = Slots[Steering](STEERING_SLOTS)

    def by_rows(self, plan: StepPlan) -> VariantsByRows:
        by_adapter: dict[str, list[int]] = {}
        steered = []
        for (adapter, steering), rows in plan.variants.items():
            if adapter:
                by_adapter.setdefault(adapter, []).extend(rows)
            if steering:
                steered.append((upload(rows, np.int64, self._device), self._upload(steering)))
        adapted = [
            (upload(rows, np.int64, self._device), self._on_device(name))
            for name, rows in by_adapter.items()
        ]
        return VariantsByRows(self._products, adapted, steered)

    def fit_slots(self, plan: StepPlan) -> bool:
        names = (variant.adapter for variant in plan.variants)
        return all(name in self.slotted or name not in self.adapters for name in names)

    def by_slots(
        self, varied: Varied, adapter_slots: Tensor, steering_slots: Tensor
    ) -> SlottedVariants:
        loras = self.loras if varied is Varied.ADAPTED else {}
        return SlottedVariants(self._kernels, loras, self._vectors, adapter_slots, steering_slots)

    def fill_slots(self, plan: StepPlan) -> Numbers:
        """Loads what is missing. Gives the rows' adapter slots, and their steering slots."""
        numbers = np.zeros((2, plan.row_count), np.int64)
        for (adapter, steering), rows in plan.variants.items():
            if adapter:
                numbers[0, rows] = 1 + self._adapter_slots.load(adapter, self._load_adapter)
            if steering:
                numbers[1, rows] = 1 + self._steering_slots.load(steering, self._load_steering)
        return numbers

    def _on_device(self, name: str) -> Adapter:
        if name in self.adapters:
            return self.adapters[name]
        return self._in_slots[self._adapter_slots.load(name, self._load_adapter)]

    def _make_loras(self, count: int, upload_rank: int) -> dict[str, LoraSlots]:
        """Only for the products that some adapter may change."""
        rank = max([upload_rank, *(adapter.rank for adapter in self.slotted.values())])
        changed = {part for adapter in self.slotted.values() for part in adapter.deltas}
        loras = {}
        for name, shape in self._products.items():
            if upload_rank or not changed.isdisjoint(shape.outputs):
                parts = len(shape.outputs)
                loras[name] = LoraSlots(
                    down=self._empty(count, parts, rank, shape.inputs),
                    up=self._empty(count, rank, shape.columns[-1]),
                    ranks=upload(np.zeros((count, parts)), np.int64, self._device),
                    columns=upload(shape.columns, np.int64, self._device),
                    host_columns=shape.columns,
                )
        return loras

    def _load_adapter(self, name: str, slot: int) -> None:
        deltas = (self.adapters.get(name) or self.uploads[name]).deltas
        views = {}
        for product, lora in self.loras.items():
            ranks = []
            for number, (part, columns) in enumerate(self._products[product].parts.items()):
                delta = deltas.get(part)
                ranks.append(rank := len(delta.down) if delta else 0)
                if delta:
                    down = lora.down[slot, number, :rank].copy_(send(delta.down, self._device))
                    up = lora.up[slot, :rank, columns]
                    torch.mul(send(delta.up, self._device).float(), delta.scale, out=up)
                    views[part] = Delta(down, up)
            lora.ranks[slot] = upload(ranks, np.int64, self._device)
        self._in_slots[slot] = Adapter(views, "")

    def _load_steering(self, steering: Steering, slot: int) -> None:
        self._vectors[:, 1 + slot].zero_()
        for layer, vector in self._upload(steering).items():
            self._vectors[layer, 1 + slot] = vector

    def _upload(self, steering: Steering) -> dict[int, Tensor]:
        by_layer = dict(steering)
        vectors = inputs.vectors(list(by_layer.values()), self._device)
        return dict(zip(by_layer, vectors, strict=True))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._kernels.lora_dtype, device=self._device)
