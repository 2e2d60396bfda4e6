"""Per-layer embeddings, as in Gemma 4: each layer also gets a small vector that the token picks."""

import math

import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.stored import rounded
from tartlet_backend.kernels.operation import operation
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.norm import NoNorm, PostNorm, norm_weight
from tartlet_backend.layers.projection import Projection
from tartlet_backend.layers.scope import Scope


class LayerInputs:
    """Those of all layers, side by side: a row of a table, plus a projection of the embedding."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self._kernels = kernels = scope.kernels
        self._width = config.layer_input_width
        total = config.layers * self._width
        table = scope.open("embed_tokens_per_layer.weight", config.vocab_rows, total)
        self._look_up = kernels.table(rounded(table, config.table_rounding))
        projection = scope.open("per_layer_model_projection.weight", total, config.hidden)
        self._projection = kernels.linear(projection, None)
        self._norm = norm_weight(scope / "per_layer_projection_norm", config, self._width)

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        kernels = self._kernels
        projected = self._projection(embeddings.to(kernels.input_dtype)).float()
        by_layer = projected.reshape(len(tokens), -1, self._width) * embeddings.shape[1] ** -0.5
        looked_up: Tensor = self._look_up(tokens).float() * self._width**0.5
        return ((kernels.rms_norm(by_layer) * self._norm).flatten(1) + looked_up) / math.sqrt(2)


class LayerInputGate:
    """For `Block.then`: x += norm(project(activation(gate(x)) * the layer's input))."""

    def __init__(self, scope: Scope, config: ModelConfig, number: int) -> None:
        self._kernels = scope.kernels
        self._first = number * (width := config.layer_input_width)
        self._add = NoNorm(scope)
        self._gate = Projection(scope, config, config.hidden, per_layer_input_gate=width)
        project = Projection(scope, config, width, per_layer_projection=config.hidden)
        self._project = PostNorm(project, scope / "post_per_layer_input_norm", config)

    def __call__(self, update: Tensor, forward: Forward) -> Tensor:
        gate = self._gate(self._add(forward.residual, update), forward)
        gated = _gate(self._kernels, gate, forward.by_row[-1], self._first)
        return self._project(gated, forward)


@operation
def _gate(kernels: Kernels, gate: Tensor, inputs: Tensor, first: int) -> Tensor:
    both = torch.cat([gate.float(), inputs[:, first : first + gate.shape[1]]], 1)
    return Kernels.activate_and_mul(kernels, both)
