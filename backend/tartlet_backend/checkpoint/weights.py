"""Reads tensors from a checkpoint's files, and keeps track of which were read."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.layouts import Layout
from tartlet_backend.checkpoint.quantized import widen
from tartlet_backend.checkpoint.stored import StoredTensor

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PREFIXES = re.compile(r"^((model|language_model|text_model)\.)*")
# Parts for images and sound, and `mtp`, a head that drafts further tokens.
_TOWERS = re.compile(
    r"vision_|visual\.|audio_tower|embed_(vision|audio)|multi_modal_|connector|mtp\."
)


def usual_name(name: str) -> str | None:
    """As a checkpoint of the text model alone has it. None for a part that text doesn't need."""
    rest = _PREFIXES.sub("", name)
    if _TOWERS.match(rest):
        return None
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


class Entry(NamedTuple):
    file: Path
    name: str  # In that file.
    shape: tuple[int, ...]
    dtype: str
    start: int  # Its offset in the file,
    size: int  # and its bytes.


class Weights:
    """Tensors go by their `usual_name`. Subclasses read the quantized formats."""

    is_plain = True  # As transformers saves a model that is not quantized.

    def __init__(self, entries: Iterable[tuple[str, Entry]] = ()) -> None:
        self.on_read: Callable[[int], object] = lambda size: None  # It gets a count of bytes.
        self.layouts: set[Layout] = set()  # Of its quantized tensors.
        self.entries: dict[str, Entry] = {}
        self._digests: dict[str, str] = {}
        self._in_files: set[str] = set()
        for name, entry in entries:
            if entry.size:  # An empty one is never `unused`.
                self._in_files.add(entry.name)
            if name == entry.name or name not in self.entries:
                self.entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def size(self, itemsize: Callable[[torch.dtype], float]) -> int:
        """In memory, in bytes. `itemsize` takes the type of a tensor that is not quantized."""

        def of(entry: Entry) -> float:
            dtype = self._float_type(entry)
            return math.prod(entry.shape) * itemsize(dtype) if dtype else entry.size

        return int(sum(map(of, self.entries.values())))

    def read(self, name: str, *shape: int) -> Tensor:
        """Widened, if it is quantized."""
        (whole,) = self.open(name, *shape).split(math.prod(shape[:-1]))
        return widen(whole).reshape(shape)

    def open(self, name: str, *shape: int) -> StoredTensor:
        entry = self._entry(name, shape)
        if not (dtype := FLOATS.get(entry.dtype)):
            raise ModelError(
                f"it is quantized ({entry.name} is {entry.dtype}), and the quantization_config in "
                "its config.json doesn't say how. Fetch it again, or use the original checkpoint."
            )

        def split(rows: int) -> Iterator[Tensor]:
            return (torch.from_numpy(data).view(dtype) for data in self._rows(name, rows))

        return StoredTensor(shape, dtype, split)

    def ignore(self, name: str) -> None:
        """For a tensor that was read, and turned out to be no part of the model."""
        del self._digests[name]

    def pass_over(self, modules: list[str]) -> None:
        """Their tensors, if there are any, are not `unused`."""
        prefixes = tuple(f"{module}." for module in modules)
        self._in_files -= {x.name for name, x in self.entries.items() if name.startswith(prefixes)}

    def unused(self) -> list[str]:
        """Old checkpoints hold the rotary frequencies, which follow from the config."""
        names = self._in_files - {self.entries[name].name for name in self._digests}
        return sorted(name for name in names if not name.endswith("rotary_emb.inv_freq"))

    def digest(self) -> str:
        """Of the tensors read so far that KV depends on, however they are split into files."""
        listed = [f"{n} {d}" for n, d in sorted(self._digests.items()) if n != "lm_head.weight"]
        return xxhash.xxh3_128_hexdigest("\n".join(listed).encode())

    def _float_type(self, entry: Entry) -> torch.dtype | None:
        """None if it stays quantized."""
        return FLOATS.get(entry.dtype)

    def _entry(self, name: str, shape: tuple[int, ...] | None = None) -> Entry:
        if not (entry := self.entries.get(name)):
            raise ModelError(f"its checkpoint has no tensor {name}.")
        if shape is not None and entry.shape != shape:
            raise ModelError(f"{entry.name} has shape {entry.shape}; its config says {shape}.")
        return entry

    def _rows(self, name: str, rows: int, row_axes: int = 1) -> Iterator[NDArray[np.uint8]]:
        """Its bytes, so many rows at a time. A row is its last `row_axes` axes."""
        entry = self.entries[name]
        count = math.prod(entry.shape[:-row_axes])
        row_bytes = entry.size // max(count, 1)
        digest = xxhash.xxh3_128()
        for first in range(0, count, rows):
            size = min(rows, count - first) * row_bytes
            # Not mapped, so that the file never counts as memory in use.
            data = np.fromfile(entry.file, np.uint8, size, offset=entry.start + first * row_bytes)
            if len(data) != size:
                raise ModelError(f"{entry.file.name} was cut short as it was read. Start again.")
            digest.update(data.data)
            self._digests[name] = digest.hexdigest()
            self.on_read(size)
            yield data.reshape(-1, row_bytes)


def not_finite(entry: Entry) -> ModelError:
    return ModelError(
        f"{entry.file.name} is damaged: a scale of {entry.name} is not finite. Fetch it again."
    )


def safetensors_entries(files: list[Path]) -> list[tuple[str, Entry]]:
    entries = (entry for file in files for entry in _list(file))
    return [(name, entry) for entry in entries if (name := usual_name(entry.name))]


def _list(file: Path) -> Iterator[Entry]:
    """safetensors checks the header. It gives no offsets, and is slow to open for each tensor."""
    try:
        with safe_open(file, "pt") as reader, open(file, "rb") as raw:
            names = reader.keys()
            header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            start = raw.tell()
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{file.name} is damaged ({error}). Fetch it again.") from None
    for name in names:
        fields = header[name]
        first, end = fields["data_offsets"]
        yield Entry(file, name, tuple(fields["shape"]), fields["dtype"], start + first, end - first)
