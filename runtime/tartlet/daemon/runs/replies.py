"""Replies on their way to one run, and how much of them it has not read."""

from collections.abc import Callable
from typing import Any

from tartlet.config import Settings
from tartlet.errors import Overloaded, TartletError
from tartlet.files import json_size

MESSAGE_OVERHEAD = 128  # What a worker spends on keeping a message, besides its text.


class ReplyQueue:
    """Messages wait in the run's worker, which releases the cost of each when it is read."""

    def __init__(self, settings: Settings, send: Callable[[list[Any]], None]) -> None:
        self._limit = settings.unread_space
        self._send = send
        self.unread = 0

    def charge(self, text: str, reader: str) -> int:
        """Returns the cost. `reader` names the run in the error."""
        if self.unread + (cost := json_size(text) + MESSAGE_OVERHEAD) > self._limit << 20:
            passes = cost <= self._limit << 20  # Once the run has read what it has.
            raise (Overloaded if passes else TartletError)(
                "limit-exceeded",
                f"{reader} would have over {self._limit:,} MiB of unread messages and answers "
                "(--unread-space).",
            )
        self.unread += cost
        return cost

    def release(self, cost: int) -> None:
        self.unread -= cost

    def post(self, number: int, type: str, value: Any = None, cost: int = 0) -> None:
        self._send([number, type, value, cost])

    def answer(self, number: int, text: str | None) -> None:
        # Short answers always pass, so a write that has happened is never reported as refused.
        cost = self.charge(text, "this run") if text and len(text) > MESSAGE_OVERHEAD else 0
        self.post(number, "result", text, cost)
