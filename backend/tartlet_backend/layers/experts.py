"""A mixture of experts, and the ways in which checkpoints store one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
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
        self._mixture = router.kernels.mixture(config.experts, stacks, scales)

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
    """One tensor for all experts' gates and ups, and one for their downs."""
    assert config.experts
    count, _, width, _ = config.experts
    return (
        Stack(_each(scope, gate_up, count, 2 * width, config.hidden)),
        Stack(_each(scope, down, count, config.hidden, width)),
    )


def listed(scope: Scope, config: ModelConfig, gate: str, up: str, down: str) -> Stacks:
    """Three linear layers for each expert. transformers can also save those `stacked`."""
    if "gate_up_proj" in scope:
        return stacked(scope, config)
    assert config.experts
    count, _, width, _ = config.experts

    def gate_up(expert: Scope) -> Tensor:
        return torch.cat([expert.read(f"{x}.weight", width, config.hidden) for x in (gate, up)])

    return (
        Stack(gate_up(scope / n) for n in range(count)),
        Stack(scope.read(f"{n}.{down}.weight", config.hidden, width) for n in range(count)),
    )


def interleaved(scope: Scope, config: ModelConfig) -> Stacks:
    """As `stacked`, but transposed, with biases, and with each gate beside its up."""
    assert config.experts
    count, _, width, _ = config.experts

    def apart(x: Tensor) -> Tensor:
        return torch.cat([x[:, 0::2], x[:, 1::2]], 1)

    gate_ups = _each(scope, "gate_up_proj", count, config.hidden, 2 * width)
    downs = _each(scope, "down_proj", count, width, config.hidden)
    return (
        Stack(
            (apart(x).T for x in gate_ups), apart(scope.read("gate_up_proj_bias", count, 2 * width))
        ),
        Stack((x.T for x in downs), scope.read("down_proj_bias", count, config.hidden)),
    )


def _each(scope: Scope, name: str, *shape: int) -> Iterator[Tensor]:
    return (part[0] for part in scope.open(name, *shape).split(1))
