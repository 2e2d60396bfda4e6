"""Hooks and arrays on their way to the host, and records on their way back."""

import binascii
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tartlet_sdk import _check, _wit
from tartlet_sdk._at import from_the_first
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._hook import Hook
from tartlet_sdk._model import Model
from tartlet_sdk._trace import BOOL, FLOAT, INT, Node
from tartlet_sdk._values import Array, value_of

CHUNK_BYTES = 3 << 18
_ADDERS = {BOOL: "add_bool", INT: "add_integer", FLOAT: "add_float"}


class _Graph:
    """A `Builder` in the host."""

    def __init__(self, hook: Hook, model: Model) -> None:
        self._model = model
        try:
            self.layers = model.layers
        except InvalidArgument:  # A scripted model has none.
            self.layers = 0
        layer = from_the_first(hook._layer, self.layers)
        self.handle = _wit.call(_wit.hooks.Graph.create, model._handle, hook._name, layer)

    def add(self, operation: str, inputs: list[int], sizes: list[int], text: str) -> Node:
        return _node(self.handle.add, operation, inputs, sizes, text)

    def add_number(self, dtype: str, number: Any) -> Node:
        return _node(getattr(self.handle, _ADDERS[dtype]), number)

    def add_array(self, array: Array) -> Node:
        return _node(self.handle.add_array, _once(array, self._model, _upload))


def graphs_of(hooks: Iterable[Hook] | None, model: Model) -> list[Any]:
    listed = list(hooks) if isinstance(hooks, Iterable) else [] if hooks is None else [None]
    if not all(isinstance(hook, Hook) for hook in listed):
        raise InvalidArgument("hooks must be a list of `Hook.logits(f)` and `Hook.residual(k, f)`.")
    return [_once(hook, model, _traced) for hook in listed]


def records_of(columns: list[Any], count: int) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = [{} for _ in range(count)]
    for column in columns:
        parts = split(column.base64, len(column.readouts))
        for number, data in zip(column.readouts, parts, strict=True):
            records[number][column.name] = value_of(data, column.dtype, tuple(column.shape))
    return records


def split(base64: str, count: int) -> list[bytes]:
    data = binascii.a2b_base64(base64)
    return [data[n * len(data) // count : (n + 1) * len(data) // count] for n in range(count)]


def _once(source: Any, model: Model, make: Callable[[Any, Model], Any]) -> Any:
    """The host's handle for a hook or an array, which lasts as long as that or the run."""
    made = _wit.run_state().setdefault("handles", {})
    key = id(source), model.name
    if key not in made:
        handle = make(source, model)
        made[key] = handle, weakref.ref(source, lambda _: made.pop(key, None))
    return made[key][0]


def _traced(hook: Hook, model: Model) -> Any:
    return hook._build(lambda: _Graph(hook, model)).handle


def _upload(array: Array, model: Model) -> Any:
    shape = _check.wholes(array.shape, "an array's shape")
    handle = _wit.call(_wit.hooks.Array.create, model._handle, array.dtype, shape)
    data = memoryview(array.tobytes())
    for start in range(0, len(data), CHUNK_BYTES):
        text = binascii.b2a_base64(data[start : start + CHUNK_BYTES], newline=False).decode()
        _wit.call(handle.write, text)
    return handle


def _node(method: Callable[..., Any], *arguments: Any) -> Node:
    value = _wit.call(method, *arguments)
    return value.id, value.dtype, tuple(value.shape)
