"""A pool and a swap space that are too small for all tenants."""

import pytest

from driver import Driver
from fake import BruteForce, fake_engine, turned
from tartlet_backend.engine import loop
from tartlet_backend.kv import evictor
from tartlet_backend.kv.owner import Owner
from tartlet_backend.protocol import TRY_AGAIN


def start(**options):
    return Driver(fake_engine(**{"cache": 0, "tokens": 64} | options))


def hold(driver, tenant, count, length=32, hidden=False):
    """Idle contexts, each in a run of its own, with what they should generate."""
    held = {}
    for _ in range(count):
        model = BruteForce().append(tokens := [next(driver.ids)] * length)
        sequence = driver.create(tokens, run=driver.open_run(tenant=tenant))
        if hidden:
            driver.send(hide={"sequence": sequence, "start": 0, "stop": 1})
            model.visible[0] = False
        assert not driver.finish(driver.forward(sequence))[0].error.kind
        held[sequence] = model
    return held


def pages(driver, tenant):
    found = driver.engine.status(tenants=True).tenants[tenant]
    return found.pages_in_use, found.pages_swapped


def goes_on(driver, sequence, model):
    (result,) = driver.finish(driver.generate(sequence, 1))
    return result.error.kind or result.tokens == model.generate(1)


def test_the_tenant_with_the_most_is_swapped_first_even_if_it_came_later():
    driver = start(pages=12)
    hold(driver, "b", 1)
    hold(driver, "a", 8)
    hold(driver, "c", 2)
    assert [pages(driver, tenant) for tenant in "abc"] == [(6, 10), (2, 0), (4, 0)]


@pytest.mark.parametrize("swap", [0, 6])
@pytest.mark.parametrize("overlap", [False, True])
def test_then_it_loses_kv_which_it_computes_again_when_it_needs_it(swap, overlap):
    driver = start(pages=10, swap=swap, overlap=overlap)
    small, greedy = hold(driver, "b", 1), hold(driver, "a", 12)
    newcomer = hold(driver, "c", 1, 48)
    assert (sum(pages(driver, "b")), sum(pages(driver, "c"))) == (2, 3)
    for sequence, model in (greedy | small | newcomer).items():
        assert goes_on(driver, sequence, model) is True
    assert driver.engine.status(tenants=True).tenants["b"].computed_tokens == 33


def test_kv_that_was_built_by_hand_is_never_computed_again_and_its_tenant_is_refused_first():
    driver = start(pages=8, swap=0)
    small, greedy = hold(driver, "b", 1), hold(driver, "a", 3, hidden=True)
    more = driver.generate(driver.create([1] * 20, run=driver.open_run(tenant="a")), 1)
    while not driver.results[more].done:
        driver.step()
    error = driver.results[more].error
    assert error.kind == "out-of-memory" and "--swap-tokens" in error.message
    assert error.message.endswith(TRY_AGAIN) and pages(driver, "b") == (2, 0)
    driver.send(drop=small.popitem()[0])
    assert goes_on(driver, *greedy.popitem()) is True


def test_a_tenant_that_fills_all_with_such_kv_loses_some_for_good_to_a_newcomer():
    driver = start(pages=8, swap=8)
    greedy = hold(driver, "a", 8, 31, hidden=True)
    (newcomer,) = hold(driver, "b", 1, 20).items()
    assert goes_on(driver, *newcomer) is True
    driver.send(drop=newcomer[0])
    outcomes = [goes_on(driver, *each) for each in greedy.items() if len(each[1].kvs) < 32]
    assert outcomes.count("out-of-memory") == 2 and outcomes.count(True) == 6


@pytest.mark.parametrize("overlap", [False, True])
def test_without_swap_space_streams_that_outgrow_the_pool_wait_and_none_fails(overlap):
    driver, prompts = start(pages=8, swap=0, overlap=overlap), [[n] * 30 for n in range(4)]
    requests = [driver.generate(driver.create(p, run=driver.open_run()), 60) for p in prompts]
    results = driver.finish(*requests)
    assert [r.tokens for r in results] == [BruteForce().append(p).generate(60) for p in prompts]
    assert driver.engine.status().computed_tokens < 2 * 4 * 90


