"""Puts new weights in place, and keeps each backend on the newest.

They are stored between the backend's checks and its change. So after a kill at any moment, the
next backend gets the old ones or the new, whole.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import aclosing

from tartlet import logs
from tartlet.daemon.storage.open_files import chunks_of, filled
from tartlet.daemon.storage.weights import Stored, Weights
from tartlet.daemon.supervisor.backend import Backend
from tartlet.errors import TartletError

log = logging.getLogger(__name__)
FOLLOW_SECONDS = 1
RETRY_SECONDS = 30


class ServedWeights:
    def __init__(self, files: Weights) -> None:
        self._files = files
        self._changing = defaultdict[Backend, asyncio.Lock](asyncio.Lock)
        # For a cluster. It takes a model's name, and returns once the other replicas have followed.
        self.tell_others: Callable[[str], Awaitable[object]] | None = None

    async def update(self, backend: Backend, chunks: AsyncIterable[bytes]) -> int:
        """Gives their version."""
        files = self._files
        model = backend.name
        accepted = 0

        async def accept() -> int:
            nonlocal accepted
            assert backend.info
            accepted = await files.accept(handle, model, backend.info.weights, current)
            return accepted

        async with filled(files, await files.begin_writing(model), chunks) as handle:
            await backend.is_back()
            try:
                async with self._changing[backend]:
                    current = max(backend.weights_version, await backend.ask_weights_version())
                    reading = await files.begin_rereading(handle)
                    async with aclosing(chunks_of(files, reading)) as data:
                        await backend.put_weights(data, accept)
            except TartletError as error:
                if not accepted:
                    raise
                message = f"{error.message} These weights are stored, and it comes back with them"
                raise TartletError(error.kind, f"{message} as version {accepted}.") from None
        if self.tell_others:
            await self.tell_others(model)
        return accepted

    async def restore(self, backend: Backend) -> None:
        """For a backend that has just started. Workers wait until it has them."""
        assert backend.info
        stored = await self._files.newest(backend.name)
        about = {"model": backend.name, "folder": stored and stored.where}
        if stored and stored.base != backend.info.weights:
            message = "they are an update of other weights than its checkpoint has now."
            log.warning("stored weights ignored", extra=logs.fields(**about, message=message))
        elif stored:
            log.warning("restoring weights", extra=logs.fields(**about, version=stored.version))
        if await self._catch_up(backend) < backend.weights_version:
            raise TartletError(
                "backend-lost",
                f"version {backend.weights_version} of its weights is not in the data folder. "
                "Restore it, or restart the daemon to go back to older weights.",
            )

    async def follow(self, backend: Backend) -> None:
        """For weights that another replica or daemon has stored."""
        stored = await self._newest(backend)
        if stored and backend.state == "ready":
            await self._catch_up(backend)

    async def keep_following(self, backend: Backend) -> None:
        """It also ends an update whose client has gone away after the weights were stored."""
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            try:
                await self.follow(backend)
            except TartletError as error:
                about = logs.fields(model=backend.name, message=error.message)
                log.error("new weights unusable", extra=about)
                await asyncio.sleep(RETRY_SECONDS)

    async def _newest(self, backend: Backend) -> Stored | None:
        stored = await self._files.newest(backend.name)
        return stored if stored and backend.info and stored.base == backend.info.weights else None

    async def _catch_up(self, backend: Backend) -> int:
        """Gives the version that the backend has then."""

        async def accept() -> int:
            return version

        async with self._changing[backend]:
            stored = await self._newest(backend)
            version = await backend.ask_weights_version()
            if stored and stored.version > version:
                handle, version = await self._files.begin_reading(backend.name)
                try:
                    async with aclosing(chunks_of(self._files, handle)) as data:
                        await backend.put_weights(data, accept)
                except TartletError as error:
                    cure = (
                        f"To go back to its own weights, stop the daemon and remove {stored.where}."
                    )
                    raise TartletError(error.kind, f"{error.message} {cure}") from None
            return version
