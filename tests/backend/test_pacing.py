"""The engine's loop beside guests that pick their own tokens, on a simulated clock."""

import heapq
import itertools
import random
from queue import Empty
from types import SimpleNamespace

import pytest

from fake import fake_engine
from tartlet_backend.engine.connection import Connection
from tartlet_backend.protocol import backend_pb2 as pb

STEP = 0.007  # On the device, whatever its size.
LAUNCH = 0.0003  # On the host.
END = 2.0
UNREAD_STREAM = {"sampler": {}, "generate": {"max_tokens": 1000, "credit": 1}}


class Simulation:
    """It is the engine's inbox, and makes its device work in the background."""

    def __init__(self):
        self.engine = engine = fake_engine(pages=512, checked=False)
        self.device = engine.executor
        self.device.STEP_SECONDS = LAUNCH
        self._launch, self.device.launch = self.device.launch, self.launch
        engine.inbox = self
        self.random = random.Random(0)
        self.ids = itertools.count(1)
        self.due, self.free_at, self.steps = [], 0, 0
        self.long_steps = {}  # Their seconds, by their number.

    def launch(self, plan):
        launched = self._launch(plan)
        self.free_at = done = max(self.free_at, self.device.now) + self.long_steps.get(
            self.steps, STEP
        )
        self.steps += 1

        def finish():
            self.device.now = max(self.device.now, done)
            if self.device.now > END:
                raise SystemExit
            return launched.finish()

        return SimpleNamespace(read_out=launched.read_out, finish=finish)

    def qsize(self):
        return sum(at <= self.device.now for at, *_ in self.due)

    def get(self, block=True, timeout=None):
        if self.due and (timeout is None or self.due[0][0] <= self.device.now + timeout):
            at, _, work = heapq.heappop(self.due)
            self.device.now = max(self.device.now, at)
            return work
        self.device.now += timeout
        raise Empty

    def add_worker(self, start, reaction, then=None, **forward):
        """Its one guest sends its next request so long after each answer. Gives their times.

        `then` stands for `forward` after the first request.
        """
        answers, frames = [], itertools.count(1)

        def send(delay, settled, *commands):
            more = {"append": {"sequence": 1, "tokens": [7]}}
            fields = then if then and settled else forward
            asked = {"forward": {"id": next(self.ids), "sequence": 1} | fields}
            frame = pb.Commands(commands=[*commands, more, asked], settled=settled)
            work = lambda: self.engine.apply(connection, frame)  # noqa: E731
            heapq.heappush(self.due, (self.device.now + delay, next(self.ids), work))

        def receive(results):
            number = next(frames)
            if any(progress.done for progress in results.progress):
                assert not results.progress[0].HasField("error")
                answers.append(self.device.now)
                send(reaction * self.random.uniform(0.7, 1.3), number)

        self.engine.connections.append(connection := Connection(self.engine, receive))
        run = {"run": 1, "priority": 128, "tenant": "default"}
        send(start, 0, {"open_run": run}, {"create": {"sequence": 1, "run": 1}})
        return answers

    def periods(self, *reactions, start=0):
        """Of workers that begin one right after the other."""
        guests = [
            self.add_worker(start + LAUNCH * n, x, readouts=[0]) for n, x in enumerate(reactions)
        ]
        with pytest.raises(SystemExit):
            self.engine.run()
        return [(END - start) / len(times) for times in guests]


def test_guests_that_react_fast_end_up_in_one_batch():
    assert max(Simulation().periods(*[0.002] * 4)) < 1.5 * STEP


def test_a_worker_that_was_slow_long_ago_does_not_keep_them_apart():
    simulation = Simulation()
    simulation.add_worker(0, 0.02, readouts=[0], then=UNREAD_STREAM)
    assert max(simulation.periods(*[0.002] * 3, start=0.1)) < 1.6 * STEP


def test_those_that_take_nearly_a_step_seldom_form_more_than_two():
    assert max(Simulation().periods(*[0.006] * 4)) < 2.5 * STEP


@pytest.mark.parametrize("slow", [0.008, 0.01, 0.012, 9])
def test_a_slow_one_costs_a_fast_one_less_than_a_step_also_after_a_long_input(slow):
    simulation = Simulation()
    simulation.long_steps[4] = 0.05
    fast, _ = simulation.periods(0.001, slow)
    assert fast < 2 * STEP


@pytest.mark.parametrize("reaction", [0.001, 0.005, 0.1])
def test_beside_a_stream_the_device_does_not_wait_for_them(reaction):
    simulation = Simulation()
    simulation.add_worker(0, 0, sampler={}, generate={"max_tokens": 1000, "credit": 1000})
    simulation.add_worker(0.01, reaction, readouts=[0])
    with pytest.raises(SystemExit):
        simulation.engine.run()
    assert simulation.steps * STEP > 0.98 * END
