"""The daemon's view of one model's backend: it watches it, and gets it back when it is lost."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, Protocol

import grpc

from tartlet import logs
from tartlet.config import Settings
from tartlet.daemon.supervisor.backoff import Backoff
from tartlet.errors import TartletError, invalid
from tartlet.text.template import ChatTemplate
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.backend_pb2_grpc import BackendStub
from tartlet_backend.protocol.endpoint import Endpoint
from tartlet_backend.protocol.restarts import is_same_model

log = logging.getLogger(__name__)
PROBE_SECONDS = 0.5
DEATHS_TO_FAIL = 4  # In a row. From then on, runs are refused and no longer kept waiting.


Prepare = Callable[["Backend"], Awaitable[None]]


class Location(Protocol):
    """Where a backend runs: in a child process, or elsewhere."""

    endpoint: Endpoint
    shares_disk: bool
    pid: int | None

    def opened(self) -> AbstractAsyncContextManager[tuple[BackendStub, pb.ModelInfo]]:
        """Enters once it answers. On leaving, a process of ours has ended."""

    async def fate(self) -> str:
        """Why it no longer answers."""


class Users(Protocol):
    async def attach(self, backend: "Backend") -> None:
        """Returns once they are connected."""

    def demand_weights(self, model: str, version: int) -> None:
        """From now on, they connect to no backend with older ones."""

    def abandon(self, model: str, message: str) -> None:
        """Fails the work that waits for it."""


class Backend:
    """`state` is loading, ready, unresponsive, restarting or failing; failed if it never ran."""

    def __init__(self, name: str, location: Location, settings: Settings) -> None:
        self.name = name
        self.location = location
        self.state = "loading"
        self.backoff = Backoff()
        self._patience = settings.hang_timeout
        self._users: Users | None = None
        self._stub: BackendStub | None = None
        self.info: pb.ModelInfo | None = None
        self.weights_version = 0  # The newest that it is known to have had, in any life.
        self.adapters_in_use: set[str] = set()  # As of its last answer.
        self._failure: TartletError | None = None
        self._loaded = asyncio.Event()

    @cached_property
    def template(self) -> ChatTemplate:
        """Once it has loaded. The daemon only asks for its habits: workers render messages."""
        assert self.info
        return ChatTemplate(self.name, self.info.chat_templates, self.info.special_tokens)

    async def supervise(self, users: Users, prepare: Prepare) -> None:
        """Keeps it running until this is cancelled. Each life begins with `prepare`."""
        self._users = users
        try:
            while True:
                try:
                    cause = await self._live(users, prepare)
                    started = True
                except Exception as error:
                    if not isinstance(error, TartletError):
                        log.exception("the daemon failed", extra=logs.fields(model=self.name))
                        error = TartletError("internal", f"the daemon failed: {error!r}")
                    if not self._loaded.is_set():
                        self.state = "failed"
                        self._failure = error
                        return
                    cause = error.message
                    started = False
                await asyncio.sleep(self._mourn(cause, started, users))
        finally:
            self._failure = self._failure or TartletError("cancelled", "the daemon is stopping.")
            self._loaded.set()

    async def loaded(self) -> None:
        """Raises if it never ran."""
        await self._loaded.wait()
        if self.state == "failed":
            self.check()

    def check(self) -> None:
        if self._failure:
            raise TartletError(self._failure.kind, self._failure.message)

    async def measure(self, check: bool = False, tenants: bool = False) -> pb.Status | None:
        if self.state != "ready" or not self._stub:
            return None
        request = pb.StatusRequest(check=check, tenants=tenants)
        metadata = self.location.endpoint.metadata
        try:
            timeout = self._patience / (1 if check else 4)
            with self._carrying() as stub:
                answer: pb.Status = await stub.GetStatus(
                    request, timeout=timeout, metadata=metadata
                )
        except TartletError:
            return None
        return answer

    async def status(self, check: bool, tenants: bool) -> dict[str, Any]:
        answer = await self.measure(check, tenants)
        state = "unresponsive" if self.state == "ready" and not answer else self.state
        status: dict[str, Any] = {
            "name": self.name,
            "state": state,
            "backend_pid": self.location.pid,
        }
        status["restarts"] = self.backoff.deaths
        if self.info:
            status |= {"device": self.info.device, "dtype": self.info.dtype}
            status["kernels"] = self.info.kernels
        if self._failure:
            status["error"] = self._failure.to_json()
        if answer:
            status |= {"pages": counts(answer.pages), "sequences": counts(answer.sequences)}
            if answer.HasField("states"):
                status["states"] = counts(answer.states)
            status |= {"steps": answer.steps, "computed_tokens": answer.computed_tokens}
            status["weights_version"] = answer.weights_version
            if check:
                status["problems"] = list(answer.problems)
            if tenants:
                status["tenants"] = {name: counts(x) for name, x in sorted(answer.tenants.items())}
        return status

    async def is_back(self) -> None:
        """Returns once it is ready. Raises if the daemon has given up waiting for it."""
        while self.state not in ("ready", "unresponsive"):
            self.check()
            await asyncio.sleep(0.02)

    async def put_snapshot(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        await self._put("PutSnapshot", path, chunks)

    async def has_adapter(self, ref: str) -> bool:
        """If so, it keeps it for a while."""
        metadata = self.location.endpoint.metadata
        with self._carrying() as stub:
            return bool((await stub.HasAdapter(pb.Chunk(path=ref), metadata=metadata)).found)

    async def put_adapter(self, ref: str, chunks: AsyncIterable[bytes]) -> None:
        await self._put("PutAdapter", ref, chunks)

    async def open_adapter(self, ref: str, file: str) -> None:
        """For one that shares the disk."""
        with self._carrying() as stub:
            chunks = iter([pb.Chunk(path=ref, file=file)])
            await stub.PutAdapter(chunks, metadata=self.location.endpoint.metadata)

    async def ask_weights_version(self) -> int:
        with self._carrying() as stub:
            status = await stub.GetStatus(
                pb.StatusRequest(), metadata=self.location.endpoint.metadata
            )
        return self._note_version(status.weights_version)

    async def put_weights(
        self, chunks: AsyncIterable[bytes], accept: Callable[[], Awaitable[int]]
    ) -> None:
        """`accept` is called once they have passed its checks, and gives their version."""
        with self._carrying() as stub:
            call = stub.PutWeights(metadata=self.location.endpoint.metadata)
            try:
                with suppress(asyncio.InvalidStateError):  # It has ended early, and knows why.
                    async for data in chunks:
                        await call.write(pb.Chunk(data=data))
                    await call.write(pb.Chunk())
                await call.read()
                version = self._note_version(await accept())
                with suppress(asyncio.InvalidStateError):
                    await call.write(pb.Chunk(weights_version=version))
                await call.read()
            finally:
                call.cancel()

    async def take_snapshot(self, path: str) -> AsyncGenerator[bytes, None]:
        with self._carrying() as stub:
            call = stub.TakeSnapshot(pb.Chunk(path=path), metadata=self.location.endpoint.metadata)
            try:
                async for chunk in call:
                    yield chunk.data
            finally:
                call.cancel()

    def _note_version(self, version: int) -> int:
        if version > self.weights_version and self._users:
            self.weights_version = version
            self._users.demand_weights(self.name, version)
        return version

    async def _put(self, method: str, path: str, chunks: AsyncIterable[bytes]) -> None:
        with self._carrying() as stub:
            call = getattr(stub, method)(metadata=self.location.endpoint.metadata)
            try:
                await call.write(pb.Chunk(path=path))
                async for data in chunks:
                    await call.write(pb.Chunk(data=data))
                await call.done_writing()
                await call
            except asyncio.InvalidStateError:  # It has ended early, and knows why.
                await call
            finally:
                call.cancel()

    @contextmanager
    def _carrying(self) -> Iterator[BackendStub]:
        gone = TartletError("backend-lost", f"the backend of {self.name} was lost meanwhile.")
        if not self._stub:
            raise gone
        try:
            yield self._stub
        except asyncio.CancelledError:
            # Closing a channel raises this in each task that has a call on it.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise gone from None
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise invalid(str(error.details())) from None
            if error.code() != grpc.StatusCode.ABORTED:
                raise gone from None
            raise TartletError("internal", f"the backend failed: {error.details()}") from None

    async def _live(self, users: Users, prepare: Prepare) -> str:
        """One life of it. Returns the cause of its death."""
        async with self.location.opened() as (stub, info):
            if self.info and not is_same_model(self.info, info):
                raise TartletError("backend-lost", "it has another model now. Restart the daemon.")
            self.name = info.name
            self.info = info
            self._stub = stub
            self.backoff.born()

            async def attach() -> None:
                await prepare(self)
                await users.attach(self)

            watching = asyncio.create_task(self._watch(stub))
            attaching = asyncio.create_task(attach())
            try:
                await asyncio.wait([watching, attaching], return_when=asyncio.FIRST_COMPLETED)
                if attaching.done():
                    attaching.result()
                    if self._loaded.is_set():
                        log.warning("backend back", extra=logs.fields(model=self.name))
                    self.state = "ready"
                    self._failure = None
                    self._loaded.set()
                return await watching
            finally:
                self._stub = None
                self.state = "restarting" if self.state in ("ready", "unresponsive") else self.state
                watching.cancel()
                attaching.cancel()

    async def _watch(self, stub: BackendStub) -> str:
        metadata = self.location.endpoint.metadata
        # It ends when the connection does, so a death shows at once and not at the next probe.
        idle = stub.Connect(metadata=metadata)
        ended = asyncio.ensure_future(idle.code())
        try:
            while not ended.done():
                probe = stub.GetStatus(
                    pb.StatusRequest(), timeout=self._patience, metadata=metadata
                )
                answered = asyncio.ensure_future(probe.code())
                await asyncio.wait([answered], timeout=self._patience / 4)
                if not answered.done() and self.state == "ready":
                    self.state = "unresponsive"
                if (code := await answered) == grpc.StatusCode.DEADLINE_EXCEEDED:
                    return f"it gave no answer for {self._patience:g} seconds (--hang-timeout)."
                if code != grpc.StatusCode.OK:
                    break
                status = await probe
                self._note_version(status.weights_version)  # Another daemon may have given them.
                if self.state == "ready":  # Before, its runs have not told it of their contexts.
                    self.adapters_in_use = set(status.adapters_in_use)
                self.state = "ready" if self.state == "unresponsive" else self.state
                await asyncio.wait([ended], timeout=PROBE_SECONDS)
            self.state = "restarting" if self.state in ("ready", "unresponsive") else self.state
            return await self.location.fate()
        finally:
            idle.cancel()

    def _mourn(self, cause: str, started: bool, users: Users) -> int:
        """Returns the seconds until the next try."""
        delay = self.backoff.died()
        deaths = self.backoff.in_a_row
        about = logs.fields(model=self.name, message=cause, in_a_row=deaths, retry_in=delay)
        log.error("backend lost", extra=about)
        if deaths >= DEATHS_TO_FAIL or not started:
            how = f"keeps dying ({deaths} times in a row)" if started else "doesn't come back"
            message = f"the backend of {self.name} {how}: {cause} The daemon keeps trying."
            self.state = "failing"
            self._failure = TartletError("backend-lost", message)
            self._loaded.set()
            users.abandon(self.name, message)
        return delay


def counts(message: Any) -> dict[str, int]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
