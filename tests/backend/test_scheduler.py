"""Scheduling, the prefix cache and memory pressure, on a model that tells any wrong read."""

import random

import pytest

from driver import Driver
from fake import BruteForce, fake_engine
from tartlet_backend.plan import ADAPTER_SLOTS


def start(**options):
    return Driver(fake_engine(**options))


def text(number, length):
    return [number + 10] * length


def alone(prompt, count, window=None):
    return BruteForce(window).append(prompt).generate(count)


def cached(driver, prompt, **options):
    """Runs a prompt to its end, and gives the size of its hit."""
    sequence = driver.create(prompt, **options)
    (result,) = driver.finish(driver.generate(sequence, 1))
    driver.send(drop=sequence)
    return result.cached_tokens


def test_the_longest_prefix_of_full_pages_is_a_hit():
    driver, base = start(), list(range(100))
    assert cached(driver, base) == 0
    assert cached(driver, base[:70] + text(0, 30)) == 64  # It parts from the first within a page.
    assert cached(driver, base[:70] + text(0, 40)) == 96
    assert cached(driver, base) == 96
    assert cached(driver, base[:32]) == 31  # The last token is run again for its readout.


def test_the_same_tokens_in_another_context_are_no_hit():
    driver, prompt = start(), text(0, 40)
    assert cached(driver, prompt, positions=range(1, 41)) == 0
    hidden = driver.create(prompt[:8])
    driver.send(hide={"sequence": hidden, "start": 0, "stop": 2})
    driver.append(hidden, prompt[8:])
    private = driver.create(prompt)
    driver.send(configure={"sequence": private, "prefix_cache": False})
    driver.finish(driver.generate(hidden, 1), driver.generate(private, 1))
    assert cached(driver, prompt, run=driver.open_run(tenant="other")) == 0
    assert [cached(driver, prompt), cached(driver, prompt, positions=range(1, 41))] == [0, 0]
    assert cached(driver, prompt) == 32


def test_identical_prompts_that_arrive_together_are_computed_once():
    driver = start()
    requests = [
        driver.generate(driver.create(text(0, 98), run=driver.open_run()), 1) for _ in range(5)
    ]
    assert {result.tokens[0] for result in driver.finish(*requests)} == {*alone(text(0, 98), 1)}
    assert driver.engine.status().computed_tokens == 96 + 5 * 2


def test_eviction_takes_the_oldest_leaves_and_never_a_page_in_use():
    driver = start(pages=10, swap=0)
    held = driver.create(text(9, 33))
    driver.finish(driver.forward(held))
    cached(driver, text(0, 49))
    cached(driver, text(1, 33))
    cached(driver, text(2, 49))  # Needs four pages where two are free.
    assert [cached(driver, text(1, 33)), cached(driver, text(0, 49))] == [32, 16]
    assert driver.finish(driver.generate(held, 3))[0].tokens == alone(text(9, 33), 3)


@pytest.mark.parametrize(("limit", "hit"), [(0, 0), (2, 32)])
def test_the_cache_can_be_capped_or_turned_off(limit, hit):
    driver = start(cache=limit)
    assert [cached(driver, text(0, 99)), cached(driver, text(0, 99))] == [0, hit]
    assert driver.engine.status().pages.cached == limit


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_need_four_times_the_pool_finish_and_compute_nothing_twice(overlap):
    driver, prompts = start(pages=24, overlap=overlap), [text(n, 20) for n in range(16)]
    swaps, swap_in = [], driver.engine.executor.swap_in
    driver.engine.executor.swap_in = lambda *where: swaps.append(swap_in(*where))
    requests = [driver.generate(driver.create(p, run=driver.open_run()), 75) for p in prompts]
    assert [result.tokens for result in driver.finish(*requests)] == [alone(p, 75) for p in prompts]
    assert driver.engine.status().computed_tokens == 16 * 94
    assert 0 < len(swaps) < 3 * 16 * 6, "each page comes back a few times, not at every step"
    driver.close()


def test_in_a_crowded_pool_a_newcomer_does_not_pass_a_request_that_has_waited():
    driver = start(pages=8, cache=0, tokens=512, overlap=False)
    first, waiting, newcomer = (driver.create(text(n, 100)) for n in range(3))
    requests = [driver.forward(first), driver.forward(waiting)]
    driver.step()
    requests.append(driver.forward(newcomer))
    driver.step()
    assert [driver.results[request].done for request in requests] == [True, True, False]


def test_idle_sequences_are_swapped_by_priority_and_last_use():
    driver = start(pages=8, cache=0)
    idle = [
        driver.create(text(n, 32), run=driver.open_run(p)) for n, p in enumerate([200, 9, 9, 5])
    ]
    for sequence in idle:
        driver.finish(driver.forward(sequence))
    driver.finish(driver.forward(driver.create(text(5, 64))))
    resident = [driver.connection.sequences[s][0].pages[0].block >= 0 for s in idle]
    assert resident == [True, False, True, False] and driver.engine.status().pages.swapped == 4


def progress_after(driver, steps, *requests):
    for _ in range(steps):
        driver.step()
    return [len(driver.results[request].tokens) for request in requests]


def test_two_hundred_forks_do_not_crowd_out_a_single_stream():
    driver = start(pages=400, readouts=8, overlap=False, window=4)
    forks = [driver.generate(driver.create([n]), 900) for n in range(200)]
    single = driver.generate(driver.create([1], run=driver.open_run()), 900)
    mine, *theirs = progress_after(driver, 100, single, *forks)
    assert mine == 100 and min(theirs) > 0


