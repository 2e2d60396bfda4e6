"""`at`: what a hook's function can read and do at one token."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tartlet_sdk import _check, _trace, xp
from tartlet_sdk._trace import Shape, mistake
from tartlet_sdk._values import Traced, apply, lift

Types = dict[str, tuple[str, Shape]]  # Of records, by name.


class At:
    def __init__(self, layers: int, known: Types) -> None:
        """`known` has the types of records, as far as an earlier trace has shown them."""
        self._layers = layers
        self._known = known
        self._recorded: Types = {}
        self._pasts: list[tuple[str, tuple[str, Shape]]] = []

    @cached_property
    def token(self) -> Traced:
        """The token that has just been read; -1 for an embedding."""
        return apply("token")

    @cached_property
    def index(self) -> Traced:
        return apply("index")

    @cached_property
    def embedding(self) -> Traced:
        """This token's input to layer 0."""
        return apply("embedding")

    @cached_property
    def hidden(self) -> Traced:
        """In a residual hook: the layer's output, as the hooks before this one have left it."""
        return apply("hidden")

    @cached_property
    def logits(self) -> Traced:
        """As penalties, bias, masks and the hooks before this one have left them."""
        return apply("logits")

    @cached_property
    def logprobs(self) -> Traced:
        """The model's own, always finite."""
        return apply("logprobs")

    @cached_property
    def temperature(self) -> Traced:
        """The sampler's; 1 for a greedy one or none."""
        return apply("temperature")

    def recent(self, n: int) -> Traced:
        """The last n tokens, this one last; -1 before the start, and for embeddings."""
        return apply("recent", sizes=[n])

    def layer(self, k: int) -> Traced:
        """This token's output of layer k, before the final norm. -1 is the last."""
        return apply("layer", sizes=[from_the_first(k, self._layers)])

    def unembed(self, vectors: Any) -> Traced:
        """Logits for each vector: the final norm, and the head."""
        return apply("unembed", vectors)

    def embed(self, ids: Any) -> Traced:
        """Rows of the embedding table."""
        return apply("embed", ids)

    def uniform(self, shape: int | Iterable[int] = ()) -> Traced:
        """Noise in [0, 1) that follows the sampler's seed. Each call has its own."""
        return apply("uniform", sizes=shape if isinstance(shape, list | tuple) else [shape])

    def past(self, name: str, n: int, fill: Any) -> Traced:
        """What was recorded at the last n generated tokens, the newest last; else `fill`."""
        types = self._recorded | self._known
        dtype, shape = types.get(_check.text(name, "name"), (_trace.BOOL, ()))
        fill = lift(fill, dtype)
        fill = xp.astype(fill, _trace.widest([dtype, fill.dtype]))
        if shape and shape != fill.shape:
            fill = xp.full(shape, fill)
        self._pasts.append((name, (fill.dtype, fill.shape)))
        return apply("past", fill, sizes=[n], text=name)

    def record(self, /, **values: Any) -> None:
        """Sends values to the guest, as the `records` of a step or a readout."""
        for name, value in values.items():
            value = lift(value, self._known.get(name, (_trace.BOOL,))[0])
            if name in self._known:  # Its past may have a wider fill.
                value = xp.astype(value, _trace.widest([value.dtype, self._known[name][0]]))
            apply("record", value, text=_check.text(name, "a record's name"))
            self._recorded[name] = value.dtype, value.shape

    def stop(self, when: Any) -> None:
        """Ends the generation after this token."""
        apply("stop", when)

    def feed(self, vector: Any, when: Any = True) -> None:
        """The next input is this vector, in place of the drawn token's embedding."""
        apply("feed", vector, when)

    def __getattr__(self, name: str) -> Any:
        names = ", ".join(each for each in vars(At) if not each.startswith("_"))
        raise _trace.Unknown(_trace.located(f"`at` has no `{name}`. It has: {names}."))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise mistake(f"assigning `at.{name}` would change nothing. Return the new value.")
        super().__setattr__(name, value)

    def _misfits(self) -> Types:
        """The type that each record and its past should have had, where the two differ."""
        return {
            name: (_trace.widest([dtype, found[0]]), found[1])
            for name, (dtype, shape) in self._pasts
            if (found := self._recorded.get(name, (dtype, shape))) != (dtype, shape)
        }


def from_the_first(layer: Any, layers: int) -> Any:
    is_negative = _trace.dtype_of_number(layer) == _trace.INT and layer < 0
    if is_negative and layers and layer < -layers:
        raise mistake(f"there is no layer {layer:,}: the first is {-layers}, or 0.")
    return max(0, layer + layers) if is_negative else layer
