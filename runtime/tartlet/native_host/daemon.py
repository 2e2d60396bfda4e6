"""The daemon without its routes, on backends that a native host has started."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from tartlet.config import Settings
from tartlet.daemon.core import Daemon
from tartlet.daemon.runs.family import Family
from tartlet.daemon.runs.records import Record
from tartlet.daemon.supervisor.backend import Backend
from tartlet.daemon.supervisor.locations import Elsewhere
from tartlet.errors import invalid
from tartlet.native_host.host import Host


class NativeDaemon(Daemon):
    """Its sandbox starts with the first child."""

    def __init__(self, settings: Settings, host: Host) -> None:
        """Scripted models have no backend here."""
        backends = [
            Backend(name, Elsewhere(endpoint, settings, host.links[name].shares_disk), settings)
            for name, endpoint in host.endpoints.items()
        ]
        super().__init__(settings, backends=backends, is_private=True)
        self._sandbox = AsyncExitStack()
        self._sandbox_up: asyncio.Task[None] | None = None

    def admit(
        self, tenant: str, reply: Callable[[list[Any]], None], log: Callable[[str], None]
    ) -> Callable[[list[Any]], None]:
        """Gives what takes a native run's requests. `log` gets what its children print."""
        self.serve(record := _Parent(tenant, log), reply, None)
        return record.on_request

    async def close(self) -> None:
        if self._sandbox_up:
            self._sandbox_up.cancel()
            await asyncio.gather(self._sandbox_up, return_exceptions=True)
        await self._sandbox.aclose()
        await self.data.close()

    async def _spawn(self, parent: Family, given: dict[str, Any]) -> Family:
        if not self.backends:
            raise invalid(
                "a child runs in the sandbox, which can't reach a scripted model. "
                "Use a real model, or replace `spawn` in this test."
            )
        await self._start_parts()
        return await super()._spawn(parent, given)

    async def reach(self, model: str) -> Backend:
        await self._start_parts()
        return await super().reach(model)

    async def _start_parts(self) -> None:
        if not self._sandbox_up:
            starting = self._sandbox.enter_async_context(self.running())
            self._sandbox_up = asyncio.create_task(starting)
        await asyncio.shield(self._sandbox_up)


class _Parent(Record):
    def __init__(self, tenant: str, log: Callable[[str], None]) -> None:
        super().__init__(tenant, "native")
        self._log = log

    def add(self, type: str, value: str) -> None:
        super().add(type, value)
        if type == "log":
            self._log(value)
