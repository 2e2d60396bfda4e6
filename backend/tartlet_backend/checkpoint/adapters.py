"""LoRA adapters in PEFT's format."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelError, read_json
from tartlet_backend.checkpoint.peft_config import Module, check_plain_lora, scales_of
from tartlet_backend.checkpoint.weights import usual_name

_NAME = re.compile(r"base_model\.model\.(.*?\.(\d+)\..+)\.lora_[AB]\.weight")
LONGEST_NAME = 512
Projections = dict[str, tuple[int, int]]  # The outputs and the inputs of each, by its name.


class Misfit(Exception):
    """The adapter is sound, but made for another model."""


class Delta(NamedTuple):
    """Adds scale * x @ down.T @ up to a projection's output. Both have a row for each rank."""

    down: Tensor
    up: Tensor
    scale: float = 1.0

    def to(self, device: torch.device, dtype: torch.dtype) -> "Delta":
        """With a scale of 1."""
        up = (self.up.float() * self.scale).contiguous()
        return Delta(self.down.to(device, dtype), up.to(device, dtype))


class Adapter(NamedTuple):
    deltas: dict[str, Delta]  # By the projection's name.
    digest: str

    @property
    def rank(self) -> int:
        return max((len(delta.down) for delta in self.deltas.values()), default=0)


def load_adapter(
    path: Path, projections: Projections, device: torch.device, dtype: torch.dtype
) -> Adapter:
    settings = read_json(path / "adapter_config.json")
    check_plain_lora(settings)
    try:
        data = (path / "adapter_model.safetensors").read_bytes()
        tensors = load(data)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"its adapter_model.safetensors can't be read: {error}") from None
    deltas = read_adapter(settings, tensors, projections, scales_of)
    scales = [delta.scale for delta in deltas.values()]
    digest = xxhash.xxh3_128_hexdigest(json.dumps(scales).encode() + data)
    return Adapter({name: delta.to(device, dtype) for name, delta in deltas.items()}, digest)


def read_adapter(
    settings: dict[str, Any],
    tensors: dict[str, Tensor],
    projections: Projections,
    find_scales: Callable[[dict[str, Any], list[Module]], list[float]],
) -> dict[str, Delta]:
    check_plain_lora(settings)
    halves = {}
    modules = []
    of_text = [name for name in tensors if usual_name(name.removeprefix("base_model.model."))]
    if tensors and not of_text:
        raise Misfit("it adapts only the parts for images, which Tartlet doesn't load")
    for name in sorted(of_text):
        match = _NAME.fullmatch(name) if len(name) <= LONGEST_NAME else None
        if not match:
            raise ModelError(f"it has {name}; only the layers' projections can be adapted.")
        down, up = (tensors.get(f"base_model.model.{match[1]}.lora_{x}.weight") for x in "AB")
        if down is None or up is None or down.dim() != 2 or up.shape[1:] != down.shape[:1]:
            raise ModelError(f"{name} has no matching other half.")
        projection = usual_name(match[1]) or ""
        if projection not in projections and re.search(r"\.(experts|router|gate)\b", projection):
            raise Misfit(f"it has {match[1]}, and experts and their routers can't be adapted")
        if projections.get(projection) != (len(up), down.shape[1]):
            raise Misfit(f"its {match[1]} is {len(up)} by {down.shape[1]}, which this model lacks")
        if ".lora_A." in name:
            if projection in halves:
                raise ModelError(f"it has {projection} twice, under two names.")
            halves[projection] = down, up.T
            modules.append(Module(match[1], int(match[2]), len(down)))
    scaled = zip(halves.items(), find_scales(settings, modules), strict=True)
    return {projection: Delta(*pair, scale) for (projection, pair), scale in scaled}
