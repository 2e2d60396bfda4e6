"""Qwen3-Next (Qwen Team, 2025): the layers of Qwen3.5, with the experts of Qwen2."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import qwen2_moe, qwen3_5

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}


def read_config(raw: Raw) -> ModelConfig:
    shared = raw["shared_expert_intermediate_size"]
    return qwen3_5.read_config(
        raw, **qwen2_moe.sparse_layers(raw, raw["num_experts"], shared=shared)
    )


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    return qwen3_5.block(scope, config, number, qwen2_moe.sparse_mlp(scope / "mlp", config, number))
