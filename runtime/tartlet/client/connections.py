"""The blocking client's HTTP connections.

The garbage collector may close a dropped run's stream in the middle of another request. If both
had one pool of connections, the thread would wait for the pool's lock, which it holds itself.
So each open stream has a pool of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.cookiejar import CookieJar
from typing import Any

import httpx

MOST_IDLE = 8  # Pools that are kept for later streams. A pool closes old sockets only when used.


class Connections:
    def __init__(self, settings: dict[str, Any]) -> None:
        # Loading the certificates takes far longer than the rest.
        certificates = httpx.create_ssl_context(trust_env=settings["trust_env"])
        # They share their cookies, by which a load balancer may route.
        self._open = partial(httpx.Client, verify=certificates, cookies=CookieJar(), **settings)
        self.shared = self._open()  # For requests whose answer is read at once.
        self._of_streams: set[httpx.Client] = set()
        self._idle: list[httpx.Client] = []

    @contextmanager
    def for_stream(self) -> Iterator[httpx.Client]:
        if self.shared.is_closed:
            raise RuntimeError("the client has been closed.")
        try:
            http = self._idle.pop()
        except IndexError:
            self._of_streams.add(http := self._open())
        try:
            yield http
        finally:
            if len(self._idle) < MOST_IDLE:
                self._idle.append(http)
            else:
                self._of_streams.remove(http)
                http.close()

    def close(self) -> None:
        for http in self.shared, *self._of_streams.copy():
            http.close()
