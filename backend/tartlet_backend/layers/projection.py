"""Linear layers."""

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.stored import joined, rounded
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.scope import ProductShape, Scope


class Projection:
    """One product for several projections of the same input. Their outputs lie side by side."""

    def __init__(self, scope: Scope, config: ModelConfig, inputs: int, **outputs: int) -> None:
        parts = outputs.items()
        weights = joined(scope.open(f"{part}.weight", size, inputs) for part, size in parts)
        bias = torch.cat([_bias(scope, config, part, size) for part, size in parts])
        biases = bias.split([weight.shape[0] for weight in weights])
        # One of zeros may get other values in an update.
        keeps_bias = scope.weights.is_plain and any(_is_biased(scope, config, x) for x in outputs)
        rounding = config.rounding if len(bias) > 1 else None  # A gate is too small to gain.
        linears = [
            scope.kernels.linear(
                rounded(weight, rounding), own if keeps_bias or own.any() else None
            )
            for weight, own in zip(weights, biases, strict=True)
        ]
        self._linear = scope.kernels.side_by_side(linears) if linears[1:] else linears[0]
        self._name = scope.full_name("+".join(outputs))
        sizes = {scope.full_name(part): size for part, size in parts}
        scope.products[self._name] = ProductShape(inputs, sizes)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        out = self._linear(x)
        if forward.variants:
            forward.variants.adapt(self._name, out, x)
        return out


def _is_biased(scope: Scope, config: ModelConfig, part: str) -> bool:
    return not config.biased.isdisjoint([part, f"{scope.path[-1]}.{part}"])


def _bias(scope: Scope, config: ModelConfig, part: str, size: int) -> Tensor:
    """As in transformers: zero if the checkpoint lacks it, or if the config has none."""
    if (name := f"{part}.bias") in scope:
        values = scope.read(name, size)
        if _is_biased(scope, config, part) or not values.any():
            return values.float()
        scope.weights.ignore(scope.full_name(name))
    return torch.zeros(size)
