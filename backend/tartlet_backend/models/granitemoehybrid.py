"""Granite 4 (IBM, 2025): Mamba 2 in most layers or in none, and an MLP beside any experts."""

import math

from tartlet_backend.checkpoint.config import NO_ROTARY, ModelConfig, ModelError, Recurrence
from tartlet_backend.checkpoint.hybrid import state_layers, with_recurrence
from tartlet_backend.checkpoint.settings import ATTENTION, Raw, biases, read_experts
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.mlp import GatedMLP, Sum
from tartlet_backend.layers.recurrent import Mamba2
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import granite, granitemoe

DEFAULTS = granitemoe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


def read_config(raw: Raw) -> ModelConfig:
    sizes = raw["num_local_experts"], raw["num_experts_per_tok"], raw["intermediate_size"]
    of_mamba = biases(raw, mamba_conv_bias=["conv1d"], mamba_proj_bias=["in_proj", "out_proj"])
    config = granite.with_factors(
        raw | {"intermediate_size": raw["shared_intermediate_size"]},
        biases(raw, attention_bias=ATTENTION) + of_mamba,
        experts=read_experts(*sizes) if raw["num_local_experts"] else None,
        rotary=None if raw.get("position_embedding_type") == "rope" else lambda _: NO_ROTARY,
    )
    kinds = {"layer_types": raw.get("layers_block_type") or raw.get("layer_types")}
    layers = state_layers(raw | kinds, lambda _: True)
    if layers and list(raw.get("time_step_limit") or NO_LIMITS[0]) not in NO_LIMITS:
        limit = raw["time_step_limit"]
        raise ModelError(f"its time_step_limit is {limit}, and Tartlet's Mamba 2 has no limit.")
    if not config.experts and not config.intermediate:
        raise ModelError("it has no experts, and its shared_intermediate_size is 0.")
    heads = raw["mamba_n_heads"]
    value_dim = int(raw["mamba_expand"] * config.hidden) // heads
    rule = Recurrence(heads, raw["mamba_n_groups"], raw["mamba_d_state"], value_dim, delta=False)
    return with_recurrence(config, layers, raw["mamba_d_conv"], rule)


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    mamba = Mamba2(scope / "mamba", config, number) if number in config.state_layers else None
    return granite.block(scope, config, number, _mlp(scope, config), mamba)


def _mlp(scope: Scope, config: ModelConfig) -> Sublayer:
    experts = granitemoe.experts(scope / "block_sparse_moe", config) if config.experts else None
    if experts and not config.intermediate:
        return experts
    shared = GatedMLP(scope / "shared_mlp", config, names=("input_linear", "output_linear"))
    return Sum(experts, shared) if experts else shared
