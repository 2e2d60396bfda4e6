"""Olmo 3 (Team Olmo, 2025): OLMo 2 with windows, in which the rope is not scaled."""

from tartlet_backend.checkpoint.config import ModelConfig, Rotary
from tartlet_backend.checkpoint.rotary import rotary_by_kind
from tartlet_backend.checkpoint.settings import (
    ATTENTION,
    Raw,
    biases,
    head_dim,
    standard_config,
    windowed_layers,
)
from tartlet_backend.models import olmo2

THETA = 500000.0
DEFAULTS = olmo2.DEFAULTS | {"sliding_window": 4096, "rope_theta": THETA}


def read_config(raw: Raw) -> ModelConfig:
    windowed = windowed_layers(raw, lambda layer: (layer + 1) % 4)

    def rotary(layer: int) -> Rotary:
        theta = THETA if layer in windowed else raw["rope_theta"]  # As transformers has it.
        return rotary_by_kind(raw, head_dim(raw), layer in windowed, theta)

    return standard_config(raw, windowed, biases(raw, attention_bias=ATTENTION), rotary=rotary)


block = olmo2.block
