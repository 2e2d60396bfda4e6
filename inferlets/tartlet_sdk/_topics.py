"""Messages to whichever runs are listening."""

import asyncio
from collections.abc import Generator
from typing import Any, Self

from tartlet_sdk import _check, _json, _requests, _wit


class Subscription(_requests.Messages):
    """A topic's messages, from `subscribe`, for `async for`. Awaiting it gives itself.

    Where messages were missed because too many were unread, one `receive` raises `LimitExceeded`.
    """

    def __init__(self, handle: Any, topic: str = "") -> None:
        super().__init__(handle)
        self._topic = topic

    def __repr__(self) -> str:
        return f"<Subscription to {self._topic!r}{', closed' if self._handle is None else ''}>"

    def close(self) -> None:
        """Discards what is unread. Closing again is harmless, and so is never closing."""
        if self._handle is not None:
            handle = self._handle
            self._handle = None
            _wit.drop(handle)

    def __await__(self) -> Generator[Any, None, Self]:
        return asyncio.sleep(0, self).__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def subscribe(topic: str) -> Subscription:
    """Gets what is published from now on, by any run."""
    handle = _wit.call(_wit.agents.Subscription.open, _check.text(topic, "topic"))
    return Subscription(handle, topic)


async def publish(topic: str, value: Any) -> int:
    """Sends a JSON value, other than None. Returns how many subscriptions got it."""
    message = _json.dumps(value, "a message")
    return int(await _requests.ask(_wit.agents.publish, _check.text(topic, "topic"), message))
