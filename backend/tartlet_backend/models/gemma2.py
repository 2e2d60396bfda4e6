"""Gemma 2 (Google, 2024): a norm on both sides of each sublayer, soft caps, and windows."""

from typing import Any

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import (
    ATTENTION,
    Raw,
    biases,
    not_causal,
    read_activation,
    standard_config,
    windowed_layers,
)
from tartlet_backend.layers.attention import Attention
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.mlp import GatedMLP
from tartlet_backend.layers.norm import PostNorm, RMSNorm
from tartlet_backend.layers.scope import Scope

DEFAULTS: Raw = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def read_config(raw: Raw) -> ModelConfig:
    softcap = float(raw["attn_logit_softcapping"] or 0)
    return gemma_config(
        raw,
        windowed=windowed_layers(raw, lambda layer: layer % 2 == 0),
        attention={"scale": raw["query_pre_attn_scalar"] ** -0.5, "softcap": softcap},
        norm_offset=1.0,
    )


def gemma_config(raw: Raw, **fields: Any) -> ModelConfig:
    if raw.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise not_causal("use_bidirectional_attention is on")
    return standard_config(
        raw,
        biased=biases(raw, attention_bias=ATTENTION),
        activation=read_activation(raw, "hidden_activation"),
        embedding_scale=raw["hidden_size"] ** 0.5,
        logit_softcap=float(raw["final_logit_softcapping"] or 0),
        **fields,
    )


def block(scope: Scope, config: ModelConfig, number: int, mlp: Sublayer | None = None) -> Block:
    attention = Attention(scope / "self_attn", config, number)
    mlp = mlp or GatedMLP(scope / "mlp", config)
    return Block(
        number,
        attention_norm=RMSNorm(scope / "input_layernorm", config),
        attention=PostNorm(attention, scope / "post_attention_layernorm", config),
        mlp_norm=RMSNorm(scope / "pre_feedforward_layernorm", config),
        mlp=PostNorm(mlp, scope / "post_feedforward_layernorm", config),
    )
