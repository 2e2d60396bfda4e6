"""Where Tartlet's own files are, and how users' text is read."""

import codecs
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from tartlet.errors import invalid

_PACKAGE = Path(__file__).parent
_INSTALLED = (_PACKAGE / "_data").is_dir()  # Otherwise this is a checkout.
WIT = _PACKAGE / "_data/wit" if _INSTALLED else _PACKAGE.parents[1] / "wit"
WIT_VERSIONS = ("1.0.0", "1.1.0")  # All that are served. The files are of the last.
LIBRARY = _PACKAGE / "_data/library" if _INSTALLED else _PACKAGE.parents[1] / "inferlets/library"
_LONG_JSON = 16 << 10


def cache_dir() -> Path:
    """Compiled code. It can be deleted whenever no daemon runs."""
    path = Path(os.environ.get("TARTLET_CACHE_DIR") or platformdirs.user_cache_dir("tartlet"))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.absolute()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise invalid(f"cannot read {str(path)!r}: no file can have that name.") from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path.expanduser()), str(path))


def decode(data: bytes, name: str, encoding: str = "utf-8-sig") -> str:
    """Text as editors and shells save it: with any byte-order mark, and any line ending."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise invalid(f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None


def _finite(number: str) -> float:
    if (value := float(number)) - value != 0:
        raise ValueError(f"{number} is not a finite number")
    return value


_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def parse_json(text: str | bytes, name: str) -> Any:
    """Strict JSON: what is accepted here, any client can read."""
    try:
        return _DECODER.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except ValueError as error:
        raise invalid(f"{name} is not valid JSON: {error}.") from None
    except RecursionError:
        raise invalid(f"{name} is nested too deeply.") from None


def ascii_line(text: str, name: str) -> str:
    """Checks a guest's JSON, and gives it as one line of ASCII, which an event stream needs."""
    value = parse_json(text, name)
    # Writing it anew costs more than reading it, and a short text is worth having in one spelling.
    if len(text) > _LONG_JSON and text.isascii() and "\n" not in text and "\r" not in text:
        return text
    return json.dumps(value)


def json_size(text: str) -> int:
    """Its bytes in UTF-8, where an escape such as \\u0416 counts as what it stands for."""
    if "\\" in text:
        with suppress(ValueError):  # As one long string, with a slash for each quote.
            text = json.loads('"' + text.replace('"', "/") + '"', strict=False)
    return len(text if text.isascii() else text.encode("utf-8", "surrogatepass"))
