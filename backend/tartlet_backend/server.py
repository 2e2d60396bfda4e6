"""The gRPC face of the engine. Its threads only carry messages."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import grpc

from tartlet_backend.connection import Connection
from tartlet_backend.engine import Engine
from tartlet_backend.protocol import GRPC_OPTIONS, backend_pb2_grpc
from tartlet_backend.protocol import backend_pb2 as pb

MAX_CALLS = 512  # A worker's stream keeps a thread for as long as it lasts.


class Service(backend_pb2_grpc.BackendServicer):
    def __init__(self, engine: Engine, info: pb.ModelInfo) -> None:
        self.engine, self.info = engine, info

    def Describe(self, request: pb.Empty, context: grpc.ServicerContext) -> pb.ModelInfo:
        return self.info

    def GetStatus(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.Status:
        answer: SimpleQueue[pb.Status] = SimpleQueue()
        self.engine.inbox.put(lambda: answer.put(self.engine.status(request.check)))
        return answer.get()

    def Connect(
        self, frames: Iterator[pb.Commands], context: grpc.ServicerContext
    ) -> Iterator[pb.Results]:
        engine = self.engine
        outbox: SimpleQueue[pb.Results | None] = SimpleQueue()
        connection = Connection(engine, outbox.put)

        def read() -> None:
            try:
                for frame in frames:
                    engine.inbox.put(partial(engine.apply, connection, frame))
            except grpc.RpcError:
                pass  # The worker is gone.
            finally:
                engine.inbox.put(partial(engine.disconnect, connection))

        engine.inbox.put(partial(engine.connections.append, connection))
        threading.Thread(target=read, daemon=True).start()
        return iter(outbox.get, None)


def listen(engine: Engine, info: pb.ModelInfo, address: str) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(MAX_CALLS), options=GRPC_OPTIONS)
    backend_pb2_grpc.add_BackendServicer_to_server(Service(engine, info), server)
    server.add_insecure_port(address)
    server.start()
    return server
