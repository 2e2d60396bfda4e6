"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from tartlet_backend import long_tail
from tartlet_backend.checkpoint.config import ModelConfig, ModelError, read_json
from tartlet_backend.checkpoint.quantization_config import read_quantization
from tartlet_backend.loading import hub

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
]


class TextFolder:
    """A folder with a tokenizer."""

    def __init__(self, path: Path, vocab_rows: int) -> None:
        self.path = path
        self.vocab_rows = vocab_rows
        self.settings = self.optional_json("config.json")
        if not (path / "tokenizer.json").exists():
            raise ModelError(
                "it has no tokenizer.json. Write one with "
                "transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)."
            )

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}


class ModelFolder(TextFolder):
    """A folder that has all that a supported model needs."""

    def __init__(self, path: Path) -> None:
        if not (path / WHOLE).exists() and not (path / INDEX).exists():
            _point_to_gguf(path)
        self.config, vocab_rows = _read_config(path)  # The long tail has no config yet.
        self.weight_files = [path / name for name in _weight_names(path)]
        for file in self.weight_files:
            if not file.exists():
                raise ModelError(
                    f"it has no {file.name}. Tartlet reads safetensors, not .bin files: "
                    "convert it with transformers' save_pretrained."
                )
        if (path / "adapter_config.json").exists() and any(path.glob("adapter_model.*")):
            raise ModelError(
                "it holds an adapter_config.json too, whose adapter transformers would add to it. "
                "Move the adapter's files to a folder of their own, for --adapter."
            )
        super().__init__(path, vocab_rows)


def open_folder(name: str) -> ModelFolder:
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFolder(path)
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError("it is not a folder or a GGUF file. Give one, or a name on the hub.")
    return _from_hub(name)


def open_tokenizer(name: str, vocab_rows: int) -> TextFolder:
    path = Path(name).expanduser()
    if path.name == "tokenizer.json" and path.is_file():
        path = path.parent
    elif not path.is_dir():
        path = hub.cached_folder(name, "tokenizer.json") or hub.fetch_small(name, SMALL_FILES)
    return TextFolder(path, vocab_rows)


def _point_to_gguf(path: Path) -> None:
    if not any(path.glob("*.safetensors")) and (file := min(path.glob("*.gguf"), default=None)):
        raise ModelError(f"it has no safetensors. Name one of its GGUF files, such as {file}.")


def _read_config(path: Path) -> tuple[ModelConfig | None, int]:
    raw = read_json(path / "config.json")
    # It imports torch, which takes seconds that a mistyped name should not wait for.
    from tartlet_backend.models.families import FAMILIES, parse_config

    config = parse_config(raw)
    quantization = read_quantization(raw)
    if config:
        return config, config.vocab_rows
    if quantization:
        raise ModelError(
            f"it is quantized, and its family, {raw['model_type']!r}, is not among Tartlet's own. "
            "Use the original checkpoint."
        )
    if not long_tail.is_installed():
        raise ModelError(
            f"its family is {raw['model_type']!r}, and Tartlet's own are {', '.join(FAMILIES)}. "
            "For others, pip install 'tartlet[transformers]'."
        )
    from tartlet_backend.long_tail.model import read_config

    return None, getattr(read_config(path, raw["model_type"]), "vocab_size", None) or sys.maxsize


def _weight_names(path: Path) -> list[str]:
    """The files that transformers would read. One whole file wins over stale shards beside it."""
    usual = INDEX if (path / INDEX).exists() and not (path / WHOLE).exists() else WHOLE
    name = read_json(path / "config.json").get("transformers_weights") or usual
    if not isinstance(name, str) or ".." in Path(name).parts or Path(name).is_absolute():
        raise ModelError(f"its transformers_weights is {name!r}, and not a file in its folder.")
    if not name.endswith(".index.json"):
        return [name]
    files = read_json(path / name).get("weight_map")
    if not isinstance(files, dict) or set(map(type, files.values())) != {str}:
        raise ModelError(f"its {name} has no weight_map that names a file for each tensor.")
    return sorted(set(files.values()))


def _from_hub(name: str) -> ModelFolder:
    if cached := hub.cached_folder(name, "config.json"):
        with contextlib.suppress(ModelError):  # Whole in the cache: no network is needed.
            return ModelFolder(cached)
    path = hub.fetch_small(name, SMALL_FILES)
    try:
        _read_config(path)  # Refuses before gigabytes are fetched.
        return ModelFolder(hub.fetch_weights(name, _weight_names(path), revision=path.name))
    except ModelError:
        if "gguf" in name.lower() and not any(path.glob("*.safetensors*")):
            raise ModelError(f"name one of its GGUF files, as in {name}:Q4_K_M.") from None
        raise
