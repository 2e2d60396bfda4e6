"""Random mixes of clients, each of which comes again as soon as its request has ended."""

import random

import pytest

from driver import Driver
from fake import BruteForce, fake_engine
from stack import FUZZ
from tartlet_backend.engine import loop
from tartlet_backend.kv.store import Saved
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import pages_for

WINDOW = 2


def generates(driver, run, tokens, count):
    """Like the other clients, it yields each request, and returns what the last should give."""
    yield driver.generate(driver.create(tokens, run=run), count)
    return BruteForce(WINDOW).append(tokens).generate(count)


def compaction(tokens):
    keep = range(len(tokens) // 4, len(tokens))
    return {"keep": keep, "state": {"tokens": tokens[keep.start :], "positions": keep}}


def compacts(driver, run, tokens, count):
    fork = driver.fork(original := driver.create(tokens, run=run), len(tokens))
    yield driver.forward(fork, compact=(order := compaction(tokens)))
    driver.send(drop=original)
    driver.append(fork, [1])
    yield driver.generate(fork, count)
    return BruteForce(WINDOW).append(tokens).part(order["keep"]).append([1]).generate(count)


def replays(driver, run, tokens, count):
    sequence = driver.create(tokens, run=run)
    driver.send(recompact={"sequence": sequence, "compact": (order := compaction(tokens))})
    driver.append(sequence, [1])
    yield driver.generate(sequence, count)
    return BruteForce(WINDOW).append(tokens).part(order["keep"]).append([1]).generate(count)


def loads(driver, run, tokens, count):
    model = BruteForce(WINDOW).append(tokens)
    state = pb.State(tokens=tokens, positions=range(len(tokens)))
    driver.engine.executor.files[path := str(run)] = state, Saved(model.kvs[:])
    yield driver.forward(sequence := driver.create(run=run), load={"path": path})
    yield driver.generate(sequence, count)
    return model.generate(count)


def keeps(driver, run, tokens, count):
    yield driver.forward(sequence := driver.create(tokens, run=run))
    fork = driver.fork(sequence, len(tokens))
    first, indices = len(tokens) // 2, range(len(tokens))[len(tokens) // 2 :][-20:]
    driver.send(keep={"sequence": sequence, "first": first, "indices": indices})
    driver.send(drop=fork)
    driver.append(sequence, [1])
    yield driver.generate(sequence, count)
    model = BruteForce(WINDOW).append(tokens).part([*range(first), *indices])
    return model.append([1]).generate(count)


class Client:
    def __init__(self, driver, kind, length, count, **run):
        self.driver, self.kind, self.length, self.count = driver, kind, length, count
        self.options, self.pages = run, pages_for(length + count + 1)
        self.successes, self.errors, self.may_be_refused = 0, [], False
        self.arrive()

    def __repr__(self):
        return f"{self.kind.__name__} {self.length}+{self.count} {self.options} {self.errors[:3]}"

    def arrive(self):
        self.run = self.driver.open_run(**self.options)
        self.work = self.kind(self.driver, self.run, [self.run] * self.length, self.count)
        self.request = next(self.work)

    @property
    def is_served(self):
        return self.successes or (self.errors and self.may_be_refused)

    def go_on(self):
        if not (result := self.driver.results[self.request]).done:
            return
        if result.error.kind:
            self.errors.append(result.error.kind)
        else:
            try:
                self.request = next(self.work)
                return
            except StopIteration as end:
                assert result.tokens == end.value
                self.successes += 1
        self.driver.send(close_run=self.run)
        self.arrive()


def start(draw, seed, **options):
    engine = fake_engine(
        tokens=draw.choice([4, 16, 64]),
        readouts=draw.choice([1, 4, 64]),
        beside_streams=draw.choice([1, 8, 1000]),
        overlap=draw.random() < 0.5,
        checked=seed % 8 == 7,
        window=WINDOW,
        **options,
    )
    return Driver(engine)


def draw_clients(driver, draw, kinds, lengths, most):
    weights = {name: draw.choice([0.5, 1, 4]) for name in "abc"[: draw.randint(1, 3)]}
    clients = []
    for _ in range(draw.randint(2, most)):
        shape = map(draw.choice, (kinds, lengths, [1, 4, 30]))
        tenant, priority = draw.choice([*weights]), draw.choice([96, 128, 129, 160])
        options = {"tenant": tenant, "priority": priority, "weight": weights[tenant]}
        clients.append(Client(driver, *shape, **options))
    return clients


def serve(driver, clients, others=()):
    for _ in range(20_000):
        driver.step()
        while not driver.engine.inbox.empty():
            driver.engine.inbox.get()()
        for client in [*clients, *others]:
            client.go_on()
        if all(client.is_served for client in clients):
            return
    pytest.fail(f"these starved: {[client for client in clients if not client.is_served]}")


@pytest.mark.parametrize("seed", range(24 * FUZZ))
def test_nobody_starves_or_fails_under_any_mix_of_lengths_priorities_and_tenants(seed):
    draw = random.Random(seed)
    driver = start(draw, seed, pages=draw.choice([12, 30, 2000]), swap=draw.choice([0, 10, 2000]))
    clients = draw_clients(driver, draw, [generates], [1, 5, 40, 150], 10)
    serve(driver, clients)
    assert not any(client.errors for client in clients)
    driver.close()


@pytest.mark.parametrize("seed", range(40 * FUZZ))
def test_nobody_starves_beside_moves_with_the_swap_space_full(seed, monkeypatch):
    """Idle KV that can't be computed again fills the swap space. Some clients can never succeed."""
    monkeypatch.setattr(loop, "GRACE_SECONDS", 0)
    draw = random.Random(seed)
    pages, swap = draw.choice([24, 40]), draw.choice([0, 4, 10])
    driver = start(draw, seed, pages=pages, swap=swap)
    for number in range(swap + 2):
        sequence = driver.create([number] * 9, run=driver.open_run(tenant=f"idle{number}"))
        driver.send(hide={"sequence": sequence, "start": 0, "stop": 1})
        driver.finish(driver.forward(sequence))
    kinds = [generates, compacts, replays, loads, keeps]
    clients = draw_clients(driver, draw, kinds, [5, 40, 150], 8)
    for client in clients:  # Moved KV can't be dropped, so it may really leave no room.
        moved = sum(each.pages for each in clients if each.kind is not generates)
        client.may_be_refused = client.pages + moved > 0.75 * pages
    kinds = draw.sample([loads, compacts], draw.randint(0, 2))
    hopeless = [Client(driver, kind, 16 * pages - 8, 1, tenant="z") for kind in kinds]
    serve(driver, clients, hopeless)
    assert {error for client in clients for error in client.errors} <= {"out-of-memory"}
    assert not any(client.successes for client in hopeless)
    driver.close()
