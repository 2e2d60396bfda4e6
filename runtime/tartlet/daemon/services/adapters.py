"""Takes tenants' adapters in, and gives each to a backend when a context there needs it."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from tartlet.daemon.storage.adapters import Adapters
from tartlet.daemon.storage.open_files import chunks_of, filled
from tartlet.daemon.supervisor.backend import Backend
from tartlet.errors import TartletError, invalid

SWEEP_SECONDS = 1
MAX_HEADER = 2 << 20  # Reading it would hold up the backend's other threads.


class ServedAdapters:
    def __init__(self, files: Adapters, reach: Callable[[str], Awaitable[Backend]]) -> None:
        self._files = files
        self._reach = reach
        # A tenant's adapters go to the backends one at a time.
        self._sending = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def upload(
        self, tenant: str, name: str, models: list[str], chunks: AsyncIterable[bytes]
    ) -> dict[str, Any] | None:
        """It must fit one of the models. Until that is known, nothing changes."""
        files = self._files
        digest = hashlib.sha256()

        async def hashed() -> AsyncIterator[bytes]:
            start = b""
            async for data in chunks:
                start += data[: 8 - len(start)]
                if int.from_bytes(start, "little") > MAX_HEADER:
                    limit = f"{MAX_HEADER >> 20} MiB"
                    raise invalid(f"an adapter is a safetensors file, with a header up to {limit}.")
                digest.update(data)
                yield data

        async with filled(files, await files.begin_writing(tenant, name), hashed()) as handle:
            ref = f"{name}@{digest.hexdigest()[:32]}"
            await files.check_room(handle, ref)  # Or the backend would hold what is refused.
            refusals = {}
            for model in models:
                try:
                    await self._send(tenant, model, ref, lambda: files.begin_rereading(handle))
                except TartletError as error:
                    if error.kind != "invalid-argument":
                        raise
                    refusals[model] = error
            if not (fitting := [model for model in models if model not in refusals]):
                raise refusals[models[0]]
            return await files.commit(handle, ref, fitting)

    async def use(self, tenant: str, model: str, name: str) -> str | None:
        """Gives NAME@DIGEST once the backend has that, or None if the tenant has no such upload."""
        if ref := await self._files.find(tenant, name):
            await self._send(tenant, model, ref, lambda: self._files.begin_reading(tenant, ref))
        return ref

    async def names(self, tenant: str, model: str) -> list[str]:
        summaries = await self._files.summaries(tenant)
        return [summary["name"] for summary in summaries if model in summary["models"]]

    async def keep_sweeping(self, backends: list[Backend]) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            with suppress(TartletError):
                await self._files.sweep({ref for each in backends for ref in each.adapters_in_use})

    async def _send(
        self, tenant: str, model: str, ref: str, begin_reading: Callable[[], Awaitable[str]]
    ) -> None:
        """Like other work, it waits for a backend that restarts, and tries once more."""
        backend = await self._reach(model)
        for is_last_try in False, True:
            backend.adapters_in_use.add(ref)
            await backend.is_back()
            try:
                if await backend.has_adapter(ref):
                    return
                async with self._sending[tenant]:
                    if not await backend.has_adapter(ref):
                        await self._give(backend, ref, await begin_reading())
                return
            except TartletError as error:
                if error.kind != "backend-lost" or is_last_try:
                    raise
                await asyncio.sleep(SWEEP_SECONDS)  # Until the daemon has noticed too.

    async def _give(self, backend: Backend, ref: str, handle: str) -> None:
        try:
            if backend.location.shares_disk:
                return await backend.open_adapter(ref, await self._files.path_of(handle))
            async with aclosing(chunks_of(self._files, handle)) as chunks:
                await backend.put_adapter(ref, chunks)
        finally:
            await self._files.close(handle)
