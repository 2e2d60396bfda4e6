"""A graph as a list of calls. Nothing is compiled: each call is one of `Operations`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.rules import ELEMENTWISE, RULES
from tartlet_backend.hooks.operations import Operations

AT = -1  # Among a run's values, the last is its `at`.
_GONE_AFTER_DRAW = ("logits", "hidden")  # The next hook has others.


class Call(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]
    target: int
    spent: list[int]  # The values that no later call needs.


class Program:
    """What is no rule's operation is a method of `at`. It takes inputs, sizes and any text."""

    def __init__(self, graph: Graph, operations: Operations) -> None:
        nodes = graph.nodes
        self._count = len(nodes)
        self._data = [n for n, node in enumerate(nodes) if node.operation == "data"]
        fused = operations.fuse(graph)
        skipped = {*self._data, *(n for each in fused.values() for n in each.absorbed)}
        names = [node.operation for node in nodes]
        draw = names.index("draw") if "draw" in names else len(nodes)
        self.before_draw: list[Call] = []
        self.after_draw: list[Call] = []
        for number, name in enumerate(names):
            if number in skipped or number == draw:
                continue
            function, inputs = (
                fused[number][:2] if number in fused else _call(graph, number, operations)
            )
            is_early = number < draw or name in _GONE_AFTER_DRAW
            calls = self.before_draw if is_early else self.after_draw
            calls.append(Call(function, inputs, number, []))
        calls = self.before_draw + self.after_draw
        last_calls = {number: call for call in calls for number in (call.target, *call.inputs)}
        for number, call in last_calls.items():
            if number != AT:
                call.spent.append(number)

    def start(self, at: Any, data: list[Any]) -> list[Any]:
        """The values of one run, for `run`."""
        values = [None] * self._count + [at]
        for number, array in zip(self._data, data, strict=True):
            values[number] = array
        return values


def run(calls: list[Call], values: list[Any]) -> None:
    for function, inputs, target, spent in calls:
        values[target] = function(*[values[number] for number in inputs])
        for number in spent:
            values[number] = None


def _call(
    graph: Graph, number: int, operations: Operations
) -> tuple[Callable[..., Any], tuple[int, ...]]:
    name, inputs, sizes, text = graph.nodes[number]
    axes = len(graph.types[number].shape)
    # For each input that needs it: its place, a dtype, and an index that adds leading axes.
    changes = []
    for place, (source, dtype) in enumerate(zip(inputs, graph.operands[number], strict=True)):
        given = graph.types[source]
        missing = axes - len(given.shape) if name in ELEMENTWISE else 0
        if missing or given.dtype != dtype:
            index = (slice(None),) + (None,) * missing
            changes.append((place, dtype if given.dtype != dtype else None, index))

    def prepared(*arguments: Any) -> list[Any]:
        arrays = list(arguments)
        for place, dtype, index in changes:
            array = arrays[place][index]
            arrays[place] = operations.convert(array, dtype) if dtype else array
        return arrays

    if name not in RULES:
        extra = (*sizes, text) if text else sizes
        return lambda at, *x: getattr(at, name)(*prepared(*x), *extra), (AT, *inputs)
    function = operations.find(name)
    if changes or sizes:
        return lambda *x: function(*prepared(*x), *sizes), inputs
    return function, inputs
