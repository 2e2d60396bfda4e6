"""A host's connection to one backend, and what it knows of that model."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tartlet.errors import TartletError
from tartlet.text.chat import ChatEncoder
from tartlet.text.codec import Codec
from tartlet.text.template import ChatTemplate
from tartlet_backend.graph.types import ModelSizes
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol import backend_pb2 as pb

Transmit = Callable[[pb.Commands], None]
COMMAND_WEIGHT = 64  # Besides its bytes.
HEAVY_WEIGHT = 4096  # For a short command that can leave the backend much to do.
RESUBMISSIONS = 2  # Without any progress. Such work may be what kills the backend.
SHORT_LIFE_SECONDS = 30


@dataclass(slots=True)
class _Submitted:
    forward: dict[str, Any]
    listener: Callable[[pb.Progress], None]
    resubmissions: int = 0


class Link:
    """Commands gather in one frame until `flush`. `request_flush` asks the owner for one.

    The runs mirror what the backend has, and so can tell a new backend all that needs no KV.
    """

    def __init__(
        self,
        info: pb.ModelInfo,
        request_flush: Callable[[], None],
        transmit: Transmit | None,
        sizes: ModelSizes | None = None,
    ) -> None:
        """`transmit` takes each frame for the backend. Its answers go to `receive`."""
        self.info = info
        self.name = info.name
        self.sizes = sizes or ModelSizes.of(info)
        self.bos = info.bos_token if info.HasField("bos_token") else None
        self.codec = Codec(info.tokenizer_json, info.vocab_size)
        self.template = ChatTemplate(info.name, info.chat_templates, info.special_tokens)
        self.chat = ChatEncoder(self.codec, self.template, self.bos)
        self.ids = itertools.count(1)
        self.weights_version = 0  # As of the last frame.
        self.shares_disk = True  # The backend reaches the data folder.
        self.rebuilders: dict[int, Callable[[], None]] = {}  # By the number of a run.
        # The protocol's names of those that nothing refers to. The collector adds them at any time.
        self.unused_arrays: list[dict[str, int]] = []
        self.weight = 0  # Of all commands so far: their bytes, and a charge for each.
        self._short_lives = 0  # Of the backend, in a row.
        self._resumed_at = time.monotonic()
        self.lost: TartletError | None = None
        self.request_flush = request_flush
        self._transmit = transmit
        self._frame = pb.Commands()
        self._submitted: dict[int, _Submitted] = {}
        self._usage: dict[int, asyncio.Future[pb.Usage]] = {}
        self._echoes: dict[int, Callable[[], None]] = {}
        self._received = self._settled = 0
        self._awaited = self._yielding = False
        self.busy = False  # The backend makes steps. Known only while `yielding`.

    @property
    def may_replay(self) -> bool:
        """Nobody waits for a journal's work, so nothing else would stop one that kills backends."""
        return self._short_lives <= RESUBMISSIONS

    def send(self, **command: Any) -> None:
        if not self.lost:
            self.weight += COMMAND_WEIGHT + self._frame.commands.add(**command).ByteSize()
            self.request_flush()

    def require(self, feature: Feature) -> None:
        if feature in self.info.unsupported:
            reason = self.info.unsupported[feature]
            raise TartletError("invalid-argument", f"{self.name} has no {feature}: {reason}.")

    def send_unused_arrays(self) -> None:
        while self.unused_arrays:
            if (name := self.unused_arrays.pop())["run"] in self.rebuilders and not self.lost:
                self._frame.commands.add(put_array=name)

    def submit(self, forward: dict[str, Any], listener: Callable[[pb.Progress], None]) -> None:
        """The listener gets each Progress, up to the last or until `cancel`."""
        self._submitted[forward["id"]] = _Submitted(forward, listener)
        self.send(forward=forward)
        if self.lost:
            self.fail(forward["id"], self.lost)

    def resubmit(self, id: int, **changes: Any) -> None:
        """For a rebuilder. Work that has ended is left alone."""
        if work := self._submitted.get(id):
            work.resubmissions += 1
            if work.resubmissions > RESUBMISSIONS:
                message = f"the backend of {self.name} has died {work.resubmissions} times in a row"
                return self.fail(id, TartletError("backend-lost", f"{message} during this work."))
            self.send(forward=work.forward | changes)

    def fail(self, id: int, error: TartletError) -> None:
        if work := self._submitted.pop(id, None):
            failure = pb.Error(kind=error.kind, message=error.message)
            work.listener(pb.Progress(id=id, done=True, error=failure))

    def cancel(self, id: int) -> None:
        if self._submitted.pop(id, None):
            self.send(cancel=id)

    def catch_up(self, run: int, then: Callable[[], None]) -> None:
        """Calls back once the backend has applied all commands so far, and has little left to
        compute that the run doesn't wait for. A run may ask once at a time."""
        if self.lost:
            return then()
        self._echoes[run] = then
        self.send(echo=run)

    def flush(self, settled: bool, yielding: bool = False) -> None:
        """`settled`: the guests have reacted to all results so far, so the backend needn't wait."""
        self.send_unused_arrays()
        changed = self._frame.commands or (settled and self._awaited) or yielding != self._yielding
        if self._transmit and changed:
            self._frame.yielding = self._yielding = yielding
            if settled:
                self._settled = self._received
                self._awaited = False
            self._frame.settled = self._settled
            frame = self._frame
            self._frame = pb.Commands()
            self._transmit(frame)

    def receive(self, results: pb.Results) -> None:
        self.weights_version = results.weights_version
        self._dispatch(results)
        if results.busy != self.busy:
            self.busy = results.busy
            self.request_flush()
        # Counted only once the guests that it wakes are in the queue, in the loop's next iteration.
        asyncio.get_running_loop().call_soon(self._count, results)

    def interrupt(self) -> None:
        """The backend is gone. Work waits for `resume`."""
        was_short = time.monotonic() - self._resumed_at < SHORT_LIFE_SECONDS
        self._short_lives = self._short_lives + 1 if was_short else 0
        self._disconnect()
        self._rebuild()

    def lose(self, message: str) -> None:
        """Fails all work, now and until `resume`."""
        self.lost = TartletError("backend-lost", message)
        self._disconnect()
        for id in list(self._submitted):
            self.fail(id, self.lost)

    def resume(self, transmit: Transmit) -> None:
        """Goes on with a backend that has nothing of this link's."""
        if self.lost:
            self.lost = None
            self._rebuild()
        self._transmit = transmit
        self._resumed_at = time.monotonic()
        self._received = 0
        self._settled = 0
        self.request_flush()

    async def close_run(self, run: int) -> pb.Usage:
        """Returns once the backend has released the run's pages."""
        del self.rebuilders[run]
        self.send(close_run=run)
        if not self._transmit:
            return pb.Usage()
        self._usage[run] = asyncio.get_running_loop().create_future()
        return await self._usage[run]

    def kv_lost(self, what: str) -> TartletError:
        return TartletError(
            "backend-lost",
            f"the backend of {self.name} has restarted, and {what} is gone with it. Build it anew.",
        )

    def _dispatch(self, results: pb.Results) -> None:
        for progress in results.progress:
            if work := self._submitted.get(progress.id):
                work.resubmissions = 0
                if progress.done:
                    del self._submitted[progress.id]
                work.listener(progress)
        for usage in results.usage:
            if (future := self._usage.pop(usage.run, None)) and not future.cancelled():
                future.set_result(usage)
        for number in results.echoes:
            self._echoes.pop(number)()

    def _disconnect(self) -> None:
        self._transmit = None
        self._frame = pb.Commands()
        self.busy = False
        self._yielding = False
        self._dispatch(
            pb.Results(usage=[pb.Usage(run=r) for r in self._usage], echoes=self._echoes)
        )

    def _rebuild(self) -> None:
        for rebuild in list(self.rebuilders.values()):
            rebuild()

    def _count(self, results: pb.Results) -> None:
        self._received += 1
        if any(progress.done for progress in results.progress):
            self._awaited = True
            self.request_flush()
