"""A mixture of experts, and the ways in which checkpoints store one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.quantized import Rows, concatenate, widen
from tartlet_backend.checkpoint.stored import StoredTensor, rounded
from tartlet_backend.kernels.experts import Stack
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.scope import Scope

Stacks = tuple[Stack, Stack]  # The gates with the ups, and the downs.


class Experts:
    """A router chooses a few gated MLPs for each token, and weighs their outputs."""

    def __init__(
        self,
        router: Scope,
        stacks: Stacks,
        config: ModelConfig,
        router_bias: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        """`scales` has a factor for each expert's output."""
        assert config.experts
        count = config.experts.total
        bias = router.read("bias", count) if router_bias else None
        self._router = router.kernels.linear(router.read("weight", count, config.hidden), bias)
        scales = torch.ones(count, device=router.kernels.device) if scales is None else scales
        gate_up, down = (Stack(rounded(weights, config.rounding), bias) for weights, bias in stacks)
        self._mixture = router.kernels.mixture(config.experts, (gate_up, down), scales)

    def __call__(self, x: Tensor, forward: Forward, routed_by: Tensor | None = None) -> Tensor:
        return self._mixture(x, self._router(x if routed_by is None else routed_by))


class NormedExperts:
    """As in Gemma 4: the router and the experts each norm the residual stream themselves."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        assert config.experts
        router = scope / "router"
        weight = router.vector("scale", config.hidden) * config.hidden**-0.5
        scales = router.vector("per_expert_scale", config.experts.total)
        stacks = stacked(scope / "experts", config)
        self._router_norm = RMSNorm(router, config, weight)
        self._norm = RMSNorm(scope / "pre_feedforward_layernorm_2", config)
        self._experts = Experts(router / "proj", stacks, config, scales=scales)

    def __call__(self, _: Tensor, forward: Forward) -> Tensor:
        routed_by = self._router_norm(forward.residual, None)
        return self._experts(self._norm(forward.residual, None), forward, routed_by)


def stacked(
    scope: Scope, config: ModelConfig, gate_up: str = "gate_up_proj", down: str = "down_proj"
) -> Stacks:
    """One tensor for all experts' gates and ups, and one for their downs. GGUF has three."""
    assert config.experts
    count, _, width, _ = config.experts
    if "gate_proj" in scope:
        parts = [scope.open(name, count, width, config.hidden) for name in ("gate_proj", "up_proj")]
    else:
        parts = [scope.open(gate_up, count, 2 * width, config.hidden)]
    downs = scope.open(down, count, config.hidden, width)
    return Stack(_stack(scope, count, [parts])), Stack(_stack(scope, count, [[downs]]))


def listed(scope: Scope, config: ModelConfig, gate: str, up: str, down: str) -> Stacks:
    """Three linear layers for each expert. transformers can also save those `stacked`."""
    if "down_proj" in scope:
        return stacked(scope, config)
    assert config.experts
    count, _, width, _ = config.experts

    def stack(names: list[str], *shape: int) -> Stack:
        groups = [[scope.open(f"{n}.{x}.weight", *shape) for x in names] for n in range(count)]
        return Stack(_stack(scope, count, groups))

    return stack([gate, up], width, config.hidden), stack([down], config.hidden, width)


def interleaved(scope: Scope, config: ModelConfig) -> Stacks:
    """As `stacked`, but with biases, with each gate beside its up, and in 16 bits transposed."""
    assert config.experts
    count, _, width, _ = config.experts
    down_bias = scope.read("down_proj_bias", count, config.hidden)
    if "gate_proj" in scope:  # GGUF has them apart.
        gate_up, down = stacked(scope, config)
        bias = torch.cat([scope.read(f"{x}_proj_bias", count, width) for x in ("gate", "up")], 1)
        return gate_up._replace(bias=bias), down._replace(bias=down_bias)

    def weights(name: str, outputs: int, inputs: int, rows: Tensor | slice) -> StoredTensor:
        if f"{name}_blocks" in scope:
            stored = scope.open(name, count, outputs, inputs)
            return stored._replace(split=lambda _: (x[rows] for x in stored.split(outputs)))
        stored = scope.open(name, count, inputs, outputs)
        if stored.layout:
            raise ModelError("its experts are quantized, but not in MXFP4. Use the original.")
        shape = count, outputs, inputs
        return StoredTensor(
            shape, stored.dtype, lambda _: (widen(x).T[rows] for x in stored.split(inputs))
        )

    apart = torch.arange(2 * width).view(-1, 2).T.flatten()
    bias = scope.read("gate_up_proj_bias", count, 2 * width)[:, apart]
    return (
        Stack(weights("gate_up_proj", 2 * width, config.hidden, apart), bias),
        Stack(weights("down_proj", config.hidden, width, slice(None)), down_bias),
    )


def _stack(scope: Scope, count: int, groups: list[list[StoredTensor]]) -> StoredTensor:
    """Each group is for one or more experts, whose rows are those of its tensors in turn."""
    first = groups[0][0]
    if any(x.layout != first.layout or x.order is not None for group in groups for x in group):
        raise ModelError(
            f"the experts in {scope.full_name('')[:-1]} are quantized with desc_act, or not all "
            "alike. Use a GGUF file, or the original checkpoint with --quantize."
        )
    *_, rows, inputs = first.shape

    def split(_: int) -> Iterator[Rows]:
        for group in groups:
            for parts in zip(*(tensor.split(rows) for tensor in group), strict=True):
                yield concatenate(parts) if parts[1:] else parts[0]

    return first._replace(shape=(count, rows * len(groups[0]), inputs), split=split)
