"""Snapshots: durable, exact, and refused by name when they don't fit."""

import asyncio
import json
import shutil

import psutil
import pytest
from safetensors import safe_open

import reference
import tartlet
import tiny
from inside import refused
from reference import SMOL
from stack import TESTS, Guests, all_ended, cli, wait_until
from tartlet import TartletError
from tartlet_backend.protocol import snapshot
from tartlet_sdk import Array, Context, Hook, Sampler, emit, xp


async def save(name):
    context = Context(template={"mood": "calm"}).user("the quick brown fox " * 9).hide(3, 40)
    await context.assistant("I think", open=True).prefill()
    await context.save(name)
    return context.tokens, await context.next(top=3), context.user("so").tokens


async def load(name):
    context = await Context.load(name)
    return context.tokens, await context.next(top=3), context.user("so").tokens


def same(first, second):
    return first[::2] == second[::2] and dict(first[1]) == pytest.approx(dict(second[1]), abs=1e-4)


def test_a_restore_gives_the_tokens_of_a_clean_replay_and_computes_nothing_again(smol):
    async def first():
        context = Context().user("Name a city in Spain.")
        await context.generate(12)
        await context.save("city")

    async def second():
        context = (await Context.load("city")).user("And one in Italy?")
        return (await context.generate(5)).tokens, context.messages, len(context)

    smol(first)
    tokens, messages, length = smol(second)
    assert tokens == reference.greedy(SMOL, reference.chat_tokens(SMOL, messages[:-1]), 5)
    assert smol.usage["computed_tokens"] < length - smol.usage["generated_tokens"] - 40


def test_a_snapshot_outlives_a_restart_and_moves_by_export_and_import(llama, tmp_path):
    def snapshots(*words, data="a"):
        return cli("snapshots", *words, "--data-dir", tmp_path / data)

    file = tmp_path / "the talk.safetensors"
    with tartlet.local(llama, dtype="float32", data_dir=tmp_path / "a") as client:
        expected = Guests(client, tmp_path)(save, name="talk")
    assert snapshots("list").stdout.splitlines()[1].split()[:2] == ["talk", str(len(expected[0]))]
    assert snapshots("export", "talk", file).returncode == 0
    assert (
        snapshots("remove", "talk").returncode == 0 and snapshots("remove", "talk").returncode == 2
    )
    with safe_open(file, "pt") as opened:
        assert opened.get_tensor("tokens").tolist() == expected[0]
        assert opened.get_tensor("layers.1.keys").shape == (len(expected[0]) - 37, 2, 16)

    assert snapshots("import", file, "--name", "moved", data="b").stdout == "moved\n"
    file.write_bytes(file.read_bytes()[:-1])
    assert "damaged" in snapshots("import", file, "--name", "moved", data="b").stderr
    resharded = tiny.make_model(tmp_path / "model", shard="50KB")
    with tartlet.local(
        resharded, dtype="float32", data_dir=tmp_path / "b", kv_tokens=128
    ) as client:
        assert same(Guests(client, tmp_path)(load, name="moved"), expected)


async def draw_after(name):
    context = await Context.load(name)
    reply = await context.generate(4, sampler=Sampler(1e9, seed=7), ignore_eos=True)
    fresh = Context().append([5] * (len(context) - 4 + {"sample": 0, "compacted": 20}[name]))
    return (
        reply.tokens
        == (await fresh.generate(4, sampler=Sampler(1e9, seed=7), ignore_eos=True)).tokens
    )


async def with_hooks(name, saves=False):
    """What the sample of format 2 was made with."""

    def shift(at):
        return at.hidden + Array([0.5] * len(at.hidden))

    def count(at):
        at.record(count=at.past("count", 1, 0)[0] + 1)
        at.feed(at.embedding / 2)
        return at.logits + xp.where(at.index > 0, 0, -xp.inf)

    if saves:
        context = Context().append([5, 6]).set_hooks([Hook.residual(0, shift), Hook.logits(count)])
        await context.generate(3, ignore_eos=True)
        await context.save(name)
    else:
        context = await Context.load(name)
    steps = [(await context.fork().truncate(n).generate(1)).steps[0] for n in (5, 3, 1)]
    return [[step.token, round(step.logprob, 3), step.records.get("count")] for step in steps]


