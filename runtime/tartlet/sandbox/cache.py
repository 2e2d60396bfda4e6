"""Where compiled code is kept. A name holds all that its contents depend on."""

import hashlib
import platform
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tartlet import files

INTERPRETER = Path(__file__).parent / "interpreter"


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


def component_path(digest: str) -> Path:
    # Beside the interpreter whose types it was checked against.
    return interpreter_path().with_suffix(f".{digest}.cwasm")


def _processor() -> str:
    """Code is compiled for this processor, and several machines may share a home folder."""
    try:
        with open("/proc/cpuinfo") as info:
            return next((line for line in info if line.startswith(("flags", "Features"))), "")
    except OSError:
        return platform.machine()
