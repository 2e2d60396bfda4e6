"""Backends and workers that are killed or hang, under a daemon that stays."""

import json
import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest

import reference
import tartlet
from inside import refused
from stack import ROOT, Guests, assert_nothing_in_use, pages, serve, wait_until
from tartlet import TartletError
from tartlet_sdk import Array, Context, Grammar, Hook, Sampler, emit, receive


@pytest.fixture(scope="module")
def served(llama, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log"
    words = "--model", llama, "--dtype", "float32", "--workers", 2, "--hang-timeout", 6
    with (
        log.open("w") as file,
        serve(*words, stderr=file) as (url, _),
        tartlet.Client(url) as client,
    ):
        yield client, log


@pytest.fixture
def guest(served, tmp_path):
    yield Guests(served[0], tmp_path)
    wait_until(lambda: health(served[0]) == 200, 90)
    assert_nothing_in_use(served[0])


def health(client):
    return httpx.get(f"{client.url}/health", trust_env=False).status_code


def model(client):
    return client.status()["models"][0]


def events(log):
    return [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]


async def everything_that_goes_on():
    """Each kind of work is under way, or has unread steps, while it waits for the message."""
    import asyncio

    async def paused(context, **options):
        stream = context.stream(400, ignore_eos="grammar" not in options, **options)
        first = [await anext(stream) for _ in range(5)]
        await go.wait()
        steps = first + [step async for step in stream]
        assert context.tokens[-len(steps) :] == [step.token for step in steps]
        return [step.token for step in steps], stream.reply.text

    async def picked(context):
        for number in range(12):
            context.append([(await context.next(top=1))[0][0]])
            if number == 5:
                await go.wait()
        return context.tokens

    async def chat(context):
        await context.user("hello").generate(8)
        await context.save("chat")
        loaded = await Context.load("chat")
        await go.wait()
        return [(await c.user("so").generate(8)).tokens for c in (context, loaded)]

    def drifting(at):
        drift = at.past("drift", 3, 0.0)[0] + at.recent(2)[0] % 3
        at.record(drift=drift)
        return at.logits + at.uniform(310) * (drift % 5)

    def shift(at):
        return at.hidden + Array([0.5] * 64)

    hooked = Context().append([5, 6]).set_hooks([Hook.residual(0, shift), Hook.logits(drifting)])
    await hooked.generate(3, sampler=Sampler(seed=1), ignore_eos=True)
    go, drawn = asyncio.Event(), Sampler(0.9, seed=3, presence_penalty=0.5, min_tokens=300)
    root, grammar = Context().append([5, 6, 7]), Grammar.regex("(ab|c){150}d")
    hidden = root.fork().append(range(9, 40)).hide(2, 20)
    shifted = await hidden.fork().compact(range(22, 34), renumber=True)
    await shifted.generate(3, ignore_eos=True)
    await shifted.compact(range(2, 15), renumber=True)
    masked, embedded = root.fork(), root.fork()
    tree = [[True, False, False], [True, True, False], [True, False, True]]
    await masked.forward([8, 9, 10], mask=tree)
    await embedded.forward(embeddings=[[0.3] * 64, [-0.2] * 64])
    by_hand = [hidden, hidden.fork().append([4]), shifted, masked, embedded.append([4])]
    tasks = asyncio.gather(
        paused(root.fork()),
        paused(root.fork(), sampler=drawn),
        paused(root.fork(), grammar=grammar),
        paused(root.fork().constrain(Grammar.regex("[a-f]{999}"))),
        paused(hooked, sampler=drawn),
        paused(hooked.fork().hide(0, 1), sampler=drawn),
        picked(root.fork()),
        *(paused(each) for each in by_hand),
        chat(Context()),
    )
    await asyncio.sleep(0.5)
    emit("waiting")
    await receive()
    go.set()
    return await tasks


async def built_by_hand():
    context = await Context().append(range(3, 43)).prefill()
    page, *others = context.pages()
    joined = Context.join(others)
    too_often = context.fork()
    for _ in range(4097):
        too_often.hide(20, 30)
    (readout,) = await context.fork().forward([1], distribution=True)
    before = await context.fork().truncate(20).next(top=1)
    feeding = [Hook.logits(lambda at: at.feed(at.embedding))]
    await (fed := context.fork().set_hooks(feeding)).generate(2, ignore_eos=True)
    unread = (running := context.fork().set_hooks(feeding)).stream(400, ignore_eos=True)
    await context.fork().generate(3)
    emit("waiting")
    await receive()
    with refused("backend-lost", "built by hand"):
        await fed.generate(1)
    with refused("backend-lost", "has fed"):
        await anext(unread)
    assert (await running.generate(2)).tokens == (await fed.truncate(40).generate(2)).tokens
    for lost in joined, too_often:
        with refused("backend-lost", "built by hand"):
            await lost.generate(1)
    with refused("backend-lost"):
        Context.join([page])
    with refused("backend-lost", "distribution"):
        readout.distribution.residual([(1, 0.5)])
    return (await too_often.truncate(20).next(top=1))[0][0] == before[0][0]


def test_contexts_go_on_after_a_kill_and_the_rest_says_that_it_is_lost(guest, llama):
    client, calm = guest.client, guest.launch(everything_that_goes_on)
    calm.close_input()
    usual = calm.result()
    assert usual[0][0][:40] == reference.greedy(llama, [5, 6, 7], 40)

    runs = [guest.launch(everything_that_goes_on), guest.launch(built_by_hand)]
    for run in runs:
        next(iter(run))
    os.kill(old := model(client)["backend_pid"], signal.SIGKILL)
    wait_until(lambda: health(client) == 503)
    assert model(client)["state"] == "restarting"
    late = client.launch("completion", prompt="the", max_tokens=4, ignore_eos=True)
    for run in runs:
        run.close_input()
    assert [run.result() for run in runs] == [usual, True]
    assert late.result() == client.run("completion", prompt="the", max_tokens=4, ignore_eos=True)
    assert model(client)["backend_pid"] != old


def test_a_backend_that_hangs_is_replaced_and_its_generation_goes_on(guest, served):
    client, args = guest.client, {"prompt": "a dog", "max_tokens": 30, "ignore_eos": True}
    usual, backend = client.run("completion", **args), psutil.Process(model(client)["backend_pid"])
    backend.suspend()
    run = client.launch("completion", **args)
    wait_until(lambda: health(client) == 503)
    assert run.result() == usual and not backend.is_running()
    assert any("--hang-timeout" in event.get("message", "") for event in events(served[1]))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_fails_only_its_own_runs_and_is_replaced(guest, fate):
    async def main():
        context = await Context(prefix_cache=False).append(range(32)).prefill()
        emit("waiting")
        await receive()
        return len((await context.generate(3, ignore_eos=True)).tokens)

    def workers():
        return {worker["pid"]: worker["runs"] for worker in guest.client.status()["workers"]}

    wait_until(lambda: len(workers()) == 2)
    next(iter(doomed := guest.launch(main)))
    (pid,) = [pid for pid, runs in workers().items() if runs]
    next(iter(spared := guest.launch(main)))
    os.kill(pid, fate)
    with pytest.raises(TartletError, match=r"worker of this run (was killed|.*--hang-timeout)"):
        doomed.result()
    wait_until(lambda: pages(guest.client)["in_use"] == 2)
    spared.close_input()
    assert spared.result() == 3
    wait_until(lambda: len(workers()) == 2 and pid not in workers())
    for run in [guest.launch(main), guest.launch(main)]:
        run.close_input()
        assert run.result() == 3


def test_a_backend_that_keeps_dying_is_reported_and_tried_less_often(guest, served):
    async def main():
        context = await Context().append([5, 6, 7]).prefill()
        emit("waiting")
        await receive()
        with refused("backend-lost", "keeps dying"):
            await context.generate(3)
        emit("refused")
        await receive()
        return len((await context.generate(3, ignore_eos=True)).tokens)

    client, output = guest.client, iter(run := guest.launch(main))
    next(output)
    while (now := model(client))["state"] != "failing":
        if now["state"] == "ready":
            os.kill(now["backend_pid"], signal.SIGKILL)
        wait_until(lambda now=now: model(client)["state"] != now["state"], 90)
    run.send("now")
    with pytest.raises(TartletError, match=r"keeps dying .4 times.*killed") as error:
        client.run("completion", prompt="the")
    assert (error.value.kind, health(client), next(output)) == ("backend-lost", 503, "refused")
    lost = [event["retry_in"] for event in events(served[1]) if event["event"] == "backend lost"]
    assert lost[-4:] == [0, 1, 2, 4]
    wait_until(lambda: health(client) == 200, 90)
    run.send("again")
    assert run.result() == 3


def test_the_docs_command_finds_the_failed_runs_in_the_log(guest, served):
    async def main(fails: bool):
        assert not fails

    fine, failed = (guest.launch(main, fails=fails) for fails in (False, True))
    wait_until(
        lambda: (
            {fine.id, failed.id}
            <= {e.get("run") for e in events(served[1]) if e["event"] == "run ended"}
        )
    )
    (command,) = re.findall("^jq .*", (ROOT / "docs/operations.md").read_text(), re.M)
    found = subprocess.check_output(command.replace("daemon.log", str(served[1])), shell=True)
    runs = [json.loads(line)["run"] for line in found.splitlines()]
    assert failed.id in runs and fine.id not in runs
