"""The `hooks` interface. A sequence's side of it is in `hook_state.py`."""

import binascii
from collections.abc import Iterable
from typing import NamedTuple

from tartlet.errors import invalid
from tartlet.host.hook_state import NODE_BYTES
from tartlet.host.models import Model
from tartlet.host.run import Resource, Run, check_text_size
from tartlet.host.uploads import Upload
from tartlet_backend.graph import graph
from tartlet_backend.graph.hooks import Hook, Parameter
from tartlet_backend.graph.types import BOOL, FLOAT, INT, Node, Record, Type
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol import backend_pb2 as pb

GRAPH_BYTES = NODE_BYTES * graph.MAX_GRAPH_NODES
_NEEDS = dict.fromkeys(["embedding", "layer", "embed", "unembed"], Feature.RESIDUAL)
_NEEDS["feed"] = Feature.EMBEDDINGS


class Value(NamedTuple):
    id: int
    dtype: str
    shape: tuple[int, ...]


class Column(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    readouts: list[int]
    base64: str


class Array(Resource):
    def __init__(self, run: Run, upload: Upload) -> None:
        super().__init__(run)
        self.upload = upload

    @staticmethod
    def create(run: Run, model: Model, dtype: str, shape: list[int]) -> "Array":
        if not shape:
            raise invalid("an array needs an axis. Give one number to the graph itself.")
        return Array(run, Upload(run, model.link, Type.checked(dtype, shape)))

    def write(self, base64: str) -> None:
        check_text_size(len(base64))
        try:
            data = binascii.a2b_base64(base64, strict_mode=True)
        except ValueError:
            raise invalid("an array's data must be Base64.") from None
        self.upload.write(data)

    def drop(self) -> None:
        super().drop()
        self.upload.link.request_flush()  # It tells the backend, if nothing else has the upload.


class Graph(Resource):
    def __init__(self, run: Run, model: Model, name: str, layer: int | None) -> None:
        graph.check_name(name, "a hook")
        if layer is not None:
            model.link.require(Feature.RESIDUAL)
        self._graph = graph.Graph(model.link.sizes, layer)
        self._portion = run.allowance.take(GRAPH_BYTES)
        super().__init__(run)
        self.link = model.link
        self._name = name
        self._data: list[Parameter] = []

    @staticmethod
    def create(run: Run, model: Model, name: str, layer: int | None) -> "Graph":
        return Graph(run, model, name, layer)

    def add_bool(self, data: bool) -> Value:
        return self._add_data(Type(BOOL), data)

    def add_integer(self, data: int) -> Value:
        return self._add_data(Type(INT), data)

    def add_float(self, data: float) -> Value:
        return self._add_data(Type(FLOAT), data)

    def add_array(self, data: Array) -> Value:
        upload = data.upload
        if upload.link is not self.link:
            raise invalid(f"the array is of {upload.link.name}, and the graph of {self.link.name}.")
        if not upload.digest:
            raise invalid(
                f"the array has {len(upload.data):,} of its {upload.type.nbytes:,} bytes."
            )
        return self._add_data(upload.type, upload)

    def add(self, operation: str, inputs: list[int], sizes: list[int], text: str) -> Value:
        if operation == "data":
            raise invalid("data comes from add-bool, add-integer, add-float or add-array.")
        if operation in _NEEDS:
            self.link.require(_NEEDS[operation])
        return self._add(Node(operation, tuple(inputs), tuple(sizes), text))

    def finished(self) -> Hook:
        own = self._graph
        nodes = tuple(own.nodes)
        return Hook(self._name, graph.checked_graph(own.model, own.layer, nodes), tuple(self._data))

    def _add_data(self, type: Type, data: Parameter) -> Value:
        value = self._add(Node("data", (), type.shape, type.dtype))
        self._data.append(data)
        return value

    def _add(self, node: Node) -> Value:
        return Value(len(self._graph.nodes), *self._graph.add(node))


def columns(effects: Iterable[pb.Effects]) -> list[Column]:
    by_key: dict[str, dict[int, bytes]] = {}
    for number, each in enumerate(effects):
        for key, value in each.records.items():
            by_key.setdefault(key, {})[number] = value
    pairs = sorted((Record.of_key(key), values) for key, values in by_key.items())
    return [
        Column(name, *type, list(values), encode(values.values())) for (name, type), values in pairs
    ]


def encode(parts: Iterable[bytes]) -> str:
    return binascii.b2a_base64(b"".join(parts), newline=False).decode()
