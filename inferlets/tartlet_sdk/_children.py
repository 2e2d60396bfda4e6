"""Other inferlets, run as children."""

import asyncio
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from tartlet_sdk import _check, _handover, _json, _loop, _requests, _wit
from tartlet_sdk._errors import InvalidArgument, TartletError, from_kind


@dataclass(frozen=True)
class Inferlet:
    """What to spawn, and how: the `name` of an upload or of the library's, or Python `source`.

    `rights` are some of `spawn`, `topics`, `store`, `fetch`, `snapshots` and `shares`.
    Without it, a named inferlet has its parent's, and source has none. `timeout` is in seconds.
    """

    name: str | None = None
    _: KW_ONLY
    source: str | None = None
    rights: Iterable[str] | None = None
    model: str | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        if (self.name is None) == (self.source is None):
            raise InvalidArgument("an Inferlet takes either a name or source.")
        if self.rights is not None:
            if isinstance(self.rights, str) or not isinstance(self.rights, Iterable):
                raise InvalidArgument(f"rights is {self.rights!r}, but must be a list of rights.")
            rights = tuple(_check.text(right, "a right") for right in self.rights)
            object.__setattr__(self, "rights", rights)


class Child(_requests.Messages):
    """A running inferlet, from `spawn`. `async for` gives what it emits."""

    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        self.id: str = _wit.call(handle.id)
        self._awaiting = asyncio.Lock()
        self._result: str | None = None
        self._failure: tuple[str, str] | None = None

    def __repr__(self) -> str:
        return f"<Child {self.id}>"

    async def send(self, value: Any) -> None:
        """Sends a JSON value, other than None, to its `receive`."""
        await _requests.ask(self._handle.send, _json.dumps(value, "a message"))

    async def close_input(self) -> None:
        """Makes its `receive` give None after the last message."""
        _wit.call(self._handle.close_input)

    async def result(self) -> Any:
        """Waits for its end, and returns its result or raises its error."""
        await self._end()
        if self._failure:
            raise from_kind(*self._failure)
        return _json.loads(self._result or "null")

    async def cancel(self) -> None:
        """Ends it and its children, and returns once their pages are back."""
        self._handle.cancel()
        await self._end()

    async def _end(self) -> None:
        async with self._awaiting:  # The host gives the outcome only once.
            if self._result is None and self._failure is None:
                with _wit.call(self._handle.outcome) as pending:
                    try:
                        self._result = await _loop.answer(pending)
                    except TartletError as error:
                        self._failure = error.kind, str(error)


async def spawn(inferlet: str | Inferlet, /, **args: Any) -> Child:
    """Starts a child. `args` are JSON values, Arrays, and contexts, of which it gets forks."""
    if not isinstance(inferlet, Inferlet):
        inferlet = Inferlet(_check.text(inferlet, "the inferlet"))
    with _begin(inferlet) as launch:
        if inferlet.rights is not None:
            _wit.call(launch.set_rights, list(inferlet.rights))
        if inferlet.model is not None:
            _wit.call(launch.set_model, _check.text(inferlet.model, "model"))
        if inferlet.timeout is not None:
            _wit.call(launch.set_timeout, _check.number(inferlet.timeout, "timeout"))
        try:
            text = _json.encode(args, partial(_handover.give, launch), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"arguments must be JSON values or contexts. {error}.") from None
        handle = _wit.call(launch.start, text)
    try:
        await _requests.settle(handle)
        return Child(handle)
    except BaseException:
        handle.cancel()  # It may have started just as this was cancelled.
        _wit.drop(handle)
        raise


def _begin(inferlet: Inferlet) -> Any:
    if inferlet.source is None:
        return _wit.call(_wit.agents.Launch.named, _check.text(inferlet.name, "name"))
    return _wit.call(_wit.agents.Launch.python, _check.text(inferlet.source, "source"))