def test_a_small_tenant_does_not_wait_for_a_turn_in_a_pool_that_another_crowds():
    driver = start(pages=20, window=2, overlap=False)
    for n in range(30):
        driver.generate(driver.create([n] * 20, run=driver.open_run(255, "a")), 200)
    for _ in range(40):
        driver.step()
    request = driver.generate(driver.create([7] * 20, run=driver.open_run(0, "b")), 8)
    for _ in range(10):
        driver.step()
    assert driver.results[request].done


def test_a_pass_keeps_the_right_kv_even_if_it_was_dropped_in_between():
    driver = start(pages=4, swap=0)
    ((sequence, model),) = hold(driver, "a", 1, 20).items()
    (other,) = hold(driver, "a", 1, 64)
    assert pages(driver, "a") == (4, 0)
    driver.send(drop=other)
    driver.send(keep={"sequence": sequence, "first": 10, "indices": [12, 19]})
    driver.append(sequence, [1])
    assert goes_on(driver, sequence, model.part([*range(10), 12, 19]).append([1])) is True


def test_nothing_is_lost_for_good_while_the_swap_space_has_room():
    """Streams that fill the pool lack a block for a moment, whenever one begins a page."""
    driver = start(pages=8, overlap=True)
    idle = hold(driver, "a", 30, 31, hidden=True)
    run = driver.open_run(tenant="b")
    driver.finish(*(driver.generate(driver.create([n] * 20, run=run), 40) for n in range(4)))
    assert all(goes_on(driver, *each) is True for each in idle.items())


def test_pages_that_are_held_only_to_be_copied_can_be_taken_too():
    driver = start(pages=8, swap=8)
    for _ in range(16):
        (parent,) = hold(driver, "a", 1, 10, hidden=True)
        driver.append(driver.fork(parent, 10), [1])
        driver.send(drop=parent)
    assert pages(driver, "a") == (8, 8)
    assert goes_on(driver, *hold(driver, "b", 1, 5).popitem()) is True


def test_a_compaction_that_is_being_replayed_keeps_all_that_it_needs():
    driver, model = start(pages=12, swap=0, overlap=False), BruteForce().append(range(40))
    sequence = driver.create(range(40), run=driver.open_run(tenant="a"))
    for keep in range(8, 40), range(16, 32):
        if len(model.kvs) < 40:
            driver.finish()
            hold(driver, "a", 4, 31, hidden=True)
        model = model.part(keep)
        model.kvs = [turned(kv, index - kv[1]) for index, kv in enumerate(model.kvs)]
        state = {"tokens": [kv[0] for kv in model.kvs], "positions": range(len(keep))}
        driver.send(recompact={"sequence": sequence, "compact": {"keep": keep, "state": state}})
    hold(driver, "b", 1, 5)
    assert driver.finish(driver.generate(sequence, 5))[0].tokens == model.generate(5)


def test_a_request_for_which_there_is_no_room_keeps_no_other_tenant_out():
    driver = start(pages=20, swap=0, overlap=False, window=2, checked=False)
    (ticking,) = hold(driver, "c", 1, 5, hidden=True)  # So the engine never stands still.
    hold(driver, "a", 5, 31, hidden=True)
    driver.generate(driver.create([3] * 16 * 17, run=driver.open_run(tenant="a")), 1)
    tick = driver.forward(ticking, readouts=[4], sampler={})
    for number in range(250):
        run = driver.open_run(tenant="b")
        request = driver.generate(driver.create([number] * 50, run=run), 2)
        for _ in range(16):
            driver.step()
            if driver.results[tick].done:
                tick = driver.forward(ticking, readouts=[4], sampler={})
        assert len(driver.results[request].tokens) == 2
        driver.send(close_run=run)


def test_keeping_tokens_takes_its_page_from_another_tenants_streams_if_it_must():
    driver = start(pages=8, swap=0, overlap=False)
    ((sequence, model),) = hold(driver, "b", 1, 20, hidden=True).items()
    driver.fork(sequence, 20)
    run = driver.open_run(tenant="a")
    streams = [driver.generate(driver.create([n] * 17, run=run), 12) for n in range(3)]
    for _ in range(4):
        driver.step()
    driver.send(keep={"sequence": sequence, "first": 17, "indices": [19]})
    assert not any(result.error.kind for result in driver.finish(*streams))
    driver.append(sequence, [1])
    assert goes_on(driver, sequence, model.part([*range(17), 19]).append([1])) is True


