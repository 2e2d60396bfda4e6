"""gpt-oss (OpenAI, 2025): experts with a clamped SwiGLU, attention sinks, and short windows."""

from tartlet_backend.checkpoint.config import Activation, ModelConfig
from tartlet_backend.checkpoint.settings import (
    ATTENTION,
    Raw,
    biases,
    read_experts,
    standard_config,
    windowed_layers,
)
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.experts import Experts, interleaved
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama

DEFAULTS: Raw = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read_config(raw: Raw) -> ModelConfig:
    count = raw.get("num_experts") or raw["num_local_experts"]
    return standard_config(
        raw | {"rope_parameters": raw.get("rope_parameters") or YARN},
        windowed=windowed_layers(raw, lambda layer: layer % 2 == 0),
        biased=biases(raw, attention_bias=ATTENTION),
        attention={"has_sinks": True},
        activation=Activation(
            float(raw["swiglu_alpha"]), offset=1.0, limit=float(raw["swiglu_limit"])
        ),
        experts=read_experts(count, raw["num_experts_per_tok"], raw["intermediate_size"]),
    )


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    stacks = interleaved(scope / "mlp" / "experts", config)
    experts = Experts(scope / "mlp" / "router", stacks, config, router_bias=True)
    return llama.block(scope, config, number, experts)
