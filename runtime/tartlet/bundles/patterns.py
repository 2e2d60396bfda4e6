"""Finds the files that `files` names. None is outside the folder, or hidden and not asked for."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from tartlet.errors import invalid, suggestion


def find_files(folder: Path, patterns: list[str]) -> dict[str, Path]:
    """By their paths within the folder."""
    found: dict[str, Path] = {}
    root = folder.resolve()
    for pattern in patterns:
        named = f"{pattern!r} in `files`"
        if "\\" in pattern:
            raise invalid(f"{named} has a backslash. Write / between folders.")
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        if pattern.startswith(("/", "~/")) or ".." in parts:
            raise invalid(f"{named} is outside the inferlet's folder. Copy it into {root}.")
        if not pattern or "\0" in pattern:
            raise invalid(f"{named} is not a path. Name a file, a folder or a pattern.")
        try:
            matches = list(_match(root, parts, root))
        except OSError as error:
            raise invalid(f"cannot read {error.filename}: {error.strerror}.") from None
        if not matches:
            hint = suggestion(pattern, _neighbours(root, parts))
            hint = hint or " Paths start there, and wildcards skip hidden files."
            raise invalid(f"{named} matches no file in {root}.{hint}")
        found |= {path.relative_to(root).as_posix(): path for path in matches}
    return found


def _match(path: Path, parts: list[str], root: Path) -> Iterator[Path]:
    is_folder = path.is_dir()
    if not is_folder and (parts not in ([], ["**"]) or not path.is_file()):
        return
    if path.is_symlink() and not path.resolve().is_relative_to(root):
        raise invalid(
            f"{path} is a link to {path.resolve()}, outside the inferlet's folder. "
            "Copy that in, or name less in `files`."
        )
    if not is_folder:
        yield path
        return
    part, *rest = parts or ["**"]
    names = sorted(os.listdir(path))
    if part == "**":
        if rest:
            yield from _match(path, rest, root)
        for child in (path / name for name in names):
            # A link to a folder could lead in a circle.
            if _is_ordinary(child) and not (child.is_symlink() and child.is_dir()):
                yield from _match(child, [part, *rest], root)
    elif part in names:
        yield from _match(path / part, rest, root)
    else:
        for name in names:
            if fnmatchcase(name, part) and (part.startswith(".") or _is_ordinary(path / name)):
                yield from _match(path / name, rest, root)


def _is_ordinary(path: Path) -> bool:
    is_generated = path.name == "__pycache__" or os.path.exists(path / "pyvenv.cfg")
    return not path.name.startswith(".") and not is_generated


def _neighbours(root: Path, parts: list[str]) -> list[str]:
    parent = Path(*parts[:-1])
    names = os.listdir(root / parent) if (root / parent).is_dir() else []
    return [(parent / name).as_posix() for name in names if _is_ordinary(root / parent / name)]
