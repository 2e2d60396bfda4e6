"""A bundle's files, behind `open` and the functions of `os`. This file runs inside the sandbox.

WASI's own file system would bring bytes in as a list, which costs the host 32 bytes for each.
Nothing here is a wall: the host gives a guest its own bundle alone, and has no call that writes.
"""

import errno
import io
import os
import stat
import sys
from binascii import a2b_base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, Self

HOME = "/inferlet"
Folder = dict[str, Any]  # A file is its size.
_MODIFIED = 315_532_800  # 1980, the earliest that a zip can hold.
_WRITERS = "chmod link mkdir remove rename replace rmdir symlink truncate unlink utime"
_READERS = "access chdir getcwd listdir lstat open readlink scandir stat"
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_wasi_open = io.open
_aliases: list[tuple[dict[str, Any], str, str]] = []  # A module's names, one of them, a method.


def find_aliases() -> None:
    """Modules keep these functions under names of their own. A launch has no time to search."""
    methods = {getattr(os, name): f"os_{name}" for name in _READERS.split()}
    methods |= {getattr(os, name): "refuse" for name in _WRITERS.split() if hasattr(os, name)}
    methods |= {io.open: "open", io.open_code: "open_code"}
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if type(value) is type(len) and value in methods and name != "_wasi_open":
                _aliases.append((vars(module), name, methods[value]))


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


class FileSystem:
    def __init__(self, tree: Folder, read: Callable[[str, int, int], str]) -> None:
        self._tree = tree
        self._read = read
        self._current = HOME

    def mount(self) -> None:
        for names, name, method in _aliases:
            names[name] = getattr(self, method)

    def find(self, path: Any) -> tuple[str, Folder | int]:
        """Its plain absolute path, and what is there."""
        text = os.fsdecode(path)
        if not text:
            raise _error(errno.ENOENT, path)
        names: list[str] = []
        nodes: list[Any] = [self._tree]
        for name in (text if text[0] == "/" else f"{self._current}/{text}").split("/"):
            if type(nodes[-1]) is int:
                raise _error(errno.ENOTDIR, path)
            if name == "..":
                del names[-1:], nodes[max(1, len(nodes) - 1) :]
            elif name and name != ".":
                if name not in nodes[-1]:
                    raise _error(errno.ENOENT, path)
                names.append(name)
                nodes.append(nodes[-1][name])
        return "/" + "/".join(names), nodes[-1]

    def folder(self, path: Any) -> Folder:
        if isinstance(node := self.find(path)[1], int):
            raise _error(errno.ENOTDIR, path)
        return node

    def open(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        if isinstance(file, int):
            return _wasi_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if set(mode) & set("wax+"):
            self.refuse(file)
        if sorted(mode) not in (["r"], ["r", "t"], ["b", "r"]):
            raise ValueError(f"invalid mode: {mode!r}")
        path, size = self.find(file)
        if not isinstance(size, int):
            raise _error(errno.EISDIR, file)
        raw = _File(os.fspath(file), size, partial(self._read, path))
        if "b" in mode:
            return io.BufferedReader(raw, 1 << 16) if buffering else raw
        encoding = "utf-8" if encoding in (None, "locale") else encoding
        text = io.TextIOWrapper(io.BufferedReader(raw, 1 << 16), encoding, errors, newline)
        text.mode = mode  # type: ignore[misc]
        return text

    def open_code(self, path: str) -> Any:
        return self.open(path, "rb")

    def refuse(self, path: Any, *_: Any, **__: Any) -> NoReturn:
        raise _error(errno.EROFS, path)

    def os_open(self, path: Any, flags: int, *_: Any, **__: Any) -> NoReturn:
        if flags & _WRITE_FLAGS:
            self.refuse(path)
        self.find(path)
        raise OSError(errno.ENOTSUP, "A file here has no descriptor; use open()", os.fspath(path))

    def os_stat(self, path: Any, **_: Any) -> os.stat_result:
        if isinstance(path, int):
            return os.fstat(path)
        plain, node = self.find(path)
        mode, size = (
            (stat.S_IFREG | 0o444, node) if type(node) is int else (stat.S_IFDIR | 0o555, 0)
        )
        exact = {f"st_{kind}time_ns": _MODIFIED * 10**9 for kind in "amc"}
        number = int.from_bytes(plain.encode())  # Each file's differs, for `samefile`.
        return os.stat_result((mode, number, 1, 1, 0, 0, size, *[_MODIFIED] * 3), exact)

    os_lstat = os_stat

    def os_access(self, path: Any, mode: int, **_: Any) -> bool:
        try:
            is_file = isinstance(self.find(path)[1], int)
        except OSError:
            return False
        return not (mode & os.W_OK or (is_file and mode & os.X_OK))

    def os_listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else os.fspath(path)
        names = list(self.folder(path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def os_scandir(self, path: Any = None) -> "_Entries":
        path = "." if path is None else os.fspath(path)
        return _Entries(iter([_Entry(path, name) for name in self.os_listdir(path)]))

    def os_readlink(self, path: Any, **_: Any) -> NoReturn:
        self.find(path)
        raise _error(errno.EINVAL, path)

    def os_getcwd(self) -> str:
        return self._current

    def os_chdir(self, path: Any) -> None:
        self.folder(path)
        self._current = self.find(path)[0]


class _File(io.RawIOBase):
    mode = "rb"

    def __init__(self, name: Any, size: int, read: Callable[[int, int], str]) -> None:
        self.name = name
        self._size = size
        self._read = read
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := (0, self._position, self._size)[whence] + offset) < 0:
            raise _error(errno.EINVAL, self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(partial(self._next, self._size), b""))

    def _next(self, count: int) -> bytes:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self._position >= self._size:
            return b""
        data = a2b_base64(self._read(self._position, count))
        self._position += len(data)
        return data


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, **_: Any) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino

    def is_dir(self, **_: Any) -> bool:
        return os.path.isdir(self.path)

    def is_file(self, **_: Any) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
