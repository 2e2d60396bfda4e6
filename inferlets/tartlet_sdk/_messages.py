"""The conversation with the client."""

from typing import Any

from tartlet_sdk import _json, _loop, _wit


def emit(value: Any) -> None:
    """Streams a JSON value to the client. The command line prints a string as it is."""
    _wit.call(_wit.runtime.emit, _json.dumps(value, "what is emitted"))


async def receive() -> Any:
    """The client's next message, or None once it has closed its side."""
    with _wit.call(_wit.runtime.receive) as pending:
        message = await _loop.answer(pending)
    return None if message is None else _json.loads(message)
