"""The array functions of a hook, as in the array API standard, and a few more.

Each works on the values of one token. Numbers, lists and `Array`s may stand for traced values.
"""

import builtins
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tartlet_sdk import _data, _trace, _values
from tartlet_sdk._trace import mistake
from tartlet_sdk._values import Traced, apply, elementwise, lift, permute

__all__ = [
    *("abs", "all", "any", "arange", "argmax", "argmin", "asarray", "astype", "bool", "clip"),
    *("concat", "cumulative_sum", "entropy", "exp", "float32", "full", "hash", "inf", "int64"),
    *("isfinite", "log", "log_softmax", "max", "maximum", "mean", "min", "minimum", "quantile"),
    *("reshape", "scatter_add", "scatter_max", "sigmoid", "softmax", "sqrt", "stack", "std"),
    *("sum", "take", "take_along_axis", "tanh", "top_k", "where"),
]
bool, int64, float32 = _trace.DTYPES
inf = math.inf
_Axes = int | tuple[int, ...] | None
_Flag = builtins.bool


def abs(x: Any, /) -> Traced:
    return elementwise("abs", x)


def exp(x: Any, /) -> Traced:
    return elementwise("exp", x)


def log(x: Any, /) -> Traced:
    return elementwise("log", x)


def sqrt(x: Any, /) -> Traced:
    return elementwise("sqrt", x)


def tanh(x: Any, /) -> Traced:
    return elementwise("tanh", x)


def sigmoid(x: Any, /) -> Traced:
    return elementwise("sigmoid", x)


def isfinite(x: Any, /) -> Traced:
    return elementwise("isfinite", x)


def maximum(x1: Any, x2: Any, /) -> Traced:
    return elementwise("maximum", x1, x2)


def minimum(x1: Any, x2: Any, /) -> Traced:
    return elementwise("minimum", x1, x2)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Traced:
    raised = lift(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def where(condition: Any, x1: Any, x2: Any, /) -> Traced:
    return apply("where", lift(condition), *_values.promote([x1, x2]))


def astype(x: Any, dtype: Any, /) -> Traced:
    x = lift(x)
    name = _trace.dtype_named(dtype)
    return x if x.dtype == name else apply("astype", x, text=name)


def asarray(obj: Any, /, dtype: Any = None) -> Traced:
    return lift(obj) if dtype is None else astype(lift(obj, _trace.dtype_named(dtype)), dtype)


def full(shape: int | Iterable[int], fill_value: Any, dtype: Any = None) -> Traced:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    return apply("broadcast_to", asarray(fill_value, dtype), sizes=sizes)


def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None) -> Traced:
    if stop is None:
        start, stop = 0, start
    if not step:
        raise mistake("the step of arange is 0.")
    count = builtins.max(0, math.ceil((stop - start) / step))
    values = apply("arange", sizes=[count])
    if builtins.any(isinstance(each, float) for each in (start, stop, step)):
        values = astype(values, float32)
    values = values if step == 1 else values * step
    return asarray(values + start if start else values, dtype)


def reshape(x: Any, /, shape: Any) -> Traced:
    x = lift(x)
    return _values.reshape(x, _data.resolve_shape(shape, x.size))


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Traced:
    parts = _several(arrays)
    if axis is None:
        return concat([reshape(part, -1) for part in parts])
    return apply("concat", *parts, sizes=[_axis(axis, parts[0].ndim)])


def stack(arrays: Sequence[Any], /, axis: int = 0) -> Traced:
    parts = _several(arrays)
    if len(shapes := {part.shape for part in parts}) > 1:
        raise mistake(f"stack needs arrays of one shape, not {' and '.join(map(str, shapes))}.")
    axis = _axis(axis, parts[0].ndim + 1)
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def take(x: Any, indices: Any, /, axis: int | None = None) -> Traced:
    """Indices out of range, the negative ones too, are clamped."""
    x = lift(x)
    return _values.take(x, indices, _only_axis(x, axis, "take"))


def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Traced:
    """Its indices are clamped too."""
    return _keeping_axis("take_along_axis", [x, indices], axis)


def sum(x: Any, /, axis: _Axes = None, *, dtype: Any = None, keepdims: _Flag = False) -> Traced:
    return _reduce("sum", asarray(x, dtype), axis, keepdims)


