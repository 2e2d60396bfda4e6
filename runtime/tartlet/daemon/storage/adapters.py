"""Tenants' adapters: NAME@DIGEST.safetensors for each version, and NAME.json for the newest.

Any other version is *leased*: whoever has a context with it renews its file's time. So it goes
by itself once no daemon, in any process, has a use for it.
"""

import json
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tartlet.config import Settings, check_tenant
from tartlet.daemon.storage import manifests
from tartlet.daemon.storage.open_files import OpenFile, OpenFiles, explaining
from tartlet.daemon.storage.threads import in_thread
from tartlet.errors import TartletError
from tartlet.naming import KV_NAME, check_kv_name, snapshot_folder
from tartlet_backend.protocol import snapshot

LEASE_SECONDS = 5
CLOCK_SECONDS = 2  # Two changes of a folder within so long may have one time.
SUFFIX = ".safetensors"
MOST_NAMES = 1024  # For each tenant.
_REF = re.compile(f"({KV_NAME})@[0-9a-f]{{32}}")


class Adapters(OpenFiles):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._root = settings.data_path / "adapters"
        self._tidy: dict[Path, int] = {}  # Folders that had no lease, with their time then.
        self._listed: dict[Path, tuple[int, list[dict[str, Any]]]] = {}  # Likewise.
        self._of_snapshots: dict[Path, dict[tuple[int, int], str]] = {}  # By inode and time.

    @in_thread
    def summaries(self, tenant: str) -> list[dict[str, Any]]:
        folder = self._folder(tenant)
        with suppress(FileNotFoundError):
            changed = folder.stat()
            known = self._listed.get(folder)
            if known and known[0] == changed.st_mtime_ns:
                return known[1]
            summaries = self._summaries(folder)
            # A failed read may succeed the next time, with no change to the folder.
            all_were_read = not any("error" in summary for summary in summaries)
            if all_were_read and _age(changed) > CLOCK_SECONDS:
                self._listed[folder] = changed.st_mtime_ns, summaries
            return summaries
        return []

    def _summaries(self, folder: Path) -> list[dict[str, Any]]:
        summaries = []
        for path in sorted(folder.glob("*.json")):
            try:
                summaries.append(_summary(path))
            except TartletError as error:
                summaries.append({"name": path.stem, "models": [], "error": error.to_json()})
        return list(filter(None, summaries))

    @in_thread
    def find(self, tenant: str, name: str) -> str | None:
        """NAME@DIGEST for that, or for a NAME. Its lease begins anew."""
        folder = self._folder(tenant)
        if re.fullmatch(KV_NAME, name) and (newest := _summary(folder / f"{name}.json")):
            if _renew(path := folder / (newest["ref"] + SUFFIX)):
                return str(newest["ref"])
            raise TartletError("damaged", f"{path} is gone. Upload the adapter again.")
        return name if _REF.fullmatch(name) and _renew(folder / (name + SUFFIX)) else None

    @in_thread
    def begin_reading(self, tenant: str, ref: str) -> str:
        with explaining(path := self._folder(tenant) / (ref + SUFFIX)):
            return self._read_from(path.open("rb"))[0]

    @in_thread
    def begin_writing(self, tenant: str, name: str) -> str:
        """Its digest, and so its file's name, is known only at the end."""
        return self._write_to(self._folder(tenant) / f"{check_kv_name(name)}.new", tenant)

    @in_thread
    def check_room(self, handle: str, ref: str) -> None:
        with explaining((entry := self._find(handle)).path.parent):
            self._check_room(entry, ref)

    @in_thread
    def commit(self, handle: str, ref: str, models: list[str]) -> dict[str, Any] | None:
        entry = self._find(handle)
        folder = entry.path.parent
        name, _, digest = ref.partition("@")
        manifest = folder / f"{name}.json"
        with manifests.locked(folder):
            self._check_room(entry, ref)
            os.fsync(entry.file.fileno())
            os.replace(entry.file.name, folder / (ref + SUFFIX))
            self._lease_newest(manifest)
            fields = {"bytes": entry.offset, "models": models, "uploaded_at": time.time()}
            manifests.write(manifest, digest=digest, **fields)
            return _summary(manifest)

    @in_thread
    def remove(self, tenant: str, name: str) -> None:
        manifest = self._folder(tenant) / f"{check_kv_name(name)}.json"
        if not manifest.exists():
            message = f"there is no uploaded adapter {name!r}. See `tartlet adapters list`."
            raise TartletError("not-found", message)
        with manifests.locked(manifest.parent):
            self._lease_newest(manifest)
            manifest.unlink(missing_ok=True)

    @in_thread
    def sweep(self, in_use: Collection[str]) -> None:
        """Renews the leases of these versions, and removes those whose leases have run out."""
        for folder in self._root.glob("*/"):
            with suppress(TartletError, OSError):  # In doubt, all stays.
                if self._tidy.get(folder) != folder.stat().st_mtime_ns:
                    self._sweep(folder, in_use)

    def _sweep(self, folder: Path, in_use: Collection[str]) -> None:
        with manifests.locked(folder):
            changed = folder.stat()
            newest = {each["ref"] for each in map(_summary, folder.glob("*.json")) if each}
            leased = [path for path in folder.glob(f"*{SUFFIX}") if path.stem not in newest]
            unused = [path for path in leased if not (path.stem in in_use and _renew(path))]
            expired = [path for path in unused if _age(path.stat()) > LEASE_SECONDS]
            saved = self._in_snapshots(folder.name) if expired else set()
            for path in expired:
                _renew(path) if path.stem in saved else path.unlink()
            if not leased and _age(changed) > CLOCK_SECONDS:
                self._tidy[folder] = changed.st_mtime_ns

    def _in_snapshots(self, tenant: str) -> set[str]:
        folder = snapshot_folder(self._settings, tenant)
        known = self._of_snapshots.get(folder, {})
        found = {}
        for path in folder.glob(f"*{snapshot.SUFFIX}"):
            stat = path.stat()
            key = stat.st_ino, stat.st_mtime_ns
            found[key] = known[key] if key in known else _adapter_of_snapshot(path)
        self._of_snapshots[folder] = found
        return set(found.values())

    def _lease_newest(self, manifest: Path) -> None:
        """For a version that is about to be replaced, and that contexts may have."""
        with suppress(TartletError):
            if newest := _summary(manifest):
                _renew(manifest.with_name(newest["ref"] + SUFFIX))

    def _check_room(self, entry: OpenFile, ref: str) -> None:
        folder = entry.path.parent
        names = {path.stem for path in folder.glob("*.json")}
        if len(names | {ref.partition("@")[0]}) > MOST_NAMES:
            message = f"a tenant may have {MOST_NAMES:,} adapters. Remove some."
            raise TartletError("limit-exceeded", message)
        if not (folder / (ref + SUFFIX)).exists():
            self._check_total(entry.tenant, entry.offset + _size_of(folder))

    def _check_space(self, entry: OpenFile, under_way: int) -> None:
        self._check_total(entry.tenant, under_way)

    def _check_total(self, tenant: str, size: int) -> None:
        if size > (space := self._settings.of(tenant).adapter_space) << 20:
            raise TartletError(
                "limit-exceeded",
                f"the adapters would take {size / (1 << 20):,.1f} MiB, and may take {space:,} "
                "(--adapter-space). Remove some with `tartlet adapters remove`. An old version "
                f"counts until {LEASE_SECONDS} seconds after its last context or snapshot is gone.",
            )

    def _folder(self, tenant: str) -> Path:
        return self._root / check_tenant(tenant)


def _summary(manifest: Path) -> dict[str, Any] | None:
    fields = manifests.read(manifest, digest=str, bytes=int, models=list, uploaded_at=float)
    name = manifest.stem
    return fields and {"name": name, "ref": f"{name}@{fields['digest']}"} | fields


def _renew(path: Path) -> bool:
    """Whether it is there."""
    with suppress(OSError):
        os.utime(path)
    return path.exists()


def _age(stat: os.stat_result) -> float:
    return time.time() - stat.st_mtime


def _size_of(folder: Path) -> int:
    size = 0
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):  # Swept meanwhile.
            size += path.stat().st_size
    return size


def _adapter_of_snapshot(path: Path) -> str:
    try:
        metadata, _ = snapshot.read(path, path.stem, verify=False)
        return str(json.loads(metadata["variant"])["adapter"])
    except TartletError as error:
        if error.kind == "internal":  # It may be readable the next time.
            raise
        return ""
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""
