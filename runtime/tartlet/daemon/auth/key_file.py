"""The API keys of a data folder. Only their hashes are stored."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from tartlet import files
from tartlet.config import check_tenant
from tartlet.errors import TartletError
from tartlet_backend.process import atomic

FORMAT = 2  # Format 1 had no `operator`.


@dataclass
class Key:
    id: str
    tenant: str
    sha256: str
    note: str
    created_at: float
    revoked_at: float | None
    operator: bool = False  # It may see every tenant's figures.


def new_key() -> tuple[str, str]:
    """The id, and the key that holds it."""
    id = secrets.token_hex(4)
    return id, f"tartlet_{id}_{secrets.token_hex(24)}"


def digest(key: str) -> str:
    # A key is 192 random bits, so a salt or a slow hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()


class KeyFile:
    """A revoked key stays in it. So the file never goes, and the daemon never opens up again."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "keys.json"

    def stamp(self) -> tuple[int, ...] | None:
        """Changes when the file does. None if there is no file."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return (0,) if self.path.is_symlink() else None
        except OSError as error:
            return (error.errno or 0,)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def read(self) -> list[Key]:
        if self.stamp() is None:
            return []
        try:
            content = json.loads(files.decode(self.path.read_bytes(), self.path.name))
            if (found := content["format"]) <= FORMAT:
                return [_checked(Key(**entry)) for entry in content["keys"]]
        except OSError as error:
            raise self._unusable(error) from None
        except (ValueError, KeyError, TypeError, TartletError) as error:
            raise TartletError(
                "damaged",
                f"{self.path} is damaged ({str(error).rstrip('.')}). "
                "Restore it, or move it away and create new keys.",
            ) from None
        message = f"{self.path} has format {found}, and this Tartlet reads up to {FORMAT}."
        raise TartletError("damaged", f"{message} Upgrade Tartlet.")

    async def catch_up(self) -> None:
        """This is the file itself."""

    def create(self, tenant: str, note: str = "", operator: bool = False) -> tuple[str, str]:
        """Returns the id and the key, which can't be had again."""
        check_tenant(tenant)
        with self._changing() as keys:
            id, key = new_key()
            while any(other.id == id for other in keys):
                id, key = new_key()
            keys.append(Key(id, tenant, digest(key), note, time.time(), None, operator))
        return id, key

    def revoke(self, id: str) -> Key:
        """Revoking again is harmless."""
        self._find(self.read(), id)  # Before anything is made in a mistyped folder.
        with self._changing() as keys:
            key = self._find(keys, id)
            key.revoked_at = key.revoked_at or time.time()
        return key

    def _find(self, keys: list[Key], id: str) -> Key:
        if key := next((key for key in keys if key.id == id), None):
            return key
        raise TartletError("not-found", f"{self.path} has no key {id!r}. See `tartlet keys list`.")

    @contextmanager
    def _changing(self) -> Iterator[list[Key]]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                yield (keys := self.read())
                self._write(json.dumps({"format": FORMAT, "keys": [*map(asdict, keys)]}, indent=2))
        except OSError as error:
            raise self._unusable(error) from None

    def _write(self, text: str) -> None:
        # Durable, or a power cut could bring a revoked key back.
        with atomic.replacing(self.path, 0o600, durable=True) as partial:
            partial.write_text(f"{text}\n")

    def _unusable(self, error: OSError) -> TartletError:
        message = f"cannot use {self.path}: {error.strerror}. Check the disk, or set --data-dir."
        return TartletError("internal", message)


def _checked(key: Key) -> Key:
    texts = all(isinstance(text, str) for text in (key.id, key.sha256, key.note))
    times = isinstance(key.created_at, int | float) and isinstance(key.revoked_at or 0, int | float)
    if not (texts and times and isinstance(key.operator, bool)):
        raise ValueError("a field has the wrong type")
    check_tenant(key.tenant)
    return key
