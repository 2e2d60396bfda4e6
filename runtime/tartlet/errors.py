"""The one exception that reaches users: guests, clients and the command line."""

from collections.abc import Iterable
from difflib import get_close_matches

from tartlet_backend.protocol import TRY_AGAIN
from tartlet_backend.protocol import TartletError as TartletError  # A backend raises it too.

TartletError.__module__ = "tartlet"  # As users know it.


class Overloaded(TartletError):
    """A limit that passes by itself, so that a client may try again."""


def overloaded(message: str) -> Overloaded:
    return Overloaded("limit-exceeded", message)


def passes_by_itself(error: TartletError) -> bool:
    """A backend's refusal comes through a guest, which keeps only its kind and its message."""
    is_of_kv = error.kind in ("out-of-memory", "limit-exceeded")
    return isinstance(error, Overloaded) or (is_of_kv and error.message.endswith(TRY_AGAIN))


def invalid(message: str) -> TartletError:
    return TartletError("invalid-argument", message)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, or nothing."""
    close = get_close_matches(wrong[:200], list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
