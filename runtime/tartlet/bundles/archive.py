"""A bundle as it travels and is stored: a zip with a manifest, `inferlet/` and `packages/`."""

import copy
import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.errors import TartletError, invalid

FORMAT = 1
MANIFEST = "tartlet-bundle.json"
OWN = "inferlet/"
PACKAGES = "packages/"
MAX_FILES = 50_000  # With the folders.
MAX_NAMES = 2 << 20  # The characters of all paths, or of the manifest. Each guest gets them.
MAX_BYTES = 900 << 20  # The highest --upload-size.
MAX_PATH = 1024
MAX_DEPTH = 64
_UNFIT = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_NAME_OFFSET = 30  # Of the first member's name in a zip.


def is_bundle(body: bytes) -> bool:
    return body.startswith(b"PK\3\4") and body.startswith(MANIFEST.encode(), _NAME_OFFSET)


def pack(entry: str, members: dict[str, Path], native: list[str]) -> bytes:
    """`native` has the modules that were left out."""
    _check_paths(list(members))
    sizes = {name: _size(path) for name, path in members.items()}
    if (size := sum(sizes.values())) > MAX_BYTES:
        raise _too_large(sizes, size, f"no daemon takes more than {MAX_BYTES >> 20} MiB")
    manifest = {"format": FORMAT, "entry": entry, "native": sorted(native)}
    packed = io.BytesIO()
    # No time stamps, and no compression, whose output depends on the zlib at hand:
    # the same files always have the same digest.
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), json.dumps(manifest))
        for name in sorted(members):
            archive.writestr(zipfile.ZipInfo(name), files.read_bytes(members[name]))
    return packed.getvalue()


class Archive:
    """A bundle from anyone, checked."""

    def __init__(self, body: bytes, limit: int) -> None:
        """`limit` is on its bytes, unpacked."""
        with _reading():
            self._zip = zipfile.ZipFile(io.BytesIO(body))
        sizes = {each.filename: each.file_size for each in self._zip.infolist()}
        if (size := sum(sizes.values())) > limit:
            raise _too_large(sizes, size, f"the limit is {limit >> 20} MiB (--upload-size)")
        if sizes.get(MANIFEST, 0) > MAX_NAMES:
            raise TartletError("limit-exceeded", f"{MANIFEST} has over {MAX_NAMES >> 20} MiB.")
        manifest = _check_manifest(files.parse_json(self.read(MANIFEST), MANIFEST))
        self.entry: str = manifest["entry"]
        self.native: list[str] = manifest["native"]
        self.names = [name for name in sizes if name != MANIFEST and not name.endswith("/")]
        _check_paths(self.names)
        if OWN + self.entry not in self.names:
            raise invalid(f"the bundle lacks its entry, {self.entry[:200]!r}.")

    def read(self, name: str) -> bytes:
        with _reading():
            return read_member(self._zip, self._zip.getinfo(name))


def read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """It unpacks little more than the size that the zip states, and raises if that is untrue."""
    # zipfile would drop the excess in silence, so each of many members could cost its unpacking.
    one_more = copy.copy(info)
    one_more.file_size += 1
    with archive.open(one_more) as member:
        if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            data = member.read(one_more.file_size)
        else:  # For these zipfile unpacks all that it has read, and 4 KiB can hold gigabytes.
            member.MIN_READ_SIZE = 64  # type: ignore[attr-defined]
            parts = io.BytesIO()
            parts.writelines(iter(lambda: member.read1(64), b""))  # type: ignore[attr-defined]
            data = parts.getvalue()
    if len(data) != info.file_size:
        raise zipfile.BadZipFile(f"{info.filename[:200]!r} has another size than the zip states")
    return data


def is_plain_path(name: str) -> bool:
    """Whether it stays within the folder that it is joined to."""
    return not {"", ".", ".."} & set(name.split("/")) and "\0" not in name


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each compression method has errors of its own.
        raise invalid(f"the bundle can't be read: {error}.") from None


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}.") from None


def _check_manifest(manifest: Any) -> dict[str, Any]:
    match manifest:
        case {"format": int(format)} if format > FORMAT:
            raise invalid(f"the bundle has format {format}, of a later Tartlet. Upgrade this one.")
        case {"format": 1, "entry": str(), "native": list(native)}:
            if all(isinstance(name, str) for name in native):
                return dict(manifest)
    raise invalid(f"{MANIFEST} is not a bundle's manifest. Let `tartlet upload` make the bundle.")


def _check_paths(names: list[str]) -> None:
    folders: set[str] = set()
    characters = sum(map(len, names))
    for name in names:
        if len(names) + len(folders) > MAX_FILES or characters > MAX_NAMES:
            raise TartletError(
                "limit-exceeded",
                f"a bundle may have {MAX_FILES:,} files and folders, and {MAX_NAMES >> 20} MiB of "
                f"paths. This one has {len(names):,} files. Join small ones, as in a zip.",
            )
        if len(name) > MAX_PATH or name.count("/") > MAX_DEPTH:
            limit = f"{MAX_PATH:,} characters and {MAX_DEPTH} folders"
            raise TartletError("limit-exceeded", f"the path {name[:200]!r} has over {limit}.")
        if not is_plain_path(name) or not name.startswith((OWN, PACKAGES)):
            raise invalid(f"the bundle's file {name!r} is not within {OWN} or {PACKAGES}.")
        if _UNFIT.search(name):
            cause = "is not UTF-8, or has a control character"
            raise invalid(f"the name of {name.removeprefix(OWN)!r} {cause}. Rename the file.")
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    if both := folders.intersection(names):
        raise invalid(f"the bundle has {min(both)!r} both as a file and as a folder.")


def _too_large(sizes: dict[str, int], size: int, limit: str) -> TartletError:
    parts: dict[str, int] = {}
    for name, each in sizes.items():
        top = "/".join(name.split("/")[:2]).removeprefix(OWN)
        parts[top] = parts.get(top, 0) + each
    largest = max(parts, key=parts.__getitem__)
    return TartletError(
        "limit-exceeded",
        f"the inferlet's files and packages hold {size >> 20:,} MiB, and {limit}. "
        f"The largest is {largest[:200]}, with {parts[largest] >> 20:,} MiB.",
    )