def ask(driver, tenant, length, count):
    sequence = driver.create([next(driver.ids)] * length, run=driver.open_run(tenant=tenant))
    return sequence, driver.generate(sequence, count)


def outcomes(driver, *asked):
    """The kinds of their errors. Each sequence is dropped when its request ends."""
    left = dict(asked)
    for _ in range(1000):
        driver.step()
        for sequence in [each for each in left if driver.results[left[each]].done]:
            driver.send(drop=sequence)
            del left[sequence]
        if not left:
            return [driver.results[request].error.kind for _, request in asked]
    raise AssertionError("they never end")


def compaction(start, stop):
    keep = range(start, stop)
    return {"keep": keep, "state": {"tokens": list(keep), "positions": range(len(keep))}}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_compaction_that_keeps_failing_undoes_nobodys_work(overlap):
    driver = start(pages=32, swap=0, overlap=overlap, tokens=32)
    (large,) = hold(driver, "a", 1, 288, hidden=True)
    _, prompt = ask(driver, "b", 190, 2)
    for _ in range(20):
        fork = driver.fork(large, 288)
        request = driver.forward(fork, compact=compaction(1, 288))
        while not driver.results[request].done:
            driver.step()
        assert driver.results[request].error.kind == "out-of-memory"
        driver.send(drop=fork)
    assert driver.results[prompt].done
    assert driver.engine.status(tenants=True).tenants["b"].computed_tokens == 191


@pytest.mark.parametrize("overlap", [False, True])
def test_compactions_that_keep_succeeding_let_a_prompt_end(overlap):
    driver = start(pages=64, swap=0, overlap=overlap, tokens=32)
    for tenant in "cd":
        hold(driver, tenant, 12, 31, hidden=True)
    (own,) = hold(driver, "a", 1, 112, hidden=True)
    _, prompt = ask(driver, "b", 120, 2)
    for _ in range(30):
        fork = driver.fork(own, 112)
        outcomes(driver, (fork, driver.forward(fork, compact=compaction(1, 112))))
    assert len(driver.results[prompt].tokens) == 2


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["compact", "load", "keep"])
def test_a_move_waits_for_room_and_takes_no_kv_from_work_under_way(kind, overlap):
    driver = start(pages=12, swap=0, overlap=overlap)
    ((own, model),) = hold(driver, "a", 1, 63, hidden=True).items()
    state = {"tokens": range(1, 63), "positions": range(1, 63)}
    driver.finish(driver.forward(own, save={"path": "p", "state": state}))
    stream = ask(driver, "b", 113, 12)
    while not driver.results[stream[1]].tokens:
        driver.step()
    fork = driver.fork(own, 0 if kind == "load" else 63)
    if kind == "keep":
        driver.send(keep={"sequence": fork, "first": 0, "indices": range(1, 63)})
    order = {"compact": {"keep": range(1, 63), "state": state}, "load": {"path": "p"}}.get(kind)
    move = driver.forward(fork, **({kind: order} if order else {}))
    while not driver.results[stream[1]].done:
        driver.step()
        while not driver.engine.inbox.empty():
            driver.engine.inbox.get()()
    assert not driver.results[move].done
    driver.send(drop=stream[0])
    assert not driver.finish(move)[0].error.kind
    assert driver.engine.status(tenants=True).tenants["b"].computed_tokens == 113 + 11
    driver.append(fork, [1], [63])
    assert goes_on(driver, fork, model.part(range(1, 63)).append([1])) is True


def test_a_tenant_that_keeps_cancelling_a_prompt_as_large_as_the_pool_keeps_nobody_out():
    driver = start(pages=8, swap=0, tokens=16, overlap=False)
    sequence, request = ask(driver, "a", 127, 1)
    for number in range(200):
        if number == 10:
            _, small = ask(driver, "b", 100, 1)
        for _ in range(3):
            driver.step()
        driver.send(cancel=request)
        driver.send(drop=sequence)
        sequence, request = ask(driver, "a", 127, 1)
    assert len(driver.results[small].tokens) == 1


