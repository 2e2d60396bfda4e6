"""Guards Numba's cache of compiled functions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from tartlet_backend.process import checksums


@contextmanager
def checked(function: Any) -> Iterator[None]:
    """For a first call. A damaged cache is emptied, and of two first runs only one compiles."""
    folder = Path(function.stats.cache_path)
    module = function.__module__.rpartition(".")[2]
    pattern = f"{module}.*.nb[ic]"
    with FileLock(folder / f"{module}.lock"):
        if not all(map(checksums.is_intact, files := list(folder.glob(pattern)))):
            for file in files:
                checksums.discard(file)
        yield
        for file in folder.glob(pattern):
            checksums.write(file)
