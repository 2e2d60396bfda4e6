"""Pages in the guest's hands, the prefix cache and swapping, through real guests."""

import asyncio

import pytest
import torch

import reference
import tartlet
from inside import refused
from reference import SMOL
from stack import assert_nothing_in_use, cli, guests, pages, wait_until
from tartlet_sdk import Context, Distribution, Pass, Sampler, Sequence, emit, receive

STORY = "It was the best of times, it was the worst of times, it was the age of wisdom. " * 3


def causal(length):
    return torch.ones(length, length).tril().bool()


@pytest.fixture(scope="module")
def small_daemon():
    with tartlet.local(
        SMOL, dtype="float32", kv_tokens=128, max_priority=200, keyless=True
    ) as client:
        yield client


@pytest.fixture
def small(side, small_daemon, tmp_path):
    yield guests(side, small_daemon, tmp_path, max_priority=200)
    assert_nothing_in_use(small_daemon)


def test_a_cache_hit_across_runs_gives_the_tokens_of_a_clean_replay(smol, side):
    async def main(text, cache: bool = True):
        context = Context(prefix_cache=cache).append(text)
        reply = await context.generate(5)
        return context.tokens[:-5], reply.tokens, reply.cached_tokens

    story = f"{side}: {STORY}"  # Both sides have one cache.
    assert smol(main, text=story + "One")[2] == 0
    prompt, tokens, cached = smol(main, text=story + "Two")
    assert cached == smol.usage["cached_tokens"] == (len(prompt) - 1) // 16 * 16
    assert smol.usage["computed_tokens"] == len(prompt) - cached + 4
    assert tokens == reference.greedy(SMOL, prompt, 5)
    assert smol(main, text=story + "Two", cache=False)[1:] == [tokens, 0]


def test_forks_of_a_cached_prompt_count_its_hit_once(guest, side):
    async def main(first: int):
        context = Context().append([first, *range(40)])
        replies = await asyncio.gather(*(context.fork().generate(1) for _ in range(3)))
        return replies[0].cached_tokens

    guest(main, first=len(side))
    assert guest(main, first=len(side)) == guest.usage["cached_tokens"] == 32


def test_hide_matches_transformers_given_the_same_mask(smol):
    async def main(text):
        context = Context().append(text)
        length = len(context.hide(3, 37))
        straight_after = await context.next(top=1)
        context.truncate(length - 2).append(" and so")
        return (
            context.tokens[: length - 2],
            straight_after,
            [(s.token, s.logprob) for s in await context.score(" it was")],
            context.tokens,
        )

    before, ((token, logprob),), scores, tokens = smol(main, text=STORY)
    tokens += [token for token, _ in scores]
    mask = causal(len(tokens))
    mask[len(before) :, 3:37] = False
    expected = reference.logprobs(SMOL, tokens, mask=mask)[-3:-1]
    assert [lp for _, lp in scores] == pytest.approx(
        expected[[0, 1], tokens[-2:]].tolist(), abs=1e-3
    )
    # The last token is run again for its readout, as a later token.
    tokens = reference.tokenizer(SMOL).encode(STORY)
    mask = causal(len(tokens))
    mask[-1, 3:37] = False
    assert logprob == pytest.approx(
        float(reference.logprobs(SMOL, tokens, mask=mask)[-1, token]), abs=1e-3
    )


def test_hide_frees_whole_pages_and_only_visible_tokens_fill_the_context(guest):
    async def main():
        context = Context(prefix_cache=False).append([5] * 1024)
        with refused("context-full"):
            context.append([6])
        await context.hide(8, 1000).append([6] * 16).prefill()
        assert len(context) == 1040 and [sum(page.visible) for page in context.pages()] == [
            8,
            8,
            16,
            16,
        ]
        with refused("invalid-argument", "hidden"):
            await context.fork().truncate(500).next()
        with refused("invalid-argument"):
            context.hide(5, 2000)
        assert context.fork().truncate(500).append([7]).pages()[-1].positions == [500]
        emit("hidden")
        await receive()

    run = guest.launch(main)
    next(iter(run))
    wait_until(lambda: pages(guest.client)["in_use"] == 4)  # The last `pages` is still computing.
    run.close_input()
    run.result()


