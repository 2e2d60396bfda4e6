"""Reads `[tool.tartlet]` from a script's inline metadata (PEP 723)."""

import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from tartlet.errors import invalid, suggestion

_OPENING = "# /// script"
_CLOSING = "# ///"
_OUR_TABLE = re.compile(r"^#\s*\[*\s*tool\s*\.\s*tartlet\b", re.M)


class Declaration(NamedTuple):
    files: list[str]
    dependencies: list[str]


class _Block(NamedTuple):
    line: int  # Of its opening.
    comments: list[str]
    is_closed: bool

    def toml(self) -> str:
        """With each line at its number in the script, for the parser's errors."""
        return "\n" * self.line + "\n".join(comment[1:] for comment in self.comments)


def read_declaration(source: str, filename: str) -> Declaration | None:
    """None without the table. A block that is only other tools' may be as wrong as it likes."""
    blocks = list(_blocks(source))
    for block in blocks:
        if (table := _table(block, filename)) is None:
            continue
        where = f"{filename}, line {block.line}"
        if len(blocks) > 1:
            raise invalid(f"{where}: the file has {len(blocks)} `{_OPENING}` blocks. Join them.")
        return _check(table, where)
    return None


def _blocks(source: str) -> Iterator[_Block]:
    lines = [line.rstrip() for line in source.split("\n")] if _OPENING in source else []
    end = 0
    for number, line in enumerate(lines, 1):
        if line == _OPENING and number > end:
            comments = list(takewhile(lambda each: each.startswith("#"), lines[number:]))
            closings = [at for at, comment in enumerate(comments) if comment == _CLOSING]
            block = _Block(number, comments[: max(closings, default=None)], bool(closings))
            end = number + len(block.comments)
            yield block


def _table(block: _Block, filename: str) -> Any:
    is_ours = _OUR_TABLE.search("\n".join(block.comments))
    if not block.is_closed:
        if is_ours:
            raise invalid(
                f"{filename}, line {block.line}: this block has no end. Start each of its lines "
                f"with `#`, and close it with a line `{_CLOSING}`."
            )
        return None
    try:
        tools = tomllib.loads(block.toml()).get("tool")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if is_ours:
            raise invalid(f"{filename}: the `{_OPENING}` block is not TOML: {error}.") from None
        return None
    return tools.get("tartlet") if isinstance(tools, dict) else None


def _check(table: Any, where: str) -> Declaration:
    keys = Declaration._fields
    if not isinstance(table, dict):
        raise invalid(f"{where}: tool.tartlet must be a table, written as [tool.tartlet].")
    for key, value in table.items():
        if key not in keys:
            hint = suggestion(key, keys) or f" It takes {' and '.join(keys)}."
            raise invalid(f"{where}: [tool.tartlet] has no key {key!r}.{hint}")
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise invalid(f'{where}: {key} must be a list of strings, as in {key} = ["NAME"].')
    return Declaration(*(table.get(key, []) for key in keys))
