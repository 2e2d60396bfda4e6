"""The guests' key-value store, in a SQLite file that several daemons can share."""

import asyncio
import json
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TypeVar

from filelock import FileLock

from tartlet.config import Settings
from tartlet.daemon.storage.database import DatabaseFile, Identity
from tartlet.errors import TartletError, invalid
from tartlet.files import json_size

T = TypeVar("T")
FORMAT = 2  # The file's user_version. In format 1, `sizes` counted the escapes of values.
IDLE_SECONDS = 1  # Then the file is closed, and so is whole by itself for whoever copies it.
SIDE_FILES = ("-wal", "-shm")
ABSENT = "null"
ENTRY_OVERHEAD = 64  # Counted against the quota, besides the key and the value.
KEYS_AT_ONCE = 1000
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    tenant TEXT NOT NULL,
    key BLOB NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (tenant, key)
);
CREATE TABLE sizes (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_FROM_FORMAT_1 = """
BEGIN IMMEDIATE;
REPLACE INTO sizes SELECT tenant, sum(entry_size(CAST(key AS TEXT), value)) FROM entries
GROUP BY tenant;
PRAGMA user_version = 2;
COMMIT;
"""


class Store:
    """Values are JSON text. One thread does all the work, in the order of the calls."""

    def __init__(self, settings: Settings) -> None:
        self._file = DatabaseFile(settings.data_path / "store.sqlite", FORMAT)
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None
        self._opened: Identity = ()
        self._idle: asyncio.TimerHandle | None = None

    async def get(self, tenant: str, key: str) -> str:
        return await self._do(lambda: self._read(tenant, key))

    async def set(self, tenant: str, key: str, value: str) -> None:
        await self._do(lambda: self._write(tenant, key, value, lambda old: True))

    async def delete(self, tenant: str, key: str) -> bool:
        return await self._do(lambda: self._write(tenant, key, ABSENT, lambda old: old != ABSENT))

    async def compare_and_set(self, tenant: str, key: str, expected: str, value: str) -> bool:
        def matches(old: str) -> bool:
            return old == expected or _canonical(old) == _canonical(expected)

        return await self._do(lambda: self._write(tenant, key, value, matches))

    async def keys(self, tenant: str, prefix: str, after: str) -> list[str]:
        query = "SELECT key FROM entries WHERE tenant = ? AND key >= ? AND key < ? ORDER BY key"
        # No UTF-8 text has the byte FF.
        bounds = max(prefix.encode(), after.encode() + b"\0"), prefix.encode() + b"\xff"

        def select() -> list[str]:
            rows = self._database().execute(f"{query} LIMIT {KEYS_AT_ONCE}", (tenant, *bounds))
            return [key.decode() for (key,) in rows]

        return await self._do(select)

    async def check(self) -> None:
        """Raises if it can't be used. It makes no file, and keeps none open."""

        def look() -> None:
            with self._file.explaining():
                if self._has_moved():
                    self._disconnect()
                if not self._connection and (self._file.is_expected or self._file.identity()[0]):
                    with closing(self._file.connect()[0]) as database:
                        self._file.format_of(database)

        await asyncio.get_running_loop().run_in_executor(self._thread, look)

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self._connection:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown(wait=False)

    async def _do(self, work: Callable[[], T]) -> T:
        def checked() -> T:
            # SQLite would go on writing to a file that has no name any more.
            with self._file.explaining():
                if self._has_moved():
                    self._disconnect()
                result = work()
                if self._has_moved():
                    raise self._file.changed_meanwhile()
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

    def _read(self, tenant: str, key: str) -> str:
        query = "SELECT value FROM entries WHERE tenant = ? AND key = ?"
        rows = self._database().execute(query, (tenant, key.encode())).fetchall()
        return str(rows[0][0]) if rows else ABSENT

    def _write(self, tenant: str, key: str, value: str, accepts: Callable[[str], bool]) -> bool:
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")  # No other daemon writes between read and write.
            if not accepts(old := self._read(tenant, key)):
                return False
            query = "SELECT coalesce(sum(bytes), 0) FROM sizes WHERE tenant = ?"
            (before,) = database.execute(query, (tenant,)).fetchone()
            after = before + _size(key, value) - _size(key, old)
            space = self._settings.of(tenant).store_space
            if after > max(before, space << 20):
                raise TartletError(
                    "limit-exceeded",
                    f"the store would hold {after:,} bytes, and the limit is {space:,} MiB "
                    "(--store-space). Delete some keys.",
                )
            database.execute("REPLACE INTO sizes VALUES (?, ?)", (tenant, after))
            where = tenant, key.encode()
            if value == ABSENT:
                database.execute("DELETE FROM entries WHERE tenant = ? AND key = ?", where)
            else:
                database.execute("REPLACE INTO entries VALUES (?, ?, ?)", (*where, value))
        return True

    def _database(self) -> sqlite3.Connection:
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
        if found == 0:
            database.executescript(_SCHEMA)
        elif found == 1:
            database.create_function("entry_size", 2, _size)
            database.executescript(_FROM_FORMAT_1)
        self._file.format_of(database)  # Reading opens the side files.


def _size(key: str, value: str) -> int:
    return 0 if value == ABSENT else len(key.encode()) + json_size(value) + ENTRY_OVERHEAD


def _canonical(text: str) -> str:
    """The same for 1 and 1.0, which some languages can't tell apart, but not for 1 and true."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except RecursionError:
        raise invalid("the value is nested too deeply to compare.") from None
