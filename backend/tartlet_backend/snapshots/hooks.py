"""What hooks add to a snapshot: their graphs and arrays, their past, and vectors that they fed."""

import json
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph import history
from tartlet_backend.graph.graph import check_name
from tartlet_backend.graph.hooks import start_digest
from tartlet_backend.graph.types import BOOL, FLOAT, INT, ModelSizes, Record, Type
from tartlet_backend.hooks.lowering import LARGEST_HIDDEN
from tartlet_backend.protocol import TartletError, snapshot
from tartlet_backend.protocol import backend_pb2 as pb

_DTYPES = {"BOOL": BOOL, "I64": INT, "F32": FLOAT}


def write(state: pb.State) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    """Metadata and tensors."""
    metadata = {"hooks": state.hooks} if state.hooks else {}
    tensors = {
        f"arrays.{array.digest}": _array([array.data], array.dtype, array.shape)[0, ...]
        for array in state.arrays
    }
    if state.fed:
        indices = sorted(state.fed)
        tensors["fed.indices"] = np.array(indices, INT)
        vectors = [state.fed[index] for index in indices]
        tensors["fed.vectors"] = _array(vectors, FLOAT, [len(vectors[0]) // 4])
    if state.past:
        tensors["past.ends"] = np.array([token.end for token in state.past], INT)
        columns: dict[str, dict[int, bytes]] = {}
        for number, token in enumerate(state.past):
            for key, value in token.records.items():
                columns.setdefault(key, {})[number] = value
        metadata["past"] = json.dumps([Record.of_key(key).name for key in columns])
        for number, (key, values) in enumerate(columns.items()):
            tensors[f"past.{number}.tokens"] = np.array(list(values), INT)
            tensors[f"past.{number}.values"] = _array([*values.values()], *Record.of_key(key).type)
    return metadata, tensors


def read(
    name: str,
    metadata: dict[str, str],
    entries: dict[str, snapshot.Entry],
    model: ModelSizes,
    state: pb.State,
) -> None:
    """Adds to a state that has its tokens, and takes what it has read out of `entries`."""

    def tensor(key: str) -> NDArray[Any]:
        entry = entries.pop(key)
        return np.frombuffer(entry.data, _DTYPES[entry.dtype]).reshape(entry.shape)

    def indices(key: str, end: int) -> list[int]:
        found = tensor(key)
        if found.dtype != INT or found.ndim != 1:
            raise ValueError
        if any(a > b for a, b in pairwise([0, *found.tolist(), end - 1])):
            raise ValueError
        return list(found.tolist())

    length = len(state.tokens)
    try:
        keys = [key for key in entries if key.startswith("arrays.")]
        _read_hooks(metadata.get("hooks", ""), [tensor(key) for key in keys], model, state)
        if "fed.indices" in entries:
            vectors = tensor("fed.vectors")
            if vectors.dtype != FLOAT or vectors.shape[1:] != (model.hidden,):
                raise ValueError
            if not (np.abs(vectors) < LARGEST_HIDDEN).all():
                raise ValueError
            for index, vector in zip(indices("fed.indices", length), vectors, strict=True):
                state.fed[index] = vector.tobytes()
            state.recomputable = False
        if "past.ends" in entries:
            state.past.extend(pb.PastToken(end=end) for end in indices("past.ends", length + 1))
        for number, label in enumerate(json.loads(metadata.get("past", "[]"))):
            check_name(label, "a record")
            values = tensor(f"past.{number}.values")
            key = Record(label, Type.checked(values.dtype.name, values.shape[1:])).key
            tokens = indices(f"past.{number}.tokens", len(state.past))
            for token, value in zip(tokens, values, strict=True):
                state.past[token].records[key] = value.tobytes()
    except TartletError as refusal:
        raise snapshot.damaged(name, f"its hooks are refused, as {refusal.message[:-1]}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise snapshot.damaged(name, "the tensors of its hooks can't be read") from None


def _read_hooks(text: str, arrays: list[NDArray[Any]], model: ModelSizes, state: pb.State) -> None:
    """The digests are computed here: with a forged one, other runs would get this array."""
    found: dict[str, Any] = {}
    for array in arrays:
        type = Type.checked(array.dtype.name, array.shape)
        digest = start_digest(type)
        digest.update(data := array.tobytes())
        name = digest.hexdigest()
        found[name] = SimpleNamespace(type=type, digest=name, data=data)
    hooks = history.History.of(history.parse(text, model, found.__getitem__))
    if hooks.truncated(len(state.tokens)) is not hooks:
        raise ValueError
    state.hooks = hooks.to_json()
    state.arrays.extend(map(history.to_message, hooks.arrays()))


def _array(parts: list[bytes], dtype: str, shape: Any) -> NDArray[Any]:
    return np.frombuffer(bytearray().join(parts), dtype).reshape(len(parts), *shape)
