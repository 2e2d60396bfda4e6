"""Divides a hook's nodes into *segments* for `vectors.py`, and the rest for NumPy.

A thread takes a whole segment through one row before the next row, so what lies between its passes
stays in that core's cache. A tree of elementwise operations is one pass.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph.graph import EFFECTS, LONG
from tartlet_backend.graph.types import BOOL, FLOAT, INT, ITEM_BYTES, Shape
from tartlet_backend.hooks.lowering import Lowered
from tartlet_backend.hooks.operations import Fused
from tartlet_backend.kernels.cpu import vectors

SHARED_WORK = 1 << 16  # Elements from which a second thread helps.
# It takes the most threads that would help, the arguments of `vectors.run`, and the arrays in use.
Launch = Callable[[int, tuple[Any, ...], object], None]


def fuse(graph: Lowered, numbers: list[int], launch: Launch) -> list[int | Fused]:
    """In rounds: what NumPy can do by then, and then the segments that can follow it."""
    leading = {number: _leading_shape(graph, number) for number in numbers}
    stages: dict[int, int] = {}  # Even for NumPy.
    members: defaultdict[tuple[int, Shape | None], list[int]] = defaultdict(list)
    last_effect = 0
    for number in numbers:
        own = leading[number]
        sources = (n for n in graph.nodes[number].inputs if n in stages)
        # A number for each vector of a matrix is whole only once its segment has ended.
        waits = {n: leading[n] != own or bool(own and graph.types[n].shape == own) for n in sources}
        stage = max((stages[n] + must_wait for n, must_wait in waits.items()), default=0)
        stage += stage % 2 == (own is None)
        if graph.nodes[number].operation in EFFECTS:  # They keep their order.
            last_effect = stage = max(stage, last_effect)
        stages[number] = stage
        members[stage, own].append(number)
    users: defaultdict[int, set[int]] = defaultdict(set)
    for number, node in enumerate(graph.nodes):
        for source in node.inputs:
            users[source].add(number)

    work: list[int | Fused] = []
    for (_, shape), own_numbers in sorted(members.items(), key=lambda item: item[0][0]):
        if shape is None or max(_width(graph, number) for number in own_numbers) < LONG:
            work += own_numbers
        else:
            segment = Segment(graph, own_numbers, users, shape, launch)
            work += [Fused(segment, segment.inputs, segment.outputs)] if segment.outputs else []
    return work


class Segment:
    """It works on `leading + (width,)` arrays. The tables are those of `vectors.run`."""

    def __init__(
        self,
        graph: Lowered,
        numbers: list[int],
        users: dict[int, set[int]],
        leading: Shape,
        launch: Launch,
    ) -> None:
        nodes = graph.nodes
        own = set(numbers)
        self._launch = launch
        self._vectors = leading[0] if leading else 1
        self._work = self._vectors * sum(_width(graph, number) for number in numbers)
        self.inputs = tuple(sorted({n for each in numbers for n in nodes[each].inputs} - own))
        self.outputs = tuple(number for number in numbers if users[number] - own)
        self._arguments = [graph.types[number] for number in self.inputs]
        self._results = [graph.types[number] for number in self.outputs]

        def is_inlined(number: int) -> bool:
            (user, *others) = users[number] or {number}
            same_pass = user in own and graph.types[user].shape == graph.types[number].shape
            elementwise = all(nodes[n].operation in vectors.INSTRUCTIONS for n in (number, user))
            return user != number and not others and same_pass and elementwise

        inlined = set(filter(is_inlined, numbers))
        roots = [number for number in numbers if number not in inlined]
        values = list(dict.fromkeys([*self.inputs, *self.outputs, *roots]))
        places = {number: place for place, number in enumerate(values)}
        passes = []
        operands: list[int] = []
        instructions: list[list[int]] = []
        for root in roots:
            name, reads, sizes, _ = nodes[root]
            first = len(operands), len(instructions)
            if name in vectors.INSTRUCTIONS:
                reads = _add_tree(graph, root, inlined, instructions)
            operands += [places[number] for number in (*reads, root)]
            kind = vectors.PASSES.get(name, vectors.ELEMENTWISE)
            ends = len(operands), len(instructions)
            passes.append([kind, _width(graph, root), *first, *ends, sum(sizes)])
        self._passes = np.array(passes, np.int64)
        self._operands = np.array(operands, np.int64)
        self._instructions = np.array(instructions, np.int64).reshape(-1, 4)

        self._values = np.zeros((len(values), vectors.VALUE_FIELDS), np.int64)
        for row, number in zip(self._values, values, strict=True):
            dtype, shape = graph.types[number]
            is_reduced = number in own and shape == leading
            row[vectors.WIDTH] = shape[-1] if shape and not is_reduced else 1
            row[vectors.IS_BOOL] = dtype == BOOL
        given = len(self.inputs) + len(self.outputs)
        registers = max(end - start + last - first for _, _, start, first, end, last, _ in passes)
        quantile = max(width * (kind == vectors.QUANTILE) for kind, width, *_ in passes)
        self._sizes = given, self._place_in_scratch(given), registers, quantile

    def __call__(self, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        rows = max(map(len, inputs))
        table = []
        kept = []  # The table has only their addresses.
        for x, (dtype, shape) in zip(inputs, self._arguments, strict=True):
            if x.shape[1:] != shape or len(x) not in (1, rows) or x.itemsize != ITEM_BYTES[dtype]:
                # The kernel checks no bounds.
                raise TypeError(f"{x.dtype} of {x.shape} has come in place of {dtype} of {shape}")
            if x.itemsize == 8 or (x.ndim > 1 and x.strides[-1] != x.itemsize):
                kept.append(x := np.ascontiguousarray(x, FLOAT if x.itemsize == 8 else None))
            vector_stride = x.strides[1] if x.ndim == 3 and x.shape[1] > 1 else 0
            table.append((x.ctypes.data, x.strides[0] if len(x) > 1 else 0, vector_stride))
        outputs = [np.empty((rows, *shape), dtype) for dtype, shape in self._results]
        table += [(x.ctypes.data, x.strides[0], x.strides[0] // self._vectors) for x in outputs]
        self._values[: len(table), : vectors.WIDTH] = table
        threads = min(rows * self._vectors, 1 + rows * self._work // SHARED_WORK)
        tables = self._values, self._passes, self._operands, self._instructions
        self._launch(threads, (*tables, self._sizes, rows, self._vectors), (inputs, kept, outputs))
        return outputs

    def _place_in_scratch(self, first: int) -> int:
        """Gives each value from `first` on an offset. It serves again after its last use."""
        used = [self._operands[start:end].tolist() for _, _, start, _, end, _, _ in self._passes]
        last_uses = {value: number for number, values in enumerate(used) for value in values}
        free: defaultdict[int, list[int]] = defaultdict(list)  # By width.
        size = 0
        for number, values in enumerate(used):
            if (result := values[-1]) >= first:
                width = int(self._values[result, vectors.WIDTH])
                if not free[width]:
                    free[width].append(size)
                    size += -(-width // 16) * 64
                self._values[result, vectors.ADDRESS] = free[width].pop()
            for value in set(values):
                if value >= first and last_uses[value] == number:
                    offset, width = self._values[value, [vectors.ADDRESS, vectors.WIDTH]].tolist()
                    free[width].append(offset)
        return size


def _add_tree(
    graph: Lowered, root: int, inlined: set[int], instructions: list[list[int]]
) -> tuple[int, ...]:
    """Gives the values that it reads."""
    tree = [root]
    for number in tree:
        tree += inlined.intersection(graph.nodes[number].inputs)
    tree.sort()
    sources = (source for number in tree for source in graph.nodes[number].inputs)
    leaves = tuple(dict.fromkeys(source for source in sources if source not in inlined))
    registers = {number: register for register, number in enumerate((*leaves, *tree))}
    for number in tree:
        name, inputs, _, _ = graph.nodes[number]
        fields = [vectors.INSTRUCTIONS.index(name), *(registers[each] for each in inputs), 0, 0]
        instructions.append(fields[:4])
    return leaves


def _leading_shape(graph: Lowered, number: int) -> Shape | None:
    """The axis over whose vectors a segment would repeat it, if any. None if it is for NumPy."""
    name, inputs, _, _ = graph.nodes[number]
    dtype, shape = graph.types[number]
    given = [graph.types[source] for source in inputs]
    if name in vectors.INSTRUCTIONS:
        # Between two instructions a bool is 0 or 1, so no other number can be converted to one.
        narrows = name == "astype" and dtype == BOOL and given[0].dtype != BOOL
        if narrows or dtype == INT or INT in graph.operands[number]:
            return None
    elif name in vectors.PASSES and all(each.dtype == FLOAT for each in given):
        shape = given[0].shape
        if name == "matmul" and any(len(each.shape) > 1 for each in given):
            return None  # Torch reads a matrix once for all rows.
    else:
        return None
    return shape[:-1] if len(shape) < 2 or (len(shape) == 2 and shape[1] >= LONG) else None


def _width(graph: Lowered, number: int) -> int:
    name, inputs, _, _ = graph.nodes[number]
    shape = graph.types[number if name in vectors.INSTRUCTIONS else inputs[0]].shape
    return shape[-1] if shape else 1
