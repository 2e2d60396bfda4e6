"""Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases, and perhaps a window in late layers."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw, standard_config, windowed_layers
from tartlet_backend.models import llama

DEFAULTS: Raw = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
BIASED = ("q_proj", "k_proj", "v_proj")


def read_config(raw: Raw) -> ModelConfig:
    return standard_config(raw, windowed=late_layers(raw), biased=BIASED)


def late_layers(raw: Raw) -> frozenset[int]:
    return windowed_layers(raw, lambda n: n >= raw["max_window_layers"], raw["use_sliding_window"])


block = llama.block
