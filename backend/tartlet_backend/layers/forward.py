"""What all layers share in one pass through the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tartlet_backend.checkpoint.config import AttentionConfig


class Variants(Protocol):
    """The adapters and the steering of single rows."""

    def adapt(self, product: str, out: Tensor, x: Tensor) -> None:
        """Adds to the result of the projection of this name."""

    def steer(self, layer: int, residual: Tensor) -> None: ...


class Probes(Protocol):
    """What readouts want to see of the model's inside."""

    def see_hidden(self, layer: int, state: Tensor) -> None:
        """The input of a layer; after the last one, the final norm's output."""

    def see_attention(
        self, layer: int, queries: Tensor, kv: Tensor, config: AttentionConfig, sinks: Tensor | None
    ) -> None: ...


class Pauses(Protocol):
    """Lets hooks work between the layers."""

    def after_layer(self, layer: int, residual: Tensor, update: Tensor | None) -> None:
        """The layer's output is their sum, and both may be changed. -1 is the embedding."""


@dataclass
class Forward:
    residual: Tensor  # The embeddings at first. The layers add to it in place.
    slots: Tensor  # Where each row's KV goes.
    by_row: list[Tensor]  # From the decoder's `inputs_by_row`.
    attention: Any  # From the kernels' `prepare_attention`.
    cache: list[Tensor]  # For each layer: its KV, or its states.
    variants: Variants | None = None
    probes: Probes | None = None
    pauses: Pauses | None = None
    runs: Any = None  # From the kernels' `prepare_runs`, if there are states.

    def rotation(self, rotary: int) -> list[Tensor]:
        """The cosines and the sines for one of the config's `rotaries`."""
        return self.by_row[2 * rotary : 2 * rotary + 2]


Sublayer = Callable[[Tensor, Forward], Tensor]
