"""`tartlet.testing`, and on it what needs a native run but no real model."""

import asyncio
import gc
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch

import tartlet
from inside import refused
from stack import ROOT
from tartlet.testing import ScriptedModel, _sampling, run
from tartlet_backend.kernels import draw
from tartlet_backend.kernels.arrays import TorchArrays
from tartlet_backend.plan.readouts import SAMPLER, Counts, Options, Readouts, Sampling, Shaping
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.sampling.reader import Reader
from tartlet_sdk import (
    Context,
    Distribution,
    Grammar,
    Model,
    Sampler,
    ToolCall,
    _wit,
    emit,
    fetch,
    publish,
    receive,
    spawn,
    store,
    subscribe,
)
from web import Web

COIN = ScriptedModel(lambda tokens: {"H": math.log(0.75), "T": math.log(0.25)})


def test_a_chat_takes_its_input_and_shows_what_it_emitted():
    def answer(messages):
        return f"{len(messages)} 🦀 {messages[-1]['content'].upper()}"

    model = ScriptedModel.answering(answer, words=[" 🦀 "])
    outcome = run(ROOT / "inferlets/library/chat.py", model, inputs=["hé", "<|im_end|>"])
    assert "".join(outcome.emitted) == "1 🦀 HÉ\n3 🦀 <|IM_END|>\n"
    assert outcome.usage["generated_tokens"] == 6 + 13


def test_the_script_sees_exactly_the_visible_tokens():
    async def main():
        context = Context().append(range(40))
        branches = [context.fork().truncate(17).append([99]), context.fork().hide(3, 35)]
        branches.append(await context.fork().compact([1, 20, 39]))
        await context.save("kept")
        branches += [Context.join(context.pages()[1:]), await Context.load("kept")]
        for branch in branches:
            await branch.next()
        await context.forward([7, 8], mask=[[1, 0], [0, 1]], top=1)
        await Context().append([1]).score([2, 3])

    seen = []
    run(main, ScriptedModel(lambda tokens: seen.append(tokens) or {0: 0}))
    assert seen == [
        [*range(17), 99],
        [0, 1, 2, *range(35, 40)],
        [1, 20, 39],
        [*range(16, 40)],
        [*range(40)],
        [*range(40), 8],
        [1],
        [1, 2],
    ]


def test_a_generation_stops_at_its_string_and_the_script_is_asked_no_further():
    async def main():
        reply = await Context().append("a").generate(stop="de")
        return reply.text, reply.stopped_by

    model = ScriptedModel(lambda tokens: {"bcde"[len(tokens) - 1]: 0})
    assert run(main, model).result == ["bc", "de"]


def test_readouts_and_draws_follow_the_script():
    async def main():
        context = Context().append("Toss: ")
        seeded = [await context.fork().generate(30, sampler=Sampler(seed=1)) for _ in "12"]
        assert seeded[0].text == seeded[1].text
        tosses = await context.fork().generate(1000, sampler=Sampler(seed=2))
        (found,) = await context.forward(distribution=True)
        squared = await Distribution.mix([(found.distribution, 2)]).read(top=1)
        scores = [step.logprob for step in await context.score("THx")]
        return tosses.text.count("H"), await context.next(2), scores, squared.top[0][1]

    heads, top, scores, squared = run(main, COIN).result
    assert abs(heads - 750) < 55 and [chr(token) for token, _ in top] == ["H", "T"]
    assert np.exp([*scores, squared]) == pytest.approx([0.25, 0.75, 0, 0.9])


def test_several_answers_are_drawn_by_their_probabilities():
    async def main():
        context = Context().user("Well?")
        replies = (context.fork().generate(sampler=Sampler(seed=n)) for n in range(300))
        return {r.text: math.exp(r.logprob) for r in await asyncio.gather(*replies)}

    answers = {"no": 0.2, "no!": 0.3, "yes": 0.5}
    assert run(main, ScriptedModel.answering(answers)).result == pytest.approx(answers)


