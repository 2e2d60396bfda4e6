"""What --model names: a folder or a GGUF file, here or on the hub."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading import hub
from tartlet_backend.loading.folder import ModelFolder, open_folder

if TYPE_CHECKING:
    from tartlet_backend.loading.gguf_model import GgufModel


def open_model(name: str) -> "ModelFolder | GgufModel":
    path = Path(name).expanduser()
    if path.is_dir():
        return open_folder(name)
    if not path.exists() and (tagged := re.fullmatch(r"(\w[\w.-]*/[\w.-]+):(.+)", name)):
        path = hub.fetch_gguf(*tagged.groups())
    elif path.suffix.lower() != ".gguf" and not _starts_as_gguf(path):
        return open_folder(name)
    if not path.is_file():
        raise ModelError("there is no such file. For one on the hub, give OWNER/NAME:Q4_K_M.")
    # It imports torch, which takes seconds that a mistyped name should not wait for.
    from tartlet_backend.loading.gguf_model import GgufModel

    return GgufModel(path)


def _starts_as_gguf(path: Path) -> bool:
    """Some programs store them without the suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
