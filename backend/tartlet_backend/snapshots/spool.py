"""Where snapshot files are. For a daemon that is elsewhere, they pass through a folder here."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tartlet_backend.protocol import TartletError, snapshot
from tartlet_backend.protocol.endpoint import CHUNK_BYTES

STALE_SECONDS = 600  # After which nobody will come for a file.


class Spool:
    def __init__(self, folder: Path, shares_disk: bool) -> None:
        """Only a backend that `shares_disk` with its daemon takes a path outside the folder."""
        self.folder = folder
        self._shares_disk = shares_disk

    def locate(self, path: str) -> Path:
        if self._shares_disk and Path(path).is_absolute():
            return Path(path)
        if not re.fullmatch(r"[\w-]+/\w+", path.removesuffix(snapshot.SUFFIX)):
            raise TartletError("denied", "this backend takes no path from a daemon.")
        for file in self.folder.glob("*/*"):
            with suppress(FileNotFoundError):
                if time.time() - file.stat().st_mtime > STALE_SECONDS:
                    file.unlink()
        return self.folder / path

    def discard(self, path: str) -> None:
        """Only a file of the folder goes."""
        if not Path(path).is_absolute():
            with suppress(OSError, TartletError):
                self.locate(path).unlink()

    def put(self, path: str, chunks: Iterable[bytes]) -> None:
        with snapshot.replacing(self.locate(path), "") as partial, partial.open("wb") as file:
            file.writelines(chunks)

    def take(self, path: str) -> Iterator[bytes]:
        try:
            with self.locate(path).open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        finally:
            self.discard(path)
