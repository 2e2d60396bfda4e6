"""New weights through the whole product, against transformers."""

import asyncio
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import reference
import tartlet
from inside import refused
from stack import TESTS, Guests, assert_nothing_in_use, serve, wait_until
from tartlet import TartletError
from tartlet.config import Settings
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.daemon.storage.open_files import chunks_of
from tartlet.daemon.storage.weights import Weights
from tartlet_sdk import Context, emit, receive
from training import TOKENS, expected, kill_backend, scores, trained


@pytest.fixture(scope="module")
def private(own_settings, llama, tmp_path_factory):
    with tartlet.local(llama, dtype="float32", data_dir=tmp_path_factory.mktemp("data")) as client:
        yield client


@pytest.fixture
def client(private):
    yield private
    assert_nothing_in_use(private)


def test_they_serve_the_next_run_which_finds_nothing_old_in_the_cache(client, guest, llama):
    guest(scores, tokens=TOKENS)
    model = trained(llama)
    version = client.update_weights(model.named_parameters())
    assert guest(scores, tokens=TOKENS) == [expected(model), None, [version]]
    assert guest.usage["cached_tokens"] == 0
    assert client.status()["models"][0]["weights_version"] == version

    bad = model.state_dict() | {"model.norm.weight": torch.full([64], torch.nan)}
    with pytest.raises(TartletError, match="holds NaN"):
        client.update_weights(bad)
    assert guest(scores, tokens=TOKENS) == [expected(model), None, [version]]
    assert guest.usage["cached_tokens"] == 32


def test_each_step_of_a_stream_says_which_version_made_it(client, guest, llama):
    async def main(tokens: list[int]):
        stream = Context().append(tokens).stream(600, ignore_eos=True)
        steps = [await anext(stream)]
        emit(None)
        await receive()
        steps += [step async for step in stream]
        assert stream.reply.steps == steps
        return [
            [s.token, s.logprob, s.weights_version] for s in steps
        ], stream.reply.weights_version

    old, new = trained(llama, 2), trained(llama, 3)
    first = client.update_weights(old.state_dict())
    run = guest.launch(main, tokens=TOKENS)
    next(iter(run))
    second = client.update_weights(new.state_dict())
    run.send(1)
    steps, last = run.result()
    tokens, logprobs, versions = zip(*steps, strict=True)
    count = versions.count(first)
    assert versions == (first,) * count + (second,) * (600 - count) and last == second
    # The new weights go on from the KV of the old ones.
    ids = torch.tensor([TOKENS + list(tokens)])
    before = old(ids[:, : len(TOKENS) + count - 1])
    after = new(ids[:, len(TOKENS) + count - 1 : -1], cache=before.cache)
    logits = torch.cat([before.logits[0, len(TOKENS) - 1 :], after.logits[0]])
    assert logprobs == pytest.approx(logits.log_softmax(-1)[range(600), tokens].tolist(), abs=1e-3)


def test_kv_of_mixed_versions_is_never_cached_saved_or_shared(client, guest, llama):
    async def main(tokens: list[int]):
        plain = await Context().append(tokens[:5]).prefill()
        await plain.save("before")
        await plain.share("before")
        hidden = await plain.fork().append(tokens[5:-6]).hide(0, 3).prefill()
        joined = Context.join(plain.pages())
        emit(None)
        await receive()
        await plain.append(tokens[5:-5]).prefill()
        found = [await Context().append(tokens[:-5]).score(tokens[-5:])]
        await plain.save("after")
        await plain.share("after")
        for context in await Context.load("after"), await Context.take("after"):
            found.append(await context.score(tokens[-5:]))
        Context.unshare("after")
        with refused("invalid-argument", "differs in weights"):
            await Context.load("before")
        with refused("not-found", "new weights"):
            await Context.take("before")
        with refused("invalid-argument", "have changed"):
            await joined.save("joined")
        await hidden.save("hidden")
        anew = Context().append(tokens[:-6]).hide(0, 3)
        pair = [await each.append([7]).next() for each in (await Context.load("hidden"), anew)]
        return [[step.logprob for step in steps] for steps in found], [dict(x) for x in pair]

    run = guest.launch(main, tokens=TOKENS)
    next(iter(run))
    client.update_weights((model := trained(llama, 4)).state_dict())
    run.send(1)
    found, (replayed, anew) = run.result()
    assert found == [expected(model)] * 3 and replayed == pytest.approx(anew, abs=1e-4)


