"""The daemon's view of one model's backend process."""

import asyncio
import logging
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from dataclasses import asdict, fields
from typing import Any

import grpc

from tartlet.config import Settings
from tartlet.daemon import children
from tartlet.errors import TartletError
from tartlet_backend.protocol import GRPC_OPTIONS, BackendOptions, backend_pb2_grpc
from tartlet_backend.protocol import backend_pb2 as pb

log = logging.getLogger(__name__)


class Backend:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.state, self.address = name, "loading", ""
        given = asdict(settings) | {"model": name, "swap_dir": str(settings.data_path)}
        self._options = {option.name: given[option.name] for option in fields(BackendOptions)}
        self._process: Process | None = None
        self._channel: grpc.aio.Channel | None = None
        self._facts: dict[str, Any] = {}
        self._failure: TartletError | None = None
        self._loaded = asyncio.Event()

    async def supervise(self, attach: Callable[[str], Awaitable[None]]) -> None:
        """Runs the process until this is cancelled. `attach` connects the workers to an address."""
        process = self._process = await children.start("tartlet_backend", self._options)
        try:
            self._facts = await children.report(process, f"the backend of {self.name}")
            self.address = self._facts.pop("address")
            self._channel = grpc.aio.insecure_channel(self.address, GRPC_OPTIONS)
            await attach(self.address)
            self.state = "ready"
            self._loaded.set()
            log.error("the backend of %s ended with status %s", self.name, await process.wait())
            raise TartletError("backend-lost", f"the backend of {self.name} has stopped.")
        except TartletError as error:
            self.state, self._failure = "failed", error
        finally:
            self._failure = self._failure or TartletError("cancelled", "the daemon is stopping.")
            self._loaded.set()
            await children.stop(process)
            if self._channel:
                await self._channel.close()

    async def ready(self) -> None:
        await self._loaded.wait()
        if self._failure:
            raise TartletError(self._failure.kind, self._failure.message)

    async def status(self, check: bool) -> dict[str, Any]:
        pid = self._process.pid if self._process else None
        status = {"name": self.name, "state": self.state, "backend_pid": pid} | self._facts
        if self._failure:
            return status | {"error": self._failure.to_json()}
        if self.state == "ready":
            try:
                stub = backend_pb2_grpc.BackendStub(self._channel)
                answer = await stub.GetStatus(pb.StatusRequest(check=check), timeout=60)
            except grpc.RpcError:
                return status | {"state": "unresponsive"}
            status |= {"pages": _counts(answer.pages), "sequences": _counts(answer.sequences)}
            status |= {"steps": answer.steps, "computed_tokens": answer.computed_tokens}
            if check:
                status["problems"] = list(answer.problems)
        return status


def _counts(message: Any) -> dict[str, int]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
