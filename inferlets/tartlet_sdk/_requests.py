"""What children, topics and the store have in common: answers in JSON."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from tartlet_sdk import _json, _loop, _wit


async def ask(start: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that gives a `pending`, and waits for its answer."""
    with _wit.call(start, *arguments) as pending:
        answer = await _loop.answer(pending)
    return None if answer is None else _json.loads(answer)


async def settle(handle: Any) -> None:
    """Waits for a resource that has a ticket."""
    ticket = handle.ticket()
    try:
        await _loop.ready(ticket)
    finally:
        _loop.forget(ticket)


class Messages(_wit.Immutable, AsyncIterator[Any]):
    """A handle that has a `receive`."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def receive(self) -> Any:
        """The next message, or None after the last. Cancelling this loses none."""
        return await anext(self, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._handle is not None:
            with _wit.call(self._handle.receive) as pending:
                if (message := await _loop.answer(pending)) is not None:
                    return _json.loads(message)
        raise StopAsyncIteration
