"""A SQLite file that several daemons can share, and that one thread of each works on."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from tartlet.daemon.storage.database import DatabaseFile, Identity

T = TypeVar("T")
IDLE_SECONDS = 1  # Then the file is closed, and so is whole by itself for whoever copies it.
SIDE_FILES = ("-wal", "-shm")


class SharedDatabase:
    """`upgrade` gets the format that the file has, which is 0 for a new one."""

    def __init__(
        self, path: Path, newest_format: int, upgrade: Callable[[sqlite3.Connection, int], None]
    ) -> None:
        self._file = DatabaseFile(path, newest_format)
        self._upgrade = upgrade
        self._thread = ThreadPoolExecutor(1, path.stem)
        self._connection: sqlite3.Connection | None = None
        self._opened: Identity = ()
        self._idle: asyncio.TimerHandle | None = None

    async def check(self) -> None:
        """Raises if it can't be used. It makes no file, and keeps none open."""

        def look() -> None:
            with self._file.explaining():
                self._file.check_not_emptied()
                if self._has_moved() or self._file.is_damaged:
                    self._disconnect()
                is_missed = self._file.is_expected and not self._file.is_damaged
                if not self._connection and (is_missed or self._file.identity()[0]):
                    with closing(self._file.connect()[0]) as database:
                        self._file.format_of(database)

        await asyncio.get_running_loop().run_in_executor(self._thread, look)

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
            self._idle = None
            await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown(wait=False)

    async def do(self, work: Callable[[], T]) -> T:
        def checked() -> T:
            # SQLite would go on writing to a file that has no name any more.
            with self._file.explaining():
                if self._has_moved():
                    self._disconnect()
                result = work()
                if self._has_moved():
                    raise self._file.changed_meanwhile()
                self._file.is_damaged = False
                return result

        loop = asyncio.get_running_loop()
        if self._idle:
            self._idle.cancel()
        self._idle = loop.call_later(IDLE_SECONDS, self._thread.submit, self._disconnect)
        return await loop.run_in_executor(self._thread, checked)

    def _has_moved(self) -> bool:
        return bool(self._connection) and self._file.identity(*SIDE_FILES) != self._opened

    def _disconnect(self) -> None:
        if database := self._connection:
            with suppress(sqlite3.Error):
                if self._has_moved():  # Or SQLite would apply our log to the next file here.
                    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._connection = None
            database.close()

    def connection(self) -> sqlite3.Connection:
        """Only for the work that is given to `do`."""
        if self._connection is None:
            database, opened = self._file.connect()
            try:
                # SQLite doesn't wait for its own lock when it changes the journal mode.
                with FileLock(self._file.path.with_suffix(".lock")):
                    self._prepare(database)
            except BaseException:
                database.close()
                raise
            self._connection = database
            self._opened = opened + self._file.identity(*SIDE_FILES)[1:]
        return self._connection

    def _prepare(self, database: sqlite3.Connection) -> None:
        found = self._file.format_of(database)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")  # Each commit waits for the disk.
        self._upgrade(database, found)
        self._file.format_of(database)  # Reading opens the side files.
