"""Refuses requests that are too many, too large or too deep, before their bodies are read whole."""

import re
from array import array
from collections import Counter
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tartlet.config import Settings
from tartlet.daemon.api.http import refusal_to
from tartlet.errors import overloaded

MAX_DEPTH = 128
BODIES_AT_ONCE = 16  # Of the largest size, for each tenant.
_FILES = re.compile("/v1/(inferlets|snapshots|adapters|weights)")  # All other bodies are JSON.


class Admission:
    """A route that keeps no body in memory sets `streamed_up_to` in the scope: bytes and flag."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "caller" not in scope or scope["path"] == "/health":  # No such route reads a body.
            return await self._app(scope, receive, send)
        tenant = scope["caller"].tenant
        size = 0
        held = 0
        if self._requests[tenant] >= (most := self._settings.of(tenant).max_requests):
            error = overloaded(f"this tenant may have {most:,} requests at once (--max-requests).")
            return await refusal_to(Request(scope), error)(scope, receive, send)
        announced = int(Headers(scope=scope).get("content-length", 0))
        nesting = None if _FILES.match(scope["path"]) else Nesting()

        def check_size() -> None:
            nonlocal held
            usual = self._settings.upload_size << 20, "--upload-size"
            limit, flag = scope.get("streamed_up_to", usual)
            if (known := max(size, announced)) > limit:
                raise HTTPException(413, f"this request may have {limit >> 20:,} MiB ({flag}).")
            if "streamed_up_to" not in scope and known > held:
                if self._bytes[tenant] + known - held > BODIES_AT_ONCE * limit:
                    each = f"{BODIES_AT_ONCE} times --upload-size"
                    raise HTTPException(429, f"a tenant's requests may have {each} together.")
                self._bytes[tenant] += known - held
                held = known

        async def checked() -> Message:
            nonlocal size
            check_size()
            message = await receive()
            size += len(chunk := message.get("body", b""))
            check_size()
            if nesting and nesting.deepest_in(chunk) > MAX_DEPTH:
                raise HTTPException(400, f"a request's JSON may be nested {MAX_DEPTH} deep.")
            return message

        self._requests[tenant] += 1
        try:
            await self._app(scope, checked, send)
        finally:
            self._requests[tenant] -= 1
            self._bytes[tenant] -= held


class Nesting:
    """Follows the depth of JSON that arrives in pieces, with no loop in Python."""

    _STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
    _OTHERS = bytes(set(range(256)) - set(b"[{]}"))

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = 0
        self._backslash = b""

    def deepest_in(self, piece: bytes) -> int:
        piece = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" * piece.endswith(b"\\")
        parts = piece.split(b'"')
        steps = b"".join(parts[self._in_string :: 2]).translate(self._STEPS, self._OTHERS)
        depths = list(accumulate(array("b", steps), initial=self._depth))
        self._depth = depths[-1]
        self._in_string = (self._in_string + len(parts) - 1) % 2
        return max(depths)
