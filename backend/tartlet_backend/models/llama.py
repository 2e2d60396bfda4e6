"""Llama (Touvron et al., 2023), and all that has its architecture, such as SmolLM2."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import ATTENTION, MLP, Raw, biases, standard_config
from tartlet_backend.layers.attention import Attention
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.mlp import GatedMLP
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.scope import Scope

DEFAULTS: Raw = {"max_position_embeddings": 2048}


def read_config(raw: Raw) -> ModelConfig:
    biased = biases(raw, attention_bias=ATTENTION, mlp_bias=MLP)
    return standard_config(raw, biased=biased, ignored=["sliding_window"])


def block(
    scope: Scope,
    config: ModelConfig,
    number: int,
    mlp: Sublayer | None = None,
    attention: Sublayer | None = None,
) -> Block:
    """Other families give it their own sublayers."""
    return Block(
        number,
        attention_norm=RMSNorm(scope / "input_layernorm", config),
        attention=attention or Attention(scope / "self_attn", config, number),
        mlp_norm=RMSNorm(scope / "post_attention_layernorm", config),
        mlp=mlp or GatedMLP(scope / "mlp", config),
    )
