"""The snapshot file, as far as it can be handled without torch. docs/kv.md has the format."""

import json
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tartlet_backend.process import atomic
from tartlet_backend.protocol import TartletError

FORMAT = 2
SUFFIX = ".safetensors"
TENSORS = ("positions", "tokens", "visible")  # Those that every snapshot has.
METADATA = ("checksum", "fingerprint", "model", "note", "tartlet_snapshot")
MAX_HEADER = 64 << 20
MAX_LENGTH = 1 << 21  # Of any sequence, with its hidden tokens.
STALE_SECONDS = 3600  # After which a partial file is taken to be a dead writer's.
COUNTED_FOR_A_SAVE = 64  # Files, on average.
TALLY_SECONDS = 60


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    data: memoryview


def checksum(metadata: Mapping[str, str], tensors: Mapping[str, Entry]) -> str:
    fields = {name: value for name, value in metadata.items() if name != "checksum"}
    shapes = {name: [entry.dtype, entry.shape] for name, entry in tensors.items()}
    digest = xxhash.xxh3_128(json.dumps([fields, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    return digest.hexdigest()


def read(path: Path, name: str, verify: bool = True) -> tuple[dict[str, str], dict[str, Entry]]:
    """The metadata and the tensors, which are mapped and not copied."""
    try:
        with path.open("rb") as file:
            # Safe to map: a snapshot is replaced by a rename, never changed in place.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        size = min(int.from_bytes(data[:8], "little"), MAX_HEADER)
        header: dict[str, Any] = json.loads(bytes(data[8 : 8 + size]))
        metadata = header.pop("__metadata__")
        body = data[8 + size :]
        if (found := int(metadata["tartlet_snapshot"])) > FORMAT:
            message = f"snapshot {name!r} has format {found}; this Tartlet reads up to {FORMAT}."
            raise TartletError("invalid-argument", f"{message} Upgrade Tartlet.")
        tensors = {key: _entry(described, body) for key, described in header.items()}
        for key in {*METADATA, *metadata}:
            metadata[key].encode()  # Each is text, and has no lone surrogate.
        if not tensors.keys() >= set(TENSORS) or len(tensors["tokens"].shape) != 1:
            raise ValueError
        if verify and checksum(metadata, tensors) != metadata["checksum"]:
            raise damaged(name, "its checksum is wrong")
    except FileNotFoundError:
        raise missing(name) from None
    except OSError as error:
        raise TartletError(
            "internal", f"cannot read snapshot {name!r}: {error.strerror}."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise damaged(name, "its header can't be read") from None
    return metadata, tensors


def _entry(described: dict[str, Any], body: memoryview) -> Entry:
    dtype = described["dtype"]
    shape = described["shape"]
    start, stop = described["data_offsets"]
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in [*shape, start, stop]):
        raise ValueError
    if not (type(dtype) is str and type(shape) is list and start <= stop):
        raise ValueError
    return Entry(dtype, shape, body[start:stop])


def damaged(name: str, cause: str) -> TartletError:
    return TartletError("damaged", f"snapshot {name!r} is damaged: {cause}. Save it again.")


def missing(name: str) -> TartletError:
    return TartletError(
        "not-found", f"there is no snapshot {name!r}. See `tartlet snapshots list`."
    )


def unwritable(name: str, error: OSError) -> TartletError:
    cause = f"{error.strerror}. Check the disk, or set --data-dir."
    return TartletError("internal", f"cannot write snapshot {name!r}: {cause}")


@dataclass
class _Tally:
    """The size of a folder's snapshots, with what this process has added since it counted."""

    size: int
    uses_left: int
    expires_at: float


_tallies: dict[Path, _Tally] = {}


def check_space(path: Path, size: int, limit: int) -> None:
    """Whether the folder of `path` can take it at this size. If so, it counts from now on.

    A folder of thousands is not counted for each save, but always before a refusal.
    """
    with suppress(OSError):  # Writing will say what is wrong.
        size -= path.stat().st_size
    tally = _tallies.get(path.parent)
    is_fresh = tally and tally.uses_left > 0 and time.monotonic() < tally.expires_at
    if not (tally and is_fresh) or tally.size + size > limit:
        tally = _tallies[path.parent] = _count(path.parent)
    if (total := tally.size + size) > limit:
        raise TartletError(
            "limit-exceeded",
            f"the snapshots would take {total / (1 << 20):,.1f} MiB, and may take {limit >> 20:,} "
            "(--snapshot-space). Remove some with `tartlet snapshots remove`.",
        )
    tally.size += max(0, size)  # The save may yet fail.
    tally.uses_left -= 1


def _count(folder: Path) -> _Tally:
    """It also removes what dead writers have left."""
    sizes = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.endswith(SUFFIX):
                    sizes.append(entry.stat().st_size)
                elif entry.name[0] == "." and time.time() - entry.stat().st_mtime > STALE_SECONDS:
                    os.unlink(entry)
    return _Tally(sum(sizes), len(sizes) // COUNTED_FOR_A_SAVE, time.monotonic() + TALLY_SECONDS)


@contextmanager
def replacing(path: Path, name: str) -> Iterator[Path]:
    """Gives a file to write. It takes the place of `path` whole, or not at all."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic.replacing(path, 0o600, durable=True) as partial:
            yield partial
    except OSError as error:
        raise unwritable(name, error) from None
