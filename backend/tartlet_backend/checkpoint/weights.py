"""Reads tensors from a checkpoint's safetensors files."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelError

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PREFIXES = re.compile(r"^((model|language_model|text_model)\.)*")
_TOWERS = re.compile(r"(vision_|audio_tower|embed_vision|embed_audio|multi_modal_|connector)")


def usual_name(name: str) -> str | None:
    """As a checkpoint of the text model alone has it. None for a part that only images need."""
    rest = _PREFIXES.sub("", name)
    if _TOWERS.match(rest):
        return None
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


class StoredTensor(NamedTuple):
    """One that may be too large to have twice. A tensor has the same three members."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    split: Callable[[int], Iterator[Tensor]]  # Reads it, at most so many rows at a time.


def joined(parts: list[StoredTensor]) -> StoredTensor:
    """Their rows, one after another."""
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return StoredTensor(shape, dtype, lambda rows: (x for part in parts for x in part.split(rows)))


class _Entry(NamedTuple):
    file: Path
    name: str  # In that file.
    shape: tuple[int, ...]
    dtype: str
    start: int  # Its offset in the file.


class Weights:
    """Tensors go by their `usual_name`."""

    def __init__(self, files: list[Path]) -> None:
        self.on_read: Callable[[int], object] = lambda size: None  # It gets a count of bytes.
        self._digests: dict[str, str] = {}
        self._entries: dict[str, _Entry] = {}
        self._in_files: set[str] = set()
        for entry in (entry for file in files for entry in _list(file)):
            if name := usual_name(entry.name):
                self._in_files.add(entry.name)
                if name == entry.name or name not in self._entries:
                    self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def size(self, itemsize: Callable[[torch.dtype], int] = lambda dtype: dtype.itemsize) -> int:
        """In bytes. `itemsize` takes a tensor's type in the file."""
        entries = (entry for entry in self._entries.values() if entry.dtype in _DTYPES)
        return sum(math.prod(entry.shape) * itemsize(_DTYPES[entry.dtype]) for entry in entries)

    def read(self, name: str, *shape: int) -> Tensor:
        (whole,) = self.open(name, *shape).split(shape[0])
        return whole

    def open(self, name: str, *shape: int) -> StoredTensor:
        if not (entry := self._entries.get(name)):
            raise ModelError(f"its checkpoint has no tensor {name}.")
        if entry.dtype not in _DTYPES:
            raise ModelError(
                f"it is quantized ({entry.name} is {entry.dtype}), and Tartlet reads float32, "
                "float16 and bfloat16 weights. Use the original checkpoint."
            )
        if entry.shape != shape:
            raise ModelError(f"{entry.name} has shape {entry.shape}; config.json says {shape}.")

        dtype = _DTYPES[entry.dtype]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize

        def split(rows: int) -> Iterator[Tensor]:
            digest = xxhash.xxh3_128()
            for first in range(0, shape[0], rows):
                size = min(rows, shape[0] - first) * row_bytes
                # Not mapped, so that the file never counts as memory in use.
                data = np.fromfile(
                    entry.file, np.uint8, size, offset=entry.start + first * row_bytes
                )
                part = torch.from_numpy(data).view(dtype).view(-1, *shape[1:])
                digest.update(data.data)
                self._digests[name] = digest.hexdigest()
                self.on_read(part.nbytes)
                yield part

        return StoredTensor(shape, dtype, split)

    def ignore(self, name: str) -> None:
        """For a tensor that was read, and turned out to be no part of the model."""
        del self._digests[name]

    def pass_over(self, modules: list[str]) -> None:
        """Their tensors, if there are any, are not `unused`."""
        names = (f"{module}.{kind}" for module in modules for kind in ("weight", "bias"))
        self._in_files -= {self._entries[name].name for name in names if name in self._entries}

    def unused(self) -> list[str]:
        """Old checkpoints hold the rotary frequencies, which follow from the config."""
        names = self._in_files - {self._entries[name].name for name in self._digests}
        return sorted(name for name in names if not name.endswith("rotary_emb.inv_freq"))

    def digest(self) -> str:
        """Of the tensors read so far that KV depends on, however they are split into files."""
        listed = [f"{n} {d}" for n, d in sorted(self._digests.items()) if n != "lm_head.weight"]
        return xxhash.xxh3_128_hexdigest("\n".join(listed).encode())


def _list(file: Path) -> list[_Entry]:
    """safetensors checks the header. It gives no offsets, and is slow to open for each tensor."""
    try:
        with safe_open(file, "pt") as reader, open(file, "rb") as raw:
            names = reader.keys()
            header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            start = raw.tell()
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{file.name} is damaged ({error}). Fetch it again.") from None
    fields = ((name, header[name]) for name in names)
    return [
        _Entry(file, name, tuple(x["shape"]), x["dtype"], start + x["data_offsets"][0])
        for name, x in fields
    ]
