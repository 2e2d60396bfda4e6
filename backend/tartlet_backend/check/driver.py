"""Drives an engine in this process, as a worker would over gRPC."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tartlet_backend.engine.connection import Connection
from tartlet_backend.engine.loop import Engine
from tartlet_backend.protocol import backend_pb2 as pb

PATIENCE_SECONDS = 120  # For work in the background, such as writing a snapshot.


class Driver:
    """Runs, sequences and requests are numbers. `results` has all that each request has given."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ids = itertools.count(1)
        self.results: defaultdict[int, pb.Progress] = defaultdict(pb.Progress)
        self.connection = Connection(engine, self._receive)
        engine.connections.append(self.connection)
        self.run = self.open_run()

    def send(self, **command: Any) -> None:
        self.connection.apply(pb.Commands(commands=[command]))

    def open_run(self, priority: int = 128, tenant: str = "default", **more: float) -> int:
        run = next(self.ids)
        self.send(open_run={"run": run, "priority": priority, "tenant": tenant} | more)
        return run

    def create(
        self, tokens: Iterable[int] = (), positions: Iterable[int] = (), run: int | None = None
    ) -> int:
        self.send(create={"sequence": (sequence := next(self.ids)), "run": run or self.run})
        self.append(sequence, tokens, positions)
        return sequence

    def append(self, sequence: int, tokens: Iterable[int], positions: Iterable[int] = ()) -> None:
        self.send(append={"sequence": sequence, "tokens": tokens, "positions": positions})

    def fork(self, parent: int, length: int) -> int:
        sequence = next(self.ids)
        self.send(fork={"sequence": sequence, "parent": parent, "length": length})
        return sequence

    def forward(self, sequence: int, **fields: Any) -> int:
        self.send(forward={"id": (id := next(self.ids)), "sequence": sequence} | fields)
        return id

    def generate(
        self,
        sequence: int,
        count: int,
        sampler: dict[str, Any] | None = None,
        stop_tokens: Iterable[int] = (),
        **fields: Any,
    ) -> int:
        generate = {"max_tokens": count, "credit": count, "stop_tokens": stop_tokens}
        return self.forward(sequence, sampler=sampler or {}, generate=generate, **fields)

    def step(self) -> bool:
        busy = self.engine.step()
        self.engine.report(idle=True)
        return busy

    def finish(self, *ids: int) -> list[pb.Progress]:
        """Runs until these requests are done and the engine is idle, and gives their results."""
        while (busy := self.step()) or not all(self.results[id].done for id in ids):
            if not busy:
                self.engine.inbox.get(timeout=PATIENCE_SECONDS)()
        return [self.results[id] for id in ids]

    def _receive(self, results: pb.Results | None) -> None:
        for progress in results.progress if results else ():
            self.results[progress.id].MergeFrom(progress)
