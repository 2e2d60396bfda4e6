"""One guest from its instantiation to its end, within its limits."""

import asyncio
import time
from functools import partial
from typing import Any

from tartlet.errors import TartletError
from tartlet.files import ascii_line
from tartlet.host.link import Link
from tartlet.host.run import Run
from tartlet.sandbox.bundles import Bundle
from tartlet.sandbox.memory import Memory
from tartlet.sandbox.time_slicing import Pace, TimeSlicer
from tartlet.sandbox.wasm.fiber import Fiber
from tartlet.sandbox.wasm.linker import Imports
from tartlet.sandbox.wasm.values import Err
from tartlet_backend.protocol import weight_of

REACTION_SECONDS = 0.02  # As long as the backend ever waits for guests.
HOGGING_SECONDS = 0.25  # Of load: its CPU time, less a part of the time that it has waited.
FORGIVEN_PART = 0.5  # So a guest that computes for a third of its time is never a hog.
MAX_AHEAD = 256 << 10  # The weight of commands after which a guest waits for its backend.
MAX_FAILURE_TEXT = 1 << 16
REHEARSAL = """
import asyncio, typing, tartlet_sdk
async def main(text: typing.Annotated[str, ""], count: int | None = 1) -> list[float]:
    tartlet_sdk.Sampler(0.5, seed=count)
    return await asyncio.gather(*(asyncio.sleep(0, f"{text}{n}") for n in range(2)))
"""


class Guest:
    def __init__(self, imports: Imports, slicer: TimeSlicer, memory: Memory, run: Run) -> None:
        self._imports = imports
        self._slicer = slicer
        self._memory = memory
        self._run = run
        settings = run.settings
        self._fiber = Fiber(imports, run, settings.guest_memory << 20, settings.guest_handles)
        self._has_interpreter = False
        self._done: asyncio.Future[None] = asyncio.Future()
        self._stopped: TartletError | None = None
        self.last_cost = 0.0
        self._billed = 0.0  # Of its run's CPU time.
        self._load = 0.0
        self._holds: set[object] = set()  # The reasons for which it gets no time slice.
        self._parked = False  # It has missed one.
        self._ahead: dict[Link, int] = {}

    @property
    def tenant(self) -> str:
        return self._run.tenant

    @property
    def stopped(self) -> bool:
        return self._stopped is not None

    @property
    def weights(self) -> tuple[float, float]:
        return self._run.settings.tenant_weight, weight_of(self._run.priority)

    @property
    def pace(self) -> Pace:
        if self._load > HOGGING_SECONDS:
            return Pace.HOGGING
        return Pace.REACTING if self._run.busy_seconds < REACTION_SECONDS else Pace.COMPUTING

    async def rehearse(self) -> None:
        """Starts the interpreter early. Most of a launch is the first touch of its pages."""
        await self.execute({"rehearsal.py": REHEARSAL}, "run", '{"text": ""}')

    def assign(self, run: Run) -> None:
        self._run = self._fiber.owner = run
        self.last_cost = self._billed = self._load = 0.0

    async def execute(
        self, program: Any, export: str, *arguments: str, bundle: Bundle | None = None
    ) -> str:
        """Returns an export's JSON. `program` is a component, or Python files by path."""
        fiber = self._fiber
        if isinstance(program, dict):
            await self._start_interpreter()
            memory = self._run.settings.guest_memory
            await self._finish(fiber.call, "load", list(program), list(program.values()), memory)
            if bundle:
                await self._finish(fiber.call, "mount", bundle, bundle.listing)
        else:
            await self._finish(fiber.instantiate, program)
        await self._finish(fiber.call, export, *arguments)
        if isinstance(result := fiber.result(), Err):
            failure = result.value
            kind = failure["kind"][:64]
            message = failure["message"][:MAX_FAILURE_TEXT]
            raise TartletError(kind, message, failure["traceback"][-MAX_FAILURE_TEXT:])
        self._run.charge_output(result)
        return ascii_line(result, "the inferlet's result")

    async def compile(self, path: str, source: str) -> str:
        """The interpreter's export of this name. Each call has a whole --guest-cpu."""
        await self._start_interpreter()
        self._run.busy_seconds = 0.0
        await self._finish(self._fiber.call, "compile", path, source)
        return str(self._fiber.result())

    def stop(self, error: TartletError) -> None:
        """Makes `execute` raise, whether the guest computes, sleeps or waits."""
        self._stopped = self._stopped or error
        if not self._done.done():
            self._done.set_result(None)

    def hold(self, reason: object, held: bool) -> None:
        (self._holds.add if held else self._holds.discard)(reason)
        if self._parked and not self._holds:
            self._parked = False
            self._slicer.wake(self)

    def close(self) -> None:
        self._fiber.close()
        self._memory.forget(self)

    def run_slice(self) -> bool:
        self.last_cost = 0.0
        if self._done.done():
            return False
        if self._holds:
            self._parked = True
            return False
        fiber = self._fiber
        run = self._run
        started = time.thread_time()
        weights = [(link, link.weight) for link in run.links.values()]
        self._memory.measure()
        try:
            if fiber.resume():
                self._done.set_result(None)
        except TartletError as error:
            self.stop(error)
        except Exception as error:
            self.stop(TartletError("internal", f"the host failed: {error!r}"))
        spent = time.thread_time() - started
        run.charge_cpu(spent)
        self.last_cost = run.cpu_seconds - self._billed
        self._billed = run.cpu_seconds
        self._load = min(self._load + self.last_cost, 2 * HOGGING_SECONDS)
        self._slicer.cpu_seconds += spent
        self._memory.charge(self)
        if self._done.done():
            return False
        for link, before in weights:
            self._keep_pace(link, link.weight - before)
        if run.busy_seconds > (limit := run.settings.guest_cpu):
            message = f"the guest computed for {limit:g} seconds without a wait (--guest-cpu)."
            self.stop(TartletError("limit-exceeded", message))
            return False
        if fiber.blocked_on:
            fiber.blocked_on.add_done_callback(partial(self._wake, time.monotonic()))
        return not fiber.blocked_on

    def _wake(self, waiting_since: float, _: object) -> None:
        self._load = max(0, self._load - FORGIVEN_PART * (time.monotonic() - waiting_since))
        self._slicer.wake(self)

    def _keep_pace(self, link: Link, weight: int) -> None:
        self._ahead[link] = ahead = self._ahead.get(link, 0) + weight
        if ahead > MAX_AHEAD:
            self._ahead[link] = 0
            self.hold(link, True)
            link.catch_up(self._run.number_in(link), partial(self.hold, link, False))

    async def _start_interpreter(self) -> None:
        if not self._has_interpreter:
            await self._finish(self._fiber.instantiate, self._imports.interpreter)
            self._has_interpreter = True

    async def _finish(self, begin: Any, *arguments: Any) -> None:
        if not self._stopped:
            begin(*arguments)
            self._done = asyncio.Future()
            self._slicer.wake(self)
            await self._done
        if self._stopped:
            raise self._stopped
