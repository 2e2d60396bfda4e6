"""Finds a model's files: in a folder, in the hub's cache, or on the hub."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from tartlet_backend import long_tail
from tartlet_backend.checkpoint.config import ModelConfig, ModelError, read_json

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


class ModelFolder:
    """A folder that has all that a supported model needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_json(path / "config.json")
        self.config, self.vocab_rows = _read_config(path)  # The long tail has no config yet.
        self.weight_files = [path / name for name in _weight_names(path)]
        for file in self.weight_files:
            if not file.exists():
                raise ModelError(
                    f"it has no {file.name}. Tartlet reads safetensors, not .bin or .gguf files: "
                    "convert it with transformers' save_pretrained."
                )
        if (path / "adapter_config.json").exists() and any(path.glob("adapter_model.*")):
            raise ModelError(
                "it holds an adapter_config.json too, whose adapter transformers would add to it. "
                "Move the adapter's files to a folder of their own, for --adapter."
            )
        if not (path / "tokenizer.json").exists():
            raise ModelError(
                "it has no tokenizer.json. Write one with "
                "transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)."
            )

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}


def open_folder(name: str) -> ModelFolder:
    path = Path(name).expanduser()
    if path.is_dir():
        return ModelFolder(path)
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError("it is not a folder. Give a model's folder, or its name on the hub.")
    return _from_hub(name)


def _read_config(path: Path) -> tuple[ModelConfig | None, int]:
    raw = read_json(path / "config.json")
    # It imports torch, which takes seconds that a mistyped name should not wait for.
    from tartlet_backend.models.families import FAMILIES, parse_config

    if config := parse_config(raw):
        return config, config.vocab_rows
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
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    try:
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            with contextlib.suppress(ModelError):  # Whole in the cache: no network is needed.
                return ModelFolder(Path(cached).parent)
        disable_progress_bars()
        path = Path(snapshot_download(name, allow_patterns=SMALL_FILES))
        _read_config(path)  # Refuses before gigabytes are fetched.
        print(f"downloading {name} (once)", file=sys.stderr)
        enable_progress_bars()
        weights = _weight_names(path)
        snapshot_download(name, revision=path.name, allow_patterns=weights)
        return ModelFolder(path)
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            "it is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            "there is no such folder, and no such model on the hub. "
            "Check the name (OWNER/MODEL); a private model needs HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"it is not in the cache, and the download failed ({cause}). "
            "Check the name and the network, or give a folder."
        ) from None
