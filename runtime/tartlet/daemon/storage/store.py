"""The guests' key-value store, in a SQLite file that several daemons can share."""

import json
import sqlite3
from collections.abc import Callable

from tartlet.config import Settings
from tartlet.daemon.storage.shared_database import SharedDatabase
from tartlet.errors import TartletError, invalid
from tartlet.files import json_size

FORMAT = 2  # The file's user_version. In format 1, `sizes` counted the escapes of values.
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
        self._database = SharedDatabase(settings.data_path / "store.sqlite", FORMAT, _upgrade)
        self._settings = settings

    async def get(self, tenant: str, key: str) -> str:
        return await self._database.do(lambda: self._read(tenant, key))

    async def set(self, tenant: str, key: str, value: str) -> None:
        await self._database.do(lambda: self._write(tenant, key, value, lambda old: True))

    async def delete(self, tenant: str, key: str) -> bool:
        return await self._database.do(
            lambda: self._write(tenant, key, ABSENT, lambda old: old != ABSENT)
        )

    async def compare_and_set(self, tenant: str, key: str, expected: str, value: str) -> bool:
        def matches(old: str) -> bool:
            return old == expected or _canonical(old) == _canonical(expected)

        return await self._database.do(lambda: self._write(tenant, key, value, matches))

    async def keys(self, tenant: str, prefix: str, after: str) -> list[str]:
        query = "SELECT key FROM entries WHERE tenant = ? AND key >= ? AND key < ? ORDER BY key"
        # No UTF-8 text has the byte FF.
        bounds = max(prefix.encode(), after.encode() + b"\0"), prefix.encode() + b"\xff"

        def select() -> list[str]:
            rows = self._database.connection().execute(
                f"{query} LIMIT {KEYS_AT_ONCE}", (tenant, *bounds)
            )
            return [key.decode() for (key,) in rows]

        return await self._database.do(select)

    async def check(self) -> None:
        await self._database.check()

    async def close(self) -> None:
        await self._database.close()

    def _read(self, tenant: str, key: str) -> str:
        query = "SELECT value FROM entries WHERE tenant = ? AND key = ?"
        rows = self._database.connection().execute(query, (tenant, key.encode())).fetchall()
        return str(rows[0][0]) if rows else ABSENT

    def _write(self, tenant: str, key: str, value: str, accepts: Callable[[str], bool]) -> bool:
        with self._database.connection() as database:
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


def _upgrade(database: sqlite3.Connection, found: int) -> None:
    if found == 0:
        database.executescript(_SCHEMA)
    elif found == 1:
        database.create_function("entry_size", 2, _size)
        database.executescript(_FROM_FORMAT_1)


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
