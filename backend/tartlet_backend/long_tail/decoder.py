"""Runs a step's rows through transformers' modules as one flat sequence, with their positions."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from tartlet_backend.checkpoint.config import NO_ROTARY
from tartlet_backend.checkpoint.weights import usual_name
from tartlet_backend.hooks.step import EMBEDDING, StepHooks
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.forward import Forward
from tartlet_backend.layers.scope import ProductShape
from tartlet_backend.long_tail.anatomy import Anatomy, first_of
from tartlet_backend.long_tail.model import TransformersModel
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.protocol import Feature


class TransformersDecoder(Decoder):
    def __init__(self, model: TransformersModel, anatomy: Anatomy, kernels: Kernels) -> None:
        super().__init__(config := anatomy.config, kernels)
        self.model = model
        self._anatomy = anatomy
        self._linears = {}
        for name, (module, inputs, outputs) in anatomy.linears.items():
            name = usual_name(name) or name
            self._linears[name] = module
            self.products[name] = ProductShape(inputs, {name: outputs})

        unsupported = self.unsupported
        unsupported[Feature.RENUMBERING] = "only transformers knows how its keys hold positions"
        unsupported[Feature.FAR_POSITIONS] = "it may have a table of them, which ends there"
        if not anatomy.layers:
            reason = "no plain residual stream runs from its embeddings to its head"
            unsupported[Feature.RESIDUAL] = unsupported[Feature.EMBEDDINGS] = reason
        elif anatomy.needs_tokens:
            unsupported[Feature.EMBEDDINGS] = "its layers need the tokens themselves too"
        if len(config.attention) != config.layers or len({x.heads for x in config.attention}) > 1:
            unsupported[Feature.ATTENTION] = "its layers don't each attend once, with as many heads"

    def embed(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self.model.embeddings(tokens[None])[0]
        return rows.float()

    def inputs_by_row(self, tokens: Tensor, positions: Tensor, embeddings: Tensor) -> list[Tensor]:
        # The worker refuses a larger one. Reading past a table would end a GPU's whole process.
        positions = positions.clamp(max=self.config.context_length - 1)
        return [*self.ropes[NO_ROTARY](positions), tokens, positions]

    def run_layers(self, forward: Forward) -> Tensor:
        *_, tokens, positions = forward.by_row
        numbers = iter(range(len(self.config.attention)))
        with ExitStack() as stack:
            for handle in self._attach(forward):
                stack.enter_context(handle)
            hidden = self.model.run(tokens, positions, partial(self._attend, forward, numbers))
        if forward.probes:
            forward.probes.see_hidden(self.config.layers, hidden)
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        return self.model.head(hidden)

    def unembed(self, vectors: Tensor) -> Tensor:
        return self.head(self._anatomy.norm(vectors.to(self.kernels.dtype)[None])[0]).float()

    def _attend(
        self,
        forward: Forward,
        numbers: Iterator[int],
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        _: Any,
        given: dict[str, Any],
    ) -> Tensor:
        """A `model.Attend`. The heads have their positions in them already."""
        kernels = self.kernels
        config = self.config.attention[number := next(numbers)]
        kv = forward.cache[number]
        sinks = given["s_aux"].float().flatten() if config.has_sinks else None
        padded = [
            functional.pad(x, (0, config.head_dim - x.shape[2])) for x in (queries, keys, values)
        ]
        qkv = torch.cat([x.transpose(0, 1) for x in padded], 1).flatten(1).to(kernels.product_dtype)
        cos, sin = forward.rotation(0)
        own = kernels.apply_rope_and_store(
            qkv.contiguous(), None, cos, sin, forward.slots, kv, config
        )
        if forward.probes:
            forward.probes.see_attention(number, own, kv, config, sinks)
        mixed = kernels.attend(own, kv, forward.attention, config, sinks)
        return (
            mixed.view(len(qkv), config.heads, -1)[..., : values.shape[2]]
            .to(queries.dtype)
            .contiguous()
        )

    def _attach(self, forward: Forward) -> Iterator[RemovableHandle]:
        """Torch's hooks on the modules, for what this step's rows want of them."""
        layers = self._anatomy.layers
        if layers:

            def once(*given: Any) -> Tensor:
                """A later call is a hook's `embed`, which must not get the step's embeddings."""
                handle.remove()
                return _embedded(forward, *given)

            yield (handle := self.model.embeddings.register_forward_hook(once))
        if forward.probes or forward.pauses or forward.variants:
            for number, layer in enumerate(layers):
                before = partial(_before_layer, forward, number)
                yield layer.register_forward_pre_hook(before, with_kwargs=True)
                yield layer.register_forward_hook(partial(_after_layer, forward, number))
        for name, module in self._linears.items() if forward.variants else ():
            yield module.register_forward_hook(partial(_adapt, forward, name))


def _embedded(forward: Forward, _: Any, arguments: Any, result: Tensor) -> Tensor:
    """Guests' vectors take the place of tokens' before any positions are added."""
    if isinstance(forward.pauses, StepHooks):
        forward.pauses.feed(forward.residual)
    return forward.residual.to(result.dtype)[None]


def _before_layer(forward: Forward, number: int, _: Any, arguments: Any, keywords: Any) -> None:
    (state,) = arguments[0] if arguments else keywords["hidden_states"]
    if forward.probes:
        forward.probes.see_hidden(number, state)
    if forward.pauses and not number:
        forward.pauses.after_layer(EMBEDDING, state.float(), None)


def _after_layer(forward: Forward, number: int, _: Any, arguments: Any, result: Any) -> None:
    (state,) = first_of(result)
    residual = state.float().contiguous()
    if forward.variants:
        forward.variants.steer(number, residual)
    if forward.pauses:
        forward.pauses.after_layer(number, residual, None)
    state.copy_(residual)


def _adapt(forward: Forward, name: str, _: Any, arguments: Any, result: Tensor) -> None:
    assert forward.variants
    rows = len(forward.slots)
    forward.variants.adapt(name, result.view(rows, -1), arguments[0].reshape(rows, -1))
