"""A whole model, as the executor sees it."""

from abc import ABC, abstractmethod
from pathlib import Path

from torch import Tensor

from tartlet_backend.checkpoint.adapters import Adapter, Projections, load_adapter
from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.rope import Rope
from tartlet_backend.layers.scope import ProductShape


class Decoder(ABC):
    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.ropes = {x: Rope(x, config.context_length, kernels.device) for x in config.rotaries}
        self.products: dict[str, ProductShape] = {}  # Those that adapters may change, by name.
        self.unsupported: dict[str, str] = {}  # For each `Feature` that it lacks, the reason.

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """The residual stream is float32 in every precision."""

    @abstractmethod
    def inputs_by_row(self, tokens: Tensor, positions: Tensor, embeddings: Tensor) -> list[Tensor]:
        """What else the layers need to know of each row."""

    @abstractmethod
    def run_layers(self, forward: Forward) -> Tensor:
        """From embeddings, which it overwrites, to the input of the head."""

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """The logits, with the family's scale and cap."""

    @abstractmethod
    def unembed(self, vectors: Tensor) -> Tensor:
        """The final norm and the head, for any vectors of the residual stream."""

    @property
    def projections(self) -> Projections:
        return {
            part: (outputs, product.inputs)
            for product in self.products.values()
            for part, outputs in product.outputs.items()
        }

    def load_adapter(self, path: Path) -> Adapter:
        return load_adapter(path, self.projections, self.kernels.device, self.kernels.lora_dtype)
