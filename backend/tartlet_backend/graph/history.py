"""Which hooks each token of a sequence has. Snapshots hold its JSON, which docs/kv.md describes."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from tartlet_backend.graph.graph import Graph, checked_graph
from tartlet_backend.graph.hooks import Hook, HookList, StoredArray
from tartlet_backend.graph.types import ModelSizes, Node, exceeded, invalid
from tartlet_backend.protocol import backend_pb2 as pb

MAX_DISTINCT_NODES = 4096
MAX_ENTRIES = 1 << 15  # Changes, their hooks, and those hooks' parameters.
_ADVICE = "Change them less often, or let one hook choose by `at.index`."
_NO_HOOKS = HookList()
_start = attrgetter("start")


class Change(NamedTuple):
    start: int
    hooks: HookList
    # With those of all changes before it:
    graphs: frozenset[Graph]
    entries: int


class History(tuple[Change, ...]):
    """Immutable, so forks share it."""

    __slots__ = ()

    @staticmethod
    def of(changes: Iterable[tuple[int, HookList]]) -> "History":
        return History().changed(changes)

    @property
    def current(self) -> HookList:
        return self[-1].hooks if self else _NO_HOOKS

    def at(self, index: int) -> HookList:
        number = bisect_right(self, index, key=_start)
        return self[number - 1].hooks if number else _NO_HOOKS

    def changed(self, changes: Iterable[tuple[int, HookList]]) -> "History":
        """Each takes the place of all from its start on."""
        kept = list(self)
        for start, hooks in changes:
            del kept[bisect_left(kept, start, key=_start) :]
            _, before, graphs, entries = kept[-1] if kept else (0, _NO_HOOKS, frozenset[Graph](), 0)
            if list(hooks.hooks) == list(before.hooks):
                continue
            entries += 1 + sum(1 + len(hook.data) for hook in hooks.hooks)
            if entries > MAX_ENTRIES:
                limit = f"{MAX_ENTRIES:,} changes, hooks and parameters"
                raise exceeded(f"a context's hooks may add up to {limit}. {_ADVICE}")
            if new := {hook.graph for hook in hooks.hooks} - graphs:
                graphs |= new
                _check_distinct(len(graph.nodes) for graph in _distinct(graphs))
            kept.append(Change(start, hooks, graphs, entries))
        return History(kept)

    @property
    def has_effects(self) -> bool:
        """Whether a readout may record or feed anything."""
        graphs = self[-1].graphs if self else ()
        return any(not graph.effects.isdisjoint(("record", "feed")) for graph in graphs)

    def truncated(self, length: int) -> "History":
        if not self or self[-1].start <= length:
            return self
        return History(self[: bisect_right(self, length, key=_start)])

    def between(self, start: int, stop: int) -> list[tuple[int, HookList]]:
        """The changes for these tokens, counted from the first."""
        later = self[bisect_right(self, start, key=_start) : bisect_left(self, stop, key=_start)]
        return [(0, self.at(start)), *((change.start - start, change.hooks) for change in later)]

    def keeping(self, indices: Sequence[int]) -> "History":
        """For a sequence of the tokens at these ascending indices."""
        return History.of((bisect_left(indices, change.start), change.hooks) for change in self)

    def kv_key(self, start: int, stop: int) -> tuple[tuple[int, bytes], ...]:
        """What the KV of these tokens depends on. Empty if no hook changes it."""
        key = [(0, b"")]
        for offset, hooks in self.between(start, stop):
            digest = hooks.residual.writers_digest if hooks.residual else b""
            if digest != key[-1][1]:
                key.append((offset, digest))
        return tuple(key[1:])

    def arrays(self) -> list[StoredArray]:
        hooks = (hook for change in self for hook in change.hooks.hooks)
        return list({array.digest: array for hook in hooks for array in hook.arrays}.values())

    def to_json(self) -> str:
        return to_json((change.start, change.hooks) for change in self) if self else ""


def to_json(changes: Iterable[tuple[int, HookList]]) -> str:
    graphs: dict[bytes, tuple[int, Graph]] = {}

    def described(hook: Hook) -> dict[str, Any]:
        number, _ = graphs.setdefault(hook.graph.digest, (len(graphs), hook.graph))
        return {"name": hook.name, "graph": number, "data": hook.plain_data}

    listed = [{"start": start, "hooks": [*map(described, each.hooks)]} for start, each in changes]
    written = [{"layer": graph.layer, "nodes": graph.nodes} for _, graph in graphs.values()]
    return json.dumps({"graphs": written, "changes": listed}, separators=(",", ":"))


def to_message(array: StoredArray) -> pb.Array:
    dtype, shape = array.type
    return pb.Array(dtype=dtype, shape=shape, data=bytes(array.data), digest=array.digest)


def parse(
    text: str, model: ModelSizes, find_array: Callable[[str], StoredArray]
) -> Iterable[tuple[int, HookList]]:
    """The changes, checked like new ones, and one at a time so that a limit is met early.

    `find_array` takes a digest, and may raise a KeyError.
    """
    if not text:
        return
    try:
        given = json.loads(text)
        _check_distinct(len(graph["nodes"]) for graph in given["graphs"])
        if len(given["changes"]) > MAX_ENTRIES:
            raise ValueError
        graphs = dict(enumerate(_graph(graph, model) for graph in given["graphs"]))

        def hook(fields: dict[str, Any]) -> Hook:
            data = [x if isinstance(x, int | float) else find_array(x) for x in fields["data"]]
            return Hook.checked(_exactly(str, fields["name"]), graphs[fields["graph"]], data)

        before = -1
        for change in given["changes"]:
            if (start := _exactly(int, change["start"])) <= before:
                raise ValueError
            before = start
            yield start, HookList([hook(fields) for fields in change["hooks"]])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise invalid("the hooks can't be read.") from None


def _graph(fields: dict[str, Any], model: ModelSizes) -> Graph:
    def numbers(values: Any) -> tuple[int, ...]:
        return tuple(_exactly(int, value) for value in _exactly(list, values))

    nodes = tuple(
        Node(_exactly(str, operation), numbers(inputs), numbers(sizes), _exactly(str, text))
        for operation, inputs, sizes, text in fields["nodes"]
    )
    layer = None if fields["layer"] is None else _exactly(int, fields["layer"])
    return checked_graph(model, layer, nodes)


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _distinct(graphs: Iterable[Graph]) -> Iterable[Graph]:
    return {graph.digest: graph for graph in graphs}.values()


def _check_distinct(sizes: Iterable[int]) -> None:
    if sum(max(1, size) for size in sizes) > MAX_DISTINCT_NODES:
        limit = f"{MAX_DISTINCT_NODES:,} operations in all their different graphs"
        raise exceeded(f"a context's hooks may have {limit}. {_ADVICE}")
