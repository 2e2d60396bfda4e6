"""The snapshot files of the data folder, read and written a chunk at a time."""

import threading
from collections.abc import AsyncIterable
from pathlib import Path
from typing import Any

from tartlet.config import Settings
from tartlet.daemon.storage.open_files import OpenFile, OpenFiles, filled
from tartlet.daemon.storage.threads import in_thread
from tartlet.errors import TartletError
from tartlet.naming import snapshot_folder, snapshot_path
from tartlet_backend.protocol import snapshot


class Snapshots(OpenFiles):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._committing = threading.Lock()  # So that no import slips in after another's check.

    @in_thread
    def summaries(self, tenant: str) -> list[dict[str, Any]]:
        paths = sorted(snapshot_folder(self._settings, tenant).glob(f"*{snapshot.SUFFIX}"))
        return list(filter(None, map(_summary, paths)))

    @in_thread
    def remove(self, tenant: str, name: str) -> None:
        try:
            snapshot_path(self._settings, tenant, name).unlink()
        except FileNotFoundError:
            raise snapshot.missing(name) from None

    @in_thread
    def begin_reading(self, tenant: str, name: str) -> tuple[str, int]:
        """A handle, and the size. A save that replaces the file meanwhile doesn't disturb it."""
        path = snapshot_path(self._settings, tenant, name)
        try:
            file = path.open("rb")
        except FileNotFoundError:
            raise snapshot.missing(name) from None
        return self._read_from(file)

    @in_thread
    def begin_writing(self, tenant: str, name: str) -> str:
        return self._write_to(snapshot_path(self._settings, tenant, name), tenant)

    @in_thread
    def commit(self, handle: str) -> dict[str, Any] | None:
        """If the checksum holds. Returns the summary."""
        entry = self._find(handle)
        snapshot.read(Path(entry.file.name), entry.path.stem)
        with self._committing:
            snapshot.check_space(entry.path, entry.offset, self._space(entry))
            self._put_in_place(entry)
        return _summary(entry.path)

    def _check_space(self, entry: OpenFile, under_way: int) -> None:
        if under_way > self._space(entry):
            snapshot.check_space(entry.path, under_way, self._space(entry))

    def _space(self, entry: OpenFile) -> int:
        return self._settings.of(entry.tenant).snapshot_space << 20


async def keep(
    snapshots: Snapshots, tenant: str, name: str, chunks: AsyncIterable[bytes]
) -> dict[str, Any] | None:
    async with filled(snapshots, await snapshots.begin_writing(tenant, name), chunks) as handle:
        return await snapshots.commit(handle)


def _summary(path: Path) -> dict[str, Any] | None:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    summary = {"name": path.stem, "bytes": stat.st_size, "saved_at": stat.st_mtime}
    try:
        metadata, tensors = snapshot.read(path, path.stem, verify=False)
    except TartletError as error:
        return summary | {"error": error.to_json()}
    return summary | {"model": metadata["model"], "tokens": tensors["tokens"].shape[0]}
