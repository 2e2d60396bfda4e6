"""A small model that needs no files. It has a window, biases, head norms and experts."""

import zlib

import torch

from tartlet_backend.checkpoint.stored import StoredTensor, as_stored
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.models.families import parse_config
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol import backend_pb2 as pb

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 32064,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 40,
    "mlp_only_layers": [0],
    "num_experts": 4,
    "num_experts_per_tok": 4,  # So rounding changes no choice, and each token can be judged.
    "moe_intermediate_size": 128,
}
VOCAB_SIZE = 32003  # Real models pad their vocabulary too.


class RandomWeights(Weights):
    """Any tensor that is asked for, the same each time."""

    def __contains__(self, name: str) -> bool:
        return not name.endswith(".bias") or ".self_attn." in name

    def open(self, name: str, *shape: int) -> StoredTensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator)
        # Norms are above 1, so that attention is sharp and a wrong key shows.
        values = 1.5 + 0.1 * noise if "norm" in name else noise / float(shape[-1] ** 0.5)
        return as_stored(values)


def random_checkpoint(options: BackendOptions) -> Checkpoint:
    config = parse_config(CONFIG)
    assert config
    return Checkpoint.native(config, pb.ModelInfo(vocab_size=VOCAB_SIZE), RandomWeights(), options)
