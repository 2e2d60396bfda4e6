"""Keeps each list of `dependencies` unpacked in the client's cache, without its native code."""

import hashlib
import json
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tartlet import files
from tartlet.bundles.archive import MAX_BYTES, is_plain_path
from tartlet.bundles.resolver import GUEST_PYTHON, download_wheels
from tartlet.errors import TartletError, invalid
from tartlet_backend.process import atomic

_NATIVE = re.compile(r"\.(so(\.[0-9.]+)?|pyd|dylib|dll|a|lib|exe)$")
_DATA_FOLDER = re.compile(r"[^/]+\.data/(purelib/|platlib/)?")


class Installed(NamedTuple):
    folder: Path
    files: list[str]
    native: list[str]  # The modules that were left out.


def install(dependencies: list[str]) -> Installed:
    """Needs the network only the first time. From then on the versions stay as they are."""
    key = json.dumps([GUEST_PYTHON, sorted({text.strip() for text in dependencies})])
    try:
        folder = files.cache_dir() / "packages" / hashlib.sha256(key.encode()).hexdigest()[:32]
        if installed := _kept(folder):
            return installed
        folder.parent.mkdir(exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return _kept(folder) or _install(dependencies, folder)
    except OSError as error:
        message = f"cannot keep packages in the cache folder: {error}. Set TARTLET_CACHE_DIR."
        raise invalid(message) from None


def _kept(folder: Path) -> Installed | None:
    try:
        sizes, native = json.loads(folder.with_suffix(".json").read_bytes())
        is_whole = all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return None
    return Installed(folder, list(sizes), native) if is_whole else None


def _install(dependencies: list[str], folder: Path) -> Installed:
    print(f"installing for the sandbox (once): {', '.join(dependencies)}", file=sys.stderr)
    listing = folder.with_suffix(".json")
    listing.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    sizes: dict[str, int] = {}
    native: list[str] = []
    with tempfile.TemporaryDirectory(prefix="tartlet-wheels-") as scratch:
        for wheel in download_wheels(dependencies, Path(scratch)):
            try:
                _unpack(wheel, folder, sizes, native)
            except zipfile.BadZipFile as error:
                raise invalid(f"{wheel.name} is damaged: {error}.") from None
    with atomic.replacing(listing) as partial:
        partial.write_text(json.dumps([sizes, native]))
    return Installed(folder, list(sizes), native)


def _unpack(wheel: Path, folder: Path, sizes: dict[str, int], native: list[str]) -> None:
    """Adds to `sizes` and `native`."""
    room = MAX_BYTES - sum(sizes.values())
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if not (name := _installed_name(member)):
                continue
            if not is_plain_path(name):
                raise invalid(f"{wheel.name} has a file outside its own folder: {name!r}.")
            if _NATIVE.search(name):
                parent, slash, base = name.rpartition("/")
                native.append(f"{parent}{slash}{base.partition('.')[0]}".replace("/", "."))
                continue
            if (room := room - member.file_size) < 0:
                message = f"with {wheel.name} the packages hold over {MAX_BYTES >> 20} MiB"
                raise TartletError("limit-exceeded", f"{message}, more than any daemon takes.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            sizes[name] = (folder / name).write_bytes(archive.read(member))


def _installed_name(member: zipfile.ZipInfo) -> str:
    """Nothing for a folder, a script, a header, or bytecode."""
    name = member.filename
    if member.is_dir() or name.endswith(".pyc"):
        return ""
    if data := _DATA_FOLDER.match(name):
        return name[data.end() :] if data[1] else ""
    return name
