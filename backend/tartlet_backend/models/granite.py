"""Granite 3 (IBM, 2024): Llama with four constant factors."""

from collections.abc import Iterable
from typing import Any

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import ATTENTION, MLP, Raw, biases, standard_config
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.norm import Scaled
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models import llama

DEFAULTS = llama.DEFAULTS | {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def read_config(raw: Raw) -> ModelConfig:
    return with_factors(raw, biases(raw, attention_bias=ATTENTION, mlp_bias=MLP))


def with_factors(raw: Raw, biased: Iterable[str], **fields: Any) -> ModelConfig:
    return standard_config(
        raw,
        biased=biased,
        ignored=["sliding_window"],
        attention={"scale": float(raw["attention_multiplier"])},
        embedding_scale=float(raw["embedding_multiplier"]),
        logit_scale=1 / raw["logits_scaling"],
        own={"residual": float(raw["residual_multiplier"])},
        **fields,
    )


def block(scope: Scope, config: ModelConfig, number: int, *sublayers: Sublayer | None) -> Block:
    block = llama.block(scope, config, number, *sublayers)
    block.attention = Scaled(block.attention, scope, config.own["residual"])
    block.mlp = Scaled(block.mlp, scope, config.own["residual"])
    return block
