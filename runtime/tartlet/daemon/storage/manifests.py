"""Small JSON files that say which large file is in effect. Replacing one is the commit."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from tartlet.daemon.storage.open_files import explaining
from tartlet.errors import TartletError
from tartlet_backend.process import atomic
from tartlet_backend.protocol.snapshot import STALE_SECONDS

FORMAT = 1


def read(path: Path, **types: type) -> dict[str, Any] | None:
    """`types` has those of its fields."""
    try:
        with explaining(path):
            try:
                fields = json.loads(path.read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                return None
        if (found := fields["format"]) > FORMAT:
            message = f"{path} has format {found}, and this Tartlet reads up to {FORMAT}."
            raise TartletError("damaged", f"{message} Upgrade Tartlet.")
        if not all(isinstance(fields[name], kind) for name, kind in types.items()):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise TartletError("damaged", f"{path} is damaged. Restore it, or remove it.") from None
    return {name: fields[name] for name in types}


def write(path: Path, **fields: Any) -> None:
    with explaining(path), atomic.replacing(path, 0o600, durable=True) as partial:
        partial.write_text(json.dumps({"format": FORMAT} | fields))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Against other threads, and other daemons. It also removes what dead writers have left."""
    with explaining(folder), FileLock(folder / "lock"):
        for partial in folder.glob(".*.partial"):
            with suppress(FileNotFoundError):
                if time.time() - partial.stat().st_mtime > STALE_SECONDS:
                    partial.unlink()
        yield
