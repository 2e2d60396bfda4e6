"""Private backends for a native host."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from queue import SimpleQueue

import grpc

from tartlet.config import Settings
from tartlet.daemon.supervisor.locations import backends_of
from tartlet.errors import invalid
from tartlet.host.link import Link
from tartlet.native_host.host import Host
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.backend_pb2_grpc import BackendStub
from tartlet_backend.protocol.endpoint import Endpoint


@asynccontextmanager
async def private_backends(host: Host, settings: Settings) -> AsyncIterator[None]:
    """Enters once the host has a link to each model. On leaving, their processes have ended."""
    try:
        settings.data_path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise invalid(
            f"cannot use {settings.data_path}: {error.strerror}. Set --data-dir."
        ) from None
    async with AsyncExitStack() as stack:
        locations = [backend.location for backend in backends_of(settings)]
        connections = stack.enter_context(ExitStack())
        for location in locations:
            _, info = await stack.enter_async_context(location.opened())
            if info.name in host.links:
                raise invalid(f"two of --model and --backend are the same model, {info.name}.")
            await attach(host, location.endpoint, connections, location.shares_disk)
        yield


async def attach(host: Host, endpoint: Endpoint, connections: ExitStack, shares_disk: bool) -> None:
    """With threads: grpc.aio keeps state for the process, and the user's loops come and go."""
    channel = connections.enter_context(endpoint.channel(grpc))
    metadata = endpoint.metadata
    stub = BackendStub(channel)
    frames = SimpleQueue[pb.Commands | None]()
    connections.callback(frames.put, None)
    link = await asyncio.to_thread(
        lambda: Link(stub.Describe(pb.Empty(), metadata=metadata), host.request_flush, frames.put)
    )
    link.shares_disk = shares_disk
    status = await asyncio.to_thread(stub.GetStatus, pb.StatusRequest(), metadata=metadata)
    link.weights_version = status.weights_version
    stream = stub.Connect(iter(frames.get, None), metadata=metadata)

    def read() -> None:
        with suppress(grpc.RpcError):
            for results in stream:
                host.post(link.receive, results)
        host.post(link.lose, f"the backend of {link.name} has stopped.")

    threading.Thread(target=read, name="tartlet-link", daemon=True).start()
    host.links[link.name] = link
    host.endpoints[link.name] = endpoint
