"""The text model of Gemma 4 12B: Gemma 4 without per-layer embeddings or experts."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw
from tartlet_backend.models import gemma4

DEFAULTS = gemma4.DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}


def read_config(raw: Raw) -> ModelConfig:
    return gemma4.read_config(raw | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


block = gemma4.block
