"""The gRPC face of the engine. Its threads only carry messages."""

import hmac
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import grpc

from tartlet_backend.engine.connection import Connection
from tartlet_backend.engine.loop import Engine
from tartlet_backend.protocol import Listening, TartletError, backend_pb2_grpc
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.endpoint import GRPC_OPTIONS, SECRET_KEY
from tartlet_backend.snapshots.spool import Spool
from tartlet_backend.updates.receiving import received
from tartlet_backend.updates.service import Updates

MAX_MESSAGE = 1000
MAX_CALLS = 512  # A worker's stream keeps a thread for as long as it lasts.


class Service(backend_pb2_grpc.BackendServicer):
    def __init__(self, engine: Engine, info: pb.ModelInfo, spool: Spool, updates: Updates) -> None:
        self.engine = engine
        self.info = info
        self.spool = spool
        self.updates = updates

    def Describe(self, request: pb.Empty, context: grpc.ServicerContext) -> pb.ModelInfo:
        return self.info

    def GetStatus(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.Status:
        return self.engine.ask(partial(self.engine.status, request.check, request.tenants))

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

    def PutSnapshot(self, chunks: Iterator[pb.Chunk], context: grpc.ServicerContext) -> pb.Empty:
        first = next(chunks, pb.Chunk())
        with _explaining(context):
            self.spool.put(first.path, (chunk.data for chunk in itertools.chain([first], chunks)))
        return pb.Empty()

    def TakeSnapshot(self, first: pb.Chunk, context: grpc.ServicerContext) -> Iterator[pb.Chunk]:
        with _explaining(context):
            yield from (pb.Chunk(data=data) for data in self.spool.take(first.path))

    def HasAdapter(self, request: pb.Chunk, context: grpc.ServicerContext) -> pb.Found:
        return pb.Found(found=self.engine.adapters.touch(request.path))

    def PutAdapter(self, chunks: Iterator[pb.Chunk], context: grpc.ServicerContext) -> pb.Empty:
        first = next(chunks, pb.Chunk())
        with _explaining(context):
            if first.file:
                self.updates.put_adapter(first.path, self.spool.locate(first.file))
            else:
                with received((chunk.data for chunk in chunks), self.spool.folder) as file:
                    self.updates.put_adapter(first.path, file)
        return pb.Empty()

    def PutWeights(
        self, chunks: Iterator[pb.Chunk], context: grpc.ServicerContext
    ) -> Iterator[pb.Empty]:
        data = itertools.takewhile(bool, (chunk.data for chunk in chunks))
        with _explaining(context), self.updates.checked_weights(data, self.spool.folder) as apply:
            yield pb.Empty()
            apply(next(chunks, pb.Chunk()).weights_version)


@contextmanager
def _explaining(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except (TartletError, OSError) as error:
        is_refusal = getattr(error, "kind", "") == "invalid-argument"
        code = grpc.StatusCode.INVALID_ARGUMENT if is_refusal else grpc.StatusCode.ABORTED
        # It may quote a file, and gRPC's limit for it is a few kilobytes.
        message = getattr(error, "message", str(error)).encode("utf-8", "backslashreplace")
        context.abort(code, message[:MAX_MESSAGE].decode("utf-8", "ignore"))


class _NeedsSecret(grpc.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(SECRET_KEY, b"")
        if hmac.compare_digest(given, self._secret):
            return continuation(handler_call_details)

        def refuse(requests: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong secret")

        return grpc.stream_stream_rpc_method_handler(refuse)  # This kind reads no message first.


def listen(service: Service, where: Listening) -> tuple[grpc.Server, int]:
    """Also gives the port. Raises RuntimeError if it can't."""
    guards: list[Any] = [_NeedsSecret(where.secret)] if where.secret else []
    server = grpc.server(ThreadPoolExecutor(MAX_CALLS), interceptors=guards, options=GRPC_OPTIONS)
    backend_pb2_grpc.add_BackendServicer_to_server(service, server)
    if where.tls_key:
        pair = where.tls_key.encode(), where.tls_cert.encode()
        port = server.add_secure_port(where.address, grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port(where.address)
    server.start()
    return server, port
