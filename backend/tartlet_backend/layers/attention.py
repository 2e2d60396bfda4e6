"""Attention layers."""

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class Attention:
    """Grouped-query attention with rotary positions, over the pages of the KV cache."""

    def __init__(
        self, scope: Scope, config: ModelConfig, number: int, qk_norm: bool = False
    ) -> None:
        """With `qk_norm`, each query and key head is normed before it is rotated."""
        queries = config.heads * config.head_dim
        keys = config.kv_heads * config.head_dim
        self._kernels = scope.kernels
        self._number = number
        self._windowed = number in config.windowed_layers
        self._qkv = Projection(
            scope, config, config.hidden, q_proj=queries, k_proj=keys, v_proj=keys
        )
        self._out = Projection(scope, config, queries, o_proj=config.hidden)
        self._head_norms = None  # A row for each query head and each key head.
        if qk_norm:
            query_norm = scope.vector("q_norm.weight", config.head_dim).expand(config.heads, -1)
            key_norm = scope.vector("k_norm.weight", config.head_dim).expand(config.kv_heads, -1)
            self._head_norms = torch.cat([query_norm, key_norm])

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        kernels = self._kernels
        kv = forward.cache[self._number]
        queries = kernels.apply_rope_and_store(
            self._qkv(x, forward), self._head_norms, forward.cos, forward.sin, forward.slots, kv
        )
        if forward.probes:
            forward.probes.see_attention(self._number, queries, kv, self._windowed)
        return self._out(kernels.attend(queries, kv, forward.attention, self._windowed), forward)
