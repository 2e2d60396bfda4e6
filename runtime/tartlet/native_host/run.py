"""One native run: what the SDK's calls go to."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar
from weakref import WeakSet

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.host.run import MAX_TEXT_BYTES, Run
from tartlet.native_host import bindings
from tartlet.native_host.host import Host
from tartlet_sdk import _arguments, _json, _loop, _wit

T = TypeVar("T")
Inputs = Iterable[Any] | AsyncIterable[Any]
TICKETS = 1 << 40  # For each run.

_current: ContextVar["NativeRun | None"] = ContextVar("tartlet_run", default=None)
_first_tickets = itertools.count(1, TICKETS)
# For code that has no run in its context: another cell of a notebook, or a plain thread.
open_blocks: list["NativeRun"] = []
_wit.find_native_run = lambda: _current.get() or next(reversed(open_blocks), None)


class NativeRun(Run):
    def __init__(
        self,
        host: Host,
        settings: Settings,
        report: Callable[[str, str], None],
        inputs: Inputs = (),
        priority: int = 128,
    ) -> None:
        """The next of `inputs` is taken whenever the guest waits for a message."""
        super().__init__(settings, host.links, self._note, priority=priority)
        self.host = host
        self._pass_on = report
        self._inputs = inputs
        self.ended = False
        self.usage: dict[str, int] | None = None
        self.sdk_state: dict[str, Any] = {}
        self.tasks: WeakSet[asyncio.Task[Any]] = WeakSet()  # Known only in a loop from `new_loop`.
        self._own_tickets = range(first := next(_first_tickets), first + TICKETS)
        self.tickets = itertools.count(first)
        self.on_ready = self._on_ready
        self._wanted = asyncio.Semaphore(0)

    def interface(self, name: str) -> SimpleNamespace:
        return bindings.interfaces()[name]

    def offload(self, size: int, work: Callable[[], T]) -> T | asyncio.Future[T]:
        """At once: the caller can't be suspended, and has no neighbour to make way for."""
        return super().offload(size if size > MAX_TEXT_BYTES else 0, work)

    @asynccontextmanager
    async def active(self) -> AsyncIterator[None]:
        """Within the block, and in the tasks that it starts, the SDK works on this run."""
        feeder = asyncio.create_task(self._feed())
        outer = _current.get()
        _current.set(self)
        try:
            yield
        finally:
            _current.set(outer)  # Not `reset`: a notebook may leave the block in another context.
            feeder.cancel()
            await self.end()
        if feeder.done() and not feeder.cancelled():
            feeder.result()

    async def call(self, main: Callable[..., Any], args: dict[str, Any]) -> str:
        """Returns the result's JSON, after the tasks that `main` left have been cancelled."""
        args = _json.loads(_json.dumps(args, "args"))  # A copy, as the sandbox would get it.
        before = set(self.tasks)
        try:
            result = await main(**_arguments.bind(main, args))
        finally:
            if left := [task for task in set(self.tasks) - before if task.cancel()]:
                await asyncio.wait(left)
        self.charge_output(text := _json.dumps(result, "the result of main"))
        return text

    async def end(self) -> None:
        """Releases all that the guest left, and sets `usage`."""
        if not self.ended:
            self.host.enter(setattr, self, "ended", True)
            _loop.forget_all(self._own_tickets)  # Whoever still waits learns that it has ended.
            self.host.restart_iterations()
            self.usage = await self.close()

    def _note(self, type: str, value: str) -> None:
        self._pass_on(type, value)
        if type == "receiving":
            self._wanted.release()

    def _on_ready(self) -> None:
        self.on_ready = None
        self.host.post(self._wake)

    def _wake(self) -> None:
        ready = self.ready
        self.ready = {}
        self.on_ready = self._on_ready
        if not self.ended:
            _loop.wake(ready)
            self.host.request_flush()

    async def _feed(self) -> None:
        try:
            await self._wanted.acquire()
            async for value in _each(self._inputs):
                self.host.enter(self.deliver, _json.dumps(value, "an input"))
                await self._wanted.acquire()
        finally:
            self.host.enter(self.deliver, None)


def timed_out(seconds: float) -> TartletError:
    return TartletError("timeout", f"the run took longer than its timeout of {seconds:g} seconds.")


@asynccontextmanager
async def time_limit(seconds: float | None) -> AsyncIterator[None]:
    """It ends a guest only at an `await`, whatever that guest then raises."""
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except Exception:
        if not limit.expired():
            raise
    if seconds is not None and limit.expired():
        raise timed_out(seconds)


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop that tells each run which tasks it has started."""

    def create(loop: Any, coroutine: Coroutine[Any, Any, T], **options: Any) -> asyncio.Task[T]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if run := _current.get():
            run.tasks.add(task)
        return task

    loop = asyncio.new_event_loop()
    loop.set_task_factory(create)  # type: ignore[arg-type]
    return loop


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Unlike asyncio.run, it sets no handler of SIGINT, and so Ctrl-C ends code that computes."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        task = runner.get_loop().create_task(work)
        while not task.done():
            # asyncio lets this out of any task. Whoever awaits that task gets it as well.
            with suppress(SystemExit):
                runner.get_loop().run_until_complete(task)
        return task.result()


async def _each(values: Inputs) -> AsyncIterator[Any]:
    if isinstance(values, AsyncIterable):
        async for value in values:
            yield value
    else:
        for value in values:
            yield value
