"""A checkpoint's tensors below one name, and the kernels that they are prepared for."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.kernels.reference import Kernels


class ProductShape(NamedTuple):
    """One product that stands for several of the checkpoint's projections, its *parts*."""

    inputs: int
    outputs: dict[str, int]  # By the part's name.

    @property
    def columns(self) -> tuple[int, ...]:
        """Where each part begins, and where the last ends."""
        return 0, *accumulate(self.outputs.values())

    @property
    def parts(self) -> dict[str, slice]:
        """The columns of each, by its name."""
        bounds = (slice(*pair) for pair in pairwise(self.columns))
        return dict(zip(self.outputs, bounds, strict=True))


@dataclass(frozen=True)
class Scope:
    """`scope / "mlp"` is the scope one level down."""

    weights: Weights
    kernels: Kernels
    path: tuple[str, ...] = ()
    # Those of the whole model that adapters may change, by name. All scopes share it.
    products: dict[str, ProductShape] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)  # Likewise: see `constant`.

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, path=(*self.path, str(name)))

    def __contains__(self, name: str) -> bool:
        return self.full_name(name) in self.weights

    def full_name(self, name: str) -> str:
        return ".".join((*self.path, name))

    def read(self, name: str, *shape: int) -> Tensor:
        """As the checkpoint has it, on the host."""
        return self.weights.read(self.full_name(name), *shape)

    def open(self, name: str, *shape: int) -> StoredTensor:
        return self.weights.open(self.full_name(name), *shape)

    def vector(self, name: str, size: int) -> Tensor:
        """In float32, on the device."""
        return self.read(name, size).to(self.kernels.device, torch.float32)

    def constant(self, name: str) -> float:
        """A single number. CUDA graphs hold its value, so new weights can't change it."""
        value = self.constants[self.full_name(name)] = float(self.read(name, 1))
        return value
