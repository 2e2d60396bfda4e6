"""Trace events, and the timeline that `tartlet run --trace` makes of them."""

import asyncio
import json
import re
import signal
import subprocess
from collections import Counter, defaultdict

import pytest

import reference
import tartlet
from inside import refused
from stack import TARTLET, Guests, cli
from tartlet_sdk import Context, Hook, Sampler, emit, receive

FORKS = """import asyncio
from tartlet_sdk import *
async def main(fail: bool = False, endless: bool = False):
    context = Context().append("the quick brown")
    await context.next()
    forks = [context.fork() for _ in range(3)]
    replies = await asyncio.gather(
        *(f.generate(5, sampler=Sampler(seed=n), ignore_eos=True) for n, f in enumerate(forks))
    )
    await context.compact([0, 1])
    stream = context.stream(900, ignore_eos=True)  # Nobody reads it, so it never ends.
    emit([reply.text for reply in replies])
    if endless:
        await asyncio.sleep(600)
    assert not fail
"""


def traced(guest, main, **args):
    guest.client = guest.client.options(trace=True)
    run = guest.launch(main, **args)
    return [event["value"] for event in run.events() if event["type"] == "trace"], run


def replay(records):
    """The text of each sequence's tokens, as the docs say to rebuild it."""
    texts = {}
    for record in records:
        event, number = record["event"], record.get("sequence")
        if event == "open":
            texts[number] = []
        elif event == "fork":
            texts[number] = texts[record["parent"]][: record["length"]]
        elif event in ("append", "generate"):
            texts[number] += record["texts"]
        elif event == "truncate":
            del texts[number][record["length"] :]
    return texts


@pytest.mark.parametrize("model", ["llama", "thinker"])
def test_a_trace_rebuilds_every_context_and_changes_no_token(guest, request, model):
    async def main():
        root = Context().append("the dog 🦀")
        stopped, broken, kept, chat = root.fork(), root.fork(), root.fork(), Context().user("hi")
        ahead = await root.fork().generate(80, ignore_eos=True)
        stop = next(step.text for step in ahead.steps[3:] if step.text)
        await stopped.generate(80, ignore_eos=True, stop=stop)
        async for _ in broken.stream(200, ignore_eos=True):
            await asyncio.sleep(0.1)  # The backend runs ahead.
            during = broken.fork()
            break
        await during.score(" sleeps")
        (await kept.forward([280, 281, 282, 283], top=1)).keep([0, 2])
        await chat.generate(4, sampler=Sampler(seed=1), ignore_eos=True)
        await chat.user("what").generate(70, ignore_eos=True)
        short = await root.fork().compact([1, 2])
        joined = Context.join(root.pages())
        contexts = [root, stopped, broken.truncate(len(broken)), during, kept, chat, short, joined]
        for context in contexts:
            await context.append(" the").prefill()
        return [context.tokens for context in contexts]

    path = request.getfixturevalue(model)
    plain = guest.on(path).launch(main)
    assert "trace" not in [event["type"] for event in plain.events()]
    records, run = traced(guest.on(path), main)
    assert run.result() == plain.result()
    last_passes = [r["sequence"] for r in records if r["event"] == "begin"][-8:]
    texts, tokenizer = replay(records), reference.tokenizer(path)

    def whole(text):  # Decoders differ in what they make of a broken character.
        return "".join(c for c in text if c.isascii() and c.isalpha())

    for number, tokens in zip(last_passes, run.result(), strict=True):
        assert len(texts[number]) == len(tokens)
        expected = [whole(tokenizer.decode([token])) for token in tokens]
        assert list(map(whole, texts[number])) == expected
    assert "the dog 🦀 the" in "".join(texts[1])
    counts = Counter(record["event"] for record in records)
    assert counts["open"] + counts["fork"] == counts["close"] and counts["begin"] == counts["end"]
    assert [r["origin"] for r in records if "origin" in r] == ["create"] * 2 + ["compact", "join"]
    times = [record["time"] for record in records]
    assert times == sorted(times) and records[-1]["event"] == "exit"


