"""Feed-forward layers."""

from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.kernels.operation import operation
from tartlet_backend.layers.forward import Forward, Sublayer
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class GatedMLP:
    """down(activation(gate(x)) * up(x)) (Shazeer, 2020)."""

    def __init__(
        self, scope: Scope, config: ModelConfig, width: int | None = None, fused: bool = False
    ) -> None:
        """With `fused` the checkpoint has one gate_up_proj."""
        width = width or config.intermediate
        outputs = {"gate_up_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        self._kernels = scope.kernels
        self._gate_up = Projection(scope, config, config.hidden, **outputs)
        self._down = Projection(scope, config, width, down_proj=config.hidden)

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
