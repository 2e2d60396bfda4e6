"""Who gets how much of the device. The clock is the fake device's, so nothing here is timed."""

import pytest

from driver import Driver
from fake import fake_engine
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.budget import Rates

FOR_EVER = 100_000


def start(**options):
    options = {"pages": 10_000, "overlap": False, "window": 2, "checked": False} | options
    return Driver(fake_engine(**options))


def streams(driver, count, tenant="default", priority=128, sampler=None, **options):
    """Each in a run of its own."""
    runs = (driver.open_run(priority, tenant, **options) for _ in range(count))
    return [driver.generate(driver.create([1], run=run), FOR_EVER, sampler) for run in runs]


def tokens_in(driver, steps, *groups):
    def counts():
        return [sum(len(driver.results[each].tokens) for each in group) for group in groups]

    before = counts()
    for _ in range(steps):
        driver.step()
    return [after - old for old, after in zip(before, counts(), strict=True)]


def rows_until(driver, request):
    """Of each step."""
    plans = driver.engine.executor.plans
    plans.clear()
    while not driver.results[request].done:
        driver.step()
    return [plan.row_count for plan in plans]


def prompt(driver, length, run, count=1):
    return driver.generate(driver.create([next(driver.ids)] * length, run=run), count)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_small_tenant_gets_short_steps_beside_300_streams_at_the_highest_priority(overlap):
    driver = start(tokens=512, readouts=256, overlap=overlap)
    greedy = streams(driver, 300, "a", 255)
    tokens_in(driver, 5)
    assert driver.engine.executor.plans[-1].row_count == 256
    rows = rows_until(driver, prompt(driver, 20, driver.open_run(0, "b"), 8))
    assert len(rows) <= 10 and 28 <= min(rows) <= max(rows) <= 42
    tokens_in(driver, 6)
    assert tokens_in(driver, 4, greedy) == [4 * 256], "alone again, it has the whole device"


@pytest.mark.parametrize("weight", [0.1, 1, 3])
def test_tenants_share_by_weight_whatever_their_runs_and_priorities(weight):
    driver = start(readouts=8)
    groups = streams(driver, 60, "a", 255), streams(driver, 60, "b", 0, weight=weight)
    ours, theirs = tokens_in(driver, 200, *groups)
    assert ours + theirs == 1600 and theirs / ours == pytest.approx(weight, rel=0.05)


def test_a_tenant_that_reads_prompts_and_one_that_decodes_get_equal_parts():
    driver = start(tokens=16)
    decoding = streams(driver, 50, "a")
    prompt(driver, 900, driver.open_run(tenant="b"))
    (decoded,) = tokens_in(driver, 80, decoding)
    assert decoded == pytest.approx(80 * 16 / 2, rel=0.1)


def test_a_long_context_costs_more_than_a_short_one():
    driver = start(readouts=1, tokens=4096)
    long = prompt(driver, 1536, driver.open_run(tenant="a"), FOR_EVER)
    driver.step()
    ours, theirs = tokens_in(driver, 60, [long], streams(driver, 4, "b"))
    assert theirs / ours == pytest.approx(3, rel=0.15)


def test_an_idle_tenant_saves_nothing_up():
    driver = start(readouts=4)
    late = driver.open_run(tenant="b")
    driver.finish(prompt(driver, 5, late))
    busy = streams(driver, 10, "a")
    tokens_in(driver, 100)
    assert tokens_in(driver, 10, busy, streams(driver, 10, "b")) == pytest.approx([20, 20], abs=2)


@pytest.mark.parametrize("gap", [1, 16, 48])
@pytest.mark.parametrize("in_one_run", [False, True])
def test_a_weight_doubles_with_every_16_points_of_priority(gap, in_one_run):
    driver = start(readouts=2)
    requests = []
    for priority in [128 + gap] + [128] * 19:
        sequence = driver.create([1], run=None if in_one_run else driver.open_run())
        driver.send(configure={"sequence": sequence, "priority": priority})
        requests.append(driver.generate(sequence, FOR_EVER))
    high, low = tokens_in(driver, 600, requests[:1], requests[1:])
    cost = (1 + high / 2 / 768) / (1 + low / 19 / 2 / 768)  # Its context grows faster.
    assert high * cost / (low / 19) == pytest.approx(2 ** (gap / 16), rel=0.05)


def test_a_run_with_many_forks_and_a_point_more_leaves_the_others_their_share():
    driver = start(readouts=8)
    run = driver.open_run(129)
    forks = [driver.generate(driver.create([1], run=run), FOR_EVER) for _ in range(200)]
    ours, theirs = tokens_in(driver, 200, forks, streams(driver, 15))
    assert ours / (theirs / 15) == pytest.approx(1.1, abs=0.1)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (40, 40, 40), (3, 90, 20)])
