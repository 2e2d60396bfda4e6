"""A graph as a list of calls. Nothing is compiled: each call is one of `Operations`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.rules import ELEMENTWISE, RULES
from tartlet_backend.hooks.lowering import Lowered
from tartlet_backend.hooks.operations import Fused, Operations

AT = -1  # Among a run's values, the last is its `at`.
_PASSING_ON = {"stream", "embedding", "layer", "result", "record"}  # They read no array's numbers.


class Call(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[int, ...]
    target: int | tuple[int, ...]  # A fused one has several.
    spent: list[int]  # The values that no later call needs.


class Program:
    """What is no rule's operation is a method of `at`. It takes inputs, sizes and any text."""

    def __init__(self, graph: Graph, operations: Operations) -> None:
        lowered = Lowered(graph)
        self._start: list[Any] = [None] * len(lowered.nodes)
        self._data = []
        phases: list[list[int]] = [[]]
        for number, (name, _, _, text) in enumerate(lowered.nodes):
            if name == "data":
                self._data.append(number)
            elif name == "constant":
                self._start[number] = operations.upload(np.array([float(text)], np.float32))
            elif name == "draw":
                phases.append([])
            else:
                phases[-1].append(number)
        before, after = (operations.fuse(lowered, numbers) for numbers in [*phases, []][:2])
        self.before_draw = [_call(lowered, each, operations) for each in before]
        self.after_draw = [_call(lowered, each, operations) for each in after]
        unfused = (lowered.nodes[each].operation for each in before if not isinstance(each, Fused))
        self.is_all_fused = _PASSING_ON.issuperset(unfused)
        calls = self.before_draw + self.after_draw
        last_calls = {number: call for call in calls for number in call.inputs if number != AT}
        for number, call in last_calls.items():
            call.spent.append(number)

    def start(self, at: Any, data: list[Any]) -> list[Any]:
        """The values of one run, for `run`."""
        values = [*self._start, at]
        for number, array in zip(self._data, data, strict=True):
            values[number] = array
        return values


def run(calls: list[Call], values: list[Any]) -> None:
    for function, inputs, target, spent in calls:
        result = function(*[values[number] for number in inputs])
        if isinstance(target, int):
            values[target] = result
        else:
            for number, value in zip(target, result, strict=True):
                values[number] = value
        for number in spent:
            values[number] = None


def _call(graph: Lowered, work: int | Fused, operations: Operations) -> Call:
    if isinstance(work, Fused):
        return Call(*work, [])
    name, inputs, sizes, text = graph.nodes[work]
    axes = len(graph.types[work].shape)
    # For each input that needs it: its place, a dtype, and an index that adds leading axes.
    changes = []
    for place, (source, dtype) in enumerate(zip(inputs, graph.operands[work], strict=True)):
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
        return Call(
            lambda at, *x: getattr(at, name)(*prepared(*x), *extra), (AT, *inputs), work, []
        )
    function = operations.find(name)
    if changes or sizes:
        return Call(lambda *x: function(*prepared(*x), *sizes), inputs, work, [])
    return Call(function, inputs, work, [])
