"""Drives an engine in this process, as a worker would over gRPC."""

import itertools
from collections import defaultdict

from tartlet_backend.connection import Connection
from tartlet_backend.protocol import backend_pb2 as pb


class Driver:
    def __init__(self, engine):
        self.engine, self.ids = engine, itertools.count(1)
        self.results, self.usage = defaultdict(pb.Progress), {}
        self.connection = Connection(engine, self._receive)
        engine.connections.append(self.connection)
        self.run = self.open_run()

    def send(self, **command):
        self.connection.apply(pb.Commands(commands=[command]))

    def open_run(self, priority=128, tenant="default"):
        self.send(open_run={"run": (run := next(self.ids)), "priority": priority, "tenant": tenant})
        return run

    def create(self, tokens=(), positions=(), run=None):
        self.send(create={"sequence": (sequence := next(self.ids)), "run": run or self.run})
        self.append(sequence, tokens, positions)
        return sequence

    def append(self, sequence, tokens, positions=()):
        self.send(append={"sequence": sequence, "tokens": tokens, "positions": positions})

    def fork(self, parent, length):
        self.send(
            fork={"sequence": (sequence := next(self.ids)), "parent": parent, "length": length}
        )
        return sequence

    def forward(self, sequence, **fields):
        self.send(forward={"id": (id := next(self.ids)), "sequence": sequence} | fields)
        return id

    def generate(self, sequence, count, sampler=None, stop_tokens=(), **fields):
        generate = {"max_tokens": count, "credit": count, "stop_tokens": stop_tokens}
        return self.forward(sequence, sampler=sampler or {}, generate=generate, **fields)

    def step(self):
        busy = self.engine.step()
        self.engine.report(idle=True)
        return busy

    def finish(self, *ids):
        """Runs until nothing is left to do, and gives the results of these requests."""
        for _ in range(100_000):
            if not self.step():
                assert all(self.results[id].done for id in ids)
                return [self.results[id] for id in ids]
        raise AssertionError("the engine makes no progress")

    def close(self):
        for run in list(self.connection.runs):
            self.send(close_run=run)
        self.finish()
        assert self.engine.status().pages.in_use == 0

    def _receive(self, results):
        for progress in results.progress if results else ():
            assert not self.results[progress.id].done
            self.results[progress.id].MergeFrom(progress)
        self.usage |= {usage.run: usage for usage in (results.usage if results else ())}
