"""Fetches files from the Hugging Face hub. Its client is imported only when it is needed."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.gguf.names import PART, parts_of

# What lies beside models: vision towers, draft models, and the statistics for quantizing.
_EXTRAS = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-|imatrix(\.gguf|_)", re.IGNORECASE)


def cached_folder(repository: str, file: str) -> Path | None:
    """The one that has this file. It needs no network."""
    from huggingface_hub import try_to_load_from_cache

    with explaining():
        found = try_to_load_from_cache(repository, file)
    return Path(found).parent if isinstance(found, str) else None


def fetch_small(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with explaining():
        disable_progress_bars()
        return Path(snapshot_download(repository, allow_patterns=patterns))


def fetch_weights(repository: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import enable_progress_bars

    print(f"downloading {repository} (once)", file=sys.stderr)
    with explaining():
        enable_progress_bars()
        return Path(snapshot_download(repository, revision=revision, allow_patterns=files))


def fetch_gguf(repository: str, tag: str) -> Path:
    """The file whose name ends with the tag. If it is whole in the cache, it needs no network."""
    from huggingface_hub import constants, list_repo_files

    cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    if (main := cache / "refs/main").exists():
        folder = cache / "snapshots" / main.read_text().strip()
        cached = _tagged((file.relative_to(folder).as_posix() for file in folder.rglob("*")), tag)
        if len(cached) == 1 and all((folder / part).exists() for part in parts_of(cached[0])):
            return folder / cached[0]
    with explaining():
        files = list_repo_files(repository)
    if len(found := _tagged(files, tag)) != 1:
        offered = ", ".join(map(_stem, found or _models(files))) or "none"
        raise ModelError(
            f"{len(found) or 'none'} of the GGUF files in {repository} end with {tag}. After the "
            f"colon, give the end of just one name. There are: {offered}."
        )
    return fetch_weights(repository, parts_of(found[0])) / found[0]


def _models(files: Iterable[str], tag: str = "") -> list[str]:
    """The first part of each. Of a model that is there both whole and in parts, just one."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    models = (file for file in ggufs if _stem(file) == _stem(tag) or not _EXTRAS.search(file))
    return list({_stem(file): parts_of(file)[0] for file in sorted(models)}.values())


def _tagged(files: Iterable[str], tag: str) -> list[str]:
    """A whole name wins over longer ones that end with it."""
    ending = re.compile(rf"(^|[-_./]){re.escape(_stem(tag))}$", re.IGNORECASE)
    found = [file for file in _models(files, tag) if ending.search(_stem(file))]
    return [file for file in found if _stem(file).lower() == _stem(tag).lower()] or found


def _stem(file: str) -> str:
    return PART.sub("", file).removesuffix(".gguf")


@contextmanager
def explaining() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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
