"""A model on our own layers: the embeddings, its family's blocks, the final norm and the head."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.stored import rounded
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.kernels.linear import Linear
from tartlet_backend.kernels.reference import Kernels, LookUp
from tartlet_backend.layers.block import Block
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.layer_inputs import LayerInputs
from tartlet_backend.layers.norm import RMSNorm
from tartlet_backend.layers.scope import Scope
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.families import FAMILIES
from tartlet_backend.protocol import Feature

NEED_PAGES_ALONE = (
    Feature.HIDING,
    Feature.COMPACTING,
    Feature.PICKING,
    Feature.JOINING,
    Feature.MASKS,
)


class NativeDecoder(Decoder):
    _look_up: LookUp
    _head: Linear
    _layer_inputs: LayerInputs | None
    norm: RMSNorm

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, kernels)
        self.constants: dict[str, float] = {}
        self.is_tied = config.tied_embeddings and "lm_head.weight" not in weights
        self.blocks: list[Block] = []
        self.part_names = []
        for name, part in self.read_parts(weights):
            self.part_names.append(name)
            self.set_part(name, part)
        if self._layer_inputs:
            reason = "each of its layers also has an embedding of its own, which needs a token"
            self.unsupported[Feature.EMBEDDINGS] = reason
        if config.states:
            reason = (
                "its recurrent layers sum all tokens up in one state, which can't be taken apart"
            )
            self.unsupported |= dict.fromkeys(NEED_PAGES_ALONE, reason)

    def read_parts(self, weights: Weights) -> Iterator[tuple[str | int, Any]]:
        """Each by the name of its attribute, or a block by its number."""
        config = self.config
        kernels = self.kernels
        root = Scope(weights, kernels, products=self.products, constants=self.constants)
        model = root / "model"
        shape = config.vocab_rows, config.hidden
        block = FAMILIES[config.family].block

        table = rounded(model.open("embed_tokens.weight", *shape), config.table_rounding)
        if self.is_tied:
            yield from zip(("_head", "_look_up"), kernels.tied_head(table), strict=True)
        else:
            yield "_look_up", kernels.table(table)
            head = rounded(root.open("lm_head.weight", *shape), config.table_rounding)
            yield "_head", kernels.linear(head, None)
        yield "_layer_inputs", LayerInputs(model, config) if config.layer_input_width else None
        for number in range(config.layers):
            yield number, block(model / "layers" / number, config, number)
        yield "norm", RMSNorm(model / config.final_norm, config)

    def part(self, name: str | int) -> Any:
        return self.blocks[name] if isinstance(name, int) else getattr(self, name)

    def set_part(self, name: str | int, part: Any) -> None:
        if isinstance(name, int):
            self.blocks[name : name + 1] = [part]
        else:
            setattr(self, name, part)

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
