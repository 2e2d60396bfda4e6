"""OLMo 2 (Team OLMo, 2024): the norms come after the sublayers, and on all queries and keys."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import ATTENTION, Raw, biases, standard_config
from tartlet_backend.layers.attention import Attention
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.mlp import GatedMLP
from tartlet_backend.layers.norm import NoNorm, PostNorm
from tartlet_backend.layers.scope import Scope

DEFAULTS: Raw = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def read_config(raw: Raw) -> ModelConfig:
    biased = biases(raw, attention_bias=ATTENTION)
    return standard_config(raw, biased=biased, ignored=["sliding_window"])


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    attention = Attention(scope / "self_attn", config, number, wide_norms=True)
    mlp = GatedMLP(scope / "mlp", config)
    return Block(
        number,
        attention_norm=NoNorm(scope),
        attention=PostNorm(attention, scope / "post_attention_layernorm", config),
        mlp_norm=NoNorm(scope),
        mlp=PostNorm(mlp, scope / "post_feedforward_layernorm", config),
    )
