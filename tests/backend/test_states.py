"""What checkpoints save, on a model whose state is a hash. The state machine tests the rest."""

import random

import pytest

from driver import Driver
from fake import BruteForce, fake_engine

PROMPT = random.Random(0).choices(range(100), k=2000)
INTERVAL = 256


def start(states=(64, 100), tokens=512, **options):
    return Driver(fake_engine(1000, states=states, tokens=tokens, checked=False, **options))


def expected(tokens, count):
    return BruteForce(window=1, hybrid=True).append(tokens).generate(count)


def computed(driver, *requests):
    """The rows that it takes to finish them."""
    before = driver.engine.scheduler.computed_tokens
    assert not any(result.error.message for result in driver.finish(*requests))
    assert driver.engine.status(check=True).problems == []
    return driver.engine.scheduler.computed_tokens - before


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("own", [0, 3])
@pytest.mark.parametrize("states", [(64, 0), (6, 100)])
def test_forks_compute_their_prompt_once(overlap, own, states):
    driver = start(states, overlap=overlap, readouts=256)
    root = driver.create(PROMPT)
    forks = [driver.fork(root, 2000) for _ in range(16)]
    for number, fork in enumerate(forks):
        driver.append(fork, [number] * own)
    requests = [driver.generate(fork, 5) for fork in forks]
    assert computed(driver, *requests) <= 2000 + 16 * (own + 5)
    assert max(plan.row_count for plan in driver.engine.executor.plans) == 512


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("same_context", [False, True])
def test_a_second_turn_computes_its_new_tokens_and_less_than_two_pages(overlap, same_context):
    driver = start(overlap=overlap)
    (reply,) = driver.finish(driver.generate(sequence := driver.create(PROMPT[:700]), 60))
    if not same_context:
        driver.send(drop=sequence)
        sequence = driver.create(PROMPT[:700] + reply.tokens[:])
    driver.append(sequence, PROMPT[:30])
    rows = computed(driver, request := driver.generate(sequence, 1))
    assert rows == 31 if same_context else rows < 30 + 32
    assert driver.results[request].cached_tokens == (0 if same_context else 790 - rows)


@pytest.mark.parametrize("overlap", [False, True])
def test_long_chats_do_not_push_out_each_others_last_checkpoints(overlap):
    """They pass 35 intervals. Going back within the newest still costs less than one."""
    driver = start((24, 0), overlap=overlap)
    chats = [[100 + number, *PROMPT[:1899]] for number in range(5)]
    for chat in chats:
        (reply,) = driver.finish(driver.generate(sequence := driver.create(chat), 20))
        driver.send(drop=sequence)
        chat += reply.tokens
    for chat in [*(chat + PROMPT[:30] for chat in chats), chats[-1][:1600]]:
        rows = computed(driver, driver.generate(sequence := driver.create(chat), 1))
        driver.send(drop=sequence)
        assert rows == 1600 % INTERVAL if len(chat) == 1600 else rows < 30 + 32


def test_a_turn_whose_history_was_rewritten_computes_at_most_one_interval_more():
    driver = start()
    driver.finish(driver.generate(sequence := driver.create(PROMPT[:1000]), 100))
    driver.send(truncate={"sequence": sequence, "length": 700})
    driver.append(sequence, PROMPT[:30])
    assert computed(driver, driver.generate(sequence, 1)) == 700 % INTERVAL + 30


def test_prompts_that_part_within_an_interval_share_their_start_from_the_third_on():
    driver = start()
    rows = []
    for number in range(3):
        sequence = driver.create(PROMPT[:200] + [100 + number] * 40)
        rows.append(computed(driver, request := driver.generate(sequence, 1)))
        assert driver.results[request].cached_tokens == 240 - rows[-1]
        driver.send(drop=sequence)
    assert rows == [240, 240, 48]


def test_a_readout_at_an_old_token_writes_no_kv():
    driver = start()
    driver.finish(driver.forward(sequence := driver.create(PROMPT[:600])))
    stored = {slot: kv for slot, kv in driver.engine.executor.slots.items() if slot >= 16}
    assert computed(driver, driver.forward(sequence, readouts=[300], sampler={})) == 301 - INTERVAL
    assert stored.items() <= driver.engine.executor.slots.items()
    assert set(driver.engine.executor.plans[-1].rows[3]) == {1}


def test_drafts_that_are_taken_back_cost_only_the_kept_tokens_again():
    driver = start()
    driver.finish(driver.forward(sequence := driver.create(PROMPT[:100])))
    length = 100
    for turn in range(40):
        driver.append(sequence, [5] * 7)
        request = driver.forward(sequence, readouts=range(length - 1, length + 7), sampler={})
        assert computed(driver, request) <= (3 if turn else 0) + 8
        driver.send(truncate={"sequence": sequence, "length": length + 2})
        driver.append(sequence, [6])
        length += 3
        status = driver.engine.status().states
        assert status.in_use + status.cached <= 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("swap", [0, 100])
