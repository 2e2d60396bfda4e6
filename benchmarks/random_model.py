"""A model folder with random weights and a tokenizer made on the spot, so no network is needed."""

import json
import math
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SHARD_BYTES = 4e9
QWEN3_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
LLAMA3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_5_08B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def make(shape: dict, folder: Path, device: str) -> None:
    """`device` only draws the numbers."""
    config = AutoConfig.for_model(**shape, max_position_embeddings=32768, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    _save({name: x.data for name, x in model.named_parameters()}, folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    longer = map("".join, product(alphabet[:64], repeat=3))
    pieces = [*alphabet, *longer][: config.vocab_size]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": alphabet[0]}))


def _save(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """A large model goes into shards, since each file is first made in the host's memory."""
    shards = math.ceil(sum(x.nbytes for x in tensors.values()) / SHARD_BYTES)
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    files = {name: f"{n * shards // len(tensors)}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: x for name, x in tensors.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
