"""A model on our own layers: the embeddings, its family's blocks, the final norm and the head."""

from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.stored import rounded
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.layer_inputs import LayerInputs
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.families import FAMILIES
from tartlet_backend.protocol import Feature


class NativeDecoder(Decoder):
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, kernels)
        root = Scope(weights, kernels, products=self.products)
        model = root / "model"
        shape = config.vocab_rows, config.hidden
        block = FAMILIES[config.family].block

        table = rounded(model.open("embed_tokens.weight", *shape), config.table_rounding)
        if config.tied_embeddings and "lm_head.weight" not in root:
            self._head, self._look_up = kernels.tied_head(table)
        else:
            self._look_up = kernels.table(table)
            head = rounded(root.open("lm_head.weight", *shape), config.table_rounding)
            self._head = kernels.linear(head, None)
        self._layer_inputs = LayerInputs(model, config) if config.layer_input_width else None
        if self._layer_inputs:
            reason = "each of its layers also has an embedding of its own, which needs a token"
            self.unsupported[Feature.EMBEDDINGS] = reason
        self.blocks = [block(model / "layers" / n, config, n) for n in range(config.layers)]
        self.norm = RMSNorm(model / "norm", config)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._look_up(tokens).float()
        return rows if self.config.embedding_scale == 1 else rows.mul_(self.config.embedding_scale)

    def inputs_by_row(self, tokens: Tensor, positions: Tensor, embeddings: Tensor) -> list[Tensor]:
        """The cosines and sines of each rope, and last any per-layer embeddings."""
        inputs = [part for rope in self.ropes.values() for part in rope(positions)]
        return [*inputs, self._layer_inputs(tokens, embeddings)] if self._layer_inputs else inputs

    def run_layers(self, forward: Forward) -> Tensor:
        residual = forward.residual
        update = None
        if forward.pauses:
            forward.pauses.after_layer(-1, residual, update)
        for number, block in enumerate(self.blocks):
            update = block(update, forward)
            if forward.pauses:
                forward.pauses.after_layer(number, residual, update)
        hidden = self.norm(residual, update)
        if forward.probes:
            forward.probes.see_hidden(len(self.blocks), hidden)
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self.config.logit_scale != 1:
            logits.mul_(self.config.logit_scale)
        if cap := self.config.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def unembed(self, vectors: Tensor) -> Tensor:
        return self.head(self.norm(vectors.contiguous(), None)).float()
