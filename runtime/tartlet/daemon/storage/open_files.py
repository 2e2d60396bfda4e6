"""Large files of the data folder, read and written a chunk at a time by their handles."""

import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tartlet.daemon.storage.threads import in_thread
from tartlet.errors import TartletError
from tartlet_backend.process import atomic
from tartlet_backend.protocol.endpoint import CHUNK_BYTES

IDLE_SECONDS = 600  # After which a transfer is taken to be a dead daemon's.


@dataclass
class OpenFile:
    file: IO[bytes]
    offset: int = 0  # The bytes that were read or written.
    used_at: float = field(default_factory=time.monotonic)
    path: Path = Path()
    # For a write. Closing `replacing` puts the file at its path.
    tenant: str = ""
    replacing: ExitStack = field(default_factory=ExitStack)


class OpenFiles:
    """Whoever gets a handle closes it."""

    def __init__(self) -> None:
        self._open: dict[str, OpenFile] = {}

    @in_thread
    def read(self, handle: str) -> bytes:
        entry = self._find(handle)
        data = os.pread(entry.file.fileno(), CHUNK_BYTES, entry.offset)
        entry.offset += len(data)
        return data

    @in_thread
    def write(self, handle: str, data: bytes) -> None:
        entry = self._find(handle)
        entry.offset += len(data)
        own = (other for other in list(self._open.values()) if other.tenant == entry.tenant)
        self._check_space(entry, sum(other.offset for other in own))
        with explaining(entry.path):
            entry.file.write(data)
            entry.file.flush()

    @in_thread
    def begin_rereading(self, handle: str) -> str:
        """Another handle, for what has been written to this one."""
        file = self._find(handle).file
        return self._add(OpenFile(duplicate(file), path=Path(str(file.name))))

    async def path_of(self, handle: str) -> str:
        """Of a file with a name that is being read."""
        return str(self._find(handle).path)

    async def close(self, handle: str) -> None:
        self._close(handle)

    def _check_space(self, entry: OpenFile, under_way: int) -> None:
        """With the bytes of all that its tenant is writing."""

    def _read_from(self, file: IO[bytes]) -> tuple[str, int]:
        """A handle, and the size."""
        return self._add(OpenFile(file, path=Path(str(file.name)))), os.fstat(file.fileno()).st_size

    def _write_to(self, path: Path, tenant: str = "") -> str:
        with explaining(path), ExitStack() as stack:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context(atomic.replacing(path, 0o600, durable=True)).open("w+b")
            return self._add(OpenFile(file, path=path, tenant=tenant, replacing=stack.pop_all()))

    def _put_in_place(self, entry: OpenFile) -> None:
        with explaining(entry.path):
            entry.replacing.close()

    def _close(self, handle: str) -> None:
        if entry := self._open.pop(handle, None):
            with suppress(OSError):
                entry.file.close()
            entry.replacing.__exit__(GeneratorExit, GeneratorExit(), None)

    def _add(self, entry: OpenFile) -> str:
        for handle, other in list(self._open.items()):
            if time.monotonic() - other.used_at > IDLE_SECONDS:
                self._close(handle)
        self._open[handle := secrets.token_hex(16)] = entry
        return handle

    def _find(self, handle: str) -> OpenFile:
        if not (entry := self._open.get(handle)):
            raise TartletError("internal", "the file's transfer was cut off. Try again.")
        entry.used_at = time.monotonic()
        return entry


def duplicate(file: IO[bytes]) -> IO[bytes]:
    return os.fdopen(os.dup(file.fileno()), "rb")


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot use {path}: {error.strerror}. Check the disk, or set --data-dir."
        raise TartletError("internal", message) from None


async def chunks_of(files: OpenFiles, handle: str) -> AsyncGenerator[bytes, None]:
    try:
        while data := await files.read(handle):
            yield data
    finally:
        await files.close(handle)


@asynccontextmanager
async def filled(files: OpenFiles, handle: str, chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """Enters once all is written, and closes the handle. Without a commit, nothing stays."""
    gathered = bytearray()
    try:
        async for data in chunks:
            gathered += data
            if len(gathered) >= CHUNK_BYTES:
                await files.write(handle, bytes(gathered))
                gathered.clear()
        await files.write(handle, bytes(gathered))
        yield handle
    finally:
        await files.close(handle)
