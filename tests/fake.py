"""A model whose KV is a hash of all that a token saw, so that any wrong read changes the output."""

from itertools import pairwise
from types import SimpleNamespace

from tartlet_backend.engine.loop import Engine
from tartlet_backend.kv.audit import audit
from tartlet_backend.kv.page import NOWHERE
from tartlet_backend.kv.pool import Pool
from tartlet_backend.plan import NO_FEED, TOKEN
from tartlet_backend.plan.readouts import Readings
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.scheduler import Scheduler

GARBAGE = (-1, -1, -1)


def kv_of(token, position, seen):
    return token, position, hash(tuple(seen))


def reading_of(kv):
    """A token out of three, and a number that tells the rest."""
    return hash(kv) % 3, float(hash(kv) % 1_000_003)


def turned(kv, shift):
    return kv[0], kv[1] + shift, kv[2]


class BruteForce:
    """A sequence that computes everything at once and shares nothing."""

    def __init__(self, window=None, kvs=(), visible=()):
        self.window, self.kvs, self.visible = window, list(kvs), list(visible)

    def part(self, indices):
        return BruteForce(
            self.window, *([values[i] for i in indices] for values in (self.kvs, self.visible))
        )

    def fresh_kv(self, index, token, position):
        first = max(0, index + 1 - self.window) if self.window else 0
        return kv_of(token, position, (self.kvs[i] for i in range(first, index) if self.visible[i]))

    def append(self, tokens, positions=None):
        for number, token in enumerate(tokens):
            following = self.kvs[-1][1] + 1 if self.kvs else 0
            position = positions[number] if positions else following
            self.kvs.append(self.fresh_kv(len(self.kvs), token, position))
            self.visible.append(True)
        return self

    def read(self, index):
        return reading_of(self.fresh_kv(index, *self.kvs[index][:2]))

    def generate(self, count):
        return [self.append([self.read(len(self.kvs) - 1)[0]]).kvs[-1][0] for _ in range(count)]


class Device:
    """The executor, the store and the archive in one."""

    distributions, shifting_rounds = None, True
    STEP_SECONDS = 0.001

    def __init__(self):
        self.slots, self.swap, self.files, self.sampled = {}, {}, {}, []
        self.faults = []  # For the next steps: "launch" or "finish".
        self.poison = None  # A token that fails every step that it is in.
        self.plans = []
        self.now, self.surcharge = 0.0, lambda plan: 0  # Its clock, and what a step adds to it.

    def launch(self, plan):
        self.plans.append(plan)
        self.now += self.STEP_SECONDS + self.surcharge(plan)
        fault = "launch" if self.poison in plan.rows[TOKEN].tolist() else None
        fault = fault or (self.faults.pop(0) if self.faults else None)
        for target, values in [(target, self._block(source)) for source, target in plan.copies]:
            self._fill(target, [GARBAGE] * PAGE_SIZE if fault else values)
        own = []
        for rows, pages in zip(pairwise(plan.row_starts), pairwise(plan.page_starts), strict=True):
            slots = {
                number * PAGE_SIZE + at: (entry >> PAGE_SIZE) * PAGE_SIZE + at
                for number, entry in enumerate(plan.page_table[slice(*pages)].tolist())
                for at in range(PAGE_SIZE)
                if entry >> at & 1
            }
            for token, feed, position, slot, offset, start in plan.rows.T[slice(*rows)].tolist():
                span = range(start, offset)
                seen = (self.slots.get(slots[each], GARBAGE) for each in span if each in slots)
                kv = kv_of(token if feed == NO_FEED else self.sampled[feed], position, seen)
                self.slots[slot] = GARBAGE if fault else kv
                own.append(self.slots.get(slots[offset], GARBAGE))
        if fault == "launch":
            raise RuntimeError("injected")
        read = [reading_of(own[row]) for row in plan.readouts.rows]
        readings = Readings([(token, logprob, 0) for token, logprob in read])
        self.sampled = [token for token, _ in read] or self.sampled

        def finish():
            if fault:
                raise RuntimeError("injected")
            return readings

        return SimpleNamespace(read_out=lambda masks: None, finish=finish)

    def swap_out(self, block, slot):
        self.swap[slot] = self._block(block)
        self._fill(block, [GARBAGE] * PAGE_SIZE)

    def swap_in(self, slot, block):
        self._fill(block, self.swap[slot])

    def read(self, addresses):
        return [
            (self.swap[slot] if block == NOWHERE else self._block(block))[at]
            for block, slot, at in addresses
        ]

    def shift_keys(self, data, shifts):
        data[:] = map(turned, data, shifts)

    def write(self, data, slots):
        self.slots |= zip(slots, data, strict=True)

    def save(self, order, data):
        self.files[order.path] = order.state, data

    def load(self, order):
        if order.path not in self.files:
            raise TartletError("not-found", "no such snapshot")
        return self.files[order.path]

    def end_load(self, order):
        pass

    def _block(self, block):
        return [self.slots.get(block * PAGE_SIZE + at, GARBAGE) for at in range(PAGE_SIZE)]

    def _fill(self, block, values):
        self.slots |= enumerate(values, block * PAGE_SIZE)


class ThreadlessEngine(Engine):
    def _in_background(self, work, then):
        self.inbox.put(lambda: then(work))


class CheckedEngine(ThreadlessEngine):
    def step(self):
        busy = super().step()
        assert audit(self.scheduler.pool) == []
        return busy


def fake_engine(pages=64, swap=1000, cache=1000, window=None, overlap=True, checked=True, **budget):
    device = Device()
    budget = Budget(**{"tokens": 32, "readouts": 16} | budget)
    scheduler = Scheduler(Pool(device, pages, swap, cache), budget, window)
    kind = CheckedEngine if checked else ThreadlessEngine
    return kind(scheduler, device, device, None, overlap, clock=lambda: device.now)
