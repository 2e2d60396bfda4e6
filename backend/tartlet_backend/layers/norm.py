"""Norms of the residual stream, and of what is added to it."""

from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.layers.forward import Forward, Sublayer
from tartlet_backend.layers.scope import Scope


def norm_weight(scope: Scope, config: ModelConfig, size: int) -> Tensor:
    return scope.vector("weight", size) + config.norm_offset


class RMSNorm:
    def __init__(self, scope: Scope, config: ModelConfig, weight: Tensor | None = None) -> None:
        self._kernels = scope.kernels
        self._weight = norm_weight(scope, config, config.hidden) if weight is None else weight

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """First adds the update to the residual, in place: one kernel does both."""
        return self._kernels.add_and_norm(residual, update, self._weight)


class NoNorm:
    """In place of one, for a sublayer that reads the residual stream as it is."""

    def __init__(self, scope: Scope) -> None:
        self._kernels = scope.kernels

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self._kernels.add_and_norm(residual, update, None)


class PostNorm:
    """A sublayer whose output is normed."""

    def __init__(self, sublayer: Sublayer, scope: Scope, config: ModelConfig) -> None:
        self._kernels = scope.kernels
        self._sublayer = sublayer
        self._weight = norm_weight(scope, config, config.hidden)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        out = self._sublayer(x, forward)
        self._kernels.norm_in_place(out, self._weight, 0)
        return out


class Scaled:
    """A sublayer whose output is multiplied by a constant."""

    def __init__(self, sublayer: Sublayer, scope: Scope, factor: float) -> None:
        self._kernels = scope.kernels
        self._sublayer = sublayer
        self._factor = float(factor)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        out = self._sublayer(x, forward)
        self._kernels.scale(out, self._factor)
        return out
