"""A model whose KV is a hash of all that a token saw, so that any wrong read changes the output.

As a hybrid, it also has a state: a hash of all tokens so far.
"""

from functools import reduce
from itertools import pairwise
from types import SimpleNamespace

from tartlet_backend.engine.loop import Engine
from tartlet_backend.kv.audit import audit
from tartlet_backend.kv.page import NOWHERE
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.states import States
from tartlet_backend.plan import NO_FEED, TOKEN
from tartlet_backend.plan.readouts import Readings
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.scheduler import Scheduler

GARBAGE = (-1, -1, -1)


def kv_of(token, position, seen, state=0):
    return token, position, hash((*seen, state) if state else tuple(seen))


def next_state(state, token):
    return hash((state, token))


def reading_of(kv):
    """A token out of three, and a number that tells the rest."""
    return hash(kv) % 3, float(hash(kv) % 1_000_003)


def turned(kv, shift):
    return kv[0], kv[1] + shift, kv[2]


class BruteForce:
    """A sequence that computes everything at once and shares nothing."""

    def __init__(self, window=None, kvs=(), visible=(), hybrid=False):
        self.window, self.kvs, self.visible, self.hybrid = window, list(kvs), list(visible), hybrid

    def part(self, indices):
        kept = ([values[i] for i in indices] for values in (self.kvs, self.visible))
        return BruteForce(self.window, *kept, self.hybrid)

    def fresh_kv(self, index, token, position):
        first = max(0, index + 1 - self.window) if self.window else 0
        seen = (self.kvs[i] for i in range(first, index) if self.visible[i])
        tokens = [*(kv[0] for kv in self.kvs[:index]), token] if self.hybrid else []
        return kv_of(token, position, seen, reduce(next_state, tokens, 0))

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


class StateStore:
    def __init__(self):
        self.slots, self.swap = {0: 0}, {}

    def run(self, plan, tokens, fails):
        """The state after each row."""
        runs = plan.runs.T.tolist()
        targets = [target for _, _, target in runs if target]
        assert len({*targets} - {source for _, source, _ in runs}) == len(targets)
        states = []
        for (depth, source, target), token in zip(runs, tokens, strict=True):
            states.append(next_state(states[-1] if depth else self.slots[source], token))
            if target:
                self.slots[target] = -1 if fails else states[-1]
        return states

    def swap_out(self, slot, swap_slot):
        self.swap[swap_slot] = self.slots.pop(slot)

    def swap_in(self, swap_slot, slot):
        self.slots[slot] = self.swap.pop(swap_slot)

    def clear_swap(self):
        self.swap.clear()

    def read(self, slot, swap_slot):
        return self.swap[swap_slot] if slot == NOWHERE else self.slots[slot]

    def write(self, data, slot):
        self.slots[slot] = data


class Device:
    """The executor, the store and the archive in one."""

    distributions, shifting_rounds = None, True
    STEP_SECONDS = 0.001

    def __init__(self):
        self.slots, self.swap, self.files, self.sampled = {}, {}, {}, []
        self.faults = []  # For the next steps: "launch" or "finish".
        self.poison = None  # A token that fails every step that it is in.
        self.plans, self.states = [], StateStore()
        self.now, self.surcharge = 0.0, lambda plan: 0  # Its clock, and what a step adds to it.

    def launch(self, plan):
        self.plans.append(plan)
        self.now += self.STEP_SECONDS + self.surcharge(plan)
        fault = "launch" if self.poison in plan.rows[TOKEN].tolist() else None
        fault = fault or (self.faults.pop(0) if self.faults else None)
        for target, values in [(target, self._block(source)) for source, target in plan.copies]:
            self._fill(target, [GARBAGE] * PAGE_SIZE if fault else values)
        own = []
        tokens = [t if f == NO_FEED else self.sampled[f] for t, f in plan.rows[:2].T.tolist()]
        is_hybrid = plan.given_runs is not None
        states = self.states.run(plan, tokens, fault) if is_hybrid else [0] * len(tokens)
        for rows, pages in zip(pairwise(plan.row_starts), pairwise(plan.page_starts), strict=True):
            slots = {
                number * PAGE_SIZE + at: (entry >> PAGE_SIZE) * PAGE_SIZE + at
                for number, entry in enumerate(plan.page_table[slice(*pages)].tolist())
                for at in range(PAGE_SIZE)
                if entry >> at & 1
            }
            for position, slot, offset, start in plan.rows[2:].T[slice(*rows)].tolist():
                span = range(start, offset)
                seen = (self.slots.get(slots[each], GARBAGE) for each in span if each in slots)
                kv = kv_of(tokens[len(own)], position, seen, states[len(own)])
                self.slots[slot] = GARBAGE if fault else kv
                stored = self.slots.get(slots[offset], GARBAGE)
                own.append(GARBAGE if is_hybrid and stored != kv else stored)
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

    def clear_swap(self):
        self.swap.clear()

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


def fake_engine(
    pages=64, swap=1000, cache=1000, window=None, overlap=True, checked=True, states=None, **budget
):
    """`states` are the counts of those in the pool and in the swap space."""
    device = Device()
    budget = Budget(**{"tokens": 32, "readouts": 16} | budget)
    pool = Pool(device, pages, swap, cache, states and States(device.states, *states, 4))
    scheduler = Scheduler(pool, budget, window)
    kind = CheckedEngine if checked else ThreadlessEngine
    return kind(scheduler, device, device, None, overlap, clock=lambda: device.now)
