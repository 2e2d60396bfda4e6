"""Feed-forward layers."""

from collections.abc import Sequence

from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.settings import MLP
from tartlet_backend.kernels.operation import operation
from tartlet_backend.layers.forward import Forward, Sublayer
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class GatedMLP:
    """down(activation(gate(x)) * up(x)) (Shazeer, 2020)."""

    def __init__(
        self,
        scope: Scope,
        config: ModelConfig,
        width: int | None = None,
        names: Sequence[str] = MLP,
    ) -> None:
        """`names` are those of the gate, the up and the down. The first two may be one."""
        width = width or config.intermediate
        *first, down = names
        outputs = dict.fromkeys(first, 2 * width // len(first))
        self._kernels = scope.kernels
        self._gate_up = Projection(scope, config, config.hidden, **outputs)
        self._down = Projection(scope, config, width, **{down: config.hidden})

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._down(self._kernels.activate_and_mul(self._gate_up(x, forward)), forward)


class Sum:
    """first(x) + second(x), or with a gate first(x) + sigmoid(gate(x)) * second(x)."""

    def __init__(self, first: Sublayer, second: Sublayer, gate: Sublayer | None = None) -> None:
        self._first = first
        self._second = second
        self._gate = gate

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        out = self._first(x, forward)
        _add(out, self._second(x, forward), self._gate(x, forward) if self._gate else None)
        return out


@operation
def _add(out: Tensor, other: Tensor, gate: Tensor | None) -> None:
    if gate is None:
        out.add_(other)
    else:
        out.addcmul_(other, gate.sigmoid())
