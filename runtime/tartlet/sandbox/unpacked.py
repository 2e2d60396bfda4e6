"""A bundle as workers read it: its files end to end, a listing, an index, and where those start."""

import hashlib
import json
import os
import weakref
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple

from tartlet.bundles.archive import Archive
from tartlet.errors import TartletError
from tartlet_backend.process import atomic, checksums

_FOOTER = Struct("<QQ")  # The offsets of the listing and of the index.


class Member(NamedTuple):
    offset: int
    size: int
    key: str  # Of a Python file: a digest of all that its bytecode depends on.


def write(archive: Archive, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    index = {}
    tree: dict[str, Any] = {}  # A folder is a dict, and a file is its size.
    with atomic.replacing(target) as partial, partial.open("wb") as file:
        for name in archive.names:
            data = archive.read(name)
            is_python = name.endswith(".py") or name.partition("/")[2] == archive.entry
            key = hashlib.sha256(f"{name}\0".encode() + data).hexdigest()[:32] if is_python else ""
            index[f"/{name}"] = Member(file.tell(), len(data), key)
            file.write(data)
            *parents, base = name.split("/")
            folder = tree
            for parent in parents:
                folder = folder.setdefault(parent, {})
            folder[base] = len(data)
        listing_offset = file.tell()
        file.write(
            json.dumps({"tree": tree, "native": archive.native}, ensure_ascii=False).encode(
                errors="replace"
            )
        )
        index_offset = file.tell()
        file.write(
            json.dumps(index, ensure_ascii=False).encode()
            + _FOOTER.pack(listing_offset, index_offset)
        )
    checksums.write(target)


class Unpacked:
    """It keeps the file open, so its guests don't notice if that leaves the cache."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            message = "the inferlet's files have just left the cache folder. Run it again."
            raise TartletError("busy", message) from None
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _FOOTER.size
        listing, index = _FOOTER.unpack(os.pread(self._file, _FOOTER.size, end))
        self.listing = os.pread(self._file, index - listing, listing).decode()
        self._index = json.loads(os.pread(self._file, end - index, index))

    def find(self, path: str) -> Member | None:
        return Member(*self._index[path]) if path in self._index else None

    def read(self, member: Member, offset: int, count: int) -> bytes:
        if offset >= member.size:
            return b""
        return os.pread(self._file, min(count, member.size - offset), member.offset + offset)
