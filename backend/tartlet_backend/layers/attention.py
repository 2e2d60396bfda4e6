"""Attention layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.norm import norm_weight
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class Names(NamedTuple):
    """In the checkpoint."""

    out: str = "o_proj"
    norm: str = "norm"  # After q_ and k_.


USUAL_NAMES = Names()


class Attention:
    """Grouped-query attention with rotary positions, over the pages of the KV cache."""

    def __init__(
        self,
        scope: Scope,
        config: ModelConfig,
        number: int,
        fused: bool = False,
        wide_norms: bool = False,
        gated: bool = False,
        names: Names = USUAL_NAMES,
    ) -> None:
        """With `fused` the checkpoint has one qkv_proj.

        With `wide_norms` a token's queries are normed together, and so are its keys. With `gated`
        q_proj gives each head a gate for its output too.
        """
        self._kernels = scope.kernels
        self._number = number
        self._config = own = config.attention[number]
        self._rotary = config.rotaries.index(own.rotary)
        widths = {kind: own.count_heads(kind) * own.head_dim for kind in own.projections}
        outputs = {f"{kind}_proj": width for kind, width in widths.items()}
        if fused:
            outputs = {"qkv_proj": sum(widths.values())}
        self._apart = None  # The columns of the queries, keys and values, and those of the gates.
        if gated:
            outputs["q_proj"] *= 2
            columns = torch.arange(sum(outputs.values()), device=scope.kernels.device)
            queries, gates = columns[: outputs["q_proj"]].view(-1, 2, own.head_dim).unbind(1)
            others = columns[outputs["q_proj"] :]
            self._apart = torch.cat([queries.flatten(), others]), gates.flatten()
        self._qkv = Projection(scope, config, config.hidden, **outputs)
        self._out = Projection(scope, config, widths["q"], **{names.out: config.hidden})
        self._sinks = scope.vector("sinks", own.heads) if own.has_sinks else None

        if own.projections == "q":  # Checkpoints may hold what such a layer never uses.
            scope.weights.pass_over([scope.full_name(x) for x in ("k_proj", "v_proj", "k_norm")])

        self._wide_norms = []  # Each with its first column.
        for kind, first in (("q", 0), ("k", widths["q"])) if wide_norms else ():
            weight = norm_weight(scope / f"{kind}_norm", config, widths[kind])
            self._wide_norms.append((weight, first))
        rows = []
        for kind in own.head_norms:
            if kind == "v":  # Its norm has no weights.
                weight = torch.ones(own.head_dim, device=scope.kernels.device)
            else:
                weight = norm_weight(scope / f"{kind}_{names.norm}", config, own.head_dim)
            rows.append(weight.expand(own.count_heads(kind), -1))
        self._head_norms = torch.cat(rows) if rows else None

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        kernels = self._kernels
        config = self._config
        kv = forward.cache[self._number]
        qkv = projected = self._qkv(x, forward)
        if self._apart:
            qkv = kernels.select_columns(projected, self._apart[0])
        for weight, first in self._wide_norms:
            kernels.norm_in_place(qkv, weight, first)
        cos, sin = forward.rotation(self._rotary)
        queries = kernels.apply_rope_and_store(
            qkv, self._head_norms, cos, sin, forward.slots, kv, config
        )
        if forward.probes:
            forward.probes.see_attention(self._number, queries, kv, config, self._sinks)
        mixed = kernels.attend(queries, kv, forward.attention, config, self._sinks)
        if self._apart:
            kernels.gate(mixed, projected, self._apart[1])
        return self._out(mixed, forward)