def test_snapshots_of_formats_1_and_2_open(tmp_path):
    sample = TESTS / "data/snapshot-1"
    (folder := tmp_path / "data/snapshots/default").mkdir(parents=True)
    for name in ("sample", "compacted"):  # The second has lost 20 tokens to `compact`.
        shutil.copy(sample / f"{name}.safetensors", folder)
    shutil.copy(TESTS / "data/snapshot-2/hooks.safetensors", folder)
    with tartlet.local(sample / "model", dtype="float32", data_dir=tmp_path / "data") as client:
        expected = json.loads((TESTS / "data/snapshot-2/expected.json").read_text())
        found = Guests(client, tmp_path)(with_hooks, name="hooks")
        assert found == [pytest.approx(step, abs=2e-3) for step in expected]
        assert same(
            Guests(client, tmp_path)(load, name="sample"),
            json.loads((sample / "expected.json").read_text()),
        )
        assert all(Guests(client, tmp_path)(draw_after, name=n) for n in ("sample", "compacted"))


def test_what_does_not_fit_is_refused_by_name_and_changes_nothing(guest, thinker):
    async def main(other):
        context = Context().append(range(10, 50))
        await context.save("numbers")
        for expect in (range(10, 49), [10, 11, 5, *range(13, 60)], []):
            with refused("invalid-argument", "not a prefix"):
                await Context.load("numbers", expect=expect)
        with refused("invalid-argument", "fingerprint differs in weights"):
            await Context.load("numbers", other)
        with refused("not-found", "nothing"):
            await Context.load("nothing")
        for name in ("../numbers", "", ".hidden", "a/b", "a\n"):
            with refused("invalid-argument", "name"):
                await context.save(name)
        await Context().save("empty")
        return len(await Context.load("numbers", expect=range(10, 99))), len(
            await Context.load("empty")
        )

    assert guest(main, other=str(thinker)) == [40, 0]


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"dtype": "bfloat16"}, "in dtype"), ({"kv_tokens": 16}, "--kv-tokens"), ({}, "in config")],
)
def test_another_dtype_config_or_a_small_pool_is_named(guest, llama, tmp_path, setting, words):
    guest(save, name="talk")
    model = shutil.copytree(llama, tmp_path / "model")
    if not setting:
        tiny.edit_json(model / "config.json", rms_norm_eps=1e-3)
    with (
        tartlet.local(model, **{"dtype": "float32"} | setting) as client,
        pytest.raises(TartletError, match=words),
    ):
        Guests(client, tmp_path)(load, name="talk")


def test_any_damaged_byte_is_found(tmp_path):
    data = (TESTS / "data/snapshot-1/sample.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    damaged = [data[:size] for size in (0, 7, 100, header_end, len(data) - 1)]
    for at in [*range(0, len(data[:header_end].rstrip()), 3), *range(header_end, len(data), 97)]:
        damaged.append(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    for number, variant in enumerate(damaged):
        (path := tmp_path / str(number)).write_bytes(variant)
        with pytest.raises(TartletError, match="damaged"):
            snapshot.read(path, "sample")


def test_a_kill_during_a_save_leaves_a_whole_snapshot_and_space_is_limited(llama, tmp_path):
    async def main():
        context = await Context().append([5] * 1000).prefill()
        await context.save("one")
        with refused("limit-exceeded", "--snapshot-space"):
            await context.save("two")
        emit("saved")
        while True:
            await context.save("one")

    with tartlet.local(
        llama, dtype="float32", data_dir=tmp_path / "data", snapshot_space=1
    ) as client:
        run = Guests(client, tmp_path).launch(main)
        next(iter(run))
        backend, folder = (
            psutil.Process(client.status()["models"][0]["backend_pid"]),
            tmp_path / "data/snapshots/default",
        )

        def caught_writing():
            backend.suspend()
            wait_until(lambda: backend.status() == psutil.STATUS_STOPPED)
            return list(folder.glob(".*")) or backend.resume()

        wait_until(caught_writing)
        backend.kill()
        wait_until(lambda: all_ended([backend]))
    assert snapshot.read(folder / "one.safetensors", "one")[1]["tokens"].shape == [1000]


def test_a_cancelled_save_never_overwrites_a_later_one(guest):
    async def main():
        large, lengths = await Context().append([5] * 1000).prefill(), set()
        for pause in range(12):
            task = asyncio.create_task(large.save("race"))
            await asyncio.sleep(pause / 1000)
            task.cancel()
            await Context().append([6]).save("race")
            await asyncio.sleep(0.05)
            lengths.add(len(await Context.load("race")))
        return list(lengths)

    assert guest(main) == [1]