def test_a_kill_during_an_update_leaves_one_version_whole(client, guest, llama):
    async def main(tokens: list[int]):
        context = await Context().append(tokens[:-5]).prefill()
        emit(None)
        await receive()
        steps = await context.score(tokens[-5:])
        return [step.logprob for step in steps], steps[0].weights_version

    class Killing:
        """A tensor that kills the backend as it is sent."""

        def __init__(self, tensor):
            self.dtype, self.shape, self.tensor = tensor.dtype, tensor.shape, tensor

        def reshape(self, *shape):
            os.kill(pid, signal.SIGKILL)
            return self.tensor.reshape(*shape)

    models = [trained(llama, 5), trained(llama, 6)]
    first = client.update_weights(models[0].state_dict())
    run = guest.launch(main, tokens=TOKENS)
    next(iter(run))
    pid = client.status()["models"][0]["backend_pid"]
    tensors = models[1].state_dict()
    try:
        client.update_weights(tensors | {"lm_head.weight": Killing(tensors["lm_head.weight"])})
    except TartletError as error:
        assert error.kind == "backend-lost"
    logprobs, _, (version,) = guest(scores, tokens=TOKENS)
    assert logprobs == expected(models[version - first])
    run.send(1)
    assert run.result()[1] == version


@pytest.fixture
def keyed(llama, tmp_path):
    keys = [KeyFile(tmp_path).create("a", operator=each)[1] for each in (True, False)]
    words = "--model", llama, "--dtype", "float32", "--data-dir", tmp_path
    return SimpleNamespace(operator=keys[0], user=keys[1], words=words)


def test_only_an_operator_gives_them_and_they_outlive_the_daemon_but_not_in_silence(
    keyed, llama, tmp_path
):
    model = trained(llama)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    with serve(*keyed.words) as (url, _):
        with pytest.raises(TartletError, match="--operator"):
            tartlet.Client(url, keyed.user).update_weights(tmp_path / "saved")
        client = tartlet.Client(url, keyed.operator)
        pid = client.status()["models"][0]["backend_pid"]
        with ThreadPoolExecutor() as threads:
            update = tartlet.AsyncClient(url, keyed.operator).update_weights(tmp_path / "saved")
            update = threads.submit(asyncio.run, update)
            while not (update.done() or list(tmp_path.glob("weights/*/weights.json"))):
                time.sleep(0.0005)
            os.kill(pid, signal.SIGKILL)  # They are stored, and most likely not in place yet.
        assert "as version 1" in str(update.exception() or f"as version {update.result()}")
        assert Guests(client, tmp_path)(scores, tokens=TOKENS) == [expected(model), None, [1]]
    with (log := tmp_path / "log").open("w") as file, serve(*keyed.words, stderr=file) as (url, _):
        guest = Guests(client := tartlet.Client(url, keyed.user), tmp_path)
        assert guest(scores, tokens=TOKENS) == [expected(model), None, [1]]
        assert "restoring weights" in log.read_text()
        shutil.rmtree(tmp_path / "weights")
        kill_backend(client)
        wait_until(lambda: "error" in client.status()["models"][0], 60)
        with pytest.raises(
            TartletError, match="version 1 of its weights is not in the data folder"
        ):
            guest(scores, tokens=TOKENS)


def test_a_private_daemon_neither_reads_stored_weights_nor_leaves_any(llama, tmp_path):
    async def store():
        files = Weights(Settings(data_dir=str(tmp_path)))
        await files.accept(await files.begin_writing(str(llama)), str(llama), "", 0)

    asyncio.run(store())
    before = set(tmp_path.glob("weights/*/*"))
    with tartlet.local(llama, dtype="float32", data_dir=tmp_path) as client:
        found = Guests(client, tmp_path)(scores, tokens=TOKENS)
        assert found == [expected(reference.model(llama)), None, [0]]
        assert client.update_weights(llama) == 1
    assert set(tmp_path.glob("weights/*/*")) == before


def test_the_sample_of_format_1_opens(tmp_path):
    async def read():
        files = Weights(Settings(data_dir=str(tmp_path)))
        handle, version = await files.begin_reading("sample")
        data = b"".join([chunk async for chunk in chunks_of(files, handle)])
        return (await files.newest("sample"))[:2], version, data

    shutil.copytree(TESTS / "data/weights-1", tmp_path / "weights")
    (file,) = tmp_path.glob("weights/*/*.safetensors")
    assert asyncio.run(read()) == ((3, "0" * 32), 3, file.read_bytes())
