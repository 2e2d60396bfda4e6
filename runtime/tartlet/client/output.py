"""How the commands and native runs print events, errors and tables."""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any

from tartlet.client import arrays
from tartlet.client.common import Event, as_error
from tartlet.errors import TartletError

SHOWN_NUMBERS = 100  # A person is told only the shape of a larger array.


def print_error(error: TartletError) -> None:
    sys.stderr.write(error.traceback)
    print(f"error: {error.message}", file=sys.stderr)


def print_table(header: list[str], rows: Iterable[list[Any]]) -> None:
    """Cells may hold guests' text, in which newlines and terminal escapes must stay text."""
    cells = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class EventPrinter:
    """Output and the result go to stdout; the guest's prints and its error, to stderr."""

    def __init__(self, as_json: bool, brief: bool = False) -> None:
        """On a terminal, or with `brief`, the numbers of a large array are left out."""
        self.as_json = as_json
        self._brief = brief
        self._streamed: list[str] = []
        self._mid_line = False

    def show(self, event: Event) -> None:
        type = event["type"]
        value = event["value"]
        if self.as_json:
            print(arrays.dumps(event), flush=True)
        elif type == "log":
            print(value, end="", file=sys.stderr, flush=True)
        elif type == "output" and isinstance(value, str):
            self._streamed.append(value)
            self._write(value)
        elif type == "output":
            self.end_line()
            self._write(self._text(value) + "\n")
        elif type == "result":
            self.end_line()
            # A result that has just been streamed is not printed twice.
            is_repeat = isinstance(value, str) and value == "".join(self._streamed)
            if value is not None and not is_repeat:
                self._write(self._text(value))
                self.end_line()
        elif type == "error":
            self.end_line()
            print_error(as_error(value))

    def prompt(self) -> None:
        if sys.stdin and sys.stdin.isatty() and not self.as_json:
            self.end_line()
            print("> ", end="", file=sys.stderr, flush=True)

    def end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _text(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        return json.dumps(value, ensure_ascii=False, default=self._listed)

    def _listed(self, array: Any) -> Any:
        # An empty array may have any number of empty rows.
        is_large = math.prod(filter(None, array.shape)) > SHOWN_NUMBERS
        if is_large and (self._brief or sys.stdout.isatty() or not array.size):
            return f"<{array.dtype} array of shape {array.shape}>"
        if array.dtype.kind == "f" and not is_large:
            array = array.astype(str).astype(float)  # 0.1, and not 0.10000000149011612.
        return array.tolist()

    def _write(self, text: str) -> None:
        if text:
            self._mid_line = not text.endswith("\n")
            print(text, end="", flush=True)
