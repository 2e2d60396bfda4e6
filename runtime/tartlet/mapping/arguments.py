"""Turns a row's fields into an inferlet's arguments."""

import re
import reprlib
from pathlib import Path
from typing import Any

from tartlet.config import flag
from tartlet.errors import TartletError, invalid, suggestion
from tartlet.mapping.array_files import ArrayFiles
from tartlet.mapping.sweep import Point
from tartlet.mapping.tables import Row, Table
from tartlet.schema import Reader, Schema, alternatives, loosely, required, takes_any

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Arguments:
    """Refuses at once a table in which no row could run. `fixed` are for what a row leaves out."""

    def __init__(
        self, table: Table, parameters: Schema, fixed: dict[str, Any], points: list[Point]
    ) -> None:
        self.table = table
        self.fixed = fixed
        self.points = points
        self._schemas: dict[str, Schema] = parameters.get("properties", {})
        self._readers = {name: Reader(schema) for name, schema in self._schemas.items()}
        self._required = required(parameters)
        is_open = takes_any(parameters)
        loose = {loosely(name): name for name in self._schemas}
        self._names: dict[str, str] = {}  # By column.
        for column in table.columns:
            name = column if column in self._schemas else loose.get(loosely(column))
            if name or is_open:
                self._names[column] = name or column
        self._check_sweep()
        self._check_columns()
        if unknown := [name for name in fixed if name not in self._schemas and not is_open]:
            hint = suggestion(unknown[0], self._schemas)
            raise invalid(f"--args has {unknown[0]!r}, which the inferlet doesn't take.{hint}")
        self._row_files = ArrayFiles(self._schemas, Path(table.name).parent, keep=False)
        self._flag_files = ArrayFiles(self._schemas, Path(), keep=True)
        for point in points:  # A bad file here would fail every row.
            self._flag_files.load(fixed | point)

    def notes(self) -> list[str]:
        """What a user might not expect."""
        taken = self._names.values()
        free = [name for name in self._schemas if name not in taken]
        return [
            f"{column!r} is not an argument, and is only copied to the results."
            + suggestion(column.lower(), free)
            for column in self.table.columns
            if column not in self._names
        ] + [
            f"{flag(name)} applies only to the rows that have no {name} of their own."
            for name in self.fixed
            if name in taken
        ]

    def of(self, row: Row, point: Point) -> dict[str, Any]:
        own = self._own(row)
        try:
            args = self._flag_files.load(self.fixed | point) | self._row_files.load(own)
        except TartletError as error:
            raise _bad(error.message) from None
        if missing := [name for name in self._required if name not in args]:
            raise _bad(f"this row has no {missing[0]}.")
        return args

    def files_of(self, row: Row, point: Point) -> dict[str, list[str | None]]:
        """The digests of the .npy files that each argument names."""
        if not self._row_files.are_possible:
            return {}
        try:
            own = self._own(row)
        except TartletError:
            return {}
        shared = {name: value for name, value in (self.fixed | point).items() if name not in own}
        return self._flag_files.digests(shared) | self._row_files.digests(own)

    def _own(self, row: Row) -> dict[str, Any]:
        if row.problem:
            raise _bad(row.problem)
        own: dict[str, Any] = {}
        for column, value in row.fields.items():
            if (name := self._names.get(column)) is None or self._is_blank(name, value):
                continue
            if name in own:
                raise _bad(f"two fields stand for {name}. Rename one.")
            reader = self._readers.get(name)
            delimiter = self.table.delimiter
            # In JSON too, a number may have been saved as text.
            if reader and isinstance(value, str) and (delimiter or "string" not in reader.types):
                try:
                    value = _read_cell(value, reader, delimiter)
                except ValueError as expected:
                    raise _bad(f"{column} is {reprlib.repr(value)}, not {expected}.") from None
            own[name] = value
        return own

    def _is_blank(self, name: str, value: Any) -> bool:
        """Tables have an empty cell, and their exports a null, where a row has no value."""
        options = alternatives(self._schemas.get(name, {}))
        if self.table.delimiter:
            return not (value if any(o.get("type") == "string" for o in options) else value.strip())
        return value is None and not any(o.get("type", "null") == "null" for o in options)

    def _check_sweep(self) -> None:
        for name in self.points[0]:
            if name in self.fixed:
                raise invalid(f"{name} is swept, and also given for all rows. Leave one out.")
            if name in self._names.values():
                raise invalid(
                    f"{name} is swept, and also a field of {self.table.name}. Rename that field."
                )

    def _check_columns(self) -> None:
        table = self.table
        taken = list(self._names.values())
        found = f"It has: {', '.join(map(reprlib.repr, table.columns[:20])) or 'none'}."
        if table.delimiter:
            found = f"Its first line must name the columns. {found}"
        for name in self._required:
            if name not in taken and name not in self.fixed | self.points[0]:
                raise invalid(
                    f"{table.name} has no field {name!r}, which the inferlet needs. {found} "
                    f"Rename one, or give {flag(name)} for all rows."
                )
        if self._schemas and not taken:
            raise invalid(
                f"no field of {table.name} is an argument of the inferlet. {found} "
                f"The inferlet takes: {', '.join(self._schemas)}."
            )
        if table.delimiter and (twice := [name for name in taken if taken.count(name) > 1]):
            raise invalid(f"two columns of {table.name} stand for {twice[0]}. Rename one.")


def _read_cell(text: str, reader: Reader, delimiter: str | None) -> Any:
    if "string" in reader.types:
        return reader(text)
    word = text.strip()
    if reader.items and not word.startswith("["):
        return [_read_cell(text, reader.items, delimiter)]
    if reader.types == ["boolean"] and word.lower() in _TRUTHS:
        return _TRUTHS[word.lower()]
    # Where semicolons part the cells, a comma is the decimal mark. But 1,000 could be either.
    if delimiter == ";" and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", word):
        word = word.replace(",", ".")
    if reader.types == ["integer"]:  # A column with gaps is often saved as floats.
        word = re.sub(r"(?<=\d)\.00?$", "", word)
    return reader(word)


def _bad(message: str) -> TartletError:
    return TartletError("bad-arguments", message)