def test_a_run_that_keeps_cancelling_on_one_context_keeps_no_other_run_out():
    driver = start(pages=8, swap=0, tokens=16, overlap=False)
    _, first = ask(driver, "a", 100, 20)
    sequence = driver.create(run=driver.open_run(tenant="a"))
    for number in range(200):
        driver.append(sequence, [number] * 127)
        request = driver.generate(sequence, 1)
        for _ in range(3):
            driver.step()
        driver.send(cancel=request)
        driver.send(truncate={"sequence": sequence, "length": 0})
    assert len(driver.results[first].tokens) == 20


def test_a_rival_that_comes_and_goes_does_not_make_a_long_prompt_start_over():
    driver = start(pages=100, swap=0, overlap=False, checked=False, window=2, tokens=4)
    rival = ask(driver, "a", 1000, 1)
    driver.step()
    _, long = ask(driver, "b", 1500, 1)
    for step in range(1, 1200):
        driver.step()
        if step % 60 == 0:
            driver.send(cancel=rival[1])
            driver.send(drop=rival[0])
        elif step % 60 == 3 and step > 60:
            rival = ask(driver, "a", 1000, 1)
    assert driver.results[long].tokens
    assert driver.engine.status(tenants=True).tenants["b"].computed_tokens == 1500


def test_a_compaction_that_could_never_fit_is_refused_at_once_and_for_good():
    driver = start(pages=12, swap=0)
    (large,) = hold(driver, "a", 1, 160)
    request = driver.forward(driver.fork(large, 160), compact=compaction(112, 160))
    for _ in range(2):
        driver.step()
    assert driver.results[request].error.message.endswith("Raise --kv-tokens or --swap-tokens.")


def test_a_keep_into_a_swapped_page_needs_no_more_room():
    driver = start(pages=8, swap=1, overlap=False)
    ((own, model),) = hold(driver, "a", 1, 10, hidden=True).items()
    stream = ask(driver, "b", 115, 10)
    while not driver.results[stream[1]].tokens:
        driver.step()
    assert pages(driver, "a") == (0, 1)
    driver.send(keep={"sequence": own, "first": 5, "indices": [7, 9]})
    driver.append(own, [1])
    assert outcomes(driver, stream) == [""]
    assert goes_on(driver, own, model.part([*range(5), 7, 9]).append([1])) is True


def test_a_keep_that_finds_no_room_says_that_its_context_is_lost(monkeypatch):
    monkeypatch.setattr(loop, "GRACE_SECONDS", 0)
    driver = start(pages=4, swap=0)
    own, _ = hold(driver, "a", 2, 30, hidden=True)
    driver.fork(own, 30)
    driver.send(keep={"sequence": own, "first": 20, "indices": [22, 25]})
    (result,) = driver.finish(driver.generate(own, 1))
    assert result.error.message.endswith("This context is lost: make it anew.")


def test_a_move_fails_if_its_target_is_taken_for_another_tenant():
    driver = start(pages=4, swap=0)
    (own,) = hold(driver, "a", 1, 60, hidden=True)
    driver.fork(own, 60)
    driver.send(keep={"sequence": own, "first": 50, "indices": [52, 55]})
    scheduler = driver.engine.scheduler
    (job,) = scheduler.requests
    job.target.priority = 0
    newcomer = driver.create(run=driver.open_run(tenant="b"))
    job.sequence.set_expendable(True)  # So that only the target can be taken.
    scheduler.reclaim_for(driver.connection.sequences[newcomer][0], [])
    assert job.failure and "taken for another" in job.failure[1]


def test_saves_that_wait_for_the_disk_do_not_shield_a_tenant_that_holds_everything():
    driver = start(pages=8, swap=0)
    greedy = hold(driver, "a", 4, 31, hidden=True)
    saves = [driver.forward(each, save={"path": str(each)}) for each in greedy]
    for _ in range(3):
        driver.step()
    assert outcomes(driver, ask(driver, "b", 5, 1)) == [""]
    assert sorted(each.error.kind for each in driver.finish(*saves)) == [""] * 3 + ["out-of-memory"]


def test_a_tenant_under_an_equal_share_keeps_its_kv_while_the_largest_runs():
    driver = start(pages=32, swap=0, overlap=False)
    held = hold(driver, "c", 4, 31, hidden=True)
    largest = ask(driver, "a", 16 * 23 + 1, 12)
    while not driver.results[largest[1]].tokens:
        driver.step()
    assert outcomes(driver, largest, ask(driver, "b", 10, 2)) == ["", ""]
    assert all(goes_on(driver, *each) is True for each in held.items())


