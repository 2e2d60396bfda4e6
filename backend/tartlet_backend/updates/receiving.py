"""How a file gets from the daemon to the backend's disk, and who works on it."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from tartlet_backend.checkpoint.config import ModelError

T = TypeVar("T")


@contextmanager
def received(chunks: Iterable[bytes], folder: Path) -> Iterator[Path]:
    """Tensors that map the file outlive its name."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="upload-", suffix=".safetensors") as file:
        file.writelines(chunks)
        file.flush()
        yield Path(file.name)


def settings_in(file: Path, key: str) -> dict[str, Any] | None:
    """The JSON object that a safetensors file has in its metadata under this key."""
    try:
        with safe_open(file, "pt") as reader:
            text = (reader.metadata() or {}).get(key)
        settings = None if text is None else json.loads(text)
    except SafetensorError as error:
        raise ModelError(f"it is cut short, or is not in safetensors' format ({error}).") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"its {key} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict | None):
        raise ModelError(f"its {key} is not a JSON object.")
    return settings


def in_own_thread(work: Callable[[], T]) -> T:
    """A thread that has used torch keeps a team of OpenMP threads for as long as it lives.

    With more such threads than cores, OpenMP stops spinning, and every step gets slower.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
