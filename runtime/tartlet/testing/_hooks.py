"""`Hook.try_on`: one token through a hook, with the backend's own checker and NumPy operations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import tartlet_sdk
from tartlet_backend.graph import hooks
from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.types import FLOAT, INT, ModelSizes, Node, Record, Type
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.hooks.runner import HookRunner
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.hooks import NO_EFFECTS, Draw, HookedRow, Windows
from tartlet_backend.protocol import TartletError
from tartlet_sdk import InvalidArgument, _trace
from tartlet_sdk._at import from_the_first
from tartlet_sdk._errors import from_kind

Floats = NDArray[np.float32]
Table = ArrayLike | Callable[[Any], ArrayLike]


@dataclass
class Trial:
    """What a hook has made of one token. NumPy takes it for its new logits, or its new vector."""

    logits: Floats | None
    hidden: Floats | None
    token: int | None  # The one that counted as drawn.
    records: dict[str, Any]  # Numbers, and NumPy arrays.
    stopped: bool
    fed: Floats | None

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.array(self.hidden if self.logits is None else self.logits, dtype)


class Builder:
    """A `tartlet_sdk._trace.Builder` in this process."""

    def __init__(self, model: ModelSizes, layer: int | None, given: set[str]) -> None:
        self.layers = model.layers
        self.graph = _refusing(Graph, model, from_the_first(layer, model.layers))
        self.data: list[Any] = []
        self._given = given

    def add(self, operation: str, inputs: list[int], sizes: list[int], text: str) -> _trace.Node:
        needs = f"layers[{sizes[0]}]" if operation == "layer" else operation
        if operation == "feed" and not self._given:
            raise InvalidArgument("try_on needs `embedding` or `embed`, for the width of a vector.")
        if operation in ("embedding", "layer", "embed", "unembed") and needs not in self._given:
            raise InvalidArgument(f"try_on needs `{needs}` for this.")
        node = Node(operation, tuple(inputs), tuple(sizes), text)
        dtype, shape = _refusing(self.graph.add, node)
        return len(self.graph.nodes) - 1, dtype, shape

    def add_number(self, dtype: str, number: Any) -> _trace.Node:
        self.data.append(number)
        return self.add("data", [], [], dtype)

    def add_array(self, array: tartlet_sdk.Array) -> _trace.Node:
        type = Type(array.dtype, array.shape)
        digest = hooks.start_digest(type)
        digest.update(array.tobytes())
        on_device = np.asarray(array)[None]
        self.data.append(SimpleNamespace(type=type, digest=digest.hexdigest(), on_device=on_device))
        return self.add("data", [], list(array.shape), array.dtype)


@np.errstate(all="ignore")
def try_on(
    hook: tartlet_sdk.Hook,
    *,
    logits: ArrayLike | None = None,
    logprobs: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    tokens: Sequence[int] = (),
    token: int | None = None,
    index: int | None = None,
    embedding: ArrayLike | None = None,
    layers: Mapping[int, ArrayLike] | Sequence[ArrayLike] = (),
    embed: Table | None = None,
    unembed: Table | None = None,
    past: Mapping[str, Sequence[Any]] | None = None,
    temperature: float = 1,
    seed: int = 0,
    drawn: int | None = None,
) -> Trial:
    is_residual = hook._layer is not None
    others = {"logits": logits, "logprobs": logprobs, "drawn": drawn}
    for name, value in others.items() if is_residual else [("hidden", hidden)]:
        if value is not None:
            raise InvalidArgument(f"`{name}` is for the other kind of hook than {hook!r}.")
    stream = _vector(hidden, "hidden") if is_residual else _vector(logits, "logits")
    given = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    outputs = {k: _vector(each, f"layers[{k}]") for k, each in given}
    # The model has the layers that are counted from its start, and then those from its end.
    numbers = [*outputs, *([] if hook._layer is None else [hook._layer])]
    layer_count = max(1, 1 + max(-1, *numbers, -1) - min(0, *numbers, 0))
    if is_residual:
        outputs[hook._layer or 0] = stream
    outputs = {k % layer_count: output for k, output in outputs.items()}
    model = _Model(embed, unembed)
    names = {f"layers[{k}]" for k in outputs} | model.given
    if embedding is not None:
        outputs[-1] = _vector(embedding, "embedding")
        names.add("embedding")
    widths = {len(each) for each in outputs.values()} or {model.width() or 1}
    if len(widths) > 1:
        raise InvalidArgument(f"the vectors must be equally long, not {sorted(widths)}.")
    (width,) = widths
    sizes = ModelSizes(model.vocab(width) if is_residual else len(stream), width, layer_count)
    builder = hook._build(lambda: Builder(sizes, hook._layer, names))
    chain = hooks.Chain([hooks.Hook(hook._name, builder.graph, tuple(builder.data))])

    *before, own = [*tokens, token] if token is not None else list(tokens) or [0]
    index = len(before) if index is None else index
    count = max(0, chain.recent - 1)
    recent = [-1] * count + before
    windows = Windows(recent[len(recent) - count :], _past(chain, past or {}))
    draw = None if is_residual else Draw(True, temperature or 1, seed % (1 << 64), index + 1)
    rows = PlanBuilder()
    rows.add_row(own)
    plan = rows.build()
    plan.hooks = [HookedRow(chain, 0, 0, index, 0, windows, draw)]
    operations = Operations()
    runner = HookRunner(operations, model)
    step = runner.begin(plan, lambda: np.array([own]))
    assert step
    for layer, output in sorted(outputs.items()):  # A residual hook changes its own in place.
        step.after_layer(layer, output[None], None if layer < 0 else np.zeros((1, width), FLOAT))
    if not is_residual:
        own_logits = stream if logprobs is None else _vector(logprobs, "logprobs")
        if own_logits.shape != stream.shape:
            raise InvalidArgument("logprobs must be as long as logits.")
        normaliser = np.logaddexp.reduce(own_logits, keepdims=True)
        (stream,) = step.before_draw(stream[None], [0], own_logits[None], normaliser)
        drawn = int(stream.argmax()) if drawn is None else drawn
        if not 0 <= drawn < len(stream):
            raise InvalidArgument(f"drawn is {drawn:,}, but the last token is {len(stream) - 1:,}.")
        logprob = operations.log_softmax(stream / np.float32(temperature or 1))[[drawn]]
        step.after_draw(np.array([drawn], INT), logprob if temperature else np.zeros(1, FLOAT))
    found, faults, _ = runner.end(step)()
    effects = found.get(0, NO_EFFECTS)
    if fault := effects.fault or faults.get(0):
        raise InvalidArgument(fault)
    if not is_residual and stream.max() == -np.inf:
        raise InvalidArgument(f"the hook {hook._name} leaves no token to draw.")
    return Trial(
        logits=None if is_residual else np.array(stream),
        hidden=stream if is_residual else None,
        token=drawn,
        records=dict(_decode(key, data) for key, data in effects.records.items()),
        stopped=bool(effects.stopped_by),
        fed=np.frombuffer(effects.feed, np.float32) if effects.feed else None,
    )


class _Model:
    """Each part is a function, or a matrix with a row for each token."""

    def __init__(self, embed: Table | None, unembed: Table | None) -> None:
        parts = {"embed": embed, "unembed": unembed}
        self._parts: dict[str, Any] = {
            name: part if callable(part) else np.asarray(part, FLOAT)
            for name, part in parts.items()
            if part is not None
        }
        self.given = set(self._parts)

    def width(self) -> int:
        if "embed" in self._parts:
            return int(self.embed(np.zeros(1, INT)).shape[-1])
        return int(getattr(self._parts.get("unembed"), "shape", [0])[-1])

    def vocab(self, width: int) -> int:
        if "unembed" in self._parts:
            return int(self.unembed(np.ones((1, width), FLOAT)).shape[-1])
        return int(getattr(self._parts.get("embed"), "shape", [1 << 31])[0])

    def embed(self, tokens: Any) -> Floats:
        part = self._parts["embed"]
        return np.asarray(part(tokens) if callable(part) else part[tokens], np.float32)

    def unembed(self, vectors: Any) -> Floats:
        part = self._parts["unembed"]
        return np.asarray(part(vectors) if callable(part) else vectors @ part.T, np.float32)


def _vector(values: ArrayLike | None, name: str) -> Floats:
    if values is None:
        raise InvalidArgument(f"try_on needs `{name}` for this hook.")
    if (vector := np.array(np.asarray(values), np.float32)).ndim != 1:
        raise InvalidArgument(f"{name} must be one token's vector, not of shape {vector.shape}.")
    return vector


def _past(chain: hooks.Chain, past: Mapping[str, Sequence[Any]]) -> list[dict[str, bytes]]:
    if unread := past.keys() - {record.name for record in chain.pasts}:
        raise InvalidArgument(f"the hook reads no past of {min(unread)!r}.")
    tokens: list[dict[str, bytes]] = [{} for _ in range(max(map(len, past.values()), default=0))]
    for record in chain.pasts:
        for records, value in zip(tokens[::-1], past.get(record.name, [])[::-1], strict=False):
            dtype, shape = record.type
            records[record.key] = np.broadcast_to(np.asarray(value, dtype), shape).tobytes()
    return tokens


def _decode(key: str, data: bytes) -> tuple[str, Any]:
    name, (dtype, shape) = Record.of_key(key)
    values = np.frombuffer(data, dtype).reshape(shape)
    return name, values if shape else values.item()


def _refusing(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except TartletError as refusal:
        raise from_kind(refusal.kind, refusal.message) from None
