"""Each operation of a graph, on NumPy. A subclass replaces some, for torch or for speed.

Every array has the step's rows as one more first axis. That has length 1 if all rows share it.
No operation changes its inputs.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph.types import FLOAT, Type
from tartlet_backend.hooks.lowering import LOWEST_LOGPROB, Lowered
from tartlet_backend.sampling.arrays import Key

# A q such as 0.1 is a little too large in float32, and would pass the element that it means.
QUANTILE_SLACK = 1 - 2.0**-24
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "astype": lambda x: x,  # Its input is converted already.
}


class Fused(NamedTuple):
    """One function in place of several nodes. It gives the values that others use."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Operations:
    """A method with an operation's name takes its inputs, and then its sizes."""

    xp: Any = np

    def find(self, operation: str) -> Callable[..., Any]:
        if operation in _OPERATORS:
            return _OPERATORS[operation]
        function: Callable[..., Any] = getattr(self, operation, None) or getattr(self.xp, operation)
        return function

    def fuse(self, graph: Lowered, numbers: list[int]) -> list[int | Fused]:
        """The work for these nodes, in the order in which it must be done."""
        return list(numbers)

    # Between these arrays, the executor's and the host's.

    def adopt(self, x: Any) -> Any:
        """A view of an array of the executor."""
        return x

    def release(self, x: Any) -> Any:
        """The reverse."""
        return x

    def upload(self, values: NDArray[Any]) -> Any:
        return values

    def download(self, arrays: Mapping[Key, Any]) -> Callable[[], Mapping[Key, NDArray[Any]]]:
        """Starts the copies. What it returns waits for them."""
        return lambda: arrays

    def allocate(self, data: bytearray, type: Type) -> Any:
        """For a guest's array, which may be the same memory. `fill` follows each write."""
        return np.frombuffer(data, type.dtype).reshape(1, *type.shape)

    def fill(self, array: Any, offset: int, data: bytes) -> None:
        """Here `allocate` has given the same memory."""

    # What differs between array libraries.

    def convert(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype, copy=False)

    def copy(self, x: Any) -> Any:
        return x.copy()

    def fill_rows(self, x: Any, rows: Any, number: int) -> None:
        """In place. `rows` is a slice or an array."""
        x[rows] = number

    def read_output(self, residual: Any, update: Any, rows: Any) -> Any:
        """A copy of some rows of a layer's output, which is the sum of the two."""
        return self.copy(residual[rows]) if update is None else residual[rows] + update[rows]

    def write_output(self, residual: Any, update: Any, rows: Any, new: Any) -> None:
        residual[rows] = new
        if update is not None:
            self.fill_rows(update, rows, 0)

    def arange(self, count: int) -> Any:
        return np.arange(count)[None]

    def permute_dims(self, x: Any, *axes: int) -> Any:
        return x.transpose(0, *(axis + 1 for axis in axes))

    def take_along_axis(self, x: Any, indices: Any) -> Any:
        return np.take_along_axis(x, indices.clip(0, x.shape[-1] - 1), -1)

    def top_k(self, x: Any, k: int) -> Any:
        return np.argsort(x, -1)[..., ::-1][..., :k].copy()

    def scatter(self, indices: Any, values: Any, size: int, adds: bool) -> Any:
        """All indices are in range, and have the shape of the values."""
        out = np.full((len(values), size), 0 if adds else -np.inf, values.dtype)
        rows = np.arange(len(values))[:, None]
        (np.add if adds else np.maximum).at(out, (rows, indices), values)
        return out

    def take_shared(self, x: Any, indices: Any) -> Any:
        """The same indices for all rows."""
        return x.take(indices, 1) if x.flags.c_contiguous else x[:, indices]  # Neither copies x.

    def product(self, left: Any, right: Any) -> Any:
        return left @ right

    # The rest is the same for all.

    def expand(self, x: Any, rows: int) -> Any:
        return x if len(x) == rows else self.xp.broadcast_to(x, (rows, *x.shape[1:]))

    def broadcast_to(self, x: Any, *shape: int) -> Any:
        aligned = x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])
        return self.copy(self.xp.broadcast_to(aligned, (len(x), *shape)))

    def reshape(self, x: Any, *shape: int) -> Any:
        return x.reshape(len(x), *shape)

    def slice(self, x: Any, axis: int, start: int, count: int, step: int) -> Any:
        # An unused step could be large enough to overflow the strides.
        part = slice(start, start + (count - 1) * step + 1, step if count > 1 else 1)
        return x[(slice(None),) * (axis + 1) + (part,)]

    def concat(self, *arguments: Any) -> Any:
        *arrays, axis = arguments
        return self.xp.concatenate(self._alike(*arrays), axis + 1)

    def take(self, x: Any, indices: Any) -> Any:
        indices = indices.clip(0, x.shape[1] - 1)
        if len(x) == 1:
            return x[0][indices]
        if len(indices) == 1:
            return self.take_shared(x, indices[0])
        return x[self.arange(len(x)).reshape(-1, *[1] * (indices.ndim - 1)), indices]

    def scatter_add(self, indices: Any, values: Any, size: int, adds: bool = True) -> Any:
        inside = (indices >= 0) & (indices < size)
        indices, values = self._alike(self.xp.where(inside, indices, size), values)
        return self.scatter(indices, values, size + 1, adds)[:, :size]

    def scatter_max(self, indices: Any, values: Any, size: int) -> Any:
        return self.scatter_add(indices, values, size, adds=False)

    def matmul(self, left: Any, right: Any) -> Any:
        """One product for all rows if either side is shared."""
        shape = max(len(left), len(right)), *left.shape[1:-1], *right.shape[2:]
        inner = left.shape[-1]
        right = right.reshape(len(right), inner, -1)
        if len(right) == 1:
            return self.product(left.reshape(-1, inner), right[0]).reshape(shape)
        left = left.reshape(len(left), -1, inner)
        if len(left) > 1:
            return self.product(left, right).reshape(shape)
        turned = self.product(right.swapaxes(1, 2).reshape(-1, inner), left[0].T)
        return turned.reshape(len(right), right.shape[2], -1).swapaxes(1, 2).reshape(shape)

    def sum(self, x: Any) -> Any:
        return x.sum(-1)

    def mean(self, x: Any) -> Any:
        return x.mean(-1)

    def max(self, x: Any) -> Any:
        return self.xp.amax(x, -1)

    def min(self, x: Any) -> Any:
        return self.xp.amin(x, -1)

    def argmax(self, x: Any) -> Any:
        return x.argmax(-1)

    def argmin(self, x: Any) -> Any:
        return x.argmin(-1)

    def all(self, x: Any) -> Any:
        return x.all(-1)

    def any(self, x: Any) -> Any:
        return x.any(-1)

    def cumulative_sum(self, x: Any) -> Any:
        return x.cumsum(-1)

    def std(self, x: Any, correction: int) -> Any:
        return self.xp.std(x, -1, correction=correction)

    def sigmoid(self, x: Any) -> Any:
        return 1 / (1 + self.xp.exp(-x))

    def log_softmax(self, x: Any) -> Any:
        shifted = x - self.max(x)[..., None]
        return shifted - self.xp.log(self.xp.exp(shifted).sum(-1))[..., None]

    def softmax(self, x: Any) -> Any:
        weights = self.xp.exp(x - self.max(x)[..., None])
        return weights / weights.sum(-1)[..., None]

    def entropy(self, x: Any) -> Any:
        logprobs = self.log_softmax(x).clip(min=LOWEST_LOGPROB)
        return -(self.xp.exp(logprobs) * logprobs).sum(-1)

    def quantile(self, x: Any, q: Any, weights: Any = None) -> Any:
        xp = self.xp
        order = xp.argsort(x, -1)
        if weights is None:
            weights = self.convert(xp.ones_like(order), FLOAT)
        weights, order, q = self._alike(weights.clip(min=0), order, q)
        reached = self.convert(self.take_along_axis(weights, order), "float64").cumsum(-1)
        share = self.convert(q, "float64").reshape(-1, *[1] * (x.ndim - 1))
        needed = xp.where(share >= 1, 1, share * QUANTILE_SLACK) * reached[..., -1:]
        chosen = self.take_along_axis(order, (reached < needed).sum(-1)[..., None])
        found = self.take_along_axis(self.expand(x, len(order)), chosen)[..., 0]
        if x.dtype != weights.dtype:  # Integers.
            return found
        return xp.where(xp.isnan(x).any(-1) | xp.isnan(needed[..., 0]), np.nan, found)

    def pow(self, base: Any, exponent: Any) -> Any:
        if "float" in str(base.dtype):
            return base**exponent
        return self.xp.where(exponent < 0, 0, base ** exponent.clip(min=0))

    def floor_divide(self, a: Any, b: Any) -> Any:
        if "float" in str(a.dtype):
            return a // b
        # A processor traps on an integer divided by 0, and on the lowest one divided by -1.
        traps = (b == 0) | (b == -1)
        return self.xp.where(traps, a * b, a // self.xp.where(traps, 1, b))

    def remainder(self, a: Any, b: Any) -> Any:
        if "float" in str(a.dtype):
            return a % b
        return a % self.xp.where((b == 0) | (b == -1), 1, b)

    def hash(self, a: Any, b: Any) -> Any:
        return self.convert(split_mix(split_mix(a) + b) >> 40 & 0xFFFFFF, FLOAT) * 2.0**-24

    def _alike(self, *arrays: Any) -> list[Any]:
        rows = max(map(len, arrays))
        return [self.expand(x, rows) for x in arrays]


def split_mix(x: Any) -> Any:
    """One step of SplitMix64 (Steele et al., 2014), on int64 that wrap."""
    x = x + (0x9E3779B97F4A7C15 - (1 << 64))
    x = (x ^ (x >> 30 & (1 << 34) - 1)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    x = (x ^ (x >> 27 & (1 << 37) - 1)) * (0x94D049BB133111EB - (1 << 64))
    return x ^ (x >> 31 & (1 << 33) - 1)
