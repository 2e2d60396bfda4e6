"""An inferlet as bytes: Python source, a zip of Python files, a bundle, or a component."""

import hashlib
import io
import os
import re
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tartlet import files
from tartlet.bundles import archive as bundles
from tartlet.bundles.declaration import Declaration, read_declaration
from tartlet.bundles.patterns import find_files
from tartlet.errors import TartletError, invalid

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
LANGUAGES = {".py": "python", ".js": "js", ".mjs": "js", ".ts": "js", ".c": "c"}  # By suffix.
_NEED_A_BUILD = tuple(suffix for suffix in LANGUAGES if suffix != ".py")


@dataclass(frozen=True)
class Program:
    filename: str  # Of Python source, for tracebacks.
    body: bytes

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.body).hexdigest()[:32]

    @property
    def is_component(self) -> bool:
        return self.body.startswith(b"\0asm")

    @property
    def is_bundle(self) -> bool:
        return bundles.is_bundle(self.body)

    def sources(self, limit: int) -> dict[str, str]:
        """The Python files by path, the entry first. `limit` is on their bytes, unpacked."""
        if self.is_bundle:
            return own_sources(bundles.Archive(self.body, limit))
        if not self.body.startswith(b"PK\3\4"):
            if self.filename.endswith(".wasm"):
                raise invalid(f"{self.filename} is not a WebAssembly component.")
            return {self.filename: decode_source(self.body, self.filename)}
        try:
            with zipfile.ZipFile(io.BytesIO(self.body)) as archive:
                members = {m.filename: m for m in archive.infolist() if m.filename.endswith(".py")}
                if sum(member.file_size for member in members.values()) > limit:
                    message = f"its files hold more than {limit >> 20} MiB (--upload-size)."
                    raise TartletError("limit-exceeded", message)
                bodies = {name: bundles.read_member(archive, m) for name, m in members.items()}
        except TartletError:
            raise
        except Exception as error:  # Each compression method has errors of its own.
            raise invalid(f"the zip file can't be read: {error}.") from None
        if "main.py" not in bodies:
            raise invalid("the zip file has no main.py at its top level.")
        return {path: decode_source(bodies[path], path) for path in ["main.py", *bodies]}


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name) or name.endswith((".py", ".wasm")):
        raise invalid(
            f"{name!r} can't name an inferlet. Use up to 64 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit, and not ending in .py or .wasm."
        )
    return name


def default_name(path: Path) -> str:
    name = path.resolve().name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-")[:64] or "inferlet"


def is_path(inferlet: str | os.PathLike[str]) -> bool:
    """Whether this means a file or a folder, rather than an upload or a library inferlet."""
    if not isinstance(inferlet, str) or inferlet.endswith((".py", ".wasm")) or "/" in inferlet:
        return True
    if inferlet.endswith(_NEED_A_BUILD) and os.path.isfile(inferlet):
        return True
    return any(os.path.isfile(f"{inferlet}/main{suffix}") for suffix in (*LANGUAGES, ".wasm"))


def read_program(path: Path) -> Program:
    path = path.expanduser()
    if not path.is_dir():
        if path.suffix in _NEED_A_BUILD:
            raise invalid(
                f"{path} is source. Run the .wasm file that `tartlet build {path}` makes."
            )
        body = files.read_bytes(path)
        if declaration := declaration_of(body, path.name):
            return _bundle(path, declaration, {path.name: path})
        return Program(path.name, body)
    if not (entry := path / "main.py").is_file():
        return read_program(_built(path))
    sources = {file.relative_to(path).as_posix(): file for file in _python_files(path)}
    if declaration := declaration_of(files.read_bytes(entry), entry.name):
        return _bundle(entry, declaration, sources)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, file in sources.items():
            # With no time stamp, the same files always have the same digest.
            archive.writestr(zipfile.ZipInfo(name), files.read_bytes(file))
    return Program("main.py", packed.getvalue())


def would_bundle(path: Path, file: Path) -> bool:
    """Whether the inferlet's `files` name this one, which must exist."""
    entry = path / "main.py" if path.is_dir() else path
    if not (entry.is_file() and (declared := declaration_of(files.read_bytes(entry), entry.name))):
        return False
    return any(map(file.samefile, find_files(entry.parent, declared.files).values()))


def declaration_of(entry: bytes, name: str) -> Declaration | None:
    if entry.startswith((b"\0asm", b"PK\3\4")):
        return None
    try:
        source = decode_source(entry, name)
    except TartletError:  # Whoever loads it will say so.
        return None
    return read_declaration(source, name)


def _bundle(entry: Path, declaration: Declaration, sources: dict[str, Path]) -> Program:
    own = sources | find_files(entry.parent, declaration.files)
    members = {bundles.OWN + name: path for name, path in own.items()}
    native: list[str] = []
    if declaration.dependencies:
        from tartlet.bundles.installer import install  # Slow to import, and no daemon needs it.

        folder, names, native = install(declaration.dependencies)
        members |= {bundles.PACKAGES + name: folder / name for name in names}
    return Program(entry.name, bundles.pack(entry.name, members, native))


def own_sources(archive: bundles.Archive) -> dict[str, str]:
    """As `Program.sources`, for a bundle that is open already."""
    entry = archive.entry
    sources = {entry: decode_source(archive.read(bundles.OWN + entry), entry)}
    for name in archive.names:
        if name.startswith(bundles.OWN) and name.endswith(".py"):
            with suppress(TartletError):  # It may be there as data.
                sources[name.removeprefix(bundles.OWN)] = decode_source(archive.read(name), name)
    return sources


def _python_files(path: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(path):
        children[:] = sorted(c for c in children if _holds_sources(Path(folder, c)))
        for file in (Path(folder, name) for name in sorted(names)):
            if file.suffix == ".py" and not file.name.startswith("."):
                yield file


def _built(folder: Path) -> Path:
    """The folder's component, unless it is older than the sources beside it."""
    component = folder / "main.wasm"
    if not any((folder / f"main{suffix}").is_file() for suffix in (*_NEED_A_BUILD, ".wasm")):
        raise invalid(f"the folder {folder} has no main.py, and no main.wasm.")
    if not component.is_file():
        raise invalid(f"the folder {folder} is not built yet. Run `tartlet build {folder}`.")
    for source in sorted(folder.glob("[!.]*")):
        watched = source.suffix in (*_NEED_A_BUILD, ".h") and source.is_file()
        if watched and source.stat().st_mtime > component.stat().st_mtime:
            raise invalid(f"{source} has changed since the build. Run `tartlet build {folder}`.")
    return component


def _holds_sources(folder: Path) -> bool:
    return folder.name.isidentifier() and not (folder / "pyvenv.cfg").exists()


def decode_source(data: bytes, name: str) -> str:
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return files.decode(data, name, encoding)
    except (SyntaxError, LookupError):
        return files.decode(data, name)
