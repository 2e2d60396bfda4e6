"""Qwen3.5 (Qwen Team, 2026): Gated DeltaNet in three layers of four, and gated attention."""

from typing import Any

from tartlet_backend.checkpoint.config import ModelConfig, Recurrence, Rotary
from tartlet_backend.checkpoint.hybrid import state_layers, with_recurrence
from tartlet_backend.checkpoint.rotary import read_rotary
from tartlet_backend.checkpoint.settings import ATTENTION, Raw, biases, head_dim, standard_config
from tartlet_backend.layers.attention import Attention
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.recurrent import GatedDeltaNet
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama

DEFAULTS: Raw = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def read_config(raw: Raw, **fields: Any) -> ModelConfig:
    def rotary(_: int) -> Rotary:
        """For text, the three axes of its multimodal rope have the same position."""
        return read_rotary(raw, head_dim(raw), partial=True)

    config = standard_config(
        raw,
        biased=biases(raw, attention_bias=ATTENTION),
        rotary=rotary,
        attention={"head_norms": "qk"},
        norm_offset=1.0,
        **fields,
    )
    rule = Recurrence(
        heads=raw["linear_num_value_heads"],
        key_heads=raw["linear_num_key_heads"],
        key_dim=raw["linear_key_head_dim"],
        value_dim=raw["linear_value_head_dim"],
        delta=True,
    )
    layers = state_layers(raw, lambda layer: (layer + 1) % raw["full_attention_interval"])
    return with_recurrence(config, layers, raw["linear_conv_kernel_dim"], rule)


def block(scope: Scope, config: ModelConfig, number: int, mlp: Sublayer | None = None) -> Block:
    attention: Sublayer
    if number in config.state_layers:
        attention = GatedDeltaNet(scope / "linear_attn", config, number)
    else:
        attention = Attention(scope / "self_attn", config, number, gated=True)
    return llama.block(scope, config, number, mlp, attention)
