"""What /v1/responses stores. Each response holds its whole conversation, and needs no other."""

import sqlite3
import time
import zlib

from tartlet.config import Settings
from tartlet.daemon.storage.shared_database import SharedDatabase
from tartlet.errors import TartletError

FORMAT = 1  # The file's user_version. `record` is JSON, compressed with zlib.
ROW_OVERHEAD = 256  # Counted against the quota, besides the record.
_SCHEMA = f"""
BEGIN;
CREATE TABLE responses (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    expires_at REAL NOT NULL,
    bytes INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX by_expiry ON responses (expires_at);
CREATE INDEX by_tenant ON responses (tenant);
CREATE TABLE sizes (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TRIGGER added AFTER INSERT ON responses BEGIN
    INSERT INTO sizes VALUES (new.tenant, new.bytes)
    ON CONFLICT (tenant) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER removed AFTER DELETE ON responses BEGIN
    UPDATE sizes SET bytes = bytes - old.bytes WHERE tenant = old.tenant;
END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_LIVE = "tenant = ? AND id = ? AND expires_at > ?"
_DELETE_OLDEST = """
DELETE FROM responses WHERE rowid = (SELECT min(rowid) FROM responses WHERE tenant = :tenant)
AND (SELECT bytes FROM sizes WHERE tenant = :tenant) > :room
"""


class Responses:
    """Records are JSON text."""

    def __init__(self, settings: Settings) -> None:
        self._database = SharedDatabase(settings.data_path / "responses.sqlite", FORMAT, _upgrade)
        self._settings = settings

    async def save(self, tenant: str, id: str, record: str) -> None:
        """Clients store by default and never delete, so a full quota drops the tenant's oldest."""
        own = self._settings.of(tenant)

        def write() -> None:
            packed = zlib.compress(record.encode(), 1)
            size = len(packed) + ROW_OVERHEAD
            if (room := (own.response_space << 20) - size) < 0:
                raise too_large(own)
            with self._database.connection() as database:
                database.execute("BEGIN IMMEDIATE")
                now = time.time()
                database.execute("DELETE FROM responses WHERE expires_at <= ?", (now,))
                # A cluster may repeat the call.
                database.execute("DELETE FROM responses WHERE tenant = ? AND id = ?", (tenant, id))
                while database.execute(_DELETE_OLDEST, {"tenant": tenant, "room": room}).rowcount:
                    pass
                row = tenant, id, now + own.response_ttl, size, packed
                database.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?)", row)

        await self._database.do(write)

    async def get(self, tenant: str, id: str) -> str | None:
        def read() -> str | None:
            query = f"SELECT record FROM responses WHERE {_LIVE}"
            rows = self._database.connection().execute(query, (tenant, id, time.time())).fetchall()
            return zlib.decompress(rows[0][0]).decode() if rows else None

        return await self._database.do(read)

    async def delete(self, tenant: str, id: str) -> bool:
        def write() -> bool:
            query = f"DELETE FROM responses WHERE {_LIVE}"
            return bool(
                self._database.connection().execute(query, (tenant, id, time.time())).rowcount
            )

        return await self._database.do(write)

    async def check(self) -> None:
        await self._database.check()

    async def close(self) -> None:
        await self._database.close()


def too_large(settings: Settings) -> TartletError:
    return TartletError(
        "limit-exceeded",
        f"this response doesn't fit in the {settings.response_space:,} MiB that a tenant may store "
        '(--response-space). Give "store": false.',
    )


def _upgrade(database: sqlite3.Connection, found: int) -> None:
    if found == 0:
        database.executescript(_SCHEMA)