def mean(x: Any, /, axis: _Axes = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("mean", x, axis, keepdims)


def std(x: Any, /, axis: _Axes = None, *, correction: float = 0, keepdims: _Flag = False) -> Traced:
    if correction != int(correction):
        raise mistake(f"correction is {correction}, but must be whole. Scale the result for more.")
    return _reduce("std", x, axis, keepdims, sizes=[int(correction)])


def max(x: Any, /, axis: _Axes = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("max", x, axis, keepdims)


def min(x: Any, /, axis: _Axes = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("min", x, axis, keepdims)


def all(x: Any, /, axis: _Axes = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("all", x, axis, keepdims)


def any(x: Any, /, axis: _Axes = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("any", x, axis, keepdims)


def argmax(x: Any, /, axis: int | None = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, *, keepdims: _Flag = False) -> Traced:
    return _reduce("argmin", x, axis, keepdims)


def cumulative_sum(x: Any, /, axis: int | None = None, *, include_initial: _Flag = False) -> Traced:
    x = lift(x)
    axis = _only_axis(x, axis, "cumulative_sum")
    sums = _keeping_axis("cumulative_sum", [x], axis)
    if not include_initial:
        return sums
    return concat([full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 0, sums.dtype), sums], axis)


def softmax(x: Any, /, axis: int = -1) -> Traced:
    return _keeping_axis("softmax", [x], axis)


def log_softmax(x: Any, /, axis: int = -1) -> Traced:
    return _keeping_axis("log_softmax", [x], axis)


def entropy(logits: Any, /, axis: int = -1) -> Traced:
    """In nats, of their softmax. -inf counts as a probability of 0."""
    return _reduce("entropy", logits, axis, keepdims=False)


def top_k(x: Any, /, k: int, axis: int = -1) -> tuple[Traced, Traced]:
    """Values and indices, the largest first. Among equal values, any may be chosen."""
    x = lift(x)
    indices = _keeping_axis("top_k", [x], axis, sizes=[k])
    return take_along_axis(x, indices, axis), indices


def quantile(x: Any, /, q: Any, weights: Any = None) -> Traced:
    """Along the last axis, the least element whose cumulative weight reaches q of the total."""
    if _trace.dtype_of_number(q) and not 0 <= q <= 1:
        raise mistake(f"q is {q}, but must be from 0 to 1.")
    return apply("quantile", x, lift(q, float32), *([] if weights is None else [weights]))


def scatter_max(size: int, indices: Any, values: Any) -> Traced:
    """At each index the largest of its values, or -inf. Indices out of range are skipped."""
    return _scatter("scatter_max", size, lift(indices), lift(values, float32))


def scatter_add(size: int, indices: Any, values: Any) -> Traced:
    """At each index the sum of its values. Indices out of range are skipped."""
    return _scatter("scatter_add", size, lift(indices), lift(values))


def hash(a: Any, b: Any, /) -> Any:
    """A number in [0, 1) for two integers. For plain ones it is a plain float, anywhere."""
    if _trace.dtype_of_number(a) == _trace.dtype_of_number(b) == int64:
        return (_split_mix(_split_mix(int(a)) + int(b)) >> 40) / (1 << 24)
    return elementwise("hash", a, b)


def __getattr__(name: str) -> Any:
    names = ", ".join(__all__)
    raise _trace.Unknown(_trace.located(f"xp has no `{name}`. Build it of operators and: {names}."))


def _split_mix(x: int) -> int:
    mask = (1 << 64) - 1
    x = x + 0x9E3779B97F4A7C15 & mask
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & mask
    x = (x ^ x >> 27) * 0x94D049BB133111EB & mask
    return x ^ x >> 31


def _several(arrays: Iterable[Any]) -> list[Traced]:
    if not (parts := _values.promote(arrays)):
        raise mistake("there are no arrays to join.")
    return parts


def _axis(axis: Any, count: int) -> int:
    if _trace.dtype_of_number(axis) != int64 or not -count <= axis < count:
        raise mistake(f"axis is {axis!r}, but there are {count} axes, counted from 0 or from -1.")
    return int(axis) % count


def _only_axis(x: Traced, axis: int | None, name: str) -> int:
    if axis is None and x.ndim > 1:
        raise mistake(f"{name} needs an `axis` for the shape {x.shape}.")
    return _axis(axis or 0, x.ndim)


def _reduce(name: str, x: Any, axis: _Axes, keepdims: _Flag, sizes: Iterable[Any] = ()) -> Traced:
    """A graph reduces only the last axis, so those that are meant become that."""
    x = lift(x)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = sorted({_axis(each, x.ndim) for each in given})
    others = [each for each in range(x.ndim) if each not in axes]
    shape = *(x.shape[each] for each in others), math.prod(x.shape[each] for each in axes)
    reduced = apply(name, _values.reshape(permute(x, others + axes), shape), sizes=sizes)
    kept = tuple(1 if each in axes else size for each, size in enumerate(x.shape))
    return _values.reshape(reduced, kept) if keepdims else reduced


def _keeping_axis(name: str, arrays: list[Any], axis: int, sizes: Iterable[Any] = ()) -> Traced:
    first, *others = map(lift, arrays)
    order = list(range(first.ndim))
    axis = _axis(axis, first.ndim)
    order[axis], order[-1] = order[-1], order[axis]
    turned = [permute(x, order) if x.ndim == first.ndim else x for x in (first, *others)]
    return permute(apply(name, *turned, sizes=sizes), order)


def _scatter(name: str, size: int, indices: Traced, values: Traced) -> Traced:
    if values.shape != indices.shape:
        values = apply("broadcast_to", values, sizes=indices.shape)
    return apply(name, reshape(indices, -1), reshape(values, -1), sizes=[size])
