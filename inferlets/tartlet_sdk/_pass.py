"""One forward pass, with full control."""

import math
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tartlet_sdk import _base64, _check, _loop, _wit
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._fixed import Fixed
from tartlet_sdk._graphs import records_of
from tartlet_sdk._readout import Distribution, Readout, collect, divide, fill
from tartlet_sdk._sampler import Sampler, configure
from tartlet_sdk._sequence import Sequence
from tartlet_sdk._values import Array

T = TypeVar("T")


class Pass:
    """Set up once, then run step after step. With nothing to read out, it only computes.

    `hidden` is a layer's input: 0 the embeddings, and `model.layers` or -1 the final normed state.
    `attention` is what a readout's token paid to each index, averaged over heads and layers.
    With `arrays`, those two and `logits` are `Array`s. Then `hidden` may be a list of layers, and
    `attention_layers` gives the attention of each head of those layers.
    """

    sampler = Fixed(Sampler)
    top = Fixed(int)
    hidden = Fixed(int)

    def __init__(
        self,
        sequence: Sequence,
        *,
        sampler: Sampler | None = None,
        top: int = 0,
        entropy: bool = False,
        logits: bool = False,
        hidden: int | Iterable[int] | None = None,
        attention: bool = False,
        distribution: bool = False,
        arrays: bool = False,
        attention_layers: Iterable[int] | None = None,
    ) -> None:
        _check.instance(sequence, Sequence, "sequence")
        self._sequence = sequence
        self._sampler = sampler
        self._top = top
        self._entropy = entropy
        self._arrays = _check.switch(arrays, "arrays")
        self._hidden: list[int] = []
        self._stacks_hidden = isinstance(hidden, Iterable) and not isinstance(hidden, str)
        if hidden is not None:
            listed = self._listed(hidden, "hidden") if self._stacks_hidden else [hidden]
            self._hidden = [_layer(each, sequence.model.layers + 1, "hidden") for each in listed]
        self._attention_layers = []
        if attention_layers is not None:
            name = "attention_layers"
            listed = self._listed(attention_layers, name)
            self._attention_layers = [_layer(each, sequence.model.layers, name) for each in listed]
        self._logits = _check.switch(logits, "logits")
        self._attention = _check.switch(attention, "attention")
        self._distribution = _check.switch(distribution, "distribution")
        if self._attention and type(attention).__name__ != "bool":  # NumPy has its own.
            message = "attention=1 is taken as True, which averages all layers. It is no layer."
            warnings.warn(message, stacklevel=2)
        self._attention |= bool(self._attention_layers)
        self._probes = self._logits or self._attention or self._distribution or bool(self._hidden)
        self._follows_hooks = True
        self._told_of_hooks = False
        self._made_with = {"sampler": sampler, "top": top, "hidden": hidden}
        self._first = self._count = 0  # The tokens of the last run.
        self._handle = self._create()

    def __repr__(self) -> str:
        return f"<Pass on {self._sequence!r}>"

    async def run(
        self,
        tokens: Iterable[int] = (),
        *,
        embeddings: Iterable[Iterable[float]] | None = None,
        positions: Iterable[int] | None = None,
        mask: Iterable[Iterable[bool]] | None = None,
        readouts: Iterable[int] | None = None,
        targets: Iterable[Iterable[int]] | None = None,
    ) -> list[Readout]:
        """Appends `tokens` or `embeddings`, computes all that waits, and reads out.

        `mask[i][j]` says whether the new token i sees the new token j. `readouts` are ascending
        indices in the sequence, by default the last. `targets` has, for each, the same number of
        tokens to score. A sample is not appended. If the pass fails or is cancelled, the new tokens
        are taken back.
        """
        sequence = self._sequence
        once: dict[str, Any] = {}
        sent = ids = _check.tokens(tokens, sequence.model.vocab_size)
        if embeddings is not None:
            width = sequence.model.hidden_size
            data = _embedding_bytes(embeddings, width)
            once["embeddings_data"] = _base64.encode(data)
            ids = ids or [_check.EMBEDDED] * (len(data) // (4 * width))
        if positions is not None:
            once["positions"] = _check.wholes(positions, "positions")
            sequence._packed = False
        if mask is not None:
            once["mask"] = _flatten(_check.rows(mask, "mask"), len(ids), len(ids), "mask")
        indices = [len(sequence) + len(ids) - 1]
        about_tokens = bool(once)
        if readouts is not None:
            indices = once["readouts"] = _check.wholes(readouts, "readouts")
        if targets is not None:
            lists = [_check.wholes(each, "each member of targets") for each in targets]
            once["targets"] = _flatten(
                lists, len(indices), len(lists[0]) if lists else 0, "targets"
            )

        sequence._claim()
        if about_tokens:
            sequence._flush()
        read = partial(self._read, indices, len(once.get("targets", ())))
        return await self._compute(sent, ids, once, read)

    async def _compute(
        self, sent: list[int], ids: list[int], once: dict[str, Any], read: Callable[[], T]
    ) -> T:
        """For a claimed sequence. `ids` are the tokens as the sequence will list them."""
        sequence = self._sequence
        if self._handle is None or self._made_for is not sequence._handle:
            self._handle = self._create()
        handle = self._handle
        tokens = sequence._tokens
        length = len(tokens)
        held = sequence._held
        if sequence._hooked and not self._told_of_hooks:
            handle.set_records(self._follows_hooks)
            handle.set_logits_hooks(self._follows_hooks)
            self._told_of_hooks = True
        for name, values in once.items():
            _wit.call(getattr(handle, f"set_{name}"), values)
        ticket = _wit.call(handle.start, tokens[held:] + sent)
        tokens += ids
        sequence._held = len(tokens)
        sequence._work = weakref.ref(self)
        self._first = length
        self._count = len(ids)
        self._carried = length - held
        try:
            await _loop.ready(ticket)
            return read()
        except BaseException:
            self._handle = None
            _wit.drop(handle)  # Takes the tokens back, unless the pass had already succeeded.
            _loop.forget(ticket)
            sequence._held = sequence._handle.length() if sequence._handle else held
            sequence._cut(length)
            raise
        finally:
            sequence._work = None

    def _next_tokens(self) -> Awaitable[list[tuple[int, float]]]:
        """A short way through `run` for `Context.next`, which a guest may call for every token."""
        self._sequence._claim()
        self._follows_hooks = False
        return self._compute([], [], {}, self._read_top)

    def _only_compute(self) -> Awaitable[None]:
        """For a pass that asks for nothing, and wants no records either."""
        self._sequence._claim()
        self._follows_hooks = False
        return self._compute([], [], {}, lambda: _wit.call(self._handle.check))

    def _hooked_target_logprobs(self) -> list[float]:
        return _wit.call(self._handle.hooked_target_logprobs) if self._sequence._hooked else []

    def _listed(self, layers: Any, name: str) -> list[Any]:
        if not self._arrays:
            raise InvalidArgument(f"a list of layers as `{name}` needs `arrays=True`.")
        _check.instance(layers, Iterable, name)
        if not (listed := list(layers)):
            raise InvalidArgument(f"{name} is empty. Name a layer, or leave it out.")
        return listed

    def _read_top(self) -> list[tuple[int, float]]:
        candidates = _wit.call(self._handle.top)
        return list(zip(candidates.tokens, candidates.logprobs, strict=True))

    def keep(self, indices: Iterable[int]) -> None:
        """Of the last run's tokens, counted from 0, only these stay. Nothing is computed again."""
        sequence = self._sequence
        first = self._first
        chosen = [_check.whole(index, "an index to keep", self._count - 1) for index in indices]
        sequence._claim()
        if self._handle is None or len(sequence) != first + self._count:
            raise InvalidArgument("keep must directly follow a pass that has succeeded.")
        carried = self._carried  # Appended tokens that travelled with the pass.
        _wit.call(self._handle.keep, [*range(carried), *(carried + index for index in chosen)])
        sequence._tokens[first:] = [sequence._tokens[first + index] for index in chosen]
        sequence._held = len(sequence)

    def _yield_to_change(self) -> bool:
        return False

    def _create(self) -> Any:
        self._sequence._check_open()
        self._made_for = self._sequence._handle  # `compact` replaces it.
        handle = _wit.call(_wit.forward.Pass.create, self._made_for)
        self._told_of_hooks = False
        configure(handle, self._sampler, self._top, self._entropy)
        if self._probes:
            handle.set_logits(self._logits)
            handle.set_attention(self._attention)
            handle.set_distributions(self._distribution)
            _wit.call(handle.set_hidden_layers, self._hidden)
        if self._arrays:
            handle.set_arrays(True)
            _wit.call(handle.set_attention_layers, self._attention_layers)
        return handle

    def _read(self, indices: list[int], targets: int) -> list[Readout]:
        handle = self._handle
        records = (
            self._sequence._hooked and len(self._sequence) and self._sequence._handle.has_hooks()
        )
        reads = self._sampler or self._top or self._entropy or targets or self._probes or records
        count = len(indices) if reads else 0
        results = collect(handle, count, self._sampler, self._top, self._entropy, targets)
        if records:
            fill(results, "records", records_of(_wit.call(handle.records), count))
        if self._distribution:
            fill(results, "distribution", map(Distribution, _wit.call(handle.distributions)))
        if self._probes:
            (self._read_arrays if self._arrays else self._read_lists)(results, indices)
        return results

    def _read_lists(self, results: list[Readout], indices: list[int]) -> None:
        handle = self._handle
        count = len(indices)
        if self._logits:
            fill(results, "logits", divide(_wit.call(handle.logits), count))
        if self._hidden:
            fill(results, "hidden", divide(_wit.call(handle.hidden), count))
        if self._attention:
            weights = _wit.call(handle.attention)
            ends = accumulate(index + 1 for index in indices)
            rows = (weights[end - i - 1 : end] for i, end in zip(indices, ends, strict=True))
            fill(results, "attention", rows)

    def _read_arrays(self, results: list[Readout], indices: list[int]) -> None:
        model = self._sequence.model

        def read(kind: str, shapes: list[tuple[int, ...]]) -> None:
            text = _wit.call(self._handle.data, kind)
            spans = pairwise(accumulate((4 * math.prod(shape) for shape in shapes), initial=0))
            parts = (_base64.Encoded.within(text, start, end) for start, end in spans)
            fill(results, kind, map(Array, parts, shapes))

        if self._logits:
            read("logits", [(model.vocab_size,)] * len(indices))
        if self._hidden:
            layers = (len(self._hidden),) if self._stacks_hidden else ()
            read("hidden", [(*layers, model.hidden_size)] * len(indices))
        if self._attention:
            heads = (len(self._attention_layers), model.heads) if self._attention_layers else ()
            read("attention", [(*heads, index + 1) for index in indices])


class Result(list[Readout]):
    """The readouts of `Context.forward`."""

    def __init__(self, readouts: list[Readout], source: Pass) -> None:
        super().__init__(readouts)
        self._source = source

    def keep(self, indices: Iterable[int]) -> None:
        """Of the pass's tokens, only these stay. Call it before any other change."""
        self._source.keep(indices)


def _layer(number: Any, count: int, name: str) -> int:
    """One of so many, counted from the start."""
    if not _check.is_integer(number) or number >= 0:
        return _check.whole(number, name)
    if number < -count:
        first = "state" if name == "hidden" else "layer"
        raise InvalidArgument(f"{name} is {number:,}, but the first {first} is number {-count}.")
    return int(number) + count


def _embedding_bytes(embeddings: Any, width: int) -> bytes:
    if isinstance(embeddings, Array):
        if embeddings.shape[1:] != (width,):
            shape = embeddings.shape
            raise InvalidArgument(f"embeddings has the shape {shape}, but must have (n, {width}).")
        return Array(embeddings).tobytes()
    vectors = [_check.float_array(vector, "an embedding") for vector in embeddings]
    _check_sizes(vectors, len(vectors), width, "embeddings")
    return b"".join(vectors)


def _flatten(rows: list[list[Any]], height: int, width: int, name: str) -> list[Any]:
    _check_sizes(rows, height, width, name)
    return [value for row in rows for value in row]


def _check_sizes(rows: list[Any], height: int, width: int, name: str) -> None:
    if len(rows) != height or any(len(row) != width for row in rows):
        found = f"{len(rows)} lists of {' or '.join(sorted({str(len(r)) for r in rows})) or 0}"
        raise InvalidArgument(f"{name} must be {height} lists of {width}, but is {found}.")