def test_of_work_that_arrives_together_the_higher_priority_starts_first(lengths):
    driver = start(tokens=1)
    runs = [driver.open_run(priority) for priority in (128, 130, 129)]
    for run, length in zip(runs, lengths, strict=True):
        prompt(driver, length, run)
    begun = {}
    while driver.step():
        begun |= {run: None for run in runs if driver.connection.runs[run].computed_tokens}
    assert next(iter(begun)) == runs[1] and len(begun) == 3
    assert len(set(lengths)) > 1 or list(begun) == [runs[1], runs[2], runs[0]]


def test_equal_prompts_are_read_one_after_the_other():
    driver = start(tokens=32)
    requests = [prompt(driver, 320, driver.open_run()) for _ in range(3)]
    assert [len(rows_until(driver, request)) for request in requests] == [10, 10, 10]


@pytest.mark.parametrize("priority", [0, 128])
def test_a_long_prompt_keeps_a_third_of_the_input_beside_short_ones_that_keep_coming(priority):
    driver = start(tokens=512, beside_streams=64)
    long = prompt(driver, 1500, driver.open_run(priority))
    shorts = []
    finished = 0
    while not driver.results[long].done:
        driver.step()
        finished += sum(driver.results[each].done for each in shorts)
        shorts = [each for each in shorts if not driver.results[each].done]
        shorts += [prompt(driver, 100, driver.open_run(), 4) for _ in range(8 - len(shorts))]
    assert driver.engine.status().computed_tokens < 3.2 * 1500
    assert finished >= 10, "short prompts pass it"


@pytest.mark.parametrize("tenant", ["default", "other"])
def test_a_costly_sampler_takes_half_of_the_time_and_all_of_it_when_alone(tenant):
    """Its readout takes as long as 50 plain steps."""
    driver = start()
    device = driver.engine.executor
    listed = round(50 * device.STEP_SECONDS / Rates().listed)
    device.surcharge = lambda plan: 50 * device.STEP_SECONDS * len(plan.readouts.options)
    costly = streams(driver, 1, tenant, sampler={"shaping": {"banned": [7] * listed}})
    assert tokens_in(driver, 5, costly) == [5]
    ours, theirs = tokens_in(driver, 300, costly, streams(driver, 1))
    assert theirs == 300 and 5 <= ours <= 7


def test_a_slightly_costly_sampler_among_many_runs_never_sits_out():
    driver = start(readouts=64, tokens=64)
    listed = round(0.1 * driver.engine.executor.STEP_SECONDS / Rates().listed)
    ordinary = streams(driver, 1, sampler={"shaping": {"banned": [7] * listed}})
    streams(driver, 50)
    assert tokens_in(driver, 200, ordinary) == [200]


def test_a_guest_whose_commands_are_slow_waits_until_others_have_had_as_long():
    driver = start()
    device, echoes = driver.engine.executor, []
    slow = driver.open_run(tenant="slow")
    sequence = driver.create([1] * 4, run=slow)
    driver.finish(driver.forward(sequence))
    streams(driver, 1)
    read = device.read

    def read_slowly(addresses):
        device.now += 40 * device.STEP_SECONDS
        return read(addresses)

    device.read = read_slowly
    driver.send(keep={"sequence": sequence, "first": 1, "indices": [2]})
    driver.step()
    driver.connection._send = lambda results: echoes.extend(results.echoes)
    driver.send(echo=slow)
    steps = next(count for count in range(1, 100) if driver.step() and echoes)
    assert 25 <= steps <= 40


def test_each_tenant_has_its_figures():
    driver = start(readouts=1, cache=0)
    first, second = (prompt(driver, 20, driver.open_run(tenant=t, weight=2), 3) for t in "ab")
    driver.finish(first, second)
    found = driver.engine.status(tenants=True).tenants
    waited = found["a"].waited_seconds + found["b"].waited_seconds
    assert waited / driver.engine.executor.STEP_SECONDS == pytest.approx(5, abs=2)
    found["a"].ClearField("waited_seconds")
    assert found["a"] == pb.Status.Tenant(weight=2, computed_tokens=22, pages_in_use=2)
    assert not driver.engine.status().tenants


@pytest.mark.parametrize("pages", [10_000, 2])
def test_the_lowest_priority_is_served_beside_the_highest(pages):
    driver = start(readouts=1, pages=pages)
    low, high = driver.open_run(0), driver.open_run(144)
    request = prompt(driver, 20, low)
    for steps in range(2, 40_000):
        if driver.results[request].done:
            return
        if steps % 2 == 0:
            sequence = driver.create([1], run=high)
            other = driver.generate(sequence, 2)
        driver.step()
        if steps % 2:
            driver.send(cancel=other)
            driver.send(drop=sequence)
    pytest.fail("it starved")
