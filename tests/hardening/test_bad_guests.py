"""A guest that passes a limit is told which, and harms no other. In Python, and in plain Wasm."""

import asyncio
import re
import time

import pytest
import wasmtime
from watched import slow_to_compile, watch

from inside import refused
from stack import TESTS, Guests, pages
from tartlet import TartletError
from tartlet_sdk import Context, Grammar, Inferlet, Model, emit, publish, receive, spawn, subscribe

WAT = (TESTS / "guests/bad.wat").read_text()
CASES = re.findall(r"\w+", re.search(r"\(elem(.*?)\)", WAT, re.S)[1])
LIMITS = {
    "guest_memory": 64,
    "guest_cpu": 1,
    "guest_stack": 1024,
    "guest_handles": 128,
    "guest_tokens": 512,
    "guest_output": 1,
    "guest_children": 2,
    "unread_space": 1,
    "upload_size": 1,
    "worker_memory": 100,
    "compile_memory": 256,
    "kv_tokens": 128,
}


@pytest.fixture(scope="module")
def watched(llama, tmp_path_factory):
    with watch(tmp_path_factory.mktemp("strict"), [llama], **LIMITS) as daemon:
        yield daemon


@pytest.fixture
def strict(watched, tmp_path):
    before = watched.worker_mib()
    yield Guests(watched.client, tmp_path)
    watched.assert_unharmed()
    watched.assert_memory_is_back(before)


@pytest.fixture(scope="module")
def component(watched, tmp_path_factory):
    return upload(watched.client, tmp_path_factory.mktemp("wat"), WAT)


def upload(client, folder, wat):
    (folder / "bad.wasm").write_bytes(wasmtime.wat2wasm(wat))
    return client.upload(folder / "bad.wasm")


def assert_ends(watched, run, kind, words):
    assert watched.neighbour() == watched.usual
    with pytest.raises(TartletError) as error:
        run.result()
    assert error.value.kind == kind and words in error.value.message, error.value


async def spin():
    context = await Context().append([1, 2]).prefill()
    while context:
        await asyncio.sleep(0)


async def hog_memory():
    hoard = [await Context().append([1, 2]).prefill()]
    while True:
        hoard.append(bytearray(b"x") * (1 << 20))


async def recurse():
    def down():
        down()

    down()


async def recurse_past_pythons_limit():
    import sys

    def down():
        list(map(lambda _: down(), [0]))  # noqa: C417  Through C, which uses the real stack.

    sys.setrecursionlimit(1 << 30)
    down()


async def flood_by_emit():
    while True:
        emit("x" * 1000)


async def flood_by_print():
    while True:
        print("x" * 1000)


async def return_too_much():
    return "x" * (1 << 20)


async def flood_handles():
    return [Context() for _ in range(200)]


async def flood_forks():
    context = await Context().append([1, 2]).prefill()
    return [context.fork() for _ in range(200)]


async def flood_tokens():
    return [await Context().append([n] * 100).prefill() for n in range(6)]


async def flood_copies_of_a_page():
    context = await Context().append([1, 2]).prefill()
    return [await context.fork().append([n]).prefill() for n in range(40)]


async def flood_steps_and_never_read_them():
    import contextlib

    from wit_world.imports import forward, kv, models

    from tartlet_sdk import Busy
    from tartlet_sdk._wit import call

    held = []
    for _ in range(8):
        sequence = kv.Sequence.create(models.Model.open(None))
        sequence.append([1])
        generation = forward.Generation.create(sequence)
        generation.set_stop_tokens([])
        generation.start()
        held.append((sequence, generation))
    while True:
        for sequence, generation in held:
            with contextlib.suppress(Busy):
                call(sequence.append, [])  # Passes only once the host has ended the generation.
                call(generation.read)
        await asyncio.sleep(0.01)


async def flood_results():
    from wit_world.imports import kv, models

    from tartlet_sdk._loop import answer
    from tartlet_sdk._wit import call

    model = models.Model.open(None)
    sequence = kv.Sequence.create(model)
    sequence.append([1])
    await answer(sequence.share("big", "x" * (1 << 20), 60.0))
    try:
        held = []
        while True:
            held.append(call(kv.Sequence.take, model, "big"))
            await answer(held[-1])
    finally:
        kv.unshare(model, "big")


async def flood_children():
    sleeper = Inferlet(source="import time\nasync def main(): time.sleep(99)")
    return [await spawn(sleeper) for _ in range(3)]


async def flood_messages():
    subscription = subscribe("news")
    for _ in range(5):
        await publish("news", "x" * 300_000)
    async for _ in subscription:
        pass


async def send_a_huge_message():
    await publish("news", "x" * (1 << 20))


async def use_a_closed_context():
    (context := Context().append([1])).close()
    await context.next()


