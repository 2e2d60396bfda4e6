"""SmolLM3 (Bakouch et al., 2025): Llama without positions in every fourth layer."""

from tartlet_backend.checkpoint.config import NO_ROTARY, ModelConfig
from tartlet_backend.checkpoint.rotary import read_rotary
from tartlet_backend.checkpoint.settings import (
    ATTENTION,
    MLP,
    Raw,
    biases,
    head_dim,
    standard_config,
    windowed_layers,
)
from tartlet_backend.models import llama

DEFAULTS: Raw = {
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
    "sliding_window": None,
}


def read_config(raw: Raw) -> ModelConfig:
    layers = range(raw["num_hidden_layers"])
    # Despite the name, 1 is for a layer that has a rope.
    rotates = raw.get("no_rope_layers") or [(n + 1) % raw["no_rope_layer_interval"] for n in layers]
    rotary = read_rotary(raw, head_dim(raw))
    return standard_config(
        raw,
        windowed=windowed_layers(raw, lambda n: raw.get("use_sliding_window") and not rotates[n]),
        biased=biases(raw, attention_bias=ATTENTION, mlp_bias=MLP),
        rotary=lambda layer: rotary if rotates[layer] else NO_ROTARY,
    )


block = llama.block