def test_requests_that_keep_undoing_each_others_work_come_to_an_end(monkeypatch):
    monkeypatch.setattr(loop, "GRACE_SECONDS", 0)
    driver = start(pages=6, swap=0, overlap=True, tokens=8, checked=False)
    for tenant in "abc":
        hold(driver, tenant, 1, 15, hidden=True)
    asked = [ask(driver, *each) for each in (("a", 36, 20), ("b", 39, 20), ("c", 43, 1))]
    assert outcomes(driver, *asked) == ["out-of-memory", "out-of-memory", ""]


def test_a_run_in_debt_goes_on_while_the_others_wait_for_its_pages(monkeypatch):
    monkeypatch.setattr(loop, "GRACE_SECONDS", 0)
    driver = start(pages=16, swap=0, overlap=False, checked=False)
    hold(driver, "c", 4, 31, hidden=True)
    debtor = ask(driver, "a", 65, 10)
    while not driver.results[debtor[1]].tokens:
        driver.step()
    (request,) = driver.engine.scheduler.requests
    waiter = ask(driver, "b", 64, 1)
    driver.step()
    request.run.charge(5)
    assert outcomes(driver, debtor, waiter) == ["", ""]


def test_a_request_that_waits_for_a_page_is_not_blamed_for_a_failed_step(monkeypatch):
    monkeypatch.setattr(loop, "GRACE_SECONDS", 0)
    driver = start(pages=16, swap=0, overlap=False, checked=False)
    hold(driver, "a", 4, 31, hidden=True)
    (stream,), (poisoned,) = (hold(driver, tenant, 1, 2, hidden=True) for tenant in "cb")
    asked = [ask(driver, "a", 16 * 7, 1), (stream, driver.generate(stream, 13))]
    for _ in range(6):
        driver.step()
    driver.engine.executor.poison = 999
    driver.append(poisoned, [999])
    asked.append((poisoned, driver.generate(poisoned, 1)))
    assert outcomes(driver, *asked) == ["", "", "internal"]


def test_replayed_compactions_do_without_their_originals_as_live_ones_do():
    found = []
    for is_replayed in False, True:
        driver = start(pages=5, swap=0, overlap=False)
        sequence = driver.create(range(64))
        for order in compaction(16, 64), compaction(4, 48):
            if is_replayed:
                driver.send(recompact={"sequence": sequence, "compact": order})
            else:
                driver.finish(driver.forward(sequence, compact=order))
        found += driver.finish(driver.generate(sequence, 3))
    assert len(found[0].tokens) == 3 and found[0].tokens == found[1].tokens


def test_a_quota_counts_all_runs_of_its_tenant_with_forks_once_and_the_cache_not_at_all():
    driver = start(cache=100)

    def read(length, tenant="a", token=1):
        run = driver.open_run(tenant=tenant, most_pages=5 * (tenant == "a"))
        sequence = driver.create([token] * length, run=run)
        driver.fork(sequence, length)
        return run, driver.finish(driver.forward(sequence))[0].error

    first, error = read(48)
    assert not error.kind and not read(200, "b")[1].kind
    second, error = read(48, token=2)
    assert (
        error.kind == "limit-exceeded" and "80 tokens together (--tenant-tokens)" in error.message
    )
    assert error.message.endswith(TRY_AGAIN)
    for run in first, second:
        driver.send(close_run=run)
    third, error = read(80, token=3)
    assert not error.kind
    driver.send(close_run=third)
    assert read(81, token=4)[1].message.endswith("Shorten the context.")


def test_the_work_of_swapping_does_not_grow_with_the_idle_contexts(monkeypatch):
    looks = []
    for owner, name in (evictor.Evictor, "_can_move"), (Owner, "note_use"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: looks.append(1) or real(*given))
    driver, counts = start(pages=8, swap=2000, checked=False), []
    for more in 20, 20, 400, 20:
        looks.clear()
        hold(driver, "a", more)
        counts.append(len(looks))
    assert 0 < counts[3] <= counts[1]