@pytest.mark.parametrize(
    ("main", "kind", "words"),
    [
        (spin, "limit-exceeded", "1 seconds without a wait (--guest-cpu)"),
        (hog_memory, "limit-exceeded", "64 MiB of memory (--guest-memory)"),
        (recurse, "limit-exceeded", "sys.setrecursionlimit and --guest-stack"),
        (recurse_past_pythons_limit, "limit-exceeded", "--guest-stack"),
        (flood_by_emit, "limit-exceeded", "1 MiB in all (--guest-output)"),
        (flood_by_print, "limit-exceeded", "1 MiB in all (--guest-output)"),
        (return_too_much, "limit-exceeded", "1 MiB in all (--guest-output)"),
        (flood_handles, "limit-exceeded", "128 handles (--guest-handles)"),
        (flood_forks, "limit-exceeded", "128 handles (--guest-handles)"),
        (flood_tokens, "limit-exceeded", "512 tokens (--guest-tokens)"),
        (flood_copies_of_a_page, "limit-exceeded", "512 tokens (--guest-tokens)"),
        (flood_steps_and_never_read_them, "limit-exceeded", "512 tokens (--guest-tokens)"),
        (flood_children, "limit-exceeded", "--guest-children"),
        (flood_messages, "limit-exceeded", "--unread-space"),
        (send_a_huge_message, "limit-exceeded", "1,024 KiB (--message-size)"),
        (use_a_closed_context, "closed", "closed"),
    ],
)
def test_a_python_guest_ends_by_name_and_harms_no_other(watched, strict, main, kind, words):
    assert_ends(watched, strict.launch(main), kind, words)


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("spin", "limit-exceeded", "1 seconds without a wait (--guest-cpu)"),
        ("hog_memory", "failed", "64 MiB (--guest-memory)"),
        ("hog_the_hosts_memory", "limit-exceeded", "100 MiB together (--worker-memory)"),
        ("recurse", "limit-exceeded", "1,024 KiB of stack (--guest-stack)"),
        ("flood_output", "limit-exceeded", "1 MiB in all (--guest-output)"),
        ("flood_forks", "limit-exceeded", "128 handles (--guest-handles)"),
        ("flood_errors", "limit-exceeded", "128 handles (--guest-handles)"),
        ("flood_own_resources", "limit-exceeded", "100,000 handles"),
        ("flood_children", "limit-exceeded", "--guest-children"),
        ("flood_messages", "limit-exceeded", "--unread-space"),
        ("pass_many_numbers", "limit-exceeded", "a list of 2,097,153 elements is too large"),
        ("pass_many_borrows", "limit-exceeded", "100,000 handles"),
        ("pass_many_strings", "limit-exceeded", "a list of 131,073 elements is too large"),
        ("pass_one_string_many_times", "limit-exceeded", "128 MiB in a call"),
        ("ask_for_much_noise", "limit-exceeded", "at most 1,048,576 random bytes"),
        ("point_outside_memory", "failed", "out of bounds"),
        ("pass_broken_text", "failed", "utf-8"),
        ("use_a_stale_handle", "failed", "unknown handle"),
        ("drop_twice", "failed", "unknown handle"),
        ("guess_a_handle", "failed", "unknown handle"),
        ("use_a_handle_of_another_type", "failed", "wrong type"),
        ("use_a_homemade_handle", "failed", "wrong type"),
    ],
)
def test_a_component_ends_by_name_and_harms_no_other(watched, strict, component, case, kind, words):
    assert_ends(watched, strict.client.launch(component, case=CASES.index(case)), kind, words)


def test_results_that_a_guest_leaves_in_the_host_count_as_its_memory(watched, strict):
    assert_ends(watched, strict.launch(flood_results), "limit-exceeded", "64 MiB in the host")


def test_of_guests_that_are_too_large_together_the_largest_ends(strict):
    async def main(mib):
        hoard = bytearray(b"x") * (mib << 20)
        emit("grown")
        await receive()
        return len(hoard) >> 20

    runs = []
    for mib in (30, 20, 20, 20):
        runs.append(strict.launch(main, mib=mib))
        next(iter(runs[-1]))
    with pytest.raises(TartletError, match="--worker-memory"):
        runs.pop(0).result()
    for run in runs:
        run.close_input()
        assert run.result() == 20


def test_a_guest_that_sleeps_on_its_pages_blocks_nobody_until_its_time_is_up(
    watched, strict, tmp_path
):
    async def main():
        context = await Context().append([1] * 128).prefill()
        emit(len(context))
        await receive()

    with strict.launch(main) as run:
        assert next(iter(run)) == 16 * pages(strict.client)["total"]
        assert watched.neighbour() == watched.usual
    hasty = watched.clients["hasty"]
    component = upload(hasty, tmp_path, WAT)
    sleeper = hasty.launch(component, case=CASES.index("sleep_on_pages"))
    (folder := tmp_path / "python").mkdir()
    for run in (sleeper, Guests(hasty, folder).launch(main)):
        assert_ends(watched, run, "timeout", "1 seconds (--run-timeout)")


