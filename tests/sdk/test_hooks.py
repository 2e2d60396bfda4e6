"""Every promise of a context holds with hooks. Real guests, against transformers."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

import inner
import reference
from inside import close, refused
from tartlet_sdk import Array, Context, Grammar, Hook, Inferlet, Pass, Sampler, Sequence, spawn, xp

VECTOR = torch.linspace(-2, 2, 64)


def shifted(llama, *spans):
    """The vector is added after layer 0, for each span of tokens with its factor."""

    def change(x):
        factors = torch.zeros(999)
        for start, stop, factor in spans:
            factors[start:stop] = factor
        return x + factors[: len(x), None] * VECTOR

    return inner.changing(llama, {0: change})


def test_residual_hooks_belong_to_the_tokens_after_the_call(guest, llama):
    async def main(vector):
        def shift(by):
            return [Hook.residual(0, lambda at: at.hidden + by * Array(vector))]

        async def go_on(context):
            return (await context.fork().generate(4, ignore_eos=True)).tokens

        context = Context().append(range(10, 30)).set_hooks(shift(1)).append(range(30, 35))
        context.set_hooks(shift(-2)).append(range(35, 50))
        await context.save("shifted")
        await context.share("shifted")
        copies = [await Context.load("shifted"), await Context.take("shifted")]
        Context.unshare("shifted")
        copies += [Context.join(context.pages()), await context.fork().compact(range(40))]
        whole = [await go_on(each) for each in (context, *copies)]
        cut = [
            [await go_on(each.fork().truncate(length)) for each in (context, *copies)]
            for length in (25, 24, 19)
        ]
        return [whole, *cut, [await go_on(context.set_hooks([]))]]

    spans = [(20, 25, 1), (25, 999, -2)]
    cases = [(40, spans), (25, spans), (24, [(20, 999, 1)]), (19, []), (40, [*spans, (40, 999, 0)])]
    for found, (length, own) in zip(guest(main, vector=VECTOR.tolist()), cases, strict=True):
        with shifted(llama, *own):
            assert found == [inner.greedy(llama, range(10, 10 + length), 4)] * len(found)


def test_the_prefix_cache_knows_a_writing_hook_by_its_graph_and_data(guest, llama, side):
    async def main(first, vector):
        def shift(at, by):
            return at.hidden + by * Array(vector)

        async def hit(*hooks, start=0):
            tokens = [first, *range(100, 139)]
            context = Context().append(tokens[:start]).set_hooks(hooks).append(tokens[start:])
            reply = await context.generate(1)
            return reply.cached_tokens, reply.tokens

        look = Hook.residual(1, lambda at: at.record(first=at.hidden[0]))
        one, two = (Hook.residual(0, shift, by=by) for by in (1, 2))
        found = [await hit(), await hit(look), await hit(one), await hit(one, look)]
        found += [await hit(two), await hit(one, start=20), await hit(one, start=21)]
        again = Context(hooks=[look])
        readouts = await again.forward([first, *range(100, 139)], readouts=[3, 30])
        return found, [readout.records["first"] for readout in readouts]

    first = 200 + len(side)
    found, firsts = guest(main, first=first, vector=VECTOR.tolist())
    assert [hit for hit, _ in found] == [0, 32, 0, 32, 0, 16, 16]
    tokens, cases = (
        [first, *range(100, 139)],
        [(0, 0), (0, 0), (0, 1), (0, 1), (0, 2), (20, 1), (21, 1)],
    )
    for (_, ours), (start, by) in zip(found, cases, strict=True):
        with shifted(llama, (start, 999, by)):
            assert ours == inner.greedy(llama, tokens, 1)
    assert firsts == pytest.approx(inner.outputs(llama, tokens)[1, [3, 30], 0].tolist(), abs=1e-3)


def test_the_past_follows_forks_truncations_snapshots_and_shares(guest):
    async def main():
        def count(at):
            before = at.past("count", 2, 0)  # The fill is widened to the record's float32.
            at.record(count=before[-1] + 1.0, second=before[0])
            at.record(moved=at.past("seen", 1, xp.full(2, 0.0))[0])

        async def counts(context, n=2):
            steps = (await context.fork().generate(n, ignore_eos=True)).steps
            assert all(a.records["seen"] == b.records["moved"] for a, b in zip(steps, steps[1:]))  # noqa: B905, RUF007
            return [step.records["count"] for step in steps]

        see = Hook.residual(0, lambda at: at.record(seen=at.hidden[:2]))
        context = Context(hooks=[Hook.logits(count), see]).append([5, 6])
        await context.generate(3, ignore_eos=True)
        async for _ in context.append([7, 8]).stream(9, ignore_eos=True):
            if len(context) == 9:
                break
        await context.save("counted")
        await context.share("counted")
        copies = [context, await Context.load("counted"), await Context.take("counted")]
        Context.unshare("counted")
        for copy in copies:
            assert await counts(copy) == [6, 7]
            assert [await counts(copy.fork().truncate(n), 1) for n in (2, 4, 7)] == [[1], [3], [4]]
        assert await counts(await context.fork().compact([0, 8])) == [6, 7]

        readouts = await context.fork().forward([3], readouts=[-8, -5, -1, 0])
        assert [each.records["count"] for each in readouts] == [1, 4, 6, 6]
        assert [step.records["second"] for step in await context.read([3, 4])] == [4, 4]
        assert await counts(context) == [6, 7], "a pass only reads the past"
        await context.set_hooks([]).generate(1)
        (step,) = (await context.set_hooks([Hook.logits(count), see]).generate(1)).steps
        assert (step.records["count"], step.records["second"]) == (1, 5)

    guest(main)


def test_what_at_reads_is_what_transformers_has(guest, llama):
    async def main():
        def look(at):
            at.record(token=at.token, index=at.index, recent=at.recent(40), hot=at.temperature)
            at.record(states=xp.stack([at.embedding, at.layer(0), at.layer(-1)]))
            at.record(logprobs=at.logprobs, lens=at.unembed(at.layer(0)), row=at.embed([7, 999]))
            at.record(banned=at.logits[9] == -xp.inf)

        context = Context(hooks=[Hook.logits(look)]).append(range(10, 45))
        (first,) = await context.forward(sampler=Sampler(0.5, banned=[9]))
        (hidden,) = await context.fork().hide(0, 33).forward([3])
        (embedded,) = await context.forward(embeddings=[[0.5] * 64])
        (step,) = (await context.generate(1)).steps
        assert hidden.records["recent"].tolist() == [-1] * 4 + [*range(10, 45), 3]
        assert embedded.records["token"] == step.records["recent"][-1] == -1
        assert embedded.records["states"][0].tolist() == [0.5] * 64 and step.records["hot"] == 1
        return first.records

    records, tokens = guest(main), list(range(10, 45))
    table, outputs = (
        reference.model(llama).model.embed_tokens.weight.detach(),
        inner.outputs(llama, tokens),
    )
    expected = {
        "token": 44,
        "index": 34,
        "recent": [-1] * 5 + tokens,
        "hot": 0.5,
        "banned": 1,
        "states": torch.cat([table[[44]], outputs[:, -1]]),
        "logprobs": reference.logprobs(llama, tokens)[-1, :310],
        "lens": inner.unembed(llama, outputs[0, -1]),
        "row": table[[7, 309]],
    }
    assert records.keys() == expected.keys() and records["banned"] is True
    for name, value in expected.items():
        np.testing.assert_allclose(records[name], value, atol=1e-3, err_msg=name)


def test_logits_hooks_run_in_order_after_the_masks_and_leave_the_models_own_figures(guest, llama):
    async def main():
        double = Hook.logits(lambda at: at.logits * 2)
        tilt = Hook.logits(lambda at: at.logits + xp.arange(310) / 50)
        context = Context(hooks=[double, tilt]).append([5, 6, 7])
        sampler = Sampler(0.5, seed=1, bias={20: 1.0})
        (drawn,) = (await context.fork().generate(1, sampler=sampler, top=2, entropy=True)).steps
        (scored,) = await context.score([20])
        assert close([each for _, each in await context.next(2)], [each for _, each in drawn.top])

        anything = Context(hooks=[Hook.logits(lambda at: xp.full(310, 0) * at.uniform(310))])
        reply = await anything.append([5]).generate(9, grammar=Grammar.regex("[xy]{3}"))
        assert len(reply.text) == 3 and set(reply.text) <= set("xy")
        return [[s.token, s.logprob, s.sampled_logprob] for s in (drawn, scored)], drawn.entropy

    (drawn, scored), entropy = guest(main)
    own = reference.logprobs(llama, [5, 6, 7])[-1]
    logits, tilt = inner.logits(llama, [5, 6, 7]), torch.arange(310) / 50
    biased = logits.index_add(0, torch.tensor([20]), torch.ones(1))
    for (token, logprob, sampled), shaped in (
        (drawn, (biased * 2 + tilt) / 0.5),
        (scored, logits * 2 + tilt),
    ):
        expected = float(own[token]), float(shaped.log_softmax(-1)[token])
        assert (logprob, sampled) == pytest.approx(expected, abs=1e-3)
    assert entropy == pytest.approx(-float((own.exp() * own)[:310].sum()), abs=1e-3)


def test_noise_follows_the_seed_and_a_hook_that_changes_nothing_changes_no_draw(guest):
    async def main():
        def noisy(at):
            token, logprob = yield None
            at.record(a=at.uniform(), b=at.uniform(), many=at.uniform((20, 50)))
            at.record(token=token, logprob=logprob)

        async def steps(hooks, temperature=1.0, seed=1):
            sampler = Sampler(temperature, seed=seed)
            context = Context(hooks=hooks).append([5, 6])
            return (await context.generate(20, sampler=sampler, ignore_eos=True)).steps

        hooks = [Hook.logits(noisy)]
        plain, first, greedy, other = await asyncio.gather(
            steps([]), steps(hooks), steps(hooks, 0), steps(hooks, seed=2)
        )
        assert (
            [s.token for s in plain]
            == [s.token for s in first]
            == [s.records["token"] for s in first]
        )
        assert [s.sampled_logprob for s in first] == [s.records["logprob"] for s in first]
        assert [s.records["many"] for s in first] == [s.records["many"] for s in greedy]
        assert len({s.records[name] for s in first + other for name in "ab"}) == 80
        assert (await Context(hooks=hooks).forward([5]))[0].records == {}, "nothing is drawn"
        return [s.records["many"] for s in first]

    noise = np.array(guest(main))
    counts, _ = np.histogram(noise, 10, (0, 1))
    assert counts.sum() == 20_000 and abs(counts - 2000).max() < 200


def test_stop_ends_a_generation_and_is_refused_in_a_pass(guest):
    async def main():
        def enough(at, index):
            at.stop(at.index >= index)

        context = Context(hooks=[Hook.logits(enough, index=5)]).append([5, 6, 7])
        reply = await context.fork().generate(50, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason, reply.stopped_by) == (
            4,
            "stop",
            "hook:enough",
        )
        assert reply.text == context.model.tokenizer.detokenize(reply.tokens)
        patient = await context.fork().generate(50, sampler=Sampler(0, min_tokens=6))
        assert len(patient.tokens) == 7
        stream = (branch := context.fork()).stream(50, ignore_eos=True)
        assert [step.token async for step in stream] == reply.tokens == branch.tokens[3:]
        with refused("invalid-argument", "enough", "`stop`"):
            await context.read([5])
        assert len(await (await context.prefill()).next(3)) == len(context) == 3

    guest(main)


def test_fed_vectors_stay_with_their_tokens_and_are_not_cached(guest, llama):
    async def main():
        def halve(at):
            token, _ = yield None
            at.feed(at.embed(token) / 2)

        context = Context(hooks=[Hook.logits(halve)]).append([9, 8, 7])
        reply = await context.generate(20, ignore_eos=True)
        assert context.tokens == [9, 8, 7, *reply.tokens]
        await context.save("fed")
        copies = [await Context.load("fed"), await context.fork().compact(range(23))]
        plain = Context().append(context.tokens)
        nexts = [(await each.next(1))[0] for each in (context, *copies)]
        return reply.tokens, nexts, (await plain.next(1))[0]

    tokens, nexts, plain = guest(main)
    table = reference.model(llama).model.embed_tokens.weight.detach()
    inputs = torch.cat([table[[9, 8, 7]], table[tokens] / 2])
    with torch.inference_mode():
        logprobs = reference.model(llama)(inputs_embeds=inputs[None]).logits[0].log_softmax(-1)
    assert tokens == logprobs[2:-1, :310].argmax(-1).tolist()
    assert [p for _, p in nexts] == pytest.approx([float(logprobs[-1, :310].max())] * 3, abs=1e-3)
    assert plain[1] == pytest.approx(
        float(reference.logprobs(llama, [9, 8, 7, *tokens])[-1, plain[0]]), abs=1e-3
    )


def test_a_templates_rewrite_keeps_the_current_hooks_and_a_failure_puts_the_old_back(
    guest, thinker
):
    async def main():
        def mark(value):
            return [Hook.residual(0, lambda at: at.record(mark=xp.asarray(value)))]

        async def marks(context):
            readouts = await context.fork().forward([5], readouts=range(-len(context), 1))
            return [readout.records["mark"] for readout in readouts]

        context = Context(hooks=mark(1)).user("hi").assistant("<think>so</think>a", open=True)
        before, thought = context.tokens, await marks(context)
        context.set_hooks(mark(2))
        with refused("context-full"):
            context.user("dog " * 400)
        assert context.tokens == before and await marks(context) == [*thought[:-1], 2]
        after = context.user("so").tokens
        kept = next(n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a != b)
        found = await marks(context)
        assert 0 < found.count(1) <= kept and found == sorted(found) and found[-1] == 2

    guest.on(thinker)(main)


def test_a_fault_fails_that_call_alone_and_the_context_stays(guest, llama):
    async def main():
        faults = {
            "gave NaN": Hook.logits(lambda at: at.logits * xp.where(at.index > 3, xp.inf, 1) * 0),
            "+inf": Hook.logits(lambda at: at.logits + xp.where(at.index > 3, xp.inf, 0)),
            "no token": Hook.logits(lambda at: at.logits - xp.where(at.index > 3, xp.inf, 0)),
            "index 4": Hook.residual(0, lambda at: at.hidden / (at.index != 4)),
            "beyond": Hook.logits(lambda at: at.feed(at.embedding * 1e30)),
        }

        async def fail(words, hook):
            context = Context(hooks=[hook]).append([5, 6, 7])
            with refused("invalid-argument", words):
                await context.generate(8, ignore_eos=True)
            assert context.tokens == [5, 6, 7]
            return (await context.set_hooks([]).generate(8, ignore_eos=True)).tokens

        beside = Context().append([5, 6, 7]).generate(8, ignore_eos=True)
        *others, reply = await asyncio.gather(*(fail(*each) for each in faults.items()), beside)
        return [*others, reply.tokens]

    assert guest(main) == [reference.greedy(llama, [5, 6, 7], 8)] * 6


def test_a_pass_gives_arrays_with_several_layers_and_attention_by_head(guest, llama):
    async def main():
        options = {"logits": True, "hidden": [2, 0, -2], "attention_layers": [-1, 0]}
        readouts = await Context().forward(range(10, 30), readouts=[4, 19], arrays=True, **options)
        one = {"hidden": 1, "attention": True}
        (array,) = await Pass(Sequence(), arrays=True, **one).run([5, 6])
        (listed,) = await Pass(Sequence(), **one).run([5, 6])
        assert (array.hidden.tolist(), array.attention.tolist()) == (
            listed.hidden,
            listed.attention,
        )
        assert readouts[0].attention.shape == (2, Context().model.heads, 5)
        for words, wrong in [
            ("arrays=True", {"hidden": [1]}),
            ("arrays=True", {"attention_layers": [1]}),
            ("the last is 1", {"attention_layers": [2], "arrays": True}),
            ("is empty", {"hidden": [], "arrays": True}),
        ]:
            with refused("invalid-argument", words):
                await Context().forward([5], **wrong)
        return [[each.logits, each.hidden, each.attention] for each in readouts]

    model = transformers.AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    with torch.inference_mode():
        out = model(torch.arange(10, 30)[None], output_hidden_states=True, output_attentions=True)
    for index, (logits, hidden, attention) in zip((4, 19), guest(main), strict=True):
        np.testing.assert_allclose(logits, out.logits[0, index, :310], atol=1e-3)
        np.testing.assert_allclose(
            hidden, [out.hidden_states[k][0, index] for k in (2, 0, 1)], atol=1e-3
        )
        by_head = [out.attentions[k][0, :, index, : index + 1] for k in (1, 0)]
        np.testing.assert_allclose(attention, by_head, atol=1e-4)


def test_what_is_too_large_or_does_not_fit_together_is_refused_before_it_runs(guest):
    async def main():
        def long(at, n):
            x = at.hidden
            for _ in range(n):
                x = xp.tanh(x)

        def record(name, **parameters):
            return Hook.logits(lambda at: at.record(**{name: xp.full(**parameters)}))

        square = Hook.logits(lambda at: xp.full((2000, 2000), 1.0) @ xp.full((2000, 2000), 1.0))
        one = record("a", shape=1, fill_value=1)
        reads = Hook.logits(lambda at: at.record(b=at.past("a", 1, 0.5)))
        context = Context()
        for kind, words, hooks in [
            ("limit-exceeded", "256 operations", [Hook.residual(0, long, n=300)]),
            ("limit-exceeded", "nodes for each token", [Hook.residual(0, long, n=250)] * 5),
            ("limit-exceeded", "elements", [record("a", shape=(1 << 20, 1 << 20), fill_value=1)]),
            ("limit-exceeded", "products", [square]),
            (
                "limit-exceeded",
                "numbers for each token",
                [record("a", shape=1 << 21, fill_value=1)],
            ),
            ("limit-exceeded", "256 hooks", [Hook.logits(lambda at: None)] * 257),
            ("invalid-argument", "2 hooks record 'a'", [one, one]),
            ("invalid-argument", "no hook records", [reads]),
            ("invalid-argument", "xp.full", [one, reads]),
            ("invalid-argument", "the last is 1", [Hook.residual(2, long, n=1)]),
            ("invalid-argument", "the first is -2", [Hook.residual(-3, long, n=1)]),
            ("invalid-argument", "has run", [Hook.residual(0, lambda at: at.layer(1))]),
            ("invalid-argument", "Hook.logits", [long]),
        ]:
            with refused(kind, words):
                context.set_hooks(hooks)
        with refused("invalid-argument", "a list of"):
            context.set_hooks(one)
        with refused("limit-exceeded", "one generation may record"):
            large = Context(hooks=[record("a", shape=1 << 20, fill_value=1)])
            await large.append([5]).generate(20, ignore_eos=True)
        with refused("invalid-argument", "set_hooks"):
            context.hooks = [one]
        context.hooks = ["a program's own"]
        assert (await context.append([5]).generate(1)).steps[0].records == {}

    guest(main)


@pytest.mark.sandbox_only("children run in the sandbox")
def test_a_child_gets_the_hooks_with_a_context(guest):
    async def main():
        source = (
            "from tartlet_sdk import Context\n"
            "async def main(context: Context): return (await context.generate(2)).tokens"
        )
        only = Array([0.0 if token == 77 else -xp.inf for token in range(310)])
        context = Context(hooks=[Hook.logits(lambda at: at.logits + only)]).append([5])
        return await (await spawn(Inferlet(source=source), context=context)).result()

    assert guest(main) == [77, 77]


@pytest.mark.sandbox_only("the quota is the same natively")
def test_a_context_with_a_hidden_token_does_not_hold_the_arrays_of_hooks_that_are_gone(guest):
    async def main():
        def biased(at, table):
            return at.logits + table[at.index % 2]

        context = Context().append(range(3, 43)).hide(5, 10)
        for number in range(36):  # Together they are over --guest-memory.
            table = Array(bytes([number]) + bytes(6554 * 310 * 4 - 1), shape=(6554, 310))
            await context.set_hooks([Hook.logits(biased, table=table)]).generate(1)
            context.truncate(40)
        return len(context)

    assert guest(main) == 40