def test_grammars_hold_with_words_and_against_the_script():
    async def main():
        schema = {"properties": {"a": {"enum": ["<think> é"]}}, "required": ["a"]}
        grammar = Grammar.json(schema | {"type": "object", "additionalProperties": False})
        reply = await Context().user("Hi").generate(grammar=grammar)
        return json.loads(reply.text), 258 in reply.tokens

    model = ScriptedModel.answering("Never.", words=["<think>", "é"])
    assert run(main, model).result == [{"a": "<think> é"}, True]


@pytest.mark.parametrize(
    ("sampling", "shaping"),
    [
        (Sampling(0.7, top_k=5), {}),
        (Sampling(1.5, top_p=0.6), {"repetition_penalty": 1.7, "banned": [3]}),
        (Sampling(1, min_p=0.2), {"frequency_penalty": 0.4, "presence_penalty": -1}),
        (Sampling(2, top_k=4, top_p=0.9), {"allowed": range(9), "bias_tokens": [1], "biases": [2]}),
    ],
)
def test_sampling_has_the_distribution_of_the_real_backend(sampling, shaping):
    row = np.random.default_rng(0).normal(size=12)
    counts = Counts(slot=0, history=([1], [1, 2, 6, 7]), adds=(False, False))
    shaped = Shaping(pb.Shaping(**shaping), counts, banned=frozenset([5]))

    def draws(arrays, sample, row):
        reader, options = Reader(arrays, sample, 12), {0: Options(3, True, [4], shaped)}
        own = arrays.upload([7], np.int64)
        logprobs, tokens = {}, Counter()
        for index in range(1, 301):
            readouts = Readouts([0], np.array([(*sampling, index)], SAMPLER), options)
            with np.errstate(all="ignore"):
                _, pending = reader.start(row[None], readouts, lambda: own)
                ((token, _, logprob),), details, *_ = pending.finish()
            logprobs[token] = logprob
            tokens[token] += 1
        return (
            [details[0].entropy, *details[0].top_logprobs, *details[0].target_logprobs],
            logprobs,
            tokens,
        )

    facts, logprobs, counts = draws(_sampling.NumpyArrays(), _sampling.sample, row)
    real = TorchArrays(torch.device("cpu")), draw.sample, torch.tensor(row).float()
    real_facts, real_logprobs, _ = draws(*real)
    assert facts == pytest.approx(real_facts, abs=1e-4)
    assert logprobs == pytest.approx(real_logprobs, abs=1e-4)
    assert all(abs(n - 300 * math.exp(logprobs[token])) < 35 for token, n in counts.items())


def test_what_a_scripted_model_lacks_is_refused_by_name():
    async def main():
        context = Context().append("a")
        for options in ({"hidden": 0}, {"hidden": -1}, {"attention": True}, {"embeddings": [[0]]}):
            with refused("invalid-argument", "scripted model has no layers"):
                await context.forward(**options)
        with refused("invalid-argument", "scripted model has no layers"):
            Context(steering={0: [1.0]})
        return (await context.generate(2)).text

    assert run(main, COIN).result == "HH"


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (ScriptedModel(lambda tokens: 1 / 0), ZeroDivisionError, "division"),
        (ScriptedModel(lambda tokens: {"yes": 0}), tartlet.TartletError, "Add it to `words`"),
        (ScriptedModel(lambda tokens: {258: 0}), tartlet.TartletError, "0 to 257"),
        (ScriptedModel(lambda tokens: {1: 0, 2: math.nan}), tartlet.TartletError, "NaN"),
        (ScriptedModel(lambda tokens: [0.0] * 3), tartlet.TartletError, "258 numbers"),
        (ScriptedModel(lambda tokens: None), tartlet.TartletError, "gave None"),
        (ScriptedModel.answering("Hi"), tartlet.TartletError, "needs a conversation"),
        (lambda tokens: {0: 0}, tartlet.TartletError, "Wrap it"),
        ([COIN, COIN], tartlet.TartletError, "a name each"),
    ],
)
def test_a_faulty_script_fails_the_test_even_if_main_copes(model, error, words):
    async def main():
        with refused("backend-lost", "the script"):
            await Context().append("a").generate(2)

    with pytest.raises(error, match=words):
        run(main, model)


