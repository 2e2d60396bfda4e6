"""What a graph is made of."""

import math
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb

BOOL, INT, FLOAT = DTYPES = "bool", "int64", "float32"  # Each holds those before it.
ITEM_BYTES = {BOOL: 1, INT: 8, FLOAT: 4}
MAX_AXES = 4
Shape = tuple[int, ...]


class Type(NamedTuple):
    """Of a value for one token."""

    dtype: str
    shape: Shape = ()

    @staticmethod
    def checked(dtype: str, shape: Sequence[int]) -> "Type":
        if dtype not in DTYPES:
            raise invalid(f"the dtype is {reprlib.repr(dtype)}, but must be one of {DTYPES}.")
        if len(shape) > MAX_AXES:
            raise invalid(f"an array may have {MAX_AXES} axes, not {len(shape):,}. Reshape it.")
        if min(shape, default=1) < 1:
            advice = "Give each axis an element. In a list of tokens, -1 can stand for none."
            raise invalid(f"an array of shape {tuple(shape)} is empty. {advice}")
        return Type(dtype, tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Record(NamedTuple):
    """What a hook records. As text, it is the key of such values."""

    name: str
    type: Type

    @property
    def key(self) -> str:
        return f"{self.type.dtype}:{','.join(map(str, self.type.shape))}:{self.name}"

    @staticmethod
    def of_key(key: str) -> "Record":
        dtype, shape, name = key.split(":", 2)
        return Record(name, Type(dtype, tuple(map(int, filter(None, shape.split(","))))))


class Node(NamedTuple):
    """wit/hooks.wit lists the operations."""

    operation: str
    inputs: tuple[int, ...] = ()  # The numbers of earlier nodes.
    sizes: tuple[int, ...] = ()
    text: str = ""


class ModelSizes(NamedTuple):
    vocab: int
    hidden: int  # A scripted model has 0 of this and of layers.
    layers: int

    @staticmethod
    def of(info: pb.ModelInfo) -> "ModelSizes":
        return ModelSizes(info.vocab_size, info.hidden_size, info.layers)


class Cost(NamedTuple):
    """For one token."""

    nodes: int = 0
    elements: int = 0  # That its nodes read or write, with a weight for the slow operations.
    products: int = 0  # Multiplications in matrix products.

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


def invalid(message: str) -> TartletError:
    return TartletError("invalid-argument", message)


def exceeded(message: str) -> TartletError:
    return TartletError("limit-exceeded", message)