def test_work_that_a_guest_never_awaits_does_not_pile_up(strict):
    async def main():
        from wit_world.imports import kv, models

        sequence = kv.Sequence.create(models.Model.open(None))
        sequence.set_prefix_cache(False)
        for _ in range(600):
            sequence.append([1] * 20)
            sequence.hide(0, 1)
            sequence.truncate(0)
        emit("sent")
        await receive()

    def computed():
        return strict.client.status()["models"][0]["computed_tokens"]

    before = computed()
    with strict.launch(main) as run:
        next(iter(run))
        assert computed() - before > 20 * 400


def test_waiting_does_not_count_as_computing(strict):
    async def main():
        for _ in range(5):
            until = time.monotonic() + 0.3
            while time.monotonic() < until:
                pass
            await Context().append([1]).next()
        time.sleep(1.2)
        return "done"

    assert strict(main) == "done"


def test_a_request_larger_than_the_pool_is_refused_at_once(strict):
    async def main():
        with refused("out-of-memory", "200", "128"):
            Context().append(range(200))
        with refused("out-of-memory", "501", "128"):
            await Context().append([1]).generate(500, ignore_eos=True)
        reply = await Context().append([1]).generate(500, grammar=Grammar.choice(["a"]))
        assert (reply.text, reply.finish_reason) == ("a", "stop")
        reply = await Context().append([1]).generate(500, ignore_eos=True, stop="never said")
        assert (len(reply.tokens), reply.finish_reason) == (127, "length")
        return len((await Context().append([1]).generate(ignore_eos=True)).tokens)

    assert strict(main) == 127


def test_an_upload_past_the_limit_names_it(strict, tmp_path):
    (tmp_path / "big.py").write_text("#" * 2_000_000)
    with pytest.raises(TartletError, match="--upload-size"):
        strict.client.upload(tmp_path / "big.py")


def test_a_truncated_component_is_refused(strict, tmp_path):
    (tmp_path / "cut.wasm").write_bytes(wasmtime.wat2wasm(WAT)[:3000])
    with pytest.raises(TartletError, match="not a valid WebAssembly component"):
        strict.client.upload(tmp_path / "cut.wasm")


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("(core module $x (memory 1)) (core instance (instantiate $x))", "memories 1"),
        ("(core module $x (table 100001 funcref)) (core instance (instantiate $x))", "100,000"),
        ("(core module (type (array (mut i8))))", "gc feature"),
        ("(core func (canon waitable-set.new))", "async"),
    ],
)
def test_a_component_gets_no_memory_beside_its_one(strict, tmp_path, extra, words):
    with pytest.raises(TartletError, match=words):
        upload(strict.client, tmp_path, f"{WAT.rstrip()[:-1]} {extra})")


def test_a_component_that_takes_much_memory_to_compile_names_the_limit(strict, tmp_path):
    with pytest.raises(TartletError, match=r"256 MiB .*--compile-memory"):
        upload(strict.client, tmp_path, slow_to_compile())


def test_a_guest_has_no_files_no_environment_and_no_sockets(strict, component, tmp_path):
    async def main(path):
        import os
        import socket

        denied = 0
        for attempt in (lambda: open(path), lambda: os.listdir("."), socket.socket):  # noqa: SIM115
            try:
                attempt()
            except OSError:
                denied += 1
        return denied, dict(os.environ)

    assert strict(main, path=str(tmp_path / "main.py")) == [3, {}]
    assert strict.client.run(component, case=CASES.index("look_around")) == {}


def test_a_guest_finds_nothing_of_another_tenants_kv(watched, strict, tmp_path):
    async def owner():
        context = await Context().append(range(50, 100)).prefill()
        await context.save("secret")
        await context.share("secret")
        emit("kept")
        await receive()
        Context.unshare("secret")

    async def stranger():
        for attempt in (Context.load, Context.take):
            with refused("not-found"):
                await attempt("secret")
        for name in ("../default/secret", "/secret", "secret\0"):
            with refused("invalid-argument", "name"):
                await Context.load(name)
        return (await Context().append(range(50, 100)).generate(1)).cached_tokens

    run = strict.launch(owner)
    next(iter(run))
    assert Guests(watched.clients["other"], tmp_path)(stranger) == 0
    run.close_input()
    run.result()


def test_no_name_leaves_the_data_folder(watched, strict):
    async def main(names):
        from tartlet_sdk import store

        context = Context().append([1])
        for name in names:
            await store.set(name, 1)
            for attempt in (context.save, Context.load, context.share, Context.take):
                with refused("invalid-argument", "name"):
                    await attempt(name)
            with refused("not-found"):
                Model.open(name)

    outside = watched.data.parent
    names = ["../x", "../../../x", str(outside / "x"), "..", "a/../../../../x", "..\\x"]
    strict(main, names=names)
    for name in names:
        for folder, body in [("snapshots", b"x"), ("inferlets", b"async def main(): ...")]:
            with pytest.raises(TartletError):
                strict.client._ask("PUT", folder, name, content=body)
    assert {path.name for path in outside.iterdir()} == {"config.toml", "data", "log"}
    assert not list(watched.data.rglob("x*"))
