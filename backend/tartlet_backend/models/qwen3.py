"""Qwen3 (Yang et al., 2025): Qwen2 with a norm on each query and key head in place of biases."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import ATTENTION, Raw, biases, standard_config
from tartlet_backend.models import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def read_config(raw: Raw) -> ModelConfig:
    return standard_config(
        raw,
        windowed=qwen2.late_layers(raw),
        biased=biases(raw, attention_bias=ATTENTION),
        attention={"head_norms": "qk"},
    )


block = llama.block
