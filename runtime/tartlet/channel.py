"""Messages between the daemon and a worker: lines of JSON, over a socket pair.

A line is a list of messages. A message that ends with a long text has a line of its own, an object
with the rest of it and the text's size, and the text follows as it is.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from typing import Any

LONG_TEXT = 16 << 10


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unsent: list[tuple[Any, ...]] = []

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        # Both sides limit what they put in a message.
        return cls(*await asyncio.open_connection(sock=end, limit=1 << 40))

    def send(self, *message: Any) -> None:
        """All that is sent in one turn of the event loop travels together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    async def __aiter__(self) -> AsyncIterator[list[Any]]:
        try:
            while (line := await self._reader.readline()).endswith(b"\n"):
                if isinstance(frame := json.loads(line), dict):
                    text = await self._reader.readexactly(frame["size"])
                    frame = [[*frame["message"], text.decode("utf-8", "surrogatepass")]]
                for message in frame:
                    yield message
        except (ConnectionError, asyncio.IncompleteReadError):
            pass
        self._writer.close()

    def _flush(self) -> None:
        messages = self._unsent
        self._unsent = []
        start = 0
        for number, message in enumerate(messages):
            if type(last := message[-1]) is str and len(last) > LONG_TEXT:
                text = last.encode("utf-8", "surrogatepass")
                self._write(messages[start:number])
                self._write({"message": message[:-1], "size": len(text)}, text)
                start = number + 1
        self._write(messages[start:])

    def _write(self, frame: Any, text: bytes = b"") -> None:
        if frame and not self._writer.is_closing():
            self._writer.write(json.dumps(frame).encode() + b"\n")
            if text:
                self._writer.write(memoryview(text))  # A view, of which a slice is no copy.