def test_streams_and_short_inputs_move_while_a_long_input_is_read_in_chunks():
    driver = start(tokens=32, overlap=False, window=4)
    long = driver.generate(driver.create(text(0, 600), run=driver.open_run()), 1)
    short = driver.generate(driver.create(text(1, 20), run=driver.open_run()), 50)
    assert progress_after(driver, 10, long, short) == [0, 10]
    assert {plan.row_count for plan in driver.engine.executor.plans} == {32}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("when", ["launch", "finish"])
def test_a_retry_after_a_failed_step_equals_a_clean_run(when, overlap):
    for step in range(12):
        driver = start(window=20, overlap=overlap)
        driver.engine.executor.faults = [None] * step + [when]
        parent = driver.create(text(0, 45))
        requests = [driver.generate(sequence, 12) for sequence in (parent, driver.fork(parent, 40))]
        results = driver.finish(*requests)
        assert [result.tokens for result in results] == [
            alone(text(0, n), 12, 20) for n in (45, 40)
        ]
        assert not driver.engine.executor.faults


def test_a_request_that_keeps_failing_fails_alone_with_what_waits_behind_it():
    driver = start()
    driver.engine.executor.poison = 666
    hidden = driver.create([666, 2, 3])
    driver.send(hide={"sequence": hidden, "start": 0, "stop": 1})
    sequences = driver.create([1, 2]), driver.create([1, 666]), hidden
    good, *bad = driver.finish(*(driver.generate(sequence, 9) for sequence in sequences))
    assert good.tokens == alone([1, 2], 9) and [r.error.kind for r in bad] == ["internal"] * 2
    driver.close()


def test_a_sequence_dropped_in_the_middle_of_a_step_gives_nothing_to_another():
    driver = start(pages=3, swap=0, cache=0)
    run = driver.open_run()
    gone = driver.generate(driver.create(text(0, 40), run=run), 5)
    driver.step()
    driver.step()
    driver.send(close_run=run)
    assert driver.finish(driver.generate(driver.create(text(1, 40)), 5))[0].tokens == alone(
        text(1, 40), 5
    )
    assert not driver.results[gone].tokens


@pytest.mark.parametrize("damage", ["leak", "double", "count", "length"])
def test_the_check_finds_what_is_wrong(damage):
    driver = start()
    driver.finish(driver.forward(number := driver.create(text(0, 20))))
    pool, (sequence, _) = driver.engine.scheduler.pool, driver.connection.sequences[number]
    assert not driver.engine.status(check=True).problems
    if damage == "leak":
        pool.free.pop()
    elif damage == "double":
        pool.free.append(sequence.pages[0].block)
    elif damage == "count":
        sequence.pages[1].references += 1
    else:
        sequence.starts[-1] += 1
    assert driver.engine.status(check=True).problems


def test_input_is_read_in_small_chunks_only_while_a_stream_waits():
    driver = start(beside_streams=4)
    plans = driver.engine.executor.plans
    stream = driver.generate(driver.create([1]), 3)
    results = driver.finish(stream, driver.generate(driver.create(text(0, 100)), 1))
    assert [plan.row_count for plan in plans] == [6, 6, 6, 32, 32, 21]
    assert [list(r.tokens) for r in results] == [alone([1], 3), alone(text(0, 100), 1)]


@pytest.mark.parametrize("seed", range(12))
def test_streams_that_pause_while_their_forks_come_and_go_read_only_their_own_pages(seed):
    """A fork can copy a paused stream's last page for it, and free the block that it had."""
    chance, driver = random.Random(seed), start(pages=200, cache=0)
    prompts = [text(n, chance.randint(1, 20)) for n in range(3)]
    sequences, forks = [driver.create(prompt) for prompt in prompts], []
    order = {"sampler": {}, "generate": {"max_tokens": 40, "credit": 2}}
    streams = [driver.forward(sequence, **order) for sequence in sequences]
    while not all(driver.results[stream].done for stream in streams):
        n = chance.randrange(3)
        if chance.random() < 0.2:
            driver.send(credit={"id": streams[n], "steps": chance.randint(1, 3)})
        if chance.random() < 0.7:
            length = len(prompts[n]) + len(driver.results[streams[n]].tokens)
            fork = driver.fork(sequences[n], length := max(1, length - chance.randint(0, 2)))
            forks.append((fork, driver.forward(fork, readouts=[length - 1], sampler={})))
        driver.step()
        for fork, request in forks[:]:
            if driver.results[request].done and chance.random() < 0.7:
                forks.remove((fork, request))
                driver.send(drop=fork)
    assert [driver.results[s].tokens for s in streams] == [alone(p, 40) for p in prompts]


def test_adapters_that_outnumber_the_slots_get_about_equal_turns():
    driver, streams = start(pages=600, window=4), []
    for n in range(ADAPTER_SLOTS + 4):
        sequence = driver.create(run=driver.open_run())
        driver.send(configure={"sequence": sequence, "variant": {"adapter": str(n)}})
        driver.append(sequence, [n])
        streams.append(driver.generate(sequence, 900))
    lengths = progress_after(driver, 290, *streams)
    assert max(lengths) - min(lengths) <= 34


@pytest.mark.parametrize("stop_tokens", [[], [0]])
def test_a_generation_that_reports_seldom_gives_the_same_tokens_and_fills_the_cache(stop_tokens):
    driver, prompt = start(overlap=True), text(0, 21)
    order = {"max_tokens": 70, "credit": 70, "report_every": 32, "stop_tokens": stop_tokens}
    (result,) = driver.finish(driver.forward(driver.create(prompt), sampler={}, generate=order))
    expected = alone(prompt, 70)
    expected = expected[: expected.index(0) + 1] if stop_tokens else expected
    assert result.tokens == expected
    assert cached(driver, [*prompt, *expected[:-1], 7]) == (20 + len(expected)) // 16 * 16
