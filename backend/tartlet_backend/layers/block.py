"""One layer of a transformer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from tartlet_backend.layers.forward import Forward, Sublayer
from tartlet_backend.layers.scope import Scope

Norm = Callable[[Tensor, Tensor | None], Tensor]


@dataclass
class Block:
    """x += attention(norm(x)); x += mlp(norm(x))

    Each sum is made by the norm that follows it. So a block takes the last block's update, and
    returns its own.
    """

    number: int
    attention_norm: Norm
    attention: Sublayer
    mlp_norm: Norm
    mlp: Sublayer
    then: Sequence[Sublayer] = ()  # Each takes the update so far, and gives a new one.

    def __call__(self, update: Tensor | None, forward: Forward) -> Tensor:
        residual = forward.residual
        x = self.attention_norm(residual, update)
        if forward.probes:
            forward.probes.see_hidden(self.number, residual)
        x = self.mlp_norm(residual, self.attention(x, forward))
        update = self.mlp(x, forward)
        for step in self.then:
            update = step(update, forward)
        if forward.variants:
            forward.variants.steer(self.number, residual)
        return update


class ScaleOutput:
    """For `Block.then`: multiplies the whole output, the residual stream too."""

    def __init__(self, scope: Scope, factor: float) -> None:
        self._kernels = scope.kernels
        self._factor = factor

    def __call__(self, update: Tensor, forward: Forward) -> Tensor:
        self._kernels.scale(forward.residual, self._factor)
        self._kernels.scale(update, self._factor)
        return update
