"""Of the `kv` interface: work that moves whole sequences."""

import secrets
from collections.abc import Callable
from typing import Any, Protocol

from tartlet.errors import TartletError, invalid
from tartlet.host import adapters, trace
from tartlet.host.link import HEAVY_WEIGHT, Link
from tartlet.host.run import Run
from tartlet.host.runtime import Pending
from tartlet.naming import snapshot_path
from tartlet_backend.protocol import STALE
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.snapshot import SUFFIX


class Sequence(trace.Sequence, Protocol):
    """What a transfer uses of a `kv.Sequence`."""

    id: int
    lost: bool

    def become(self, result: pb.Progress) -> None: ...

    def compute_anew(self) -> None: ...

    def drop(self) -> None: ...


Make = Callable[[], Sequence]
MOST_RECOMPUTATIONS = 3  # While newer weights keep coming.


class Transfer(Pending):
    """Work on a sequence that the guest doesn't hold, so that it is never seen half done."""

    def __init__(self, run: Run, make: Make, **order: Any) -> None:
        run.check_room(2)
        self._portion = run.allowance.take(pb.Forward(**order).ByteSize())
        self._sequence = make()  # First, so that a run's end drops it after the work on it.
        super().__init__(run)
        self._link = self._sequence.link
        self._id = next(self._sequence.link.ids)
        self._result: pb.Progress | None = None
        self._owns_sequence = True
        self._request = 0  # The number of its request to the daemon.
        (self._kind,) = order
        self._link.weight += HEAVY_WEIGHT
        if run.trace:
            run.trace.begin(self, self._kind)
        self._forward = {"id": self._id, "sequence": self._sequence.id} | order
        self._recomputations = 0
        self._begin()

    def take(self) -> Any:
        if self._result is None:
            raise TartletError("busy", "the work is not done yet. Wait for its ticket.")
        if self._result.HasField("error"):
            raise TartletError(self._result.error.kind, self._result.error.message)

    def drop(self) -> None:
        super().drop()
        self._link.cancel(self._id)
        self.run.services.cancel(self._request)
        if self.run.trace:
            self.run.trace.end(self, "cancelled")
        if self._owns_sequence:
            self._sequence.drop()

    def resume(self, link: Link) -> None:
        if link is self._link:
            if self._sequence.lost or self._kind == "take":
                link.fail(self._id, link.kv_lost("the KV that this work was to move"))
            link.resubmit(self._id)

    def _begin(self) -> None:
        self._link.submit(self._forward, self._hear)

    def _hear(self, progress: pb.Progress) -> None:
        """The backend neither saves nor shares KV of older weights."""
        if progress.error.kind != STALE:
            return self._receive(progress)
        self._recomputations += 1
        if self._recomputations > MOST_RECOMPUTATIONS:
            message = "the model's weights keep changing while this is computed. Try again."
            return self._receive(_failed(TartletError("busy", message)))
        self._sequence.compute_anew()
        if self._sequence.lost:
            message = (
                f"the weights of {self._link.name} have changed since this context began, and its "
                "KV was built in a way that can't be repeated. Make it anew."
            )
            return self._receive(_failed(invalid(message)))
        self._begin()

    def _receive(self, progress: pb.Progress) -> None:
        try:
            if progress.HasField("state"):
                self._sequence.become(progress)
                self._portion = self.run.allowance.take(progress.ByteSize())
        except TartletError as error:
            progress = _failed(error)
        self._result = progress
        if self.run.trace:
            self.run.trace.end(self, progress.error.kind or "done")
        if not progress.HasField("state"):
            self._sequence.drop()
        self.run.signal(self.ticket())

    def _ask_daemon(self, method: str, order: Any, then: Callable[[], None]) -> None:
        """Has it carry a snapshot's file between the data folder and the backend."""

        def hear(type: str, value: Any, cost: int) -> None:
            if self.alive:
                then() if type == "result" else Transfer._receive(self, _failed(value))

        file = {"model": self._link.name, "name": order.name, "path": order.path}
        try:
            self._request = self.run.services.ask(method, file, hear)
        except TartletError as error:
            hear("error", error, 0)


class PendingSequence(Transfer):
    def take(self) -> Sequence:
        super().take()
        if not self._owns_sequence:
            raise TartletError("closed", "the sequence has been taken already.")
        self._owns_sequence = False
        if self.run.trace:
            self.run.trace.open(self._sequence, self._kind)
        return self._sequence

    def note(self) -> str:
        return self._result.state.note if self._result else ""


class Saving(Transfer):
    def __init__(self, run: Run, link: Link, make: Make, name: str, state: pb.State) -> None:
        space = run.settings.snapshot_space << 20
        self._order = pb.Save(name=name, path=_path(run, link, name), space=space, state=state)
        super().__init__(run, make, save=self._order)

    def _receive(self, progress: pb.Progress) -> None:
        if self._link.shares_disk or progress.HasField("error"):
            return super()._receive(progress)
        self._ask_daemon("keep_snapshot", self._order, lambda: Transfer._receive(self, progress))


class Loading(PendingSequence):
    def __init__(
        self, run: Run, link: Link, make: Make, name: str, expect: list[int] | None
    ) -> None:
        expected = None if expect is None else pb.State(tokens=expect)
        order = pb.Load(name=name, path=_path(run, link, name), expect=expected)
        super().__init__(run, make, load=order)

    def resume(self, link: Link) -> None:
        if link is self._link and not link.shares_disk:
            link.fail(self._id, link.kv_lost("the snapshot that it was loading"))
        super().resume(link)

    def _begin(self) -> None:
        if self._link.shares_disk:
            return super()._begin()
        self._ask_daemon("bring_snapshot", self._forward["load"], super()._begin)

    def _receive(self, progress: pb.Progress) -> None:
        """The tenant must still have its adapter."""

        def end(error: TartletError | None) -> None:
            if self.alive:
                Transfer._receive(self, _failed(error) if error else progress)

        run = self.run.number_in(self._link)
        adapters.fetch(self.run.services, self._link, run, progress.state.variant.adapter, end)


def _path(run: Run, link: Link, name: str) -> str:
    if link.shares_disk:
        return str(snapshot_path(run.settings, run.tenant, name))
    return f"{run.tenant}/{secrets.token_hex(16)}{SUFFIX}"


def _failed(error: TartletError) -> pb.Progress:
    return pb.Progress(error=pb.Error(kind=error.kind, message=error.message))
