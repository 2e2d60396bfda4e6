"""Keeps a worker's link connected to its backend, also over restarts."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import grpc

from tartlet import logs
from tartlet.host.link import Link
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.backend_pb2_grpc import BackendStub
from tartlet_backend.protocol.endpoint import Endpoint
from tartlet_backend.protocol.restarts import is_same_model, renew

log = logging.getLogger(__name__)
RETRY_SECONDS = 0.1
# Protobuf can't write a message above 2 GB, and gRPC would send an empty one in its place.
FRAME_BYTES = 64 << 20


class Uplink:
    def __init__(self, endpoint: Endpoint, shares_disk: bool, flush: Callable[[], None]) -> None:
        self.link: Link | None = None
        self.is_local = endpoint.address.startswith("unix:")
        self._endpoint = endpoint
        self._shares_disk = shares_disk
        self._flush = flush
        self._up = False
        self.least_weights_version = 0  # It never goes on with a backend that has older ones.
        self._task = asyncio.create_task(self._keep_connected())

    async def connected(self) -> None:
        """Raises if this worker can't use the model."""
        while not self._up:
            if self._task.done():
                self._task.result()
            await asyncio.sleep(0.01)

    def abandon(self, message: str) -> None:
        """Fails all work until the backend answers again."""
        self._task.cancel()
        self._up = False
        if self.link:
            self.link.lose(message)
        self._task = asyncio.create_task(self._keep_connected())

    async def _keep_connected(self) -> None:
        while True:
            async with self._endpoint.channel() as channel:
                with suppress(grpc.RpcError):
                    await self._serve(BackendStub(channel))
                if self.link and self._up:
                    self._up = False
                    self.link.interrupt()
            await asyncio.sleep(RETRY_SECONDS)

    async def _serve(self, stub: BackendStub) -> None:
        metadata = self._endpoint.metadata
        frames = asyncio.Queue[pb.Commands]()
        # Only an engine that runs answers this.
        status = await stub.GetStatus(pb.StatusRequest(), metadata=metadata, wait_for_ready=True)
        if status.weights_version < self.least_weights_version:
            return  # The daemon is sending them.
        info = await stub.Describe(pb.Empty(), metadata=metadata)
        if not (link := self.link):
            link = self.link = await asyncio.to_thread(Link, info, self._flush, None)
            link.shares_disk = self._shares_disk
        if not is_same_model(link.info, info):  # The daemon's log says so.
            return await asyncio.sleep(10 * RETRY_SECONDS)
        renew(link.info, info)

        weight = 0

        def transmit(frame: pb.Commands) -> None:
            nonlocal weight
            for part in _parts(frame) if link.weight - weight > FRAME_BYTES else [frame]:
                frames.put_nowait(part)
            weight = link.weight

        link.weights_version = status.weights_version
        link.resume(transmit)
        self._up = True
        call = stub.Connect(metadata=metadata)
        writer = asyncio.create_task(_write(call, frames))
        try:
            async for results in call:
                link.receive(results)
        except grpc.RpcError:
            raise
        except Exception:  # With no reader, every run would wait for ever.
            log.exception("the host failed, and reconnects", extra=logs.fields(model=link.name))
        finally:
            writer.cancel()


def _parts(frame: pb.Commands) -> Iterator[pb.Commands]:
    flags: dict[str, Any] = {"settled": frame.settled, "yielding": frame.yielding}
    part = pb.Commands(**flags)
    size = 0
    for command in frame.commands:
        if size > FRAME_BYTES:
            yield part
            part = pb.Commands(**flags)
            size = 0
        part.commands.append(command)
        size += command.ByteSize()
    yield part


async def _write(call: Any, frames: asyncio.Queue[pb.Commands]) -> None:
    with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader notices too.
        while True:
            await call.write(await frames.get())
