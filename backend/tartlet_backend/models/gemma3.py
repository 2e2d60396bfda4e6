"""Gemma 3 (Google, 2025): Gemma 2 with norms on the heads, and a faster rope within windows."""

from tartlet_backend.checkpoint.config import ModelConfig, Rotary
from tartlet_backend.checkpoint.rotary import rotary_by_kind
from tartlet_backend.checkpoint.settings import Raw, windowed_layers
from tartlet_backend.models import gemma2

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def read_config(raw: Raw) -> ModelConfig:
    windowed = windowed_layers(raw, lambda layer: (layer + 1) % raw["sliding_window_pattern"])

    def rotary(layer: int) -> Rotary:
        theta = raw["rope_local_base_freq" if layer in windowed else "rope_theta"]
        return rotary_by_kind(raw, raw["head_dim"], layer in windowed, theta)

    # transformers ignores attn_logit_softcapping from this family on.
    attention = {"scale": raw["query_pre_attn_scalar"] ** -0.5, "head_norms": "qk"}
    return gemma2.gemma_config(
        raw, windowed=windowed, rotary=rotary, attention=attention, norm_offset=1.0
    )


block = gemma2.block
