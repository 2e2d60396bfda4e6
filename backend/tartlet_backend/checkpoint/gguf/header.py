"""The settings and the list of tensors of a GGUF file, or of its parts. Nothing is trusted."""

import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.gguf.names import parts_of
from tartlet_backend.checkpoint.weights import Entry

# Each is several times what the largest models have.
MOST_SETTINGS = 4096
MOST_TENSORS = 16_384
MOST_ITEMS = 1 << 22  # In all lists together.
MOST_BYTES = 128 << 20  # Before the tensors' data.


class Header(NamedTuple):
    settings: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(path: Path) -> Header:
    files = [path.with_name(name) for name in parts_of(path.name)]
    if missing := next((file for file in files if not file.exists()), None):
        raise ModelError(f"there is no {missing}. A model's parts must all lie in one folder.")
    whole = Header({}, {})
    for number, file in enumerate(files):
        settings, tensors = _read_one(file)
        place, count = settings.get("split.no", 0), settings.get("split.count") or 1
        if (place, count) != (number, len(files)):
            raise ModelError(
                f"{file.name} says that it is number {place!r:.9} of {count!r:.9} parts, counted "
                "from 0. Name the parts NAME-00001-of-0000N.gguf and so on, as they were published."
            )
        if twice := whole.tensors.keys() & tensors.keys():
            raise ModelError(f"two of its parts hold {min(twice)!r:.99}. Fetch them again.")
        whole = Header(settings | whole.settings, whole.tensors | tensors)
    if whole.settings.get("split.tensors.count", len(whole.tensors)) != len(whole.tensors):
        raise ModelError("its parts don't hold as many tensors as they say. Fetch them again.")
    return whole


def _read_one(file: Path) -> Header:
    with file.open("rb") as opened:
        if (magic := opened.read(4)) != b"GGUF":
            is_pointer = magic == b"vers"
            cure = "It may be a pointer: run `git lfs pull`." if is_pointer else "Fetch it again."
            raise ModelError(f"{file.name} is not a GGUF file. {cure}")
    try:
        reader = _Reader(file)
        settings = {name: reader.value_of(field) for name, field in reader.fields.items()}
        entries = []
        for tensor in reader.tensors:
            shape = tuple(map(int, reversed(tensor.shape)))
            if not 0 < len(shape) <= 4 or not 0 < min(shape) <= max(shape) < 1 << 31:
                raise ValueError(f"{tensor.name!r:.99} has an impossible shape")
            kind = tensor.tensor_type
            block, block_bytes = GGML_QUANT_SIZES[kind]
            size = int(np.prod(shape, dtype=object)) // block * block_bytes
            start = tensor.data_offset
            if start < reader.data_offset or start + size > len(reader.data):
                raise ValueError(f"{tensor.name!r:.99} lies outside it")
            entries.append(Entry(file, tensor.name, shape, kind.name, start, size))
        for first, second in pairwise(sorted(entries, key=lambda entry: entry.start)):
            if first.start + first.size > second.start:
                raise ValueError(f"{first.name!r:.99} and {second.name!r:.99} overlap")
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        cause = " ".join(str(error).split())[:200]
        if found := re.fullmatch(r"\D*?(?:np.uint32\()?(\d+)\)? is not a valid GGMLQ.*", cause):
            raise ModelError(
                f"{file.name} has tensors of type {found[1]}, which the gguf package doesn't know. "
                "Choose another quantization, or if it is damaged fetch it again."
            ) from None
        raise ModelError(f"{file.name} is damaged ({cause}). Fetch it again.") from None
    return Header(settings, {entry.name: entry for entry in entries})


class _Reader(GGUFReader):
    """The package believes each count, and makes arrays of each token, which takes many seconds."""

    def __init__(self, file: Path) -> None:
        self._items = 0
        self._lists: dict[int, list[Any]] = {}  # By the id of the array that stands for each.
        self._limit = MOST_BYTES
        with np.errstate(over="ignore"):
            super().__init__(file)

    def value_of(self, field: ReaderField) -> Any:
        is_list = field.types[0] == GGUFValueType.ARRAY
        return self._lists[id(field.parts[-1])] if is_list else field.contents()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._reach(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _reach(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it is cut short: it has {len(self.data):,} bytes, and needs more")
        if end > self._limit:
            raise ValueError(f"its header is over {MOST_BYTES >> 20} MiB")

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order == "S":
            raise ModelError("it is for big-endian machines. Use the usual file.")
        if count > MOST_SETTINGS:
            raise ValueError(f"it claims {count:,} settings")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        if count > MOST_TENSORS:
            raise ValueError(f"it claims {count:,} tensors")
        found = super()._build_tensor_info(offs, count)
        if any(len(field.parts[3]) > 4 for field in found[1]):
            raise ValueError("a tensor has more than four axes")
        self._limit = len(self.data)
        return found

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        head = self._get(orig_offs, np.uint8, 12)
        kind, count = struct.unpack("<IQ", head.tobytes())
        self._items += count
        if self._items > MOST_ITEMS:
            raise ValueError(f"its lists claim over {MOST_ITEMS:,} items")
        end = orig_offs + len(head)
        if kind == GGUFValueType.STRING:
            items, end = self._strings(end, count)
        elif dtype := self.gguf_scalar_to_np.get(kind):
            numbers = self._get(end, dtype, count)
            items = numbers.tolist()
            end += numbers.nbytes
        else:
            raise ValueError(f"a list has items of type {kind}")
        self._lists[id(head)] = items
        return end - orig_offs, [head], [0], [GGUFValueType.ARRAY]

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        data = self.data.data
        last = min(len(data), self._limit)
        items = []
        for _ in range(count):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little")
            if end > last:
                self._reach(end)
            items.append(str(data[start:end], "utf-8"))
        return items, end
