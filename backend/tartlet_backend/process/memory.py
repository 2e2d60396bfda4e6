"""The host's memory, as far as a container lets this process use it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the folder, the files of the limit and the use, and memory.stat's prefix.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def available() -> int:
    left = (max(0, limit - used) for limit, used in _limits())
    return min([psutil.virtual_memory().available, *left])


def obtainable() -> int:
    """With what could go to the system's swap space."""
    left = (max(0, limit - used) for limit, used in _limits())
    return min([psutil.virtual_memory().available + psutil.swap_memory().free, *left])


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of this process's control group, and of each group above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        mount, limit, usage, prefix = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for folder in (GROUPS / mount / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # A container hides some, and "max" is no limit.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # Cached files make way when the memory is needed.
                cache = sum(int(stats.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
                used = int((folder / usage).read_text()) - cache
                yield int((folder / limit).read_text()), used
