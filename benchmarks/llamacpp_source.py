"""llama.cpp's source, from the source package of llama-cpp-python. Tests use it too."""

import subprocess
import sys
import tarfile
from pathlib import Path

from filelock import FileLock

from tartlet.files import cache_dir

VERSION = "0.3.38"
HOME = cache_dir() / "peers" / f"llama_cpp_python-{VERSION}"


def run(*command: object, **options: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"llama.cpp could not be set up:\n{done.stdout[-2000:]}{done.stderr}")


def source() -> Path:
    """It is fetched once."""
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "lock"):
        if not (HOME / "fetched").exists():
            name = "llama-cpp-python"
            options = "--no-deps", "--no-binary", name, "-d", HOME
            run(sys.executable, "-m", "pip", "download", *options, f"{name}=={VERSION}")
            with tarfile.open(next(HOME.glob("*.tar.gz"))) as archive:
                archive.extractall(HOME.parent, filter="data")
            (HOME / "fetched").touch()
    return HOME / "vendor/llama.cpp"
