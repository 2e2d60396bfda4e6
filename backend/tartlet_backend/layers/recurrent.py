"""Layers that have one state for a sequence, in place of a key and a value for each token.

A state is a row of float32: any recurrence's matrices, and then its convolution's last inputs.
"""

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig, Recurrence
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class Convolution:
    """Each channel by itself, over the last few tokens."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int, has_bias: bool) -> None:
        assert config.states
        self._kernels = scope.kernels
        self._number = number
        self._first = config.states.matrix_size
        channels = config.states.channels
        weights = scope.read("weight", channels, 1, config.states.taps)[:, 0].T
        self._weights = weights.to(scope.kernels.device, torch.float32).contiguous()
        self._bias = (
            scope.vector("bias", channels) if has_bias else self._weights.new_zeros(channels)
        )

    def __call__(self, x: Tensor, first: int, forward: Forward, gated: bool = False) -> Tensor:
        windows = forward.cache[self._number][:, self._first :]
        weights = self._weights, self._bias
        return self._kernels.convolve(x, first, *weights, windows, forward.runs, gated)


class ShortConvolution:
    """out(c * convolve(b * x)), as in LFM2."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int) -> None:
        self._in = Projection(scope, config, config.hidden, in_proj=3 * config.hidden)
        self._convolve = Convolution(scope / "conv", config, number, "conv" in config.biased)
        self._out = Projection(scope, config, config.hidden, out_proj=config.hidden)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._out(self._convolve(self._in(x, forward), 0, forward, gated=True), forward)


class Scan:
    """A convolution, a recurrence over its results, a gated norm, and the output's projection."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int) -> None:
        assert config.states and config.states.recurrence
        self._kernels = scope.kernels
        self._number = number
        self._rule = rule = config.states.recurrence
        self._convolve = Convolution(scope / "conv1d", config, number, "conv1d" in config.biased)
        if "A" in scope:  # As GGUF has it.
            rates = scope.vector("A", rule.heads)
        else:
            rates = -scope.vector("A_log", rule.heads).exp()
        skips = torch.zeros_like(rates) if rule.delta else scope.vector("D", rule.heads)
        self._by_head = torch.stack([rates, scope.vector("dt_bias", rule.heads), skips])
        # The delta rule's heads share their norm's weights.
        norm = scope.vector("norm.weight", rule.value_dim if rule.delta else rule.width)
        self._norm = norm.repeat(rule.width // len(norm))
        self._out = Projection(scope, config, rule.width, out_proj=config.hidden)

    def __call__(self, projected: Tensor, forward: Forward, inputs: int, gates: int) -> Tensor:
        """Takes the first columns of the convolution's inputs and of the norm's gates."""
        kernels = self._kernels
        rule = self._rule
        matrices = forward.cache[self._number][:, : rule.size]
        mixed = self._convolve(projected, inputs, forward)
        read = kernels.recur(mixed, projected, self._by_head, matrices, forward.runs, rule)
        norm = self._norm, rule.norm_group, not rule.delta
        return self._out(kernels.gated_norm(read, projected, gates, *norm), forward)


class GatedDeltaNet:
    """Yang et al., 2025. Its projection gives queries, keys, values, and the gates z, b and a."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int) -> None:
        assert config.states and config.states.recurrence
        rule = config.states.recurrence
        self._kernels = scope.kernels
        self._channels = rule.channels
        # Qwen3-Next has two projections, and Qwen3.5 four. GGUF has the first of the two apart.
        has_qkvz = "in_proj_qkvz.weight" in scope
        has_ba = has_qkvz or "in_proj_ba.weight" in scope
        outputs = {"in_proj_qkv": rule.channels, "in_proj_z": rule.width}
        if has_qkvz:
            outputs = {"in_proj_qkvz": rule.channels + rule.width}
        if has_ba:
            outputs["in_proj_ba"] = 2 * rule.heads
        else:
            outputs |= {"in_proj_b": rule.heads, "in_proj_a": rule.heads}
        self._in = Projection(scope, config, config.hidden, **outputs)
        self._order = None
        if has_ba:
            order = torch.arange(rule.channels + rule.width)
            if has_qkvz:
                order = _apart(rule, rule.key_width, rule.key_width, rule.width, rule.width)
            order = torch.cat([order, len(order) + _apart(rule, rule.heads, rule.heads)])
            self._order = order.to(scope.kernels.device)
        self._scan = Scan(scope, config, number)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        projected = self._in(x, forward)
        if self._order is not None:  # Not in the weights, since adapters have their order.
            projected = self._kernels.select_columns(projected, self._order)
        return self._scan(projected, forward, inputs=0, gates=self._channels)


class Mamba2:
    """Dao and Gu, 2024. Its projection gives the gates z, then x, B and C, and the steps."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int) -> None:
        assert config.states and config.states.recurrence
        rule = config.states.recurrence
        self._width = rule.width
        outputs = rule.width + rule.channels + rule.heads
        self._in = Projection(scope, config, config.hidden, in_proj=outputs)
        self._scan = Scan(scope, config, number)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._scan(self._in(x, forward), forward, inputs=self._width, gates=0)


def _apart(rule: Recurrence, *widths: int) -> Tensor:
    """The columns of each part in turn, for a projection that has all parts for each key head."""
    by_key_head = torch.arange(sum(widths)).view(rule.key_heads, -1)
    parts = by_key_head.split([width // rule.key_heads for width in widths], 1)
    return torch.cat([part.flatten() for part in parts])
