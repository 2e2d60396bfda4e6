"""Qwen3.5 with experts, and a shared one, in every layer (Qwen Team, 2026)."""

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import Raw
from tartlet_backend.models import qwen3_next

DEFAULTS = qwen3_next.DEFAULTS | {"num_experts": 256, "num_experts_per_tok": 8}
FIXED: Raw = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}


def read_config(raw: Raw) -> ModelConfig:
    width = {"intermediate_size": raw["moe_intermediate_size"]}  # It has no dense MLP.
    return qwen3_next.read_config(raw | FIXED | width)


block = qwen3_next.block
