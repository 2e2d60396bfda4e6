"""Runs one row in this process, with no sandbox."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.mapping.runs import failure, success
from tartlet.native_host.backends import private_backends
from tartlet.native_host.daemon_thread import DaemonThread
from tartlet.native_host.host import Host
from tartlet.native_host.run import NativeRun, time_limit
from tartlet.native_host.source import explaining
from tartlet_sdk import _arguments
from tartlet_sdk._program import Program


class NativeRuns:
    def __init__(
        self, program: Program, settings: Settings, priority: int | None, timeout: float | None
    ) -> None:
        """`program` has been loaded, as by `describe`."""
        self._program = program
        self._settings = settings
        self._priority = 128 if priority is None else priority
        self._timeout = timeout
        self._host = Host()
        self._daemon = DaemonThread(self._host, settings)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Gives the name of the default model, once all are loaded."""
        async with private_backends(self._host, self._settings), self._daemon:
            yield next(iter(self._host.links))

    async def outcome(self, args: dict[str, Any], log: Callable[[str], None]) -> dict[str, Any]:
        output = []

        def report(type: str, value: str) -> None:
            if type == "output":
                output.append(json.loads(value))
            elif type == "log":
                log(json.loads(value))

        run = NativeRun(self._host, self._settings, report, priority=self._priority)
        self._daemon.serve(run)
        try:
            async with run.active(), time_limit(self._timeout):
                with explaining(self._program):
                    # As in the sandbox, no row meets the globals that another has changed.
                    self._program.unload()
                    result = await run.call(self._program.load(), args)
        except TartletError as error:
            if lost := next((link.lost for link in self._host.links.values() if link.lost), None):
                raise TartletError(lost.kind, lost.message) from None
            return failure(error, run.usage)
        return success(json.loads(result), output, run.usage)


async def describe(program: Program, settings: Settings) -> dict[str, Any]:
    """Loads it, with no model."""
    async with NativeRun(Host(), settings, lambda *_: None).active():
        with explaining(program):
            return _arguments.describe(program.load())
