"""Hooks in the engine's steps: on every kind of kernel, with overlap, and beside plain rows."""

import gc
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import families
import inner
import reference
import tiny
from devices import KERNELS, start
from hooking import OPERATIONS, give_hooks, random_data, random_graph, recorded, set_hooks
from stack import FUZZ
from tartlet_backend.graph.hooks import Hook as Finished
from tartlet_backend.graph.types import Cost, Record
from tartlet_backend.hooks.step import StepHooks
from tartlet_backend.kernels.cpu import NumbaKernels
from tartlet_sdk import Array, Hook, xp

PROMPT = list(range(20, 38))
VECTOR = torch.linspace(-2, 2, 64)
KNOWN = {"shaping": {"banned": range(310, 320)}}  # Here the padding counts as tokens.


def hooked(driver, tokens, *hooks, **options):
    set_hooks(driver, sequence := driver.create(**options), hooks, **options)
    driver.append(sequence, tokens)
    return sequence


def test_fused_hooks_of_many_layers_run_within_the_recording(tmp_path, monkeypatch):
    """Only at a real width is a residual hook fused. One hook at layer 2 needs Python."""
    path = tiny.make_model(tmp_path, hidden_size=520, num_hidden_layers=4)
    direction = torch.linspace(-1, 1, 520) / 13

    def ablate(at, name, share):
        along = at.hidden @ Array(direction.tolist())
        at.record(**{name: along})
        return at.hidden - share * along * Array(direction.tolist())

    def hooks(share):
        return [Hook.residual(k, ablate, name=f"along {k}", share=share) for k in range(4)]

    driver = start(path, "recorded")
    plain = driver.create(PROMPT[:4])
    both = [hooked(driver, PROMPT[:5], *hooks(share)) for share in (1.0, 0.5)]
    other = hooked(driver, PROMPT[:3], Hook.residual(2, lambda at: xp.tanh(at.hidden)), *hooks(0.0))
    requests = [driver.generate(each, 4, KNOWN) for each in (plain, *both, other)]
    driver.step()
    runs = []
    usual = NumbaKernels.run
    monkeypatch.setattr(
        NumbaKernels, "run", lambda *given: runs.append(len(given[1])) or usual(*given)
    )
    driver.step()
    assert sum(count > 1 for count in runs) == 2, "before and after the one pause"
    first, whole, half, last = driver.finish(*requests)

    assert first.tokens == reference.greedy(path, PROMPT[:4], 4)
    with inner.changing(path, {2: torch.tanh}):
        assert last.tokens == inner.greedy(path, PROMPT[:3], 4)
    for result, share in (whole, 1.0), (half, 0.5):
        seen = []

        def change(x, share=share, seen=seen):
            seen.append(x @ direction)
            return x - share * seen[-1][:, None] * direction

        with inner.changing(path, dict.fromkeys(range(4), change)):
            assert result.tokens == inner.greedy(path, PROMPT[:5], 4)
        np.testing.assert_allclose(recorded(result, "along 3")[:, 0], seen[-1][4:], 1e-3, 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_steps_that_repeat_their_residual_hooks_still_find_a_fault(family, tmp_path, monkeypatch):
    """Gemma 4's recording has several segments."""
    settings = families.NATIVE["gemma4_text, small"] if family != "llama" else {}
    path = tiny.make_model(tmp_path, family, hidden_size=520, **settings)
    tokens = inner.greedy(path, PROMPT[:4], 7)
    sizes = inner.outputs(path, PROMPT[:4] + tokens)[1, :-1, 0].abs()

    def fails_at(at, size):
        return at.hidden / (abs(abs(at.hidden @ Array([1.0] + [0.0] * 519)) - size) > 1e-3)

    def halve(at):
        return at.hidden / 2

    driver = start(path, "recorded")
    halved = hooked(driver, PROMPT[:3], Hook.residual(0, halve), Hook.residual(1, halve))
    faulty = hooked(driver, PROMPT[:4], Hook.residual(1, fails_at, size=float(sizes[7])))
    repeats = []
    usual = StepHooks.repeat
    monkeypatch.setattr(StepHooks, "repeat", lambda *given: repeats.append(1) or usual(*given))
    good, bad = driver.finish(driver.generate(halved, 9, KNOWN), driver.generate(faulty, 7, KNOWN))
    assert len(repeats) >= 4 and "fails_at gave NaN" in bad.error.message
    assert "index 7" in bad.error.message and bad.tokens == tokens[: len(bad.tokens)]
    with inner.changing(path, dict.fromkeys((0, 1), lambda x: x / 2)):
        assert good.tokens == inner.greedy(path, PROMPT[:3], 9)

    last = hooked(driver, PROMPT[:3], Hook.residual(1, fails_at, size=-1.0))
    driver.finish(driver.generate(last, 3, KNOWN))
    driver.close()
    gc.collect()
    assert driver.engine.held_arrays.used == 0


def shift(at, by):
    return at.hidden + by * Array(VECTOR.tolist())


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_mixed_batch_decodes_as_transformers_does(llama, kernels):
    def remembering(at):
        """Bans its last three tokens, and adds up the sizes of a layer's outputs."""
        banned = xp.scatter_max(len(at.logits), at.recent(3), 1) > 0
        token, _ = yield xp.where(banned | (xp.arange(320) >= 310), -xp.inf, at.logits)
        at.record(total=at.past("total", 2, 0.0)[-1] + xp.sum(abs(at.layer(0))), drawn=token)

    def feeding(at):
        at.feed(at.embed(xp.argmax(at.logits[:310])) * 0.5 + at.embedding, at.index % 2 == 0)

    driver = start(llama, kernels)
    if kernels == "triton":
        driver.engine.executor.record(lambda work: work, sizes=(1, 3, 8))
    sequences = [
        driver.create(PROMPT[:5]),
        hooked(driver, PROMPT[:5], Hook.residual(0, shift, by=1)),
        hooked(driver, PROMPT[:3], Hook.logits(remembering)),
        hooked(driver, PROMPT[:4], Hook.residual(0, shift, by=-2.0)),
        hooked(driver, PROMPT[:5], Hook.logits(feeding)),
        hooked(driver, PROMPT[:2], Hook.logits(remembering)),
    ]
    counts = [6, 6, 4, 3, 6, 6]
    requests = [driver.generate(s, n, KNOWN) for s, n in zip(sequences, counts, strict=True)]
    plain, up, short, down, fed, long = driver.finish(*requests)
    assert driver.engine.scheduler.pool.epoch == 0

    assert plain.tokens == reference.greedy(llama, PROMPT[:5], 6)
    for result, by, length in (up, 1, 5), (down, -2, 4):
        with inner.changing(llama, {0: lambda x, by=by: x + by * VECTOR}):
            assert result.tokens == inner.greedy(llama, PROMPT[:length], len(result.tokens))
    for result, length in (short, 3), (long, 2):
        ban = lambda logits, tokens: logits.index_fill(0, torch.tensor(tokens[-3:]), -torch.inf)  # noqa: E731
        expected = inner.greedy(llama, PROMPT[:length], len(result.tokens), ban)
        assert result.tokens == expected == recorded(result, "drawn", "int64")[:, 0].tolist()
        sizes = inner.outputs(llama, PROMPT[:length] + expected)[0].abs().sum(-1)[length - 1 : -1]
        np.testing.assert_allclose(recorded(result, "total")[:, 0], sizes.cumsum(0), 1e-4)
    table = reference.model(llama).model.embed_tokens.weight.detach()
    inputs = table[PROMPT[:5]]
    for index, token in enumerate(fed.tokens, 4):
        assert token == inner.logits(llama, embeddings=inputs).argmax()
        vector = table[token] if index % 2 else table[token] * 0.5 + inputs[-1]
        inputs = torch.cat([inputs, vector[None]])
    driver.close()


@pytest.mark.parametrize("kernels", ["torch", "recorded"])
def test_hooks_see_float32_in_a_model_of_16_bits(llama, kernels):
    def look(at):
        at.record(ours=at.unembed(at.layer(1)), theirs=at.logits)

    driver = start(llama, kernels, "bfloat16")
    sequence = hooked(driver, PROMPT, Hook.residual(1, shift, by=1), Hook.logits(look))
    (result,) = driver.finish(driver.generate(sequence, 3))
    np.testing.assert_allclose(recorded(result, "ours"), recorded(result, "theirs"), atol=0.1)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_fails_those_who_share_its_token_and_reaches_no_one_else(llama, overlap):
    def breaks_at(at, index):
        return at.hidden / (at.index != index)

    driver = start(llama, "recorded", overlap=overlap)
    root = driver.create(PROMPT)
    set_hooks(driver, root, [Hook.residual(0, breaks_at, index=20)], start=18)
    driver.append(root, [5] * 5)
    forks = [driver.fork(root, length) for length in (23, 23, 22, 20)]
    driver.append(forks[1], [6] * 20)
    late = hooked(driver, PROMPT, Hook.residual(0, breaks_at, index=20))
    requests = [driver.generate(each, 1, KNOWN) for each in forks]
    others = [driver.generate(each, 9, KNOWN) for each in (late, driver.create(PROMPT))]
    *broken, before, cut_short, plain = driver.finish(*requests, *others)
    again = driver.finish(driver.forward(root))
    for result in *broken, cut_short, *again:
        assert result.error.kind == "invalid-argument" and "breaks_at" in result.error.message
        assert "index 20" in result.error.message
    assert before.tokens == reference.greedy(llama, [*PROMPT, 5, 5], 1)
    assert plain.tokens == reference.greedy(llama, PROMPT, 9)
    assert cut_short.tokens == plain.tokens[:3]
    driver.close()


@pytest.mark.parametrize("limit", [Cost(30, 1 << 30, 0), Cost(999, 2000, 0)])
def test_a_step_runs_a_bounded_amount_of_hooks_and_all_get_their_turn(llama, limit):
    def ban(at, n):
        return xp.where(xp.arange(320) < at.recent(n)[-1] % 7 + 100, at.logits, -xp.inf)

    driver, plans = start(llama, "recorded"), []
    scheduler, launch = driver.engine.scheduler, driver.engine.executor.launch
    scheduler.budget = replace(scheduler.budget, hooks=limit)
    driver.engine.executor.launch = lambda plan: plans.append(plan) or launch(plan)
    runs = [driver.open_run() for _ in range(6)]
    hooks = [Hook.logits(ban, n=n) for n in range(2, 8)]
    requests = [
        driver.generate(hooked(driver, PROMPT[:3], hook, run=run), 8)
        for hook, run in zip(hooks, runs, strict=True)
    ]
    plain = driver.generate(driver.create(PROMPT[:3]), 12)
    for _ in range(13):
        driver.step()
    assert driver.results[plain].done and all(driver.results[each].tokens for each in requests)
    expected = inner.greedy(llama, PROMPT[:3], 8, lambda x, tokens: x[: tokens[-1] % 7 + 100])
    assert [result.tokens for result in driver.finish(*requests)] == [expected] * 6
    assert max(len(plan.hooks) for plan in plans) < 3


def test_a_failed_step_is_tried_again_with_the_same_past(llama):
    def count(at):
        at.record(count=at.past("count", 1, 0)[0] + 1, before=at.recent(2)[0])

    driver = start(llama, "recorded")
    request = driver.generate(hooked(driver, PROMPT, Hook.logits(count)), 8)
    for _ in range(4):
        driver.step()
    executor = driver.engine.executor
    executor.launch = lambda plan: (delattr(executor, "launch"), 1 / 0)
    (result,) = driver.finish(request)
    assert driver.engine.scheduler.pool.epoch
    assert recorded(result, "count", "int64")[:, 0].tolist() == list(range(1, 9))
    assert recorded(result, "before", "int64")[:, 0].tolist() == PROMPT[-2:] + result.tokens[:-2]


def test_equal_arrays_are_held_once_and_a_run_leaves_room_for_others(llama):
    def hook(fill):
        table = Array(np.full((64, 100), fill, np.float32))
        return Hook.residual(0, lambda at: at.record(x=at.hidden @ table))

    driver = start(llama, array_bytes=4 * 25600)
    arrays, runs = driver.engine.held_arrays, [driver.open_run() for _ in range(3)]
    sequences = [hooked(driver, PROMPT, hook(1), run=run) for run in runs]
    assert arrays.used == 25600
    sequences += [hooked(driver, PROMPT, hook(fill), run=runs[0]) for fill in (2, 3)]
    sequences.append(hooked(driver, PROMPT, hook(3), run=driver.open_run()))
    results = driver.finish(*(driver.forward(each, readouts=[3]) for each in sequences))
    assert [result.error.kind for result in results] == ["", "", "", "", "out-of-memory", ""]
    assert "--array-memory" in results[4].error.message
    driver.close()
    assert arrays.used == 0


@pytest.mark.parametrize("order", [1, -1])
def test_the_newest_of_two_chains_in_a_prompt_is_the_one_that_goes_on(llama, order):
    def seeing(at, n):
        at.record(seen=at.recent(n)[-3:])
        return at.hidden

    first, second = [Hook.residual(0, seeing, n=n) for n in (3, 600)][::order]
    driver = start(llama, "recorded")
    set_hooks(driver, sequence := hooked(driver, [20, 21, 22], first), [second], start=3)
    driver.append(sequence, [30, 31])
    (result,) = driver.finish(driver.generate(sequence, 3))
    tokens = [22, 30, 31, *result.tokens]
    assert recorded(result, "seen", "int64").tolist() == [tokens[n : n + 3] for n in range(3)]


def test_the_backend_keeps_of_the_past_only_what_is_read(llama):
    def hook(at):
        at.record(short=at.logits, unread=at.logits, long=at.index)
        at.record(found=at.past("long", 50, 0)[-4] + at.past("short", 2, 0)[0, 0] * 0)

    driver = start(llama)
    request = driver.generate(hooked(driver, PROMPT, Hook.logits(hook)), 30)
    for _ in range(12):
        driver.step()
    kept = [len(records) for _, records in driver.connection.requests[request].hooks._past]
    assert kept == [1] * (len(kept) - 2) + [2, 2] and len(kept) > 5
    assert recorded(driver.finish(request)[0], "found")[4:, 0].tolist() == list(range(17, 43))


@pytest.mark.parametrize("kernels", ["torch", "recorded"])
def test_no_graph_that_passes_the_checker_fails_a_step(llama, kernels, caplog):
    """Random nodes, in rows that differ in their data, over several steps."""
    driver, seen = start(llama, kernels), set()
    sizes, expected = driver.engine.held_arrays.model, reference.greedy(llama, PROMPT[:3], 3)
    for seed in range(50 * FUZZ):
        rng = random.Random(seed)
        graphs = [random_graph(rng, sizes, layer) for layer in (rng.randrange(2), None)]
        requests = [driver.generate(driver.create(PROMPT[:3]), 3, KNOWN)]
        for length in 1, 3, 2:
            chosen = [Finished("random", graph, random_data(rng, graph)) for graph in graphs]
            give_hooks(driver, sequence := driver.create(), chosen)
            driver.append(sequence, PROMPT[:length])
            requests.append(driver.generate(sequence, 3, {"temperature": 1, "top_p": 1}))
        plain, *others = driver.finish(*requests)
        assert plain.tokens == expected and "internal" not in [r.error.kind for r in others], seed
        assert not caplog.records, seed
        for key, value in (p for r in others for each in r.effects for p in each.records.items()):
            assert len(value) == Record.of_key(key).type.nbytes, seed
        seen |= {node.operation for graph in graphs for node in graph.nodes}
        driver.close()
        driver.run = driver.open_run()
    assert len(seen) > 0.95 * len(OPERATIONS), OPERATIONS - seen
