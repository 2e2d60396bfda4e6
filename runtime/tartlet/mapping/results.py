"""The output file: one line for each finished run, appended whole. It is all the state there is."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from tartlet.client import arrays
from tartlet.errors import TartletError, invalid
from tartlet.mapping.arguments import Arguments
from tartlet.mapping.sweep import Point, identity, in_words
from tartlet.mapping.tables import Row
from tartlet_backend.process import atomic

FORMAT = 2  # A line of format 1 reads as one without `sweep` and `files`.
Key = tuple[int, str]  # A row's number, and the identity of a point of the sweep.
_ELSEWHERE = "Give another --output, or delete this one to start again."


class Results:
    """`setup` is what all lines share: the inferlet's `digest`, the `model`, the fixed `args`."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.path = path
        self._setup = setup
        self.failed: dict[Key, bool] = {}  # For each of this command's runs that has a line.
        self._file = _open_locked(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def resume(self, arguments: Arguments, retry: bool) -> None:
        """Takes out the lines of rows that are to run again. A refusal changes nothing.

        Lines for other values of the swept arguments stay, so that a sweep can be done in parts.
        """
        rows = arguments.table.rows
        points = set(map(identity, arguments.points))
        dropped = set[int]()
        seen = set[Key]()
        line = b"\n"
        for place, line in self._lines():
            if not line.strip():
                continue
            if (result := self._parse(place, line, first=not seen)) is None:
                dropped.add(place)
                continue
            number = result["row"]
            failed = "error" in result
            point = result.get("sweep", {})
            if (key := (number, identity(point))) in seen:
                twice = f"row {number}{in_words(point)} has a second result."
                raise self._refusal(place, f"{twice} Delete one.")
            seen.add(key)
            is_wanted = key[1] in points
            change = self._change(result, arguments, is_wanted)
            if change and not failed:
                raise self._refusal(place, f"{change}. {_ELSEWHERE}")
            if failed and (change or (is_wanted and (retry or rows[number - 1].problem))):
                dropped.add(place)
            elif is_wanted:
                self.failed[key] = failed
        if dropped or not line.endswith(b"\n"):
            self._rewrite(dropped)

    def add(
        self, number: int, row: Row, point: Point, files: dict[str, Any], outcome: dict[str, Any]
    ) -> None:
        result = {"row": number, "sweep": point, **outcome, "input": row.fields, "files": files}
        result |= {**self._setup, "format": FORMAT}
        for optional in ("sweep", "files"):
            if not result[optional]:
                del result[optional]
        # Half a surrogate pair has no UTF-8, and comes out as the escape that JSON has for it.
        text = arrays.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS)
        data = (text + "\n").encode(errors="backslashreplace")
        fd = self._file.fileno()
        size = os.fstat(fd).st_size
        try:
            while data:
                data = data[os.write(fd, data) :]
        except OSError as error:
            os.ftruncate(fd, size)  # Or a shorter line might still follow the torn one.
            raise _unwritable(self.path, error) from None
        self.failed[number, identity(point)] = "error" in outcome

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(self._file, 1)

    def _parse(self, place: int, line: bytes, first: bool) -> dict[str, Any] | None:
        """None for a last line that a kill has torn."""
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            if not line.endswith(b"\n") and (not first or b'{"row": '.startswith(line[:8])):
                return None
            result = None
        if isinstance(result, dict) and isinstance(found := result.get("format"), int):
            if found > FORMAT:
                raise self._refusal(place, f"a newer Tartlet wrote this, in format {found}.")
            is_whole = isinstance(result.get("row"), int) and {"input", *self._setup} <= set(result)
            if is_whole and all(isinstance(result.get(k, {}), dict) for k in ("sweep", "files")):
                return result
        advice = "Give another --output." if first else "Delete that line, and its row runs again."
        raise self._refusal(place, f"this is not a result of `tartlet map`. {advice}")

    def _change(self, result: dict[str, Any], arguments: Arguments, is_wanted: bool) -> str | None:
        """Why the present command would not have written this result."""
        number = result["row"]
        point = result.get("sweep", {})
        rows = arguments.table.rows
        setup = self._setup
        if result["digest"] != setup["digest"]:
            return (
                f"this came from the inferlet {result['digest']}, and it is now {setup['digest']}"
            )
        if not _same_model(str(result["model"]), setup["model"]):
            return f"this came from the model {result['model']}, and it is now {setup['model']}"
        if point.keys() != arguments.points[0].keys():
            old, new = (", ".join(names) or "nothing" for names in (point, arguments.points[0]))
            return f"this came from a sweep over {old}, and it is now over {new}"
        if result["args"] != setup["args"]:
            old, new = (json.dumps(each["args"])[:200] for each in (result, setup))
            return f"this came from the flags {old}, and they are now {new}"
        if not 1 <= number <= len(rows):
            return f"this is for row {number}, and the input now has only {len(rows)}"
        if result["input"] != rows[number - 1].fields:
            return f"row {number} has changed since (line {rows[number - 1].line} of the input)"
        before = result.get("files", {})
        now = arguments.files_of(rows[number - 1], point if is_wanted else {})
        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name) and (is_wanted or name not in point):
                return f"the .npy file that gave row {number} its {name} has changed or is gone"
        return None

    def _rewrite(self, dropped: set[int]) -> None:
        """The new file is locked before it takes the place of the old one."""
        target = self.path.resolve()
        try:
            with atomic.replacing(target, 0o600) as copy:
                file = _open_locked(copy)
                kept = (line for place, line in self._lines() if place not in dropped)
                file.writelines(line.removesuffix(b"\n") + b"\n" for line in kept)
                file.flush()
                os.fsync(file.fileno())
                shutil.copymode(target, copy)
        except OSError as error:
            raise _unwritable(self.path, error) from None
        self._file.close()
        self._file = file

    def _refusal(self, place: int, message: str) -> TartletError:
        return invalid(f"{self.path}, line {place}: {message}")


# Some readers end a line at these too.
_LINE_BREAKS = {ord(c): f"\\u{ord(c):04x}" for c in "\x85\u2028\u2029"}


def _open_locked(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise invalid(f"{path} is not a plain file, which --output must be, so as to resume.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Not since rewritten.
                return file
        except BlockingIOError:
            pass
    except OSError as error:
        raise invalid(f"cannot write {path}: {error.strerror}.") from None
    file.close()
    message = f"another `tartlet map` is writing {path}. Wait for it, or give another --output."
    raise TartletError("busy", message)


def _same_model(one: str, other: str) -> bool:
    return one == other or (os.path.isdir(one) and os.path.realpath(one) == os.path.realpath(other))


def _unwritable(path: Path, error: OSError) -> TartletError:
    return TartletError("internal", f"cannot write {path}: {error.strerror}.")
