"""The type of each operation's result. These are the operations that only compute."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

from tartlet_backend.graph.types import BOOL, DTYPES, FLOAT, INT, Node, Shape, Type, invalid

MAX_TOP_K = 1024


class Typed(NamedTuple):
    result: Type
    operands: tuple[str, ...]  # The dtype to which each input is converted first.


class Rule(NamedTuple):
    inputs: range  # How many it takes,
    sizes: range  # and how many sizes.
    apply: Callable[[Node, list[Type]], Typed]


RULES: dict[str, Rule] = {}
ELEMENTWISE: set[str] = set()
ANY = range(65)


def exactly(count: int) -> range:
    return range(count, count + 1)


def broadcast(node: Node, shapes: list[Shape]) -> Shape:
    axes = [set(axis) - {1} for axis in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise invalid(
            f"{node.operation} can't broadcast the shapes {' and '.join(map(str, shapes))}. "
            "Counted from the last axis, the sizes must be equal or 1."
        )
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def require_dtype(node: Node, given: Type, role: str, *dtypes: str) -> None:
    if given.dtype not in dtypes:
        cure = "Compare it with something" if dtypes == (BOOL,) else "Convert it with xp.astype"
        expected = " or ".join(dtypes)
        raise invalid(f"{role} of {node.operation} must be {expected}, not {given.dtype}. {cure}.")


def _rule(names: str, inputs: range, sizes: range = range(1)) -> Callable[..., None]:
    def register(apply: Callable[[Node, list[Type]], Typed]) -> None:
        RULES.update(dict.fromkeys(names.split(), Rule(inputs, sizes, apply)))

    return register


def _common(types: list[Type], at_least: str = BOOL) -> str:
    return max(at_least, *(each.dtype for each in types), key=DTYPES.index)


def _leading(node: Node, given: Type) -> Shape:
    """The shape without the last axis, along which the operation works."""
    if not given.shape:
        raise invalid(f"{node.operation} needs an array with an axis, and this is one number.")
    return given.shape[:-1]


def _elementwise(
    names: str, count: int, at_least: str, gives: str = "", takes: tuple[str, ...] = DTYPES
) -> None:
    ELEMENTWISE.update(names.split())

    @_rule(names, exactly(count))
    def _(node: Node, types: list[Type]) -> Typed:
        for each in types:
            require_dtype(node, each, "an operand", *takes)
        dtype = _common(types, at_least)
        shape = broadcast(node, [each.shape for each in types])
        return Typed(Type(gives or dtype, shape), (dtype,) * count)


def _along_last_axis(names: str, at_least: str, gives: str = "", reduces: bool = True) -> None:
    @_rule(names, exactly(1))
    def _(node: Node, types: list[Type]) -> Typed:
        dtype = _common(types, at_least)
        leading = _leading(node, types[0])
        return Typed(Type(gives or dtype, leading if reduces else types[0].shape), (dtype,))


_elementwise("add subtract multiply floor_divide remainder pow", 2, INT)
_elementwise("divide", 2, FLOAT)
_elementwise("maximum minimum", 2, BOOL)
_elementwise("less less_equal greater greater_equal equal not_equal", 2, BOOL, gives=BOOL)
_elementwise("bitwise_and bitwise_or bitwise_xor", 2, BOOL, takes=(BOOL, INT))
_elementwise("bitwise_invert", 1, BOOL, takes=(BOOL, INT))
_elementwise("bitwise_left_shift bitwise_right_shift", 2, INT, takes=(BOOL, INT))
_elementwise("hash", 2, INT, gives=FLOAT, takes=(BOOL, INT))
_elementwise("negative abs", 1, INT)
_elementwise("exp log sqrt tanh sigmoid", 1, FLOAT)
_elementwise("isfinite", 1, FLOAT, gives=BOOL)
ELEMENTWISE.update(("where", "astype"))

_along_last_axis("sum", INT)
_along_last_axis("max min", BOOL)
_along_last_axis("argmax argmin", INT, gives=INT)
_along_last_axis("mean entropy", FLOAT)
_along_last_axis("softmax log_softmax", FLOAT, reduces=False)
_along_last_axis("cumulative_sum", INT, reduces=False)


@_rule("all any", exactly(1))
def _truth(node: Node, types: list[Type]) -> Typed:
    return Typed(Type(BOOL, _leading(node, types[0])), (BOOL,))


@_rule("std", exactly(1), exactly(1))
def _std(node: Node, types: list[Type]) -> Typed:
    leading = _leading(node, types[0])
    if node.sizes[0] >= (count := types[0].shape[-1]):
        raise invalid(f"the correction of std must be below the {count:,} elements.")
    return Typed(Type(FLOAT, leading), (FLOAT,))


@_rule("where", exactly(3))
def _where(node: Node, types: list[Type]) -> Typed:
    require_dtype(node, types[0], "the condition", BOOL)
    dtype = _common(types[1:])
    return Typed(Type(dtype, broadcast(node, [each.shape for each in types])), (BOOL, dtype, dtype))


@_rule("astype", exactly(1))
def _astype(node: Node, types: list[Type]) -> Typed:
    return Typed(Type(node.text, types[0].shape), (node.text,))


@_rule("arange", exactly(0), exactly(1))
def _arange(node: Node, types: list[Type]) -> Typed:
    return Typed(Type(INT, node.sizes), ())


@_rule("broadcast_to", exactly(1), ANY)
def _broadcast_to(node: Node, types: list[Type]) -> Typed:
    dtype, shape = types[0]
    if broadcast(node, [shape, node.sizes]) != node.sizes:
        raise invalid(f"the shape {shape} can't be broadcast to {node.sizes}, which is smaller.")
    return Typed(Type(dtype, node.sizes), (dtype,))


@_rule("reshape", exactly(1), ANY)
def _reshape(node: Node, types: list[Type]) -> Typed:
    dtype, shape = types[0]
    if math.prod(node.sizes) != math.prod(shape):
        raise invalid(f"{shape} can't be reshaped to {node.sizes}: their sizes must be equal.")
    return Typed(Type(dtype, node.sizes), (dtype,))


@_rule("permute_dims", exactly(1), ANY)
def _permute_dims(node: Node, types: list[Type]) -> Typed:
    dtype, shape = types[0]
    if sorted(node.sizes) != list(range(len(shape))):
        raise invalid(f"{node.sizes} must name each axis of the shape {shape} once.")
    return Typed(Type(dtype, tuple(shape[axis] for axis in node.sizes)), (dtype,))


@_rule("slice", exactly(1), exactly(4))
def _slice(node: Node, types: list[Type]) -> Typed:
    dtype, shape = types[0]
    axis, start, count, step = node.sizes
    if axis >= len(shape) or step < 1 or start + (count - 1) * step >= shape[axis]:
        raise invalid(f"the slice {node.sizes} doesn't lie within the shape {shape}.")
    return Typed(Type(dtype, (*shape[:axis], count, *shape[axis + 1 :])), (dtype,))


@_rule("concat", range(1, 257), exactly(1))
def _concat(node: Node, types: list[Type]) -> Typed:
    (axis,) = node.sizes
    shapes = [each.shape for each in types]
    rests = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(rests) > 1 or any(axis >= len(shape) for shape in shapes):
        listed = " and ".join(map(str, list(dict.fromkeys(shapes))[:4]))
        raise invalid(f"the shapes {listed} can't be joined: they may differ only in axis {axis}.")
    before, after = rests.pop()
    dtype = _common(types)
    shape = *before, sum(shape[axis] for shape in shapes), *after
    return Typed(Type(dtype, shape), (dtype,) * len(types))


@_rule("take", exactly(2))
def _take(node: Node, types: list[Type]) -> Typed:
    source, indices = types
    _leading(node, source)
    _require_indices(node, indices)
    return Typed(Type(source.dtype, indices.shape + source.shape[1:]), (source.dtype, INT))


@_rule("take_along_axis", exactly(2))
def _take_along_axis(node: Node, types: list[Type]) -> Typed:
    source, indices = types
    _require_indices(node, indices)
    if _leading(node, source) != _leading(node, indices):
        shapes = f"{source.shape} and its indices' {indices.shape}"
        raise invalid(f"the shape {shapes} may differ only in the axis that is read.")
    return Typed(Type(source.dtype, indices.shape), (source.dtype, INT))


@_rule("top_k", exactly(1), exactly(1))
def _top_k(node: Node, types: list[Type]) -> Typed:
    leading = _leading(node, types[0])
    (k,) = node.sizes
    most = min(MAX_TOP_K, types[0].shape[-1])
    if not 0 < k <= most:
        raise invalid(f"k is {k:,}, but must be from 1 to {most:,}. For more, use xp.quantile.")
    return Typed(Type(INT, (*leading, k)), (_common(types, INT),))


@_rule("quantile", range(2, 4))
def _quantile(node: Node, types: list[Type]) -> Typed:
    source, q, *weights = types
    if q.shape:
        raise invalid(f"q must be one number, but has the shape {q.shape}. Call quantile for each.")
    if weights and weights[0].shape != source.shape:
        raise invalid(f"the weights must have the shape {source.shape}, not {weights[0].shape}.")
    dtype = _common([source], INT)
    return Typed(Type(dtype, _leading(node, source)), (dtype, FLOAT, FLOAT)[: len(types)])


@_rule("scatter_add scatter_max", exactly(2), exactly(1))
def _scatter(node: Node, types: list[Type]) -> Typed:
    indices, values = types
    _require_indices(node, indices)
    if len(indices.shape) != 1 or values.shape != indices.shape:
        shapes = f"{indices.shape} and {values.shape}"
        raise invalid(f"{node.operation} takes indices and values of one length, not {shapes}.")
    dtype = FLOAT if node.operation == "scatter_max" else _common([values], INT)
    return Typed(Type(dtype, node.sizes), (INT, dtype))


@_rule("matmul", exactly(2))
def _matmul(node: Node, types: list[Type]) -> Typed:
    left, right = (each.shape for each in types)
    if not left or len(right) not in (1, 2) or left[-1] != right[0]:
        raise invalid(
            f"@ can't multiply the shapes {left} and {right}: the last axis on the left must be "
            "as long as the first on the right. `.T` turns a matrix."
        )
    return Typed(Type(FLOAT, left[:-1] + right[1:]), (FLOAT, FLOAT))


def _require_indices(node: Node, indices: Type) -> None:
    if indices.dtype == BOOL:
        raise invalid("a mask can't select elements, since shapes are fixed. Use xp.where.")
    require_dtype(node, indices, "the indices", INT)
