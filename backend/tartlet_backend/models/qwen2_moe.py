"""Qwen1.5-MoE and Qwen2-MoE (Yang et al., 2024): Qwen2 with experts, and a shared one."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import (
    MLP,
    Raw,
    biases,
    read_experts,
    standard_config,
    windowed_layers,
)
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.experts import Experts, listed
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.mlp import GatedMLP, Sum
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def read_config(raw: Raw) -> ModelConfig:
    def is_windowed(layer: int) -> bool:
        return layer % 2 == 0 and layer < raw["max_window_layers"]

    return standard_config(
        raw,
        windowed=windowed_layers(raw, is_windowed, raw["use_sliding_window"]),
        biased=biases(raw, qkv_bias=qwen2.BIASED),
        **sparse_layers(raw, raw["num_experts"], shared=raw["shared_expert_intermediate_size"]),
    )


def sparse_layers(raw: Raw, count: int, **own: int) -> Raw:
    """The fields of the config that say which layers have experts, and what kind."""
    step = raw.get("decoder_sparse_step", 1)
    dense = raw.get("mlp_only_layers") or []
    layers = range(raw["num_hidden_layers"] if count else 0)
    sparse = [n for n in layers if (n + 1) % step == 0 and n not in dense]
    sizes = count, raw["num_experts_per_tok"], raw["moe_intermediate_size"]
    experts = read_experts(*sizes, raw.get("norm_topk_prob", False)) if sparse else None
    return {"experts": experts, "own": {"sparse": sparse, **own}}


def experts(scope: Scope, config: ModelConfig) -> Experts:
    return Experts(scope / "gate", listed(scope / "experts", config, *MLP), config)


def sparse_mlp(scope: Scope, config: ModelConfig, number: int) -> Sublayer | None:
    """None for a layer without experts."""
    if number not in config.own["sparse"]:
        return None
    if not config.own["shared"]:
        return experts(scope, config)
    shared = GatedMLP(scope / "shared_expert", config, config.own["shared"])
    gate = Projection(scope, config, config.hidden, shared_expert_gate=1)
    return Sum(experts(scope, config), shared, gate)


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    return llama.block(scope, config, number, sparse_mlp(scope / "mlp", config, number))
