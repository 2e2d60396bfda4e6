"""The newest weights of each model that has had an update, for its next backend."""

import hashlib
import secrets
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from tartlet.config import Settings
from tartlet.daemon.storage import manifests
from tartlet.daemon.storage.open_files import OpenFile, OpenFiles, duplicate, explaining
from tartlet.daemon.storage.threads import in_thread
from tartlet.errors import TartletError


class Stored(NamedTuple):
    version: int
    base: str  # The digest of the weights that they replace, as those are loaded.
    where: str  # For messages.


class Weights(OpenFiles):
    """A folder for each model has weights.json, and the file that this names."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._root = settings.data_path / "weights"

    @in_thread
    def newest(self, model: str) -> Stored | None:
        return self._newest(model)

    @in_thread
    def begin_reading(self, model: str) -> tuple[str, int]:
        """A handle, and the version."""
        with manifests.locked(folder := self._folder(model)):
            fields = manifests.read(folder / "weights.json", version=int, file=str)
            if not fields:
                raise TartletError("internal", f"the weights in {folder} have just been removed.")
            with explaining(path := folder / fields["file"]):
                return self._read_from(path.open("rb"))[0], fields["version"]

    @in_thread
    def begin_writing(self, model: str) -> str:
        return self._write_to(self._folder(model) / f"{secrets.token_hex(8)}.safetensors")

    @in_thread
    def accept(self, handle: str, model: str, base: str, after: int) -> int:
        """Makes them the newest. Gives their version, which comes `after` that one too."""
        entry = self._find(handle)
        with manifests.locked(folder := self._folder(model)):
            newest = self._newest(model)
            version = 1 + max(after, newest.version if newest and newest.base == base else 0)
            self._put_in_place(entry)
            fields = {"model": model, "base": base, "version": version, "file": entry.path.name}
            manifests.write(folder / "weights.json", **fields)
            for older in set(folder.glob("*.safetensors")) - {entry.path}:
                older.unlink()
        return version

    def _newest(self, model: str) -> Stored | None:
        fields = manifests.read(self._folder(model) / "weights.json", version=int, base=str)
        return Stored(where=str(self._folder(model)), **fields) if fields else None

    def _folder(self, model: str) -> Path:
        return self._root / hashlib.sha256(model.encode()).hexdigest()[:16]


class PassingWeights(Weights):
    """Its files have no name, so that none outlives its daemon. One call runs at a time."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._files: dict[str, tuple[Stored, IO[bytes]]] = {}

    @in_thread
    def begin_reading(self, model: str) -> tuple[str, int]:
        stored, file = self._files[model]
        return self._read_from(duplicate(file))[0], stored.version

    @in_thread
    def begin_writing(self, model: str) -> str:
        with explaining(folder := self._root.parent):
            return self._add(OpenFile(tempfile.TemporaryFile(dir=folder), path=folder))

    @in_thread
    def accept(self, handle: str, model: str, base: str, after: int) -> int:
        stored = Stored(after + 1, base, "a temporary file")
        older = self._files.get(model)
        self._files[model] = stored, duplicate(self._find(handle).file)
        if older:
            older[1].close()
        return stored.version

    def _newest(self, model: str) -> Stored | None:
        return self._files[model][0] if model in self._files else None