def test_arguments_results_and_leftover_tasks_are_treated_as_in_the_sandbox():
    async def linger():
        try:
            await asyncio.Future()
        finally:
            emit("cancelled")

    async def main(scale: float, wrong: bool = False):
        main.task = asyncio.create_task(linger())
        await asyncio.sleep(0)
        return {1} if wrong else (repr(scale), Model.names(), await receive())

    outcome = run(main, [ScriptedModel.answering("", name="big"), COIN], {"scale": 2})
    assert (outcome.result, outcome.emitted) == (["2.0", ["big", "scripted"], None], ["cancelled"])
    with refused("bad-arguments", "scale"):
        run(main, COIN)
    with refused("invalid-argument", "JSON"):
        run(main, COIN, {"scale": 1, "wrong": True})


def test_a_folder_is_loaded_afresh_for_each_run(tmp_path):
    (tmp_path / "main.py").write_text("import part\nasync def main(): return part.VALUE")
    for value in (1, 2):
        (tmp_path / "part.py").write_text(f"VALUE = {value}")
        assert run(tmp_path, COIN).result == value


def test_a_test_needs_no_torch_no_sandbox_and_no_process():
    code = (
        "import sys; sys.addaudithook(lambda event, _: 'Popen' in event and sys.exit(event))\n"
        "from tartlet.testing import *\n"
        "print(run(sys.argv[1], ScriptedModel.answering('Blue.'), {'question': 'Sky?'}).result)\n"
        "print({'torch', 'wasmtime', 'tartlet.daemon.core'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, ROOT / "examples/likeliest.py"]
    assert subprocess.check_output(command, text=True) == "Blue.\nset()\n"


def test_a_conversation_is_extended_and_its_reply_has_tool_calls():
    def answer(messages):
        call = {"name": messages[0]["content"], "arguments": {"turns": len(messages)}}
        return f"So.<tool_call>{json.dumps(call)}</tool_call>"

    async def main():
        reply = await Context().extend([{"role": "system", "content": "f"}], "Hi").generate()
        assert reply.tool_calls == [ToolCall("f", {"turns": 2})]
        return reply.content

    assert run(main, ScriptedModel.answering(answer)).result == "So."


async def count():
    await store.set("runs", runs := await store.get("runs", 0) + 1)
    return runs


def test_each_run_has_an_empty_store_and_never_the_users(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TARTLET_DATA_DIR", str(tmp_path / "users"))
    assert [run(count, COIN).result for _ in "12"] == [1, 1]
    assert [*tmp_path.rglob("*")] == [temporary]
    assert [run(count, COIN, data_dir=tmp_path / "named").result for _ in "12"] == [1, 2]


def test_a_data_folder_that_cannot_be_used_fails_each_call_by_name(tmp_path):
    async def main():
        for _ in "12":
            with refused("internal", "cannot use", "--data-dir"):
                await count()

    (tmp_path / "file").touch()
    run(main, COIN, data_dir=tmp_path / "file")


def test_topics_work_a_child_is_refused_and_the_daemons_thread_lasts_only_while_needed():
    def has_thread():
        return any(
            thread.name == "tartlet-daemon" for thread in set(threading.enumerate()) - others
        )

    async def main():
        assert not has_thread()
        with subscribe("news") as news:
            assert await publish("news", [1]) == 1 and has_thread()
            with refused("invalid-argument", "scripted model"):
                await spawn("completion", context=Context().append("a"))
            return await news.receive()

    others = set(threading.enumerate())
    assert run(main, COIN).result == [1] and not has_thread()


def test_an_agent_fetches_only_from_the_hosts_that_its_test_names(monkeypatch):
    def answer(messages):
        said = messages[-1]["content"]
        return said if said.startswith("Result") else 'weather(city="Oslo")'

    agent, model = ROOT / "examples/weather_agent.py", ScriptedModel.answering(answer)
    with Web() as web:
        monkeypatch.setenv("TARTLET_ALLOW_FETCH", web.place)
        args = {"question": "Well?", "service": web.url}
        with refused("denied", "allow_fetch"):
            run(agent, model, args)
        assert web.seen == []
        assert run(agent, model, args, allow_fetch=web.place).result == "Result: snowy, 3 degrees"


def test_a_fetch_goes_on_while_the_guest_stands_still():
    async def main():
        await fetch(f"{web.url}/echo")
        task = asyncio.create_task(fetch(f"{web.url}/gate", timeout=2))
        await asyncio.sleep(0)
        web.gate.set()
        time.sleep(2.1)  # As at a breakpoint.
        assert web.seen == ["/echo", "/gate"]
        return (await task).text

    with Web() as web:
        assert run(main, COIN, allow_fetch=web.place).result == " and so"


def test_values_cross_as_copies_of_the_wits_types():
    async def main():
        handle, stops = Context().append([5])._sequence.fork()._handle, [72]
        generation = _wit.forward.Generation.create(handle)
        generation.set_stop_tokens(stops)
        stops.append(1 << 40)
        generation.start()
        assert generation.read().samples.sampled_logprobs == []
        for wrong in ([-1], [1.5], None):
            with pytest.raises((TypeError, OverflowError)):
                handle.append(wrong)
        with pytest.raises(TypeError):
            _wit.forward.Pass.create(generation)
        assert not hasattr(handle, "history")

    run(main, COIN)


def test_numpys_numbers_count_as_numbers():
    async def main():
        sampler = Sampler(np.float32(0.5), seed=np.int64(1), top_k=np.int32(1))
        context = Context().append(np.array([1, 2]))
        await context.forward(np.array([3, 4]), readouts=np.array([-1, 1]), top=np.int64(1))
        return np.array((await context.generate(np.int64(1), sampler=sampler)).tokens)

    assert run(main, ScriptedModel(lambda tokens: {sum(tokens): 0})).result == [10]


def test_finalizers_may_come_at_any_moment_and_in_any_thread():
    async def abandon(context):
        stream = context.stream(100)
        await anext(stream)
        await asyncio.sleep(0.002)
        await anext(stream)  # It has read ahead, and so its finalizer calls the host twice.
        stream.cycle = stream

    async def main():
        context = Context().append("a")
        await abandon(context)
        await asyncio.to_thread(gc.collect)
        await abandon(context)
        _wit.native_run().host.enter(gc.collect)
        await context.generate(1)
        return context.tokens, context._sequence._handle.tokens()

    assert run(main, COIN).result == [list(b"aHHHHH")] * 2


def test_blocks_at_the_same_time_keep_apart(capsys):
    async def block(text):
        async with tartlet.native(ScriptedModel.answering(text), inputs=[text]) as transcript:
            reply = await asyncio.create_task(Context().user(await receive()).generate())
            emit(reply.text)
        return transcript.emitted

    async def both():
        return await asyncio.gather(block("one"), block("three"))

    assert asyncio.run(both()) == [["one"], ["three"]]
    assert capsys.readouterr().out == "one\nthree\n"


@pytest.mark.filterwarnings("error")
def test_what_outlives_its_block_is_closed():
    async def script():
        async with tartlet.native(COIN):
            context, grammar = Context().append("a"), Grammar.regex("H")
            stream = context.fork().stream()
            await anext(stream)
            task = asyncio.create_task(context.fork().generate())
            await asyncio.sleep(0)
        with refused("closed", "within that block"):
            await task
        with refused("closed", "within that block"):
            context.fork()
        with pytest.raises(RuntimeError, match="only within a run"):
            Context()
        async with tartlet.native(COIN):
            with refused("closed", "another run"):
                await Context().append("a").generate(grammar=grammar)
        with pytest.raises(tartlet.TartletError, match="event loop is running"):
            run(script, COIN)
        return context.tokens

    assert asyncio.run(script()) == [ord("a")]
