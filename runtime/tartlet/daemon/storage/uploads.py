"""Uploaded inferlets, in a SQLite file that several daemons can share."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tartlet.config import Settings
from tartlet.daemon.storage.database import DatabaseFile
from tartlet.daemon.storage.threads import in_thread
from tartlet.errors import TartletError
from tartlet.program import Program

FORMAT = 1  # The file's user_version.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS uploads (
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    uploaded_at REAL NOT NULL,
    filename TEXT NOT NULL,
    description TEXT NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (tenant, name, digest)
)
"""
ROW_OVERHEAD = 1024  # Counted against the quota, besides the file and its description.
# Kept for each tenant.
UNNAMED_PROGRAMS = 1024
UNNAMED_BYTES = 256 << 20
_SIZE_OF_OTHERS = f"""
SELECT coalesce(sum(length(body) + length(description) + {ROW_OVERHEAD}), 0) FROM uploads
WHERE tenant = ? AND NOT (name = ? AND digest = ?)
"""


class Upload(NamedTuple):
    name: str
    digest: str
    description: dict[str, Any]


class Uploads:
    """Every version of a name is kept; the one uploaded last has the highest rowid.

    A file without a name is kept only in memory, until newer ones push it out.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file = DatabaseFile(settings.data_path / "uploads.sqlite", FORMAT)
        self._commits = 0
        self._unnamed = defaultdict[str, dict[str, tuple[Program, str]]](dict)  # By digest.
        with self._transaction():
            pass

    @in_thread
    def check(self) -> None:
        """Raises if it can't be used."""
        with self._transaction():
            pass

    async def stamp(self) -> tuple[int, int]:
        """Changes when this daemon or another writes to the file."""
        try:
            return self._commits, self._file.path.stat().st_mtime_ns
        except OSError:
            return self._commits, 0

    async def keep_unnamed(self, tenant: str, program: Program, description: Any) -> None:
        kept = self._unnamed[tenant]
        kept.pop(program.digest, None)
        kept[program.digest] = program, json.dumps(description)
        size = sum(len(each.body) + len(text) for each, text in kept.values())
        while len(kept) > UNNAMED_PROGRAMS or (size > UNNAMED_BYTES and len(kept) > 1):
            oldest, text = kept.pop(next(iter(kept)))
            size -= len(oldest.body) + len(text)

    async def unnamed(self, tenant: str, digest: str) -> tuple[Program, Any] | None:
        found = self._unnamed[tenant].get(digest)
        return found and (found[0], json.loads(found[1]))

    @in_thread
    def put(self, tenant: str, name: str, program: Program, description: Any) -> None:
        described = json.dumps(description)
        space = self._settings.of(tenant).upload_space
        row = tenant, name, program.digest, time.time(), program.filename, described
        with self._transaction() as database:
            database.execute("BEGIN IMMEDIATE")  # No other upload comes between sum and write.
            (size,) = database.execute(_SIZE_OF_OTHERS, row[:3]).fetchone()
            if (size := size + len(program.body) + len(described) + ROW_OVERHEAD) > space << 20:
                raise TartletError(
                    "limit-exceeded",
                    f"the uploads would take {size:,} bytes with their old versions, and the limit "
                    f"is {space:,} MiB (--upload-space). Remove some with `tartlet remove`.",
                )
            database.execute("REPLACE INTO uploads VALUES (?,?,?,?,?,?,?)", (*row, program.body))

    @in_thread
    def find(self, tenant: str, name: str, digest: str | None) -> Upload | None:
        found = self._select(
            "name = ? AND digest = coalesce(?, digest) ORDER BY rowid DESC LIMIT 1",
            tenant,
            name,
            digest,
        )
        return found[0] if found else None

    @in_thread
    def latest(self, tenant: str) -> list[Upload]:
        newest = "SELECT max(rowid) FROM uploads GROUP BY tenant, name"
        return self._select(f"rowid IN ({newest}) ORDER BY name", tenant)

    @in_thread
    def program(self, tenant: str, name: str, digest: str) -> Program:
        query = "SELECT filename, body FROM uploads WHERE tenant = ? AND name = ? AND digest = ?"
        with self._transaction() as database:
            row = database.execute(query, (tenant, name, digest)).fetchone()
        if row is None:
            raise TartletError("not-found", f"{name} has just been removed.")
        return Program(*row)

    @in_thread
    def remove(self, tenant: str, name: str, digest: str | None) -> bool:
        query = "DELETE FROM uploads WHERE tenant = ? AND name = ? AND digest = coalesce(?, digest)"
        with self._transaction() as database:
            return database.execute(query, (tenant, name, digest)).rowcount > 0

    def _select(self, condition: str, *parameters: Any) -> list[Upload]:
        query = f"SELECT name, digest, description FROM uploads WHERE tenant = ? AND {condition}"
        with self._transaction() as database:
            rows = database.execute(query, parameters).fetchall()
        return [Upload(name, digest, json.loads(text)) for name, digest, text in rows]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._file.explaining(), ExitStack() as stack:
            database, opened = self._file.connect()
            stack.callback(database.close)
            if self._file.format_of(database) == 0:
                database.execute(_SCHEMA)
                database.execute(f"PRAGMA user_version = {FORMAT}")
            with database:
                yield database
            self._file.is_damaged = False
            self._commits += database.total_changes
            if self._file.identity() != opened:
                raise self._file.changed_meanwhile()
