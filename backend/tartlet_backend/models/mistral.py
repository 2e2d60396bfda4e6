"""Mistral (Jiang et al., 2023): Llama with a sliding window."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw, standard_config, windowed_layers
from tartlet_backend.models import llama

DEFAULTS: Raw = {"max_position_embeddings": 131072, "sliding_window": 4096}


def read_config(raw: Raw) -> ModelConfig:
    return standard_config(raw, windowed=windowed_layers(raw, lambda _: True))


block = llama.block
