"""Parsers of settings' values. Each raises a ValueError that says what it expects."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tartlet.errors import invalid


def whole(low: int, high: int = 1 << 31) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\s*[0-9]+\s*", str(value)) or not low <= int(value) <= high:
            bounds = f"{low} or more" if high == 1 << 31 else f"from {low} to {high}"
            raise ValueError(f"a whole number, {bounds}")
        return int(value)

    return parse


def seconds(value: Any) -> float:
    try:
        if 0 < (number := float(str(value))) < math.inf:
            return number
    except ValueError:
        pass
    raise ValueError("a number of seconds above 0")


def weight(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-3 <= value <= 1e3:
        raise ValueError("a number from 0.001 to 1000")
    return float(value)


def check_tenant(name: str) -> str:
    # It names a folder, also on disks that ignore case.
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise invalid(
            f"{name!r} can't name a tenant. Use up to 64 lower-case letters, digits, '_' and '-', "
            "starting with a letter or digit."
        )
    return name


def switch(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def matching(pattern: str, expected: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str | Path) or not re.fullmatch(pattern, str(value)):
            raise ValueError(expected)
        return str(value)

    return parse


def models(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(map(matching(".+", "a hub name or a folder"), names)))


def adapters(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        value = [f"{name}={folder}" for name, folder in value.items()]
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(map(matching(r"[\w.-]+=.+", "NAME=FOLDER"), entries))


def backends(value: Any) -> tuple[str, ...]:
    parse = matching(r"grpcs?://[^/]+:[0-9]+", "grpc://HOST:PORT, or grpcs://HOST:PORT for TLS")
    return tuple(map(parse, value if isinstance(value, list | tuple) else [value]))


def hosts(value: Any) -> tuple[str, ...]:
    pattern = r"((\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*|\[[0-9A-Fa-f:.]+\])(:[1-9][0-9]{0,4})?"
    parse = matching(pattern, "HOST, HOST:PORT or *.DOMAIN, with no scheme and no path")
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(parse(entry).lower() for entry in entries)


def host_names(value: Any) -> tuple[str, ...]:
    parse = matching(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*", "a name, with no scheme and no port")
    entries = value if isinstance(value, list | tuple) else [value]
    return tuple(parse(entry).lower() for entry in entries)
