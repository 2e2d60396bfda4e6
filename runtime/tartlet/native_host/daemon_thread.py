"""Children, topics, the store and HTTP for native runs."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.host.run import Run
from tartlet.host.services import Services
from tartlet.native_host.host import Host

if TYPE_CHECKING:
    from tartlet.native_host.daemon import NativeDaemon


T = TypeVar("T")


class _BlockingServices(Services):
    """A native guest can't be suspended, so its thread waits, and its loop with it."""

    def __init__(self, settings: Settings, send: Callable[[list[Any]], None]) -> None:
        super().__init__(settings, send)
        self.waiting: dict[int, SimpleQueue[list[Any]]] = {}  # By the number of a request.

    def ask_and_wait(self, method: str, arguments: dict[str, Any], then: Callable[[str], T]) -> T:
        assert self._send
        self._used = True
        replies = self.waiting[number := next(self._numbers)] = SimpleQueue()
        self._send([number, method, arguments])
        _, type, value, cost = replies.get()
        self.release(cost)
        if type == "error":
            raise TartletError(**value)
        return then(value)


class DaemonThread:
    """Starts with the first request. Leave it after its runs have ended.

    On the guest's own loop, a breakpoint would stall the children and time each fetch out.
    """

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        self._thread = threading.Thread(target=self._main, name="tartlet-daemon", daemon=True)
        self._loop: asyncio.AbstractEventLoop | None = None
        # Only the thread touches these.
        self._daemon: NativeDaemon | None = None
        self._doors: dict[Run, Callable[[list[Any]], None]] = {}
        self._leaving = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._leaving.set)
            await asyncio.to_thread(self._thread.join)

    def serve(self, run: Run) -> None:
        """Until this call the run has no services, like a guest that is only being described."""
        run.services = _BlockingServices(run.settings, partial(self._send, run))

    def _send(self, run: Run, request: list[Any]) -> None:
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            self._thread.start()
        self._loop.call_soon_threadsafe(self._handle, run, request)

    def _main(self) -> None:
        loop = self._loop
        assert loop
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._leaving.wait())
            if self._daemon:
                runner.run(self._daemon.close())

    def _handle(self, run: Run, request: list[Any]) -> None:
        number, method, _ = request
        try:
            door = self._doors[run] = self._doors.get(run) or self._admit(run)
        except Exception as error:
            if not isinstance(error, TartletError):
                error = TartletError("internal", f"the daemon failed to start: {error!r}")
            return self._reply(run, [number, "error", error.to_json(), 0])
        door(request)
        if method == "close":
            del self._doors[run]

    def _admit(self, run: Run) -> Callable[[list[Any]], None]:
        from tartlet.native_host.daemon import NativeDaemon  # Slow, and most runs never need it.

        self._daemon = self._daemon or NativeDaemon(self._settings, self._host)
        log = partial(self._host.post, run.report, "log")
        return self._daemon.admit(run.tenant, partial(self._reply, run), log)

    def _reply(self, run: Run, reply: list[Any]) -> None:
        assert isinstance(run.services, _BlockingServices)
        if waiting := run.services.waiting.pop(reply[0], None):
            waiting.put(reply)
        else:
            self._host.post(run.services.receive, reply)