def test_more_streams_than_states_take_turns(overlap, swap):
    driver = start((6, swap), overlap=overlap, window=1)
    prompts = [PROMPT[n : n + 20] for n in range(7)]
    requests = [driver.generate(driver.create(prompt), 100) for prompt in prompts]
    for _ in range(150 if swap else 0):
        driver.step()
    assert all(driver.results[request].tokens for request in requests) == bool(swap)
    computed(driver, *requests)
    assert driver.engine.scheduler.computed_tokens == 7 * 119
    assert [driver.results[r].tokens for r in requests] == [expected(p, 100) for p in prompts]


@pytest.mark.parametrize(("swap", "rows"), [(100, 1), (0, 50)])
def test_an_idle_contexts_state_is_swapped_or_else_computed_again(swap, rows):
    driver = start((4, swap), window=1)
    sequences = [driver.create(PROMPT[n : n + 50]) for n in range(6)]
    for sequence in sequences:
        driver.finish(driver.forward(sequence))
    assert bool(driver.engine.status().states.swapped) == bool(swap)
    assert computed(driver, request := driver.generate(sequences[0], 1)) == rows
    assert driver.results[request].tokens == expected(PROMPT[:50], 1)


@pytest.mark.parametrize("when", ["launch", "finish"])
def test_a_failed_step_leaves_the_state_that_it_started_from(when):
    driver = start(window=1)
    request = driver.generate(driver.create(PROMPT[:40]), 30)
    for _ in range(20):
        driver.step()
    driver.engine.executor.faults.append(when)
    driver.finish(request)
    assert driver.results[request].tokens == expected(PROMPT[:40], 30)
    assert driver.engine.scheduler.computed_tokens == 69


def test_the_tenant_with_the_most_states_gives_way_first():
    driver = start((12, 0))
    small, greedy = (driver.open_run(tenant=name) for name in ("small", "greedy"))
    driver.finish(driver.forward(oldest := driver.create(PROMPT[:50], run=small)))
    for n in range(30):
        driver.finish(driver.forward(driver.create(PROMPT[n : n + 50], run=greedy)))
    assert computed(driver, driver.generate(oldest, 1)) == 1


def test_states_count_toward_a_tenants_quota():
    driver = start(window=1)
    run = driver.open_run(tenant="a", most_pages=24)  # A state counts as 4.
    sequences = [driver.create(PROMPT[n : n + 10], run=run) for n in range(12)]
    for sequence in sequences:
        driver.finish(driver.forward(sequence))
    (result,) = driver.finish(driver.generate(sequences[0], 3))
    assert result.tokens == expected(PROMPT[:10], 3)
    tenant = driver.engine.status(tenants=True).tenants["a"]
    assert tenant.pages_in_use == 12 and 0 < tenant.states_in_use <= 3 + 1


def test_a_context_that_is_forked_at_every_token_holds_few_states():
    driver = start()
    sequence = driver.create(PROMPT[:20])
    for length in range(20, 80):
        fork = driver.fork(sequence, length)
        assert computed(driver, driver.forward(fork, readouts=[length - 1], sampler={})) <= 20
        driver.send(drop=fork)
        driver.append(sequence, [7])
        assert driver.engine.status().states.in_use <= 2
    assert driver.engine.scheduler.computed_tokens <= 20 + 2 * 60


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_gets_the_slots_that_its_tenants_quota_has_just_freed(overlap):
    driver = start((3, 0), overlap=overlap)
    run = driver.open_run(tenant="a", most_pages=18)
    for n in range(3):
        driver.finish(driver.forward(driver.create([n], run=run)))
    driver.engine.scheduler.tenants["a"].pages.limit = 4  # As if its pages had grown.
    (result,) = driver.finish(driver.generate(driver.create([9], run=run), 2))
    assert result.tokens == expected([9], 2)


def test_states_that_are_loaded_count_toward_a_tenants_quota():
    driver = start()
    state = {"tokens": PROMPT[:10], "positions": range(10)}
    driver.finish(driver.forward(driver.create(PROMPT[:10]), save={"path": "a", "state": state}))
    run = driver.open_run(tenant="a", most_pages=24)
    for _ in range(12):
        computed(driver, driver.forward(driver.create(run=run), load={"path": "a"}))
    assert 0 < driver.engine.status(tenants=True).tenants["a"].states_in_use <= 3 + 1


def test_the_states_of_shares_count_toward_their_limit():
    driver = start()
    kinds = []
    for n in range(4):
        order = {"name": str(n), "seconds": 60, "most_pages": 12}
        (result,) = driver.finish(driver.forward(driver.create([n, n]), share=order))
        kinds.append(result.error.kind)
    assert kinds == ["", "", "", "limit-exceeded"]


def test_a_state_of_old_weights_stays_out_of_the_cache_though_its_page_has_no_kv():
    driver = start()
    driver.finish(driver.forward(parent := driver.create(PROMPT[:5])))
    driver.append(fork := driver.fork(parent, 5), PROMPT[5:20])
    requests = [driver.forward(each) for each in (driver.create(PROMPT[:20]), fork)]
    driver.engine.scheduler.note_new_weights(1)
    driver.finish(*requests)
    assert driver.connection.sequences[fork][0].is_stale
