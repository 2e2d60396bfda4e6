"""Graphs with their data, and the lists of them that a sequence runs."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

from tartlet_backend.graph.graph import MAX_STACKED, Graph, check_cost, check_name
from tartlet_backend.graph.types import BOOL, FLOAT, INT, Cost, Record, Type, exceeded, invalid

MAX_HOOKS = 256
MAX_RECORDED = 1 << 20  # Numbers, for one token.
_SCALARS = {BOOL: bool, INT: int, FLOAT: float}


class StoredArray(Protocol):
    type: Type
    digest: str  # SHA-256 of the type as text, and then the bytes.
    data: bytearray


Parameter = bool | int | float | StoredArray


def start_digest(type: Type) -> "hashlib._Hash":
    """Stored snapshots hold such digests, so this must not change."""
    return hashlib.sha256(f"{type.dtype} {list(type.shape)}\n".encode())


class Hook(NamedTuple):
    name: str
    graph: Graph
    data: tuple[Parameter, ...]  # For its data nodes, in order.

    @staticmethod
    def checked(name: str, graph: Graph, data: Sequence[Parameter]) -> "Hook":
        check_name(name, "a hook")
        pairs = zip(graph.nodes, graph.types, strict=True)
        types = [type for node, type in pairs if node.operation == "data"]
        if len(types) != len(data) or not all(map(_has_type, data, types)):
            raise invalid(f"the data of the hook {name} is not what its graph takes.")
        return Hook(name, graph, tuple(data))

    @property
    def arrays(self) -> list[StoredArray]:
        return [each for each in self.data if not isinstance(each, int | float)]

    @property
    def plain_data(self) -> list[bool | int | float | str]:
        return [each if isinstance(each, int | float) else each.digest for each in self.data]


class Chain:
    """The residual hooks of a list, or its logits hooks, in the order in which they run."""

    def __init__(self, hooks: list[Hook]) -> None:
        graphs = [hook.graph for hook in hooks]
        self.hooks = hooks
        self.cost = reduce(Cost.plus, (graph.cost for graph in graphs), Cost())
        self.effects = {effect for graph in graphs for effect in graph.effects}
        self.records = [record for graph in graphs for record in graph.records.values()]
        self.recent = max((graph.recent for graph in graphs), default=0)
        self.layers = {layer for graph in graphs for layer in graph.layers}
        self.pasts: dict[Record, int] = {}
        for record, count in (pair for graph in graphs for pair in graph.pasts.items()):
            self.pasts[record] = max(count, self.pasts.get(record, 0))
        self.pasts_by_key = {record.key: count for record, count in self.pasts.items()}
        self.longest_past = max(self.pasts.values(), default=0)

        # Whether a generation's next token needs anything of this one.
        self.remembers = self.recent > 1 or bool(self.pasts) or "feed" in self.effects

        large = [a.digest for hook in hooks for a in hook.arrays if a.type.size > MAX_STACKED]
        # Rows whose chains have the same key run together.
        self.key = _digest([*(graph.digest for graph in graphs), *large])
        self.digest = _digest((hook.graph.digest, hook.plain_data) for hook in hooks)
        writing = [hook for hook in hooks if "result" in hook.graph.effects]
        # Of those that change what passes through. Empty if there are none.
        self.writers_digest = b""
        if writing:
            self.writers_digest = _digest((hook.graph.digest, hook.plain_data) for hook in writing)


class HookList:
    """What one `set-hooks` has given."""

    def __init__(self, hooks: Sequence[Hook] = ()) -> None:
        check_count(len(hooks))
        residual = [hook for hook in hooks if hook.graph.layer is not None]
        residual.sort(key=lambda hook: hook.graph.layer or 0)
        at_readouts = [hook for hook in hooks if hook.graph.layer is None]
        self.hooks = hooks
        self.residual = Chain(residual) if residual else None
        self.logits = Chain(at_readouts) if at_readouts else None
        chains = [chain for chain in (self.residual, self.logits) if chain]
        self.records = [record for chain in chains for record in chain.records]
        self.recorded_numbers = sum(record.type.size for record in self.records)
        self.pasts = self.logits.pasts if self.logits else {}
        if hooks:
            check_cost(reduce(Cost.plus, (chain.cost for chain in chains)), hooks[0].graph.model)
            self._check_records()

    def _check_records(self) -> None:
        for name, count in Counter(record.name for record in self.records).items():
            if count > 1:
                raise invalid(f"{count} hooks record {name!r}. Give each record its own name.")
        if self.recorded_numbers > MAX_RECORDED:
            amounts = f"{self.recorded_numbers:,} numbers for each token"
            raise exceeded(f"the hooks record {amounts}, and the limit is {MAX_RECORDED:,}.")
        recorded = dict(self.records)
        for name, type in self.pasts:
            if name not in recorded:
                raise invalid(f"a hook reads the past of {name!r}, which no hook records.")
            if type != recorded[name]:
                raise invalid(
                    f"{name!r} is recorded as {recorded[name]}, but the fill of its past is "
                    f"{type}. Make the fill like the record, with xp.full."
                )


def check_count(hooks: int) -> None:
    if hooks > MAX_HOOKS:
        raise exceeded(f"a context may have {MAX_HOOKS} hooks, not {hooks:,}.")


def _has_type(parameter: Parameter, expected: Type) -> bool:
    if not isinstance(parameter, int | float):
        return parameter.type == expected and bool(expected.shape)
    in_range = isinstance(parameter, float) or -(1 << 63) <= parameter < 1 << 63
    return not expected.shape and type(parameter) is _SCALARS[expected.dtype] and in_range


def _digest(parts: Iterable[object]) -> bytes:
    return hashlib.sha256(repr(list(parts)).encode()).digest()