def test_joined_pages_keep_their_positions_and_visibility(guest, llama, thinker):
    async def main(other):
        first, second = Sequence().append(range(10, 30)).hide(1, 3), Sequence()
        await Pass(second).run(range(40, 45), positions=range(100, 105))
        context = Context.join([*first.pages(), *second.pages()])
        first.close()
        assert [len(page.tokens) for page in context.pages()] == [16, 4, 5]
        with refused("invalid-argument", "one model"):
            Context.join([*second.pages(), *Sequence(other).append([1]).pages()])
        return [step.logprob for step in await context.append([7]).score([8, 9])]

    mask = causal(27)
    mask[20:25, :20] = mask[25:, 1:3] = False
    tokens, positions = [*range(10, 30), *range(40, 45), 7, 8], [*range(20), *range(100, 107)]
    expected = reference.logprobs(llama, tokens, positions, mask)[[25, 26], [8, 9]]
    assert guest(main, other=str(thinker)) == pytest.approx(expected.tolist(), abs=1e-3)


def test_compact_equals_hiding_and_renumbering_turns_the_keys(guest, llama):
    async def main():
        context = Context().append(range(10, 70))
        for wrong in ([2, 1], [60]):
            with refused("invalid-argument"):
                await context.compact(wrong)
        sparse = await context.fork().compact(range(2, 60, 3))
        assert sparse.tokens == list(range(12, 70, 3)) and len(sparse.pages()) == 2
        assert sparse.pages()[1].positions == [50, 53, 56, 59]
        tail = await context.compact(range(25, 60), renumber=True)
        assert tail.pages()[0].positions == list(range(16))
        return [(await each.append([7]).score([8]))[0].logprob for each in (sparse, tail)]

    # Rotary attention sees only distances, so moving a whole tail changes nothing.
    for logprob, keep in zip(guest(main), (range(2, 60, 3), range(25, 60)), strict=True):
        mask = causal(61)
        mask[60, [index for index in range(60) if index not in keep]] = False
        assert logprob == pytest.approx(
            float(reference.logprobs(llama, [*range(10, 70), 7], mask=mask)[60, 8]), abs=1e-3
        )


def test_a_conversation_goes_on_after_compact(guest):
    async def main():
        def chat():
            return Context().user("the quick brown fox").assistant("I think so", open=True)

        whole, context = chat(), chat()
        await context.compact([0, 1, *range(9, len(context))], renumber=True)
        mark = len(context)
        for each in (whole, context):
            each.user("what")
        assert context.messages == whole.messages and context.tokens[2:] == whole.tokens[9:]
        return context.truncate(mark).messages == chat().messages

    assert guest(main)


