"""Our gRPC clients against a stand-in for a backend."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

import tiny
from tartlet import TartletError
from tartlet.config import Settings
from tartlet.daemon.supervisor.backend import Backend
from tartlet.daemon.supervisor.locations import private_folder
from tartlet.sandbox import uplink
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol import backend_pb2_grpc as rpc
from tartlet_backend.protocol.endpoint import Endpoint


class StandIn(rpc.BackendServicer):
    def __init__(self, hung):
        self.hung, self.calls, self.frames = hung, asyncio.Queue(), asyncio.Queue()

    async def Describe(self, request, context):
        return pb.ModelInfo(tokenizer_json=tiny.byte_level_tokenizer()[0].to_str(), vocab_size=9)

    async def GetStatus(self, request, context):
        if self.hung:
            self.calls.put_nowait(None)
            await asyncio.Event().wait()
        return pb.Status()

    async def TakeSnapshot(self, request, context):
        await self.GetStatus(request, context)

    async def Connect(self, frames, context):
        self.calls.put_nowait(context)
        async for frame in frames:
            self.frames.put_nowait(frame)


@asynccontextmanager
async def standing_in(hung=False):
    service, server, folder = StandIn(hung), grpc.aio.server(), private_folder()
    folder.mkdir()
    rpc.add_BackendServicer_to_server(service, server)
    server.add_insecure_port(address := f"unix:{folder}/backend")
    await server.start()
    try:
        async with asyncio.timeout(30):
            yield service, Endpoint(address)
    finally:
        await server.stop(None)
        (folder / "backend").unlink(missing_ok=True)
        folder.rmdir()


def test_closing_a_channel_fails_the_calls_of_other_tasks_and_cancels_none():
    async def main():
        async with standing_in(hung=True) as (service, endpoint):
            backend = Backend("m", SimpleNamespace(endpoint=endpoint), Settings())
            async with endpoint.channel() as channel:
                backend._stub, backend.state = rpc.BackendStub(channel), "ready"
                work = backend.measure(), backend.measure(), anext(backend.take_snapshot("a/b"))
                cancelled, status, snapshot = map(asyncio.ensure_future, work)
                for _ in work:
                    await service.calls.get()
                cancelled.cancel()
            await asyncio.wait([cancelled, status, snapshot])
            assert cancelled.cancelled() and status.result() is None
            with pytest.raises(TartletError, match="lost meanwhile"):
                snapshot.result()

    asyncio.run(main())


def test_a_large_frame_goes_in_parts_and_a_failed_reader_reconnects(monkeypatch):
    monkeypatch.setattr(uplink, "FRAME_BYTES", 1000)

    async def main():
        async with standing_in() as (service, endpoint):
            up = uplink.Uplink(endpoint, True, lambda: None)
            await up.connected()
            for number in range(10):
                up.link.send(append={"sequence": number, "tokens": [1] * 400})
            up.link.flush(settled=False)
            seen = []
            while len(seen) < 10:
                frame = await service.frames.get()
                assert frame.ByteSize() < 2000
                seen += [command.append.sequence for command in frame.commands]
            assert seen == list(range(10))
            await (await service.calls.get()).write(pb.Results(echoes=[99]))  # Never asked for.
            await service.calls.get()
            assert up.link._short_lives == 1
            up._task.cancel()

    asyncio.run(main())
