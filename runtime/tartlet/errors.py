"""The one exception that reaches users: guests, clients and the command line."""

from collections.abc import Iterable
from difflib import get_close_matches


class TartletError(Exception):
    """`kind` is for programs and `message` for people. `traceback` is a failed guest's."""

    def __init__(self, kind: str, message: str, traceback: str = "") -> None:
        super().__init__(kind, message, traceback)
        self.kind, self.message, self.traceback = kind, message, traceback

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}" if self.traceback else self.message

    def to_json(self) -> dict[str, str]:
        fields = {"kind": self.kind, "message": self.message}
        return fields | {"traceback": self.traceback} if self.traceback else fields


def invalid(message: str) -> TartletError:
    return TartletError("invalid-argument", message)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, or nothing."""
    close = get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
