"""How a worker shares its thread. The guests here only say what their slices would have cost."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from tartlet.config import Settings
from tartlet.host.run import Run
from tartlet.sandbox import guest as guest_module
from tartlet.sandbox.time_slicing import Pace, TimeSlicer


def shares(*guests, slices=3000):
    """Each guest is a tenant, its weights and its pace. Gives each one's part of the time."""
    spent = Counter()

    async def run():
        slicer, done = TimeSlicer(lambda: None, lambda *_: False), asyncio.Event()

        def run_slice(number):
            spent[number] += 1
            if spent.total() == slices:
                done.set()
            return not done.is_set()

        for number, (tenant, weights, pace) in enumerate(guests):
            each = SimpleNamespace(tenant=tenant, weights=weights, pace=pace, last_cost=0.002)
            each.run_slice = lambda number=number: run_slice(number)
            slicer.wake(each)
        await done.wait()

    asyncio.run(run())
    return [spent[number] / spent.total() for number in range(len(guests))]


@pytest.mark.parametrize("theirs", list(Pace))
@pytest.mark.parametrize("ours", [Pace.REACTING, Pace.HOGGING])
def test_tenants_share_by_weight_however_many_guests_they_have(ours, theirs):
    crowd = [("a", (1, 100), theirs)] * 30
    assert shares(("b", (3, 1), ours), *crowd)[0] == pytest.approx(0.75, abs=0.03)


def test_a_tenants_guests_share_by_their_own_weights():
    guests = [("a", (1, weight), Pace.HOGGING) for weight in (1, 1, 2, 4)]
    assert shares(*guests) == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 2], abs=0.01)


@pytest.mark.parametrize(("pause", "pace"), [(0.001, Pace.HOGGING), (0.05, Pace.REACTING)])
def test_short_pauses_between_bursts_do_not_hide_a_hog(monkeypatch, pause, pace):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.thread_time = lambda: clock.now

    def burst():
        clock.now += 0.015
        fiber.blocked_on = asyncio.Future()

    fiber = SimpleNamespace(resume=burst)
    monkeypatch.setattr(guest_module, "time", clock)
    monkeypatch.setattr(guest_module, "Fiber", lambda *_: fiber)

    async def run():
        nothing = SimpleNamespace(measure=int, charge=id, wake=id, cpu_seconds=0)
        guest = guest_module.Guest(None, nothing, nothing, run := Run(Settings(), {}, print))
        for _ in range(40):
            guest.run_slice()
            clock.now += pause
            run.busy_seconds = 0  # As `wait` does.
            fiber.blocked_on.set_result(None)
            await asyncio.sleep(0)
        return guest.pace

    assert asyncio.run(run()) == pace


def test_a_hog_weighs_a_sixteenth_beside_its_tenants_other_guests():
    found = shares(("a", (1, 4), Pace.HOGGING), ("a", (1, 1), Pace.COMPUTING))
    assert found == pytest.approx([0.2, 0.8], abs=0.01)
