"""A SQLite file of the data folder, which anyone may delete or replace while a daemon runs."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tartlet.errors import TartletError

Identity = tuple[int | None, ...]


class DatabaseFile:
    """One that takes its place is followed. A new one never silently stands in for a lost one."""

    def __init__(self, path: Path, newest_format: int) -> None:
        self.path = path
        self._newest_format = newest_format
        self.is_expected = self.identity()[0] is not None
        self.is_damaged = False  # Until work on it succeeds: its header may be whole.
        self._had_content = False  # As SQLite has seen it.
        self._had_bytes = bool(self._size())

    def connect(self) -> tuple[sqlite3.Connection, Identity]:
        (before,) = self.identity()
        if before is None and self.is_damaged:  # It was moved away, as advised.
            self.is_expected = self.is_damaged = self._had_content = self._had_bytes = False
        self.check_not_emptied()
        if self.is_expected and before is None:
            message = f"{self.path} is gone. Restore it, or restart the daemon to begin anew."
            raise TartletError("internal", message)
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        self.is_expected = True
        return database, self.identity() if before is None else (before,)

    def format_of(self, database: sqlite3.Connection) -> int:
        """0 for a new file. A format after the newest is refused."""
        found: int = database.execute("PRAGMA user_version").fetchone()[0]
        if found > self._newest_format:
            raise TartletError(
                "damaged",
                f"{self.path} has format {found}, and this Tartlet reads up to "
                f"{self._newest_format}. Upgrade Tartlet, or use another --data-dir.",
            )
        if self._had_content and not found:
            raise self._emptied()
        self._had_content = bool(found)
        self._had_bytes |= bool(self._size())
        return found

    def check_not_emptied(self) -> None:
        if self._had_bytes and self._size() == 0:
            raise self._emptied()

    def _emptied(self) -> TartletError:
        message = f"{self.path} is empty. Restore it, or restart the daemon to begin anew."
        return TartletError("internal", message)

    def _size(self) -> int | None:
        with suppress(OSError):
            return self.path.stat().st_size
        return None

    def identity(self, *suffixes: str) -> Identity:
        """The inodes of the file, and of those beside it with these suffixes."""
        inodes: list[int | None] = []
        for suffix in ("", *suffixes):
            inodes.append(None)
            with suppress(OSError):
                inodes[-1] = Path(f"{self.path}{suffix}").stat().st_ino
        return tuple(inodes)

    def changed_meanwhile(self) -> TartletError:
        message = f"{self.path} was deleted or replaced meanwhile, so this may not have been kept."
        return TartletError("internal", f"{message} Check, and try again.")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are for other faults.
                self.is_damaged = True
                message = f"{self.path} is damaged: {error}. Restore it, or move it away."
                raise TartletError("damaged", message) from None
            message = f"cannot use {self.path}: {error}. Check the disk, or set --data-dir."
            raise TartletError("internal", message) from None
