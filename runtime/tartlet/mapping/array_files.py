"""The .npy files that a row's arguments name."""

import hashlib
import os
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.client import arrays
from tartlet.errors import TartletError
from tartlet.schema import Schema, mentions_array, with_files


class ArrayFiles:
    """Paths start from `folder`. With `keep`, each file is read only once."""

    def __init__(self, schemas: dict[str, Schema], folder: Path, keep: bool) -> None:
        self._schemas = {name: schema for name, schema in schemas.items() if mentions_array(schema)}
        self.are_possible = bool(self._schemas)
        self._folder = folder
        self._keep = keep
        self._arrays: dict[str, Any] = {}
        self._digests: dict[str, str | None] = {}

    def load(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with an Array for each file."""
        return args | {
            name: with_files(args[name], schema, self._array)
            for name, schema in self._schemas.items()
            if name in args
        }

    def digests(self, args: dict[str, Any]) -> dict[str, list[str | None]]:
        """Of the files of each argument that has some. None for one that can't be read."""
        found = {}
        for name, schema in self._schemas.items():
            paths: list[str] = []
            with_files(args.get(name), schema, paths.append)
            if paths:
                found[name] = list(map(self._digest, paths))
        return found

    def _array(self, path: str) -> Any:
        if (array := self._arrays.get(path)) is None:
            array = arrays.read_npy(self._read(path), path)
            if self._keep:
                self._arrays[path] = array
        return array

    def _digest(self, path: str) -> str | None:
        if self._keep and path in self._digests:
            return self._digests[path]
        try:
            digest = hashlib.sha256(self._read(path)).hexdigest()[:32]
        except TartletError:
            digest = None
        if self._keep:
            self._digests[path] = digest
        return digest

    def _read(self, path: str) -> bytes:
        return files.read_bytes(self._folder / os.path.expanduser(path))
