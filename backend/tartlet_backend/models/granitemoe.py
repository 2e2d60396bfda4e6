"""Granite 3 with experts (IBM, 2024)."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import ATTENTION, Raw, biases, read_experts
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.experts import Experts, stacked
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import granite

DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def read_config(raw: Raw) -> ModelConfig:
    sizes = raw["num_local_experts"], raw["num_experts_per_tok"], raw["intermediate_size"]
    biased = biases(raw, attention_bias=ATTENTION)
    return granite.with_factors(raw, biased, experts=read_experts(*sizes))


def experts(scope: Scope, config: ModelConfig) -> Experts:
    if "router.weight" in scope:  # With the names that transformers has in memory.
        return Experts(scope / "router", stacked(scope / "experts", config), config)
    stacks = stacked(scope, config, "input_linear.weight", "output_linear.weight")
    return Experts(scope / "router" / "layer", stacks, config)


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    return granite.block(scope, config, number, experts(scope / "block_sparse_moe", config))
