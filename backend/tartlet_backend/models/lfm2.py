"""LFM2 (Liquid AI, 2025): short gated convolutions in most layers, and attention in the others."""

from tartlet_backend.checkpoint.config import SILU, ModelConfig, StateConfig
from tartlet_backend.checkpoint.hybrid import state_layers, with_states
from tartlet_backend.checkpoint.settings import Raw, biases, standard_config
from tartlet_backend.layers.attention import Attention, Names
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Sublayer
from tartlet_backend.layers.mlp import GatedMLP
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.recurrent import ShortConvolution
from tartlet_backend.layers.scope import Scope

DEFAULTS: Raw = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}


def read_config(raw: Raw) -> ModelConfig:
    usual_names = {
        "intermediate_size": _mlp_width(raw),
        "rms_norm_eps": raw["norm_eps"],
        "tie_word_embeddings": raw.get("tie_embedding", raw["tie_word_embeddings"]),
    }
    config = standard_config(
        raw | usual_names,
        biased=biases(raw, conv_bias=("conv", "in_proj", "conv.out_proj")),
        attention={"head_norms": "qk"},
        activation=SILU,
        final_norm="embedding_norm",
    )
    attending = raw.get("full_attn_idxs")
    layers = state_layers(raw, lambda n: attending is not None and n not in attending, ["conv"])
    return with_states(config, StateConfig(layers, config.hidden, raw["conv_L_cache"]))


def _mlp_width(raw: Raw) -> int:
    width = int(raw.get("block_ff_dim") or raw["intermediate_size"])
    if not raw["block_auto_adjust_ff_dim"]:
        return width
    width = int(2 * width / 3)
    if (factor := raw["block_ffn_dim_multiplier"]) is not None:
        width = int(factor * width)
        width += -width % raw["block_multiple_of"]
    return width


def block(scope: Scope, config: ModelConfig, number: int) -> Block:
    attention: Sublayer
    if number in config.state_layers:
        attention = ShortConvolution(scope / "conv", config, number)
    else:
        names = Names(out="out_proj", norm="layernorm")
        attention = Attention(scope / "self_attn", config, number, names=names)
    return Block(
        number,
        attention_norm=RMSNorm(scope / "operator_norm", config),
        attention=attention,
        mlp_norm=RMSNorm(scope / "ffn_norm", config),
        mlp=GatedMLP(scope / "feed_forward", config, names=("w1", "w3", "w2")),
    )
