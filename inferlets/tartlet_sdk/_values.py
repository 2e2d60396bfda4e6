"""The two kinds of array in a hook: an `Array` has numbers, and a `Traced` stands for a step's."""

import math
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from types import NoneType
from typing import Any, NoReturn

from tartlet_sdk import _base64, _check, _data, _trace, _wit
from tartlet_sdk._trace import BOOL, FLOAT, INT, Node, Shape, dtype_of_number, mistake

NO_NUMBERS = (
    "a traced value has no numbers yet, so it can't be a size, nor go to `math`, NumPy or a list's "
    "index. Use the functions of `xp`, and `at.record` to send it to the guest."
)


def _binary(operation: str, swapped: bool = False) -> Any:
    def method(self: Any, other: Any) -> "Traced":
        return elementwise(operation, *((other, self) if swapped else (self, other)))

    return method


class Operand:
    """The operators of the array API standard. Each adds to the graph that is being traced."""

    dtype: str
    shape: Shape
    __array_ufunc__ = None  # So NumPy's operators leave the work to these.

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _binary("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _binary("bitwise_right_shift", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __rpow__ = _binary("pow", True)

    def __pow__(self, exponent: Any) -> "Traced":
        if type(exponent) is int and exponent == 2:  # Many times as fast.
            return elementwise("multiply", self, self)
        return elementwise("pow", self, exponent)

    def __neg__(self) -> "Traced":
        return elementwise("negative", self)

    def __pos__(self) -> "Traced":
        return lift(self)

    def __abs__(self) -> "Traced":
        return elementwise("abs", self)

    def __invert__(self) -> "Traced":
        return elementwise("bitwise_invert", self)

    def __matmul__(self, other: Any) -> "Traced":
        return matmul(lift(self), lift(other))

    def __rmatmul__(self, other: Any) -> "Traced":
        return matmul(lift(other), lift(self))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(_trace.located("one number has no length."))
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Traced":
        return apply("permute_dims", self, sizes=reversed(range(self.ndim)))


class Traced(Operand):
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")

    def __init__(self, trace: _trace.Trace, node: Node) -> None:
        self._trace = trace
        self._line = _trace.users_line()
        self._id, self.dtype, self.shape = node

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}: `at.record` gives its numbers>"

    def __getitem__(self, key: Any) -> "Traced":
        return index(self, key)

    def __iter__(self) -> Iterator["Traced"]:
        return (self[number] for number in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise mistake(
            "a traced value can't be changed. Make a new one, as in "
            "`xp.where(xp.arange(len(x)) == i, value, x)`, or with xp.scatter_add."
        )

    def __bool__(self) -> NoReturn:
        raise mistake(
            "a traced value has no numbers yet, so `if`, `while`, `and`, `or`, `not`, `min` and "
            "`max` can't use it. Choose with `xp.where(condition, a, b)`, and combine conditions "
            "with &, | and ~."
        )

    def _is_no_number(self, *_: Any, **__: Any) -> NoReturn:
        raise mistake(NO_NUMBERS)

    __int__ = __float__ = __index__ = __array__ = tolist = item = _is_no_number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        advice = f"Functions are in `xp`, as in `xp.{name}(x)`, if it has one of that name."
        raise _trace.Unknown(_trace.located(f"a traced value has no `{name}`. {advice}"))


class Array(Operand, _wit.Immutable):
    """An immutable array of `bool`, `int64` or `float32`, from nested lists, Arrays or bytes.

    Bytes are little-endian and in C order. One size of `shape` may be -1. Within a hook it has all
    operators. Outside, it has its rows: `array[0]`, slices of them, and iteration.
    """

    def __init__(self, data: Any, shape: Iterable[int] | None = None, dtype: Any = FLOAT) -> None:
        dtype = _trace.dtype_named(dtype)
        item = _data.ITEM_BYTES[dtype]
        packed: bytes | _base64.Encoded
        if isinstance(data, _base64.Encoded):
            packed = data
            found: Shape = (data.size // item,)
        elif isinstance(data, bytes | bytearray) or getattr(data, "format", None) == "B":
            packed = bytes(data).translate(_data.TRUTHS) if dtype == BOOL else bytes(data)
            found = (len(packed) // item,)
            if len(packed) % item:
                raise mistake(f"{len(packed):,} bytes are no whole number of {dtype}s.")
        elif isinstance(data, Array) and data.dtype == dtype:
            packed = data._encoded or data._bytes
            found = data.shape
        elif _are_rows(data, dtype):
            packed = _joined(data)
            found = (len(data), *data[0].shape)
        elif str(getattr(data, "dtype", "")) == dtype and hasattr(data, "tobytes"):  # NumPy's.
            packed = data.tobytes().translate(_data.TRUTHS) if dtype == BOOL else data.tobytes()
            found = tuple(data.shape)
        else:
            numbers, found = _data.flatten(data.tolist() if hasattr(data, "tolist") else data)
            packed = _data.pack(numbers, dtype)
        shape = found if shape is None else _data.resolve_shape(shape, math.prod(found))
        vars(self).update(dtype=dtype, shape=shape)
        vars(self)["_bytes" if isinstance(packed, bytes) else "_encoded"] = packed

    _encoded: _base64.Encoded | None = None  # As a pass gave it, until its numbers are needed.

    @cached_property
    def _bytes(self) -> bytes:
        if encoded := self._encoded:
            vars(self).update(_bytes=encoded.decode(), _encoded=None)
        return bytes(vars(self)["_bytes"])

    def _to_base64(self) -> str:
        encoded = self._encoded
        return encoded.alone() if encoded else _base64.encode(self._bytes)

    def tolist(self) -> Any:
        """Nested lists, or for a shape of () one number."""
        return _data.unpack(self._bytes, self.dtype, self.shape)

    def tobytes(self) -> bytes:
        return self._bytes

    def __repr__(self) -> str:
        return f"<Array of {self.dtype}, with shape {self.shape}>"

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an Array is immutable. For another {name}, make a new one.")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and self.shape:
            rows = range(len(self))[key]
            return Array(b"".join(map(self._row, rows)), (len(rows), *self.shape[1:]), self.dtype)
        if dtype_of_number(key) == INT:
            if not -len(self) <= key < len(self):
                raise IndexError(_trace.located(f"there is no row {key:,} among {len(self):,}."))
            return value_of(self._row(key % len(self)), self.dtype, self.shape[1:])
        return index(lift(self), key)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __eq__(self, other: Any) -> Any:
        if _trace.current.get():
            return elementwise("equal", self, other)
        if not isinstance(other, Array):
            return NotImplemented
        return (self.dtype, self.shape, self._bytes) == (other.dtype, other.shape, other._bytes)

    def __ne__(self, other: Any) -> Any:
        return elementwise("not_equal", self, other) if _trace.current.get() else not self == other

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """For NumPy, outside the sandbox."""
        array = import_module("numpy").frombuffer(bytearray(self._bytes), self.dtype)
        return array.reshape(self.shape).astype(dtype or self.dtype, copy=False)

    def _row(self, number: int) -> bytes:
        size = len(self._bytes) // len(self)
        return self._bytes[number * size : (number + 1) * size]


def _are_rows(data: Any, dtype: str) -> bool:
    """Whether it is a list of Arrays whose bytes can simply be joined."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return all(
        isinstance(row, Array) and (row.dtype, row.shape) == (dtype, data[0].shape) for row in data
    )


def _joined(rows: Sequence[Array]) -> bytes | _base64.Encoded:
    encoded = [row._encoded for row in rows if row._encoded]
    joined = _base64.join(encoded) if len(encoded) == len(rows) else None
    return joined or b"".join(row._bytes for row in rows)


def value_of(data: bytes, dtype: str, shape: Shape) -> Any:
    """A Python number, or an Array for anything larger."""
    return Array(data, shape, dtype) if shape else _data.unpack(data, dtype, ())


def lift(value: Any, at_least: str = BOOL) -> Traced:
    """Anything that a hook may compute with, as a traced value. A number gets at least a dtype."""
    trace = _trace.require("computing with arrays")
    if isinstance(value, Traced):
        if value._trace is not trace:
            raise mistake(
                "this value is of another hook. `at.record` and `at.past` pass values on."
            )
        return value
    if isinstance(value, Array) and not value.shape:
        value = value.tolist()
    if dtype := dtype_of_number(value):
        dtype = _trace.widest([dtype, at_least])
        return Traced(trace, _trace.build(trace.builder.add_number, dtype, _number(value, dtype)))
    if isinstance(value, list | tuple) and _holds_traced(value):
        parts = promote(value)
        return apply("concat", *(reshape(x, (1, *x.shape)) for x in parts), sizes=[0])
    if not isinstance(value, Array):
        if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
            raise mistake(f"{reprlib.repr(value)} is no number, list of numbers or Array.")
        numbers, shape = _data.flatten(value.tolist() if hasattr(value, "tolist") else value)
        return lift(Array(numbers, shape, _data.infer_dtype(numbers)))
    if id(value) not in trace.arrays:
        trace.arrays[id(value)] = value, _trace.build(trace.builder.add_array, value)
    return Traced(trace, trace.arrays[id(value)][1])


def promote(values: Iterable[Any]) -> list[Traced]:
    """Numbers take the dtype of the others, so that 1 and 1.0 give the same graph."""
    mixed = [value if dtype_of_number(value) else lift(value) for value in values]
    dtype = _trace.widest(dtype_of_number(value) or value.dtype for value in mixed)
    return [lift(value, dtype) for value in mixed]


def apply(
    operation: str, *inputs: Any, sizes: Iterable[Any] = (), text: str = "", line: str = ""
) -> Traced:
    trace = _trace.require(operation)
    ids = [lift(value)._id for value in inputs]
    numbers = [whole(size, f"a size of {operation}") for size in sizes]
    return Traced(trace, _trace.build(trace.builder.add, operation, ids, numbers, text, line=line))


def elementwise(operation: str, *operands: Any) -> Traced:
    return apply(operation, *promote(operands))


def whole(value: Any, name: str) -> int:
    if isinstance(value, Traced):
        value._is_no_number()
    if dtype_of_number(value) != INT or not 0 <= value <= _check.MAX_U32:
        raise mistake(f"{name} is {reprlib.repr(value)}, but must be a whole number, 0 or more.")
    return int(value)


def reshape(x: Traced, shape: Shape) -> Traced:
    return x if x.shape == shape else apply("reshape", x, sizes=shape)


def permute(x: Traced, axes: list[int]) -> Traced:
    return x if axes == sorted(axes) else apply("permute_dims", x, sizes=axes)


def matmul(left: Traced, right: Traced) -> Traced:
    if FLOAT in (left.dtype, right.dtype) or not left.ndim or right.ndim not in (1, 2):
        return apply("matmul", left, right)
    if left.shape[-1] != right.shape[0]:
        return apply("matmul", left, right)  # It is refused, with the cause.
    # A GPU has no product of integer matrices.
    rows = left if right.ndim == 1 else reshape(left, (*left.shape[:-1], 1, left.shape[-1]))
    return apply("sum", rows * (right if right.ndim == 1 else right.T))


def take(x: Traced, indices: Any, axis: int) -> Traced:
    """The indices' axes take the place of that axis."""
    others = [each for each in range(x.ndim) if each != axis]
    taken = apply("take", permute(x, [axis, *others]), indices)
    count = taken.ndim - len(others)
    rest = list(range(count, taken.ndim))
    return permute(taken, [*rest[:axis], *range(count), *rest[axis:]])


def index(x: Traced, key: Any) -> Traced:
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [number for number, part in enumerate(parts) if part is Ellipsis]
    spare = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise mistake(f"there are too many indices for the shape {x.shape}.")
    if ellipses:
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    reading = [n for n, part in enumerate(parts) if not isinstance(part, slice | NoneType)]
    arrays = [n for n in reading if getattr(parts[n], "shape", isinstance(parts[n], Iterable))]
    # There NumPy would pair the indices, or move their axes to the front.
    if len(arrays) > 1 or (arrays and reading[-1] - reading[0] >= len(reading)):
        raise mistake(
            "this mix of indices is ambiguous. Index in steps, or use xp.take_along_axis."
        )
    axis = 0
    for part in parts:
        before = x.ndim
        if part is None:
            x = reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            before += 1
        elif isinstance(part, slice):
            x = _slice(x, axis, part)
        else:
            x = take(x, _from_the_start(part, x.shape[axis]), axis)
        axis += 1 + x.ndim - before
    return x


def _slice(x: Traced, axis: int, part: slice) -> Traced:
    chosen = range(x.shape[axis])[part]
    if len(chosen) == x.shape[axis] and chosen.step > 0:
        return x
    if chosen.step > 0 or not chosen:
        return apply("slice", x, sizes=[axis, max(0, chosen.start), len(chosen), abs(chosen.step)])
    return take(x, apply("arange", sizes=[len(chosen)]) * chosen.step + chosen.start, axis)


def _from_the_start(indices: Any, length: int) -> Any:
    """Plain indices may count from the end, as in Python. Traced ones are only clamped."""
    if dtype_of_number(indices) == INT:
        return indices + length if indices < 0 else indices
    if isinstance(indices, Traced | str | bytes) or not isinstance(indices, Iterable):
        return indices
    members = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    if not isinstance(members, list):
        return _from_the_start(members, length)
    return [_from_the_start(each, length) for each in members]


def _holds_traced(value: Any) -> bool:
    is_list = isinstance(value, list | tuple)
    return any(map(_holds_traced, value)) if is_list else isinstance(value, Traced)


def _number(value: Any, dtype: str) -> Any:
    if dtype == INT:
        if not -(1 << 63) <= value < 1 << 64:
            raise mistake(f"{reprlib.repr(value)} doesn't fit in 64 bits.")
        return (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)
    return bool(value) if dtype == BOOL else _data.unpack(_data.pack([value], FLOAT), FLOAT, ())
