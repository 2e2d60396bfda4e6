"""The order of Qwen3.5's value heads.

The original has those of one key head together. llama.cpp's converter *tiles* them: the first of
each key head, then the second of each. That is undone here, since adapters have the first order.
"""

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import Recurrence

TILED = ("qwen35", "qwen35moe")


def tiled_rows(rule: Recurrence, name: str) -> Tensor | None:
    """For each row of the original's tensor, the one in the file. None if it is the same."""
    module = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if module in ("in_proj_b", "in_proj_a", "A", "dt_bias"):
        return _originals(rule, 1).argsort()
    if module == "in_proj_z":
        return _originals(rule, rule.value_dim).argsort()
    if module in ("in_proj_qkv", "conv1d"):
        first = 2 * rule.key_width
        return torch.cat([torch.arange(first), first + _originals(rule, rule.value_dim).argsort()])
    return None


def tiled_columns(rule: Recurrence, name: str) -> Tensor | None:
    """For each column in the file, the input that it multiplies. None if that is its own."""
    is_output = name.endswith(".linear_attn.out_proj.weight")
    return _originals(rule, rule.value_dim) if is_output else None


def _originals(rule: Recurrence, size: int) -> Tensor:
    """For each number in the file, its place in the original. A head has `size` numbers."""
    places = torch.arange(rule.heads * size).view(rule.key_heads, rule.group_size, size)
    return places.transpose(0, 1).flatten()