def test_a_full_trace_ends_and_its_run_goes_on(guest):
    async def main():
        for _ in range(7000):
            emit("🦀" * 200)
        emit(await receive())
        return len((await Context().append([5]).fork().generate(3, ignore_eos=True)).tokens)

    guest.client = guest.client.options(trace=True)
    run = guest.launch(main)
    run.send("last")
    events = list(run.events())
    records = [event["value"] for event in events if event["type"] == "trace"]
    assert records[-1]["event"] == "full" and 15 << 20 < len(json.dumps(records)) < 16 << 20
    assert sum(event["type"] == "output" for event in events) == 7001 and run.result() == 3


def slices(events):
    """By track name, the slices' names and details. They must nest, or Perfetto drops them."""
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    stacks, found = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "B":
            stacks[event["tid"]].append(event["name"])
        elif event["ph"] == "E":
            assert stacks[event["tid"]].pop() == event["name"]
        if event["ph"] in "EXie":
            found[names[event["tid"]]].append((event["name"], event["args"]))
    assert not any(stacks.values())
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    return found


@pytest.mark.parametrize("fail", [False, True])
def test_the_timeline_has_a_track_for_each_sequence(client, tmp_path, fail):
    (tmp_path / "forks.py").write_text(FORKS)
    words = "--server", client.url, "--trace", "t.json", "--json", "forks.py", *["--fail"] * fail
    done = cli("run", *words, cwd=tmp_path)
    printed = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == fail and len(printed) == 4
    events = json.loads((tmp_path / "t.json").read_text())
    tracks = slices(events)
    assert [name for name, _ in tracks["inferlet"]] == ["compact", "emit", "run"]
    root = ["open", "append", "pass", "fork", "fork", "fork", "close"]
    assert [name for name, _ in tracks["sequence 1"]] == root
    for number, text in enumerate(printed[1]["value"], 2):
        details = dict(tracks[f"sequence {number} (fork of 1)"])["generation"]
        assert (details["tokens"], details["outcome"]) == (5, "length")
        assert details["text"].rstrip("\ufffd") == text.rstrip("\ufffd")
    arrows = [[e["bind_id"] for e in events if e.get(end)] for end in ("flow_out", "flow_in")]
    assert arrows == [[2, 3, 4]] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_its_timeline(client, tmp_path, number):
    (tmp_path / "forks.py").write_text(FORKS)
    command = [TARTLET, "run", "--server", client.url, "--trace", "t.json", "forks.py", "--endless"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    text = (tmp_path / "t.json").read_text()
    if number == signal.SIGKILL:  # The format lets the last bracket be missing.
        assert [e["ph"] for e in json.loads(text + "]") if e["name"] == "generation"].count(
            "E"
        ) == 3
    else:
        assert (
            dict(slices(json.loads(text))["sequence 5"])["generation"]["outcome"] == "interrupted"
        )


def test_a_trace_of_tokens_has_their_details_and_the_guest_sees_nothing_of_it(guest, llama):
    async def main():
        context = Context().append([5, 6, 7])
        reply = await context.generate(3, sampler=Sampler(seed=1), ignore_eos=True, top=2)
        *_, (second, _) = top = await context.next(top=2)
        with context.fork().append([second]) as picked:
            steps = await picked.read([20, 21])
        await context.fork().append([top[0][0] + 1]).prefill()
        (readout,) = await context.forward([9], sampler=Sampler(0))
        picked.annotate(label="x" * 300, score=float("-inf")).annotate(chosen=True)
        with refused("invalid-argument", "score"):
            context.annotate(score="high")
        return repr([reply.steps, top, steps, readout]), picked.tokens

    plain = guest(main)
    records, result = traced_tokens(guest, main)
    assert re.sub(r"\.\d+", "", result[0]) == re.sub(r"\.\d+", "", plain[0])
    tokens = plain[1]
    details = [each for record in records for each in record.get("details", [])]
    assert [each.get("picked") for each in details] == [None] * 3 + [True] + [None] * 2
    rows = reference.logprobs(llama, tokens)[2:-1]
    for each, row, token in zip(details, rows, tokens[3:], strict=True):
        expected = [row[token], -(row.exp() * row)[:310].sum(), *row[:310].topk(5).values]
        found = [each["logprob"], each["entropy"], *(logprob for _, logprob in each["top"])]
        assert found == pytest.approx(list(map(float, expected)), abs=1e-3)
    marks = [dict(record, time=0) for record in records if record["event"] == "annotate"]
    mark = {"event": "annotate", "time": 0, "sequence": 2}
    assert marks == [mark | {"label": "x" * 200, "score": "-inf"}, mark | {"chosen": True}]


def test_a_mark_of_a_sequence_that_the_trace_lacks_is_refused(guest):
    async def main():
        from componentize_py_types import Err
        from wit_world.imports import kv

        await Context().append([5]).prefill()
        kv.annotate(1, "known", None, None)
        try:
            kv.annotate(2, "unknown", None, None)
        except Err as error:
            return error.value.kind(), error.value.message()

    records, result = traced_tokens(guest, main)
    assert result == ["invalid-argument", "the trace has no sequence 2."]
    assert [each["label"] for each in records if each["event"] == "annotate"] == ["known"]


def traced_tokens(guest, main):
    guest.client = guest.client.options(trace="tokens")
    run = guest.launch(main)
    records = [event["value"] for event in run.events() if event["type"] == "trace"]
    return records, run.result()


def test_a_trace_remembers_only_so_much_of_what_passes_have_offered(guest):
    async def main():
        context = Context().append([5])
        top = await context.next(top=300)
        for rank in 63, 64:
            await context.fork().append([top[rank][0]]).prefill()
        for _ in range(3):
            await Context().forward([6] * 700, readouts=range(700), top=1)
        await context.append([top[0][0]]).prefill()

    records, _ = traced_tokens(guest, main)
    appends = [each for each in records if each["event"] == "append"]
    near, far = (each["details"][0] for each in appends[1:3])
    assert near["picked"] and far["picked"] and "logprob" in near and "logprob" not in far
    assert "details" not in appends[-1]


def test_a_trace_reads_only_so_many_records_of_a_pass_and_the_guest_gets_all(guest):
    async def main():
        def watch(at):
            at.record(**dict.fromkeys("abcdefgh", at.logits[:256]))

        context = Context(hooks=[Hook.logits(watch)])
        readouts = await context.forward([5] * 130, readouts=range(130), sampler=Sampler(0))
        return len(readouts[-1].records["h"])

    records, result = traced_tokens(guest, main)
    (details,) = [each["details"] for each in records if each["event"] == "read"]
    assert [each["records"]["h"] is None for each in details] == [False] * 128 + [True] * 2
    assert result == 256


def test_a_mark_does_not_fail_where_its_tokens_have_no_room(own_settings, llama, tmp_path):
    async def main():
        return len([Context().append([5] * 16).annotate(score=1) for _ in range(6)])

    with tartlet.local(llama, guest_tokens=64, data_dir=tmp_path / "data") as client:
        records, result = traced_tokens(Guests(client, tmp_path), main)
    counts = Counter(record["event"] for record in records)
    assert (counts["append"], counts["annotate"], result) == (4, 6, 6)


@pytest.mark.parametrize(
    "name", ["best-of-n", "deepconf", "mcts", "self-consistency", "smc", "tree-of-thought"]
)
def test_a_search_marks_the_branch_that_it_returns(client, name):
    more = {"pattern": "[a-f]{3}"} if name == "smc" else {}
    run = client.options(trace=True).launch(name, prompt="hi", n=4, max_tokens=6, seed=2, **more)
    records = [event["value"] for event in run.events() if event["type"] == "trace"]
    answer = run.result() if name == "best-of-n" else run.result()["text"]
    chosen = [replay(records)[record["sequence"]] for record in records if record.get("chosen")]
    assert chosen and all(answer.rstrip("\ufffd") in "".join(texts) for texts in chosen)


def test_drafts_are_picked_up_to_the_first_wrong_one(guest):
    async def main():
        right = (await Context().append([5]).generate(1, ignore_eos=True)).tokens
        wrong = Context().append([5, *right, 7])
        draft = [*right, 7, *(await wrong.generate(2, ignore_eos=True)).tokens]
        await Context().append([5]).forward(draft, readouts=range(-1, 4), sampler=Sampler(0))

    run = guest.with_options(trace="tokens").launch(main)
    records = [event["value"] for event in run.events() if event["type"] == "trace"]
    (read,) = [record for record in records if record["event"] == "read"]
    assert [each.get("picked") for each in read["details"]] == [True, None, None, None]