def test_a_share_is_taken_by_another_run_without_a_copy_until_its_time_is_up(guest):
    async def give(ttl: float):
        context = Context(prefix_cache=False).user("the dog " * 30)
        await context.share("story", ttl=ttl)
        return len(context), (await context.generate(5)).tokens

    async def take():
        context = await Context.take("story")
        assert context.messages[0]["role"] == "user"
        return (await context.generate(5)).tokens

    async def end():
        Context.unshare("story")
        with refused("not-found"):
            await Context.take("story")
        with refused("invalid-argument"):
            await Context().share("story", ttl=0)

    length, tokens = guest(give, ttl=600)
    assert pages(guest.client)["in_use"] == -(-length // 16)
    assert guest(take) == tokens and guest.usage["computed_tokens"] < 16
    guest(end)
    guest(give, ttl=0.3)
    wait_until(lambda: pages(guest.client)["in_use"] == 0)


def test_swapped_state_comes_back_bit_for_bit_hand_built_too(small):
    async def main(text):
        plain = Context(prefix_cache=False).append(text)
        built = await plain.fork().hide(2, 9).compact([0, 1, *range(20, 50)], renumber=True)
        await plain.prefill()
        before = [await context.next(top=5) for context in (plain, built)]
        with await Context(prefix_cache=False).append([5] * 128).prefill():
            emit("swapped")
            await receive()
        assert [await context.next(top=5) for context in (plain, built)] == before
        return plain.tokens, (await plain.generate(4)).tokens

    run = small.launch(main, text=STORY)
    next(iter(run))
    assert pages(small.client) == {"total": 8, "free": 0, "cached": 0, "in_use": 8, "swapped": 6}
    status = cli("status", "--server", small.client.url, "--check")
    assert "every page is accounted for" in status.stdout
    run.close_input()
    prompt, tokens = run.result()
    assert tokens == reference.greedy(SMOL, prompt, 4)


@pytest.mark.sandbox_only("it judges the backend's work, of which it takes a lot")
def test_requests_that_together_outgrow_the_pool_give_what_they_give_alone(small):
    async def main():
        def reply(number):
            return (
                Context(priority=number * 50)
                .append(f"Here are {number} facts:")
                .generate(40, ignore_eos=True)
            )

        together = await asyncio.gather(*map(reply, range(6)))
        return [each.tokens for each in together] == [(await reply(n)).tokens for n in range(6)]

    assert small(main)


def test_a_higher_priority_is_served_first_up_to_the_operators_cap(small):
    async def main(priorities: list[int]):
        order = []
        contexts = [Context(priority=p, prefix_cache=False).append([5] * 100) for p in priorities]
        # It holds the pool until all three have arrived, for fewer steps than would age them.
        first = Context(priority=255, prefix_cache=False).append([6] * 100)
        holding = first.stream(28, ignore_eos=True)

        async def work(number):
            await contexts[number].prefill()
            order.append(number)

        await asyncio.gather(*map(work, range(3)))
        await holding.aclose()
        return order

    assert small(main, priorities=[1, 200, 100]) == [1, 2, 0]
    assert small(main, priorities=[200, 255, 201]) == [0, 1, 2]


def test_dropped_handles_are_reclaimed_without_closing(small):
    async def main():
        for number in range(3):
            await Context(prefix_cache=False).append([number] * 128).prefill()
        Context().append([7] * 100).stream()
        emit("dropped")
        await asyncio.sleep(999)

    with small.launch(main) as run:
        next(iter(run))
        wait_until(lambda: pages(small.client)["in_use"] == pages(small.client)["swapped"] == 0)
        assert small.client.run("completion", prompt=STORY, max_tokens=3)


@pytest.mark.sandbox_only("a native run has no client that could disconnect")
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_disconnects_gives_its_pages_back(small, phase):
    async def main(length: int):
        while True:
            stream = Context(prefix_cache=False).append([5] * length).stream(ignore_eos=True)
            emit("started")
            async for _ in stream:
                emit("step")

    rival = small.launch(main, length=120) if phase == "queued" else None
    with small.launch(main, length=1 if phase == "decode" else 120) as run:
        assert ("step" if phase == "decode" else "started") in iter(run)
    if rival:
        rival.cancel()
    assert_nothing_in_use(small.client)


def test_noise_counts_the_tokens_that_compact_has_removed(guest):
    """At this temperature the model has no say, so the tokens show the noise alone."""

    async def main():
        hot, name = Sampler(1e9, seed=7), "noise"

        async def draw(context, count=1):
            return (await context.generate(count, sampler=hot, ignore_eos=True)).tokens

        whole, context, windowed = await draw(Context().append([5, 6, 7]), 32), Context(), []
        context.append([5, 6, 7])
        for number in range(30):
            windowed += await draw(context)
            await context.compact(range(1, len(context)), renumber=number % 2 == 0)
        assert len(context) == 3 and windowed == whole[:30]

        await context.share(name)
        await context.save(name)
        others = [context.fork(), await Context.take(name), await Context.load(name)]
        Context.unshare(name)
        for other in [*others, Context.join(context.pages())]:
            assert await draw(other, 2) == whole[30:]
        (readout,) = await context.forward(sampler=hot, distribution=True)
        mixed = Distribution.mix([(readout.distribution, 1)])
        assert readout.token == (await mixed.read(sampler=hot)).token == whole[30]
        return whole

    # What the first release draws.
    assert guest(main)[:12] == [70, 215, 131, 127, 231, 104, 169, 255, 182, 154, 55, 261]
