"""The daemon's own end, a full disk, and a damaged cache."""

import itertools
import os
import random
import resource
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

import tartlet
from stack import FUZZ, Guests, all_ended, serve, wait_until
from tartlet import TartletError
from tartlet.sandbox import cache
from tartlet_backend.process import checksums
from tartlet_sdk import Context, emit, receive, store


@contextmanager
def daemon_on(llama, folder, *words, stderr=None):
    words = "--model", llama, "--data-dir", folder / "data", *words
    with serve(*words, stderr=stderr) as (url, process), tartlet.Client(url) as client:
        yield Guests(client, folder), psutil.Process(process.pid)


async def write(first: int, size: int = 1, count: int = 1 << 30):
    for number in range(first, first + count):
        await store.set("last", [number, "x" * size])
        await store.set(f"key-{number}", number)
        await Context().append([number % 300] * 20).save(f"snapshot-{number % 3}")
        emit(number)


async def read(numbers: list[int]):
    assert [await store.get(f"key-{number}") for number in numbers] == numbers
    assert numbers[-1] <= (await store.get("last"))[0] <= numbers[-1] + 1
    for number in numbers[-3:]:
        tokens = (await Context.load(f"snapshot-{number % 3}")).tokens
        # The save after the last acknowledged one may have happened too.
        assert tokens in ([number % 300] * 20, [(number + 3) % 300] * 20)


def upload(client, folder, number, padding=0):
    (path := folder / "upload.py").write_text(f"async def main(): return {number}\n{'#' * padding}")
    return client.upload(path, f"upload-{number}")


def test_what_was_acknowledged_is_whole_after_a_kill_at_any_moment(llama, tmp_path):
    (elsewhere := tmp_path / "uploads").mkdir()
    written, uploaded, moments, port = [], {}, random.Random(0), "0"
    numbers = itertools.count()

    def keep_uploading(client):
        with suppress(TartletError):
            for number in numbers:
                uploaded[upload(client, elsewhere, number)] = number

    for lives_left in reversed(range(1 + 2 * FUZZ)):
        with daemon_on(llama, tmp_path, "--port", port) as (guest, daemon):
            port = guest.client.url.rpartition(":")[2]
            if written:
                guest(read, numbers=written)
                assert {ref: guest.client.run(ref) for ref in uploaded} == uploaded
            if not lives_left:
                break
            family, enough = daemon.children(recursive=True), len(written) + 5
            (uploader := threading.Thread(target=keep_uploading, args=[guest.client])).start()
            with pytest.raises(TartletError, match="connection"):
                for number in guest.launch(write, first=len(written)):
                    written.append(number)
                    if len(written) == enough:
                        threading.Timer(moments.uniform(0.1, 0.3), daemon.kill).start()
            uploader.join()
            wait_until(lambda family=family: all_ended(family))
    assert uploaded


def test_a_full_disk_refuses_writes_and_loses_none_that_was_acknowledged(llama, tmp_path):
    """A limit on the size of files makes the same writes fail, and needs no privilege."""

    def allow(size):
        for process in (daemon, *daemon.children()):
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    async def save_much():
        await Context().append([1] * 900).save("snapshot-0")

    with daemon_on(llama, tmp_path) as (guest, daemon):
        guest(write, first=0, count=3)
        ref, snapshot = upload(guest.client, tmp_path, 1), f"{guest.client.url}/v1/snapshots/"
        exported = httpx.get(snapshot + "snapshot-1", trust_env=False).content
        allow(1000)
        for attempt in (
            lambda: guest(write, first=3, size=500_000),
            lambda: guest(save_much),
            lambda: upload(guest.client, tmp_path, 1, padding=500_000),
        ):
            with pytest.raises(TartletError, match="Check the disk"):
                attempt()
        refusal = httpx.put(snapshot + "snapshot-2", content=exported, trust_env=False)
        assert refusal.status_code == 503 and "Check the disk" in refusal.text
        assert guest.client.run("completion", prompt="the", max_tokens=2, ignore_eos=True)
        allow(resource.RLIM_INFINITY)
        guest(read, numbers=[0, 1, 2])
        assert guest.client.run(ref) == 1 and not list(tmp_path.rglob("*.partial"))
        guest(write, first=3, count=1)


def test_sigterm_lets_runs_end_up_to_a_deadline_and_takes_no_new_ones(llama, tmp_path):
    async def main():
        await receive()
        return len((await Context().append([1]).generate(3, ignore_eos=True)).tokens)

    with (
        (tmp_path / "log").open("w") as log,
        daemon_on(llama, tmp_path, "--drain-timeout", 4, stderr=log) as (guest, daemon),
        socket.create_connection(("127.0.0.1", httpx.URL(guest.client.url).port)) as stalled,
    ):
        stalled.sendall(b"POST /v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        quick, slow, family = guest.launch(main), guest.launch(main), daemon.children()
        daemon.terminate()
        wait_until(lambda: httpx.get(f"{guest.client.url}/health", trust_env=False).is_error)
        with pytest.raises(TartletError, match="takes no more runs"):
            guest.client.run("completion", prompt="the")
        quick.close_input()
        assert quick.result() == 3
        with pytest.raises(TartletError, match=r"4 seconds .--drain-timeout"):
            slow.result()
        wait_until(lambda: all_ended([daemon, *family]))
    assert '"error"' not in (logged := (tmp_path / "log").read_text()) and "Traceback" not in logged


# A real build takes half a minute, and every first run makes one. This one copies its result.
QUICK_BUILD = """
import sys
if sys.orig_argv[-1] == "tartlet.sandbox.compiler":
    import pathlib, time, componentize_py
    from tartlet.sandbox.wasm import engine
    componentize_py.script = lambda: time.sleep(2) or pathlib.Path("index.wasm").touch()
    engine.compile_component = lambda wasm: (pathlib.Path("{intact}").read_bytes(), None)
"""


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")


def test_two_first_runs_at_once_rebuild_a_damaged_sandbox_once(
    client, tmp_path, monkeypatch, capfd
):
    (folder := tmp_path / "cache").mkdir()
    checksums.write(
        copy := shutil.copy(cache.interpreter_path(), folder / cache.interpreter_path().name)
    )
    damage(copy)
    (tmp_path / "sitecustomize.py").write_text(QUICK_BUILD.format(intact=cache.interpreter_path()))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TARTLET_CACHE_DIR", str(folder))
    (tmp_path / "one.py").write_text("async def main(): return 1")

    def first_run(_):
        with tartlet.local([], data_dir=tmp_path / "data") as own:
            return own.upload(tmp_path / "one.py")  # Which runs it, to learn its arguments.

    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(first_run, "ab"))) == 1
    assert capfd.readouterr().err.count("built the Python sandbox") == 1


def test_damaged_kernels_are_discarded_before_they_are_loaded(tmp_path):
    script = """if True:
        from pathlib import Path
        from tartlet_backend.kernels.cpu import cache, program
        index, code = (Path(program.run.stats.cache_path, f"program.x.nb{c}") for c in "ic")
        with cache.checked(program.run):
            index.write_text("index"), code.write_text("code")
        with cache.checked(program.run):
            assert code.read_text() == "code"
        code.write_text("cade")
        with cache.checked(program.run):
            assert not index.exists() and not code.exists()
    """
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
