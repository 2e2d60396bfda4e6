"""A whole model: the embeddings, its family's blocks, the final norm and the head."""

from pathlib import Path

from torch import Tensor

from tartlet_backend.checkpoint.adapters import Adapter, load_adapter
from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.rope import Rope
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models.families import FAMILIES


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        root = Scope(weights, kernels)
        model = root / "model"
        table = config.vocab_rows, config.hidden
        block = FAMILIES[config.family].block

        self.embeddings = model.read("embed_tokens.weight", *table).to(kernels.device)
        self.rope = Rope(config.rope, config.head_dim, kernels.device)
        self.blocks = [block(model / "layers" / n, config, n) for n in range(config.layers)]
        self.norm = RMSNorm(model / "norm", config)
        tied = config.tied_embeddings and "lm_head.weight" not in root
        head = self.embeddings if tied else root.read("lm_head.weight", *table)
        self.head = kernels.linear(head, None)
        self.products = root.products

    def embed(self, tokens: Tensor) -> Tensor:
        """The residual stream is float32 in every precision."""
        return self.embeddings.index_select(0, tokens).float()

    def unembed(self, vectors: Tensor) -> Tensor:
        """The final norm and the head, for any vectors of the residual stream."""
        return self.head(self.norm(vectors.contiguous(), None)).float()

    def run_layers(self, residual: Tensor, forward: Forward) -> Tensor:
        """From embeddings, which it overwrites, to the input of the head."""
        update = None
        if forward.pauses:
            forward.pauses.after_layer(-1, residual, update)
        for number, block in enumerate(self.blocks):
            update = block(residual, update, forward)
            if forward.pauses:
                forward.pauses.after_layer(number, residual, update)
        hidden = self.norm(residual, update)
        if forward.probes:
            forward.probes.see_hidden(len(self.blocks), hidden)
        return hidden

    def load_adapter(self, path: Path) -> Adapter:
        projections = {
            part: (outputs, product.inputs)
            for product in self.products.values()
            for part, outputs in product.outputs.items()
        }
        return load_adapter(path, projections, self.kernels.device, self.kernels.lora_dtype)
