"""A run's way to the daemon's children, topics, store and HTTP, in messages that JSON can carry.

A request is [number, method, arguments]; number 0 wants no reply. A reply is [number, type, value,
cost]. Each request's last reply has the type `result` or `error`; before it may come `started`,
`message` and `missed`. The daemon counts `cost` as unread until it is released.
"""

import asyncio
import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.files import json_size

T = TypeVar("T")
Listener = Callable[[str, Any, int], None]  # Takes a reply's type, value and cost.
REQUEST_OVERHEAD = 1024  # About what the daemon spends on a request, besides its text.


class Services:
    def __init__(self, settings: Settings, send: Callable[[list[Any]], None] | None) -> None:
        """`send` takes each request, in order. Give the daemon's replies to `receive`, in order."""
        self._limit = settings.unread_space
        self._send = send
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._unanswered: dict[int, int] = {}  # Sizes.
        self._reserved = 0
        self._used = False

    @property
    def is_connected(self) -> bool:
        return self._send is not None

    def ask_and_wait(
        self, method: str, arguments: dict[str, Any], then: Callable[[str], T]
    ) -> T | asyncio.Future[T]:
        """For a host function that `may_block`. Its result is what `then` makes of the answer."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def hear(type: str, value: Any, cost: int) -> None:
            self.release(cost)
            if future.done():
                return
            try:
                future.set_exception(value) if type == "error" else future.set_result(then(value))
            except TartletError as error:
                future.set_exception(error)

        self.ask(method, arguments, hear)
        return future

    def ask(self, method: str, arguments: dict[str, Any], listener: Listener) -> int:
        """The listener gets each reply, with errors as `TartletError`s."""
        if self._send is None:
            raise TartletError("denied", "this run has no children, topics, store or HTTP.")
        size = REQUEST_OVERHEAD + sum(
            json_size(v) for v in arguments.values() if isinstance(v, str)
        )
        self.reserve(size)
        number = next(self._numbers)
        self._used = True
        self._listeners[number] = listener
        self._unanswered[number] = size
        self._send([number, method, arguments])
        return number

    def reserve(self, size: int) -> None:
        """Counts bytes that are kept for a request, or with a negative size, gives them back."""
        if self._reserved + size > self._limit << 20:
            raise TartletError(
                "limit-exceeded",
                f"a run may have {self._limit:,} MiB of requests under way (--unread-space). "
                "Await some first.",
            )
        self._reserved += size

    def tell(self, method: str, **arguments: Any) -> None:
        if self._send:
            self._send([0, method, arguments])

    def cancel(self, number: int) -> None:
        """Its last reply still comes."""
        if number in self._listeners:
            self.tell("cancel", request=number)

    def release(self, cost: int) -> None:
        if cost:
            self.tell("release", cost=cost)

    def receive(self, reply: list[Any]) -> None:
        number, type, value, cost = reply
        self.reserve(-self._unanswered.pop(number, 0))
        if listener := self._listeners.get(number):
            if type in ("result", "error"):
                del self._listeners[number]
            listener(type, TartletError(**value) if type in ("error", "missed") else value, cost)

    def close(self) -> asyncio.Future[dict[str, int]]:
        """Gives up all requests. The future has the children's usage, once they have ended."""
        usage: asyncio.Future[dict[str, int]] = asyncio.get_running_loop().create_future()

        def finish(type: str, value: Any, cost: int) -> None:
            if not usage.done():
                usage.set_result(json.loads(value) if type == "result" else {})

        send = self._send
        self._send = None
        self._listeners = {}
        if send and self._used:
            self._listeners[number := next(self._numbers)] = finish
            send([number, "close", {}])
        else:
            usage.set_result({})
        return usage
