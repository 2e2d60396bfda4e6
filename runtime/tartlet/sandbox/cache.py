"""Where compiled code is kept. A name holds all that its contents depend on."""

import hashlib
import os
import platform
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tartlet import files
from tartlet_backend.process import checksums

INTERPRETER = Path(__file__).parent / "interpreter"
BUNDLES_FORMAT = 1  # Of the files in `bundles_folder`.
DISK_BLOCK = 4096
SMALLEST = 1 << 20
UNUSED_SECONDS = 14 * 24 * 3600


def sdk_folder() -> Path:
    spec = find_spec("tartlet_sdk")
    assert spec and spec.origin
    return Path(spec.origin).parent


@cache
def interpreter_path() -> Path:
    sources = [*INTERPRETER.glob("*.*"), *files.WIT.glob("*.wit"), *sdk_folder().glob("*.py")]
    sources.append(Path(__file__).parent / "wasm/engine.py")
    digest = hashlib.sha256()
    for source in sorted(sources, key=lambda path: (path.name, path.parent.name)):
        digest.update(source.read_bytes())
    digest.update(f"{version('componentize-py')} {version('wasmtime')} {_processor()}".encode())
    return files.cache_dir() / f"interpreter-{digest.hexdigest()[:16]}.cwasm"


def component_path(tenant: str, digest: str) -> Path:
    """Not shared, or a quick answer would tell that another tenant has the same component."""
    # Beside the interpreter whose types it was checked against.
    return interpreter_path().with_suffix(f".{tenant}.{digest}.cwasm")


def bundles_folder(tenant: str) -> Path:
    """For a tenant's unpacked bundles and their bytecode, which no other tenant gets."""
    return files.cache_dir() / f"bundles-{BUNDLES_FORMAT}-{version('componentize-py')}" / tenant


def bundle_path(tenant: str, digest: str) -> Path:
    return bundles_folder(tenant) / f"{digest}.files"


def note_use(path: str) -> None:
    """The time of its last change stays, since that tells workers which file they have open."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))


def remove_oldest(pattern: Path, space: int, smallest: int = SMALLEST) -> None:
    """Of the files that match, leaves the one that was used last, and others up to so many bytes.

    Each counts for at least `smallest` bytes, which bounds their number too.
    """
    found = []
    for path in pattern.parent.glob(pattern.name):
        with suppress(FileNotFoundError):  # Other processes remove some too.
            stat = path.stat()
            found.append((max(stat.st_atime, stat.st_mtime), stat.st_size, path))
    for _, size, path in sorted(found, reverse=True)[1:]:
        if (space := space - max(size + DISK_BLOCK, smallest)) < 0:
            checksums.discard(path)


def remove_unused() -> None:
    """Such as the code of earlier releases. Whatever is missed is compiled again."""
    folder = files.cache_dir()
    for path in [*folder.glob("*interpreter-*"), *folder.glob("bundles-*/*/*")]:
        with suppress(FileNotFoundError):
            if time.time() - max(path.stat().st_atime, path.stat().st_mtime) > UNUSED_SECONDS:
                path.unlink()


def _processor() -> str:
    """Code is compiled for this processor, and several machines may share a home folder."""
    try:
        with open("/proc/cpuinfo") as info:
            return next((line for line in info if line.startswith(("flags", "Features"))), "")
    except OSError:
        return platform.machine()
