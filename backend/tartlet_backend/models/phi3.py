"""Phi-3 and Phi-4 (Abdin et al., 2024): Llama with fused projections, and LongRoPE on a part."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.rotary import read_rotary
from tartlet_backend.checkpoint.settings import Raw, all_windowed, head_dim, standard_config
from tartlet_backend.layers.attention import Attention
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.mlp import GatedMLP
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.scope import Scope

DEFAULTS: Raw = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def read_config(raw: Raw) -> ModelConfig:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its earlier names.
        rope = rope | {"rope_type": "longrope"}
    rotary = read_rotary(raw | {"rope_scaling": rope}, head_dim(raw), partial=True)
    return standard_config(raw, windowed=all_windowed(raw), rotary=lambda _: rotary)


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    return Block(
        number,
        attention_norm=RMSNorm(scope / "input_layernorm", config),
        attention=Attention(scope / "self_attn", config, number, fused=True),
        mlp_norm=RMSNorm(scope / "post_attention_layernorm", config),
        mlp=GatedMLP(scope / "mlp", config, names=("gate_up_proj", "down_proj")),
    )
