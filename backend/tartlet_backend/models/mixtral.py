"""Mixtral (Jiang et al., 2024): Mistral with experts."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw, all_windowed, read_experts, standard_config
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.experts import Experts, listed
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama

DEFAULTS: Raw = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def read_config(raw: Raw) -> ModelConfig:
    count = raw.get("num_experts") or raw["num_local_experts"]
    experts = read_experts(count, raw["num_experts_per_tok"], raw["intermediate_size"])
    return standard_config(raw, windowed=all_windowed(raw), experts=experts)


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    mlp = scope / ("mlp" if "mlp.gate.weight" in scope else "block_sparse_moe")
    stacks = listed(mlp / "experts", config, gate="w1", up="w3", down="w2")
    return llama.block(scope, config, number, Experts(mlp / "gate", stacks, config))
