"""Chooses what runs in each step. There are no phases, only one budget of tokens."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from tartlet_backend.batch import PLACEHOLDER, Reading
from tartlet_backend.kv.pool import PAGE_SIZE, Page, Pool
from tartlet_backend.request import Request, Run
from tartlet_backend.step import Step

ATTEMPTS = 3  # A request fails with its third failed step; after the first, it runs alone.


@dataclass(frozen=True)
class Budget:
    tokens: int
    readouts: int = 256  # Each costs a row of logits, as wide as the vocabulary.


class Scheduler:
    def __init__(self, pool: Pool, budget: Budget, window: int | None) -> None:
        self.pool, self.budget, self.window = pool, budget, window
        self.requests: dict[Request, None] = {}  # In the order of arrival.
        self.changed: dict[Request, None] = {}  # Those with news for their guests.
        self.steps = self.computed_tokens = 0
        self._numbers = itertools.count()
        self._starved: list[Request] = []

    def submit(self, request: Request) -> None:
        self.requests[request] = None

    def cancel(self, request: Request) -> None:
        """Its rows in a step in flight still run, but their results go nowhere."""
        request.done = True
        self.requests.pop(request, None)
        self.changed.pop(request, None)

    def schedule(self) -> Step | None:
        step = Step(next(self._numbers), self.pool, self.window)
        batch, ranked = step.batch, self._rank()
        admitted = ranked[: min(self.budget.tokens, self.budget.readouts)]
        self._starved = []
        for request in ranked:
            request.waited += 1
        for place, request in enumerate(admitted):
            # One token is kept for each of the others, so streams move while a long input is read.
            others = len(admitted) - place - 1
            rows = self.budget.tokens - len(batch.tokens) - others
            readouts = self.budget.readouts - len(batch.readouts) - others
            self._add(step, request, rows, readouts)
        return step if step.chunks or batch.copies else None

    def commit(self, step: Step, readings: list[Reading]) -> None:
        step.commit()
        self.steps += bool(step.batch.tokens)
        self.computed_tokens += len(step.batch.tokens)
        for request, rows, readouts, last in step.chunks:
            request.run.computed_tokens += rows
            request.failures = 0
            for number in readouts:
                if not request.done:
                    self._receive(request, readings[number])
            if last and not request.done:
                self._finish(request)

    def roll_back(self, steps: list[Step], error: Exception) -> None:
        """Takes back all steps in flight. Their requests are tried again, one at a time."""
        for step in steps:
            step.roll_back()
        for request in {chunk.request: None for step in steps for chunk in step.chunks}:
            if not request.done:
                request.rewind()
                request.failures += 1
                if request.failures >= ATTEMPTS:
                    self._fail(request, "internal", f"the forward pass failed: {error}")

    def break_deadlock(self) -> bool:
        """For when nothing can run. Fails the least important request that lacks a page."""
        if not self._starved:
            return False
        tokens = self.pool.total * PAGE_SIZE
        message = f"the KV pool of {tokens:,} tokens is full. Close contexts, or raise --kv-tokens."
        self._fail(self._starved.pop(), "out-of-memory", message)
        return True

    def _rank(self) -> list[Request]:
        """By priority, raised by one for each step waited; then the runs take turns."""
        turns: Counter[Run] = Counter()
        keys = {}
        for request in self.requests:
            if request.runnable:
                if request.failures:
                    return [request]
                turns[request.run] += 1
                keys[request] = (-request.run.priority - request.waited, turns[request.run])
        return sorted(keys, key=keys.__getitem__)

    def _add(self, step: Step, request: Request, rows: int, readouts: int) -> None:
        def place(page: Page) -> bool:
            if not (placed := self.pool.place(page)):
                self._starved.append(request)
            return placed

        sequence, first_row = request.sequence, len(step.batch.tokens)
        # Its last sample is still on the device, and goes from there straight into this step.
        fed = request.generates and request.launched > request.received
        feed = (first_row, request.last_readout)
        if fed:
            sequence.append([PLACEHOLDER])
        step.add(request, rows, readouts, place)
        if len(step.batch.tokens) > first_row:
            request.waited = 0
            if fed:
                step.batch.feeds.append(feed)
        elif fed:
            sequence.truncate(len(sequence) - 1)

    def _receive(self, request: Request, reading: Reading) -> None:
        if math.isnan(reading.logprob):
            message = "the model computed NaN. If it overflowed in float16, try another --dtype."
            request.rewind()
            return self._fail(request, "internal", message)
        request.receive(reading)
        if request.generates:
            sequence = request.sequence
            if len(sequence) == request.prompt_length + request.received:
                sequence.pages[-1].tokens[-1] = reading.token  # Over the placeholder.
            else:
                sequence.append([reading.token])
            self.changed[request] = None
            if reading.token in request.stop_tokens:
                self._finish(request)

    def _finish(self, request: Request) -> None:
        request.done = True
        del self.requests[request]
        self.changed[request] = None

    def _fail(self, request: Request, kind: str, message: str) -> None:
        request.progress.error.kind, request.progress.error.message = kind, message
        self._finish(request)
