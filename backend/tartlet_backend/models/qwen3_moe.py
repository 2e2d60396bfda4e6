"""Qwen3 with experts (Yang et al., 2025), such as Qwen3-30B-A3B and Qwen3-Coder."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import (
    ATTENTION,
    Raw,
    all_windowed,
    biases,
    standard_config,
)
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama, qwen2, qwen2_moe

DEFAULTS = qwen2.DEFAULTS | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def read_config(raw: Raw) -> ModelConfig:
    return standard_config(
        raw,
        windowed=all_windowed(raw) if raw["use_sliding_window"] else frozenset(),
        biased=biases(raw, attention_bias=ATTENTION),
        attention={"head_norms": "qk"},
        **qwen2_moe.sparse_layers(raw, raw.get("num_local_experts") or raw["num_experts"]),
    )


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    mlp = qwen2_moe.experts(scope / "mlp", config) if number in config.own["sparse"] else None
    return llama.block(scope, config, number, mlp)
