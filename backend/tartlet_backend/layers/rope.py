"""Rotary position embeddings, with the scalings that checkpoints use."""

import math
from typing import Any

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import Rotary
from tartlet_backend.checkpoint.rotary import DIVISORS, TRAINED, uses_long_factors


class Rope:
    def __init__(self, rotary: Rotary, context_length: int, device: torch.device) -> None:
        self._frequencies = _frequencies(rotary, context_length).to(device)
        self._magnitude = _magnitude(rotary.settings)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines for `rotate`."""
        angles = positions.float()[:, None] * self._frequencies
        cos = angles.cos() * self._magnitude
        sin = angles.sin() * self._magnitude
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def shifting(self, shifts: Tensor) -> list[Tensor]:
        """The same, to rotate stored keys further. They have the magnitude in them already."""
        return [part / self._magnitude for part in self(shifts)]


def _frequencies(rotary: Rotary, context_length: int) -> Tensor:
    rope = rotary.settings
    dims = rotary.dims
    if (kind := rope["rope_type"]) == "none":
        return torch.zeros(dims // 2)
    unscaled: Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, dims, 2).float() / dims)
    if DIVISORS in rope:
        unscaled /= torch.tensor(rope[DIVISORS])
    if kind == "longrope":
        factors = "long_factor" if uses_long_factors(rotary, context_length) else "short_factor"
        return unscaled / torch.tensor(rope[factors])
    if kind == "proportional":
        unscaled[int(rope["partial_rotary_factor"] * dims // 2) :] = 0
    # Each other scaling slows a part of each frequency by the factor, and leaves the rest.
    slowed: Tensor | float = float(kind in ("linear", "proportional"))
    if kind == "llama3":
        rotations = unscaled * rope[TRAINED] / math.tau
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        slowed = ((high - rotations) / (high - low)).clamp(0, 1)
    elif kind == "yarn":
        slowed = _yarn_ramp(rope, dims)
    return unscaled / float(rope["factor"]) * slowed + unscaled * (1 - slowed)


def _yarn_ramp(rope: dict[str, Any], dims: int) -> Tensor:
    """YaRN (Peng et al., 2023): a ramp between the pairs that rotate often and those that don't."""

    def pair_that_rotates(times: float) -> float:
        wavelength = rope[TRAINED] / times
        return dims / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    low = pair_that_rotates(rope.get("beta_fast") or 32)
    high = pair_that_rotates(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dims - 1)
    return ((torch.arange(dims // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def _magnitude(rope: dict[str, Any]) -> float:
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    stretch = math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / math.log(rope[TRAINED]))
    growth = 0.1 * stretch
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
