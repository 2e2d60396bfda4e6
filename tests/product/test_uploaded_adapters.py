"""Tenants' adapters through the whole product, against PEFT."""

import asyncio
import json
import os
import shutil
import socket
from types import SimpleNamespace

import httpx
import peft
import pytest
import torch
from safetensors.torch import load_file

import tartlet
import tiny
from inside import refused
from stack import SIDES, TESTS, Guests, assert_nothing_in_use, cli, guests, serve, wait_until
from tartlet import TartletError
from tartlet.client.tensor_files import adapter_file
from tartlet.config import Settings
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.daemon.storage.adapters import Adapters
from tartlet_sdk import Context, Model, emit, receive
from training import TOKENS, expected, kill_backend, scores


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    """Three adapters, each as a folder and a model."""
    root = tmp_path_factory.mktemp("adapters é")
    options = {"one": {"target_modules": "all-linear"}, "two": {"r": 8}, "served": {"r": 2}}
    return {n: (root / n, tiny.make_adapter(llama, root / n, **x)) for n, x in options.items()}


@pytest.fixture(scope="module")
def served(own_settings, llama, made, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "config.toml").write_text("[tenants.small]\nadapter_space = 1\n")
    keys = {name: KeyFile(data).create(name)[1] for name in ("default", "small")}
    words = "--model", llama, "--dtype", "float32", "--data-dir", data, "--log-level", "error"
    with serve(
        *words, "--adapter", f"both={made['served'][0]}", "--config", data / "config.toml"
    ) as (url, _):
        own, other = (tartlet.Client(url, key) for key in keys.values())
        yield SimpleNamespace(client=own, other=other, data=data)


@pytest.fixture
def client(served):
    yield served.client
    assert_nothing_in_use(served.client)


def versions(served, name):
    return {path.stem for path in served.data.glob(f"adapters/default/{name}@*")}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["folder", "model", "tensors"])
def test_an_upload_computes_as_in_peft(side, kind, served, client, made, tmp_path):
    folder, model = made["one"]
    tensors = {name: x for name, x in model.named_parameters() if "lora_" in name}
    given = {
        "folder": [folder],
        "model": [model],
        "tensors": [tensors, model.peft_config["default"]],
    }
    ref = client.upload_adapter(kind, *given[kind])
    guest = guests(side, client, tmp_path, data_dir=str(served.data))
    for name in kind, ref:
        assert guest(scores, tokens=TOKENS, adapter=name) == [expected(model), ref, [0]]
    assert ref in [each["ref"] for each in client.adapters()]


def test_a_context_keeps_its_version_which_goes_after_it_and_its_snapshot(served, guest, made):
    async def main(tokens: list[int]):
        old = await Context(adapter="moving").append(tokens[:-5]).prefill()
        emit(old.adapter)
        await receive()
        new = Context(adapter="moving").append(tokens[:-5])
        assert "moving" in Model.open().adapters
        await old.save("old")
        return [[step.logprob for step in await each.score(tokens[-5:])] for each in (old, new)]

    async def resume(tokens: list[int]):
        context = await Context.load("old")
        return context.adapter, [step.logprob for step in await context.score(tokens[-5:])]

    client = served.client
    first = client.upload_adapter("moving", made["one"][0])
    run = guest.launch(main, tokens=TOKENS)
    assert next(iter(run)) == first
    unused = client.upload_adapter("moving", made["served"][0])
    second = client.upload_adapter("moving", made["two"][0])
    wait_until(lambda: unused not in versions(served, "moving"))
    assert versions(served, "moving") == {first, second}
    kill_backend(client)
    run.send(1)
    assert run.result() == [expected(made["one"][1]), expected(made["two"][1])]

    client.remove_adapter("moving")
    wait_until(lambda: second not in versions(served, "moving"))
    with pytest.raises(TartletError, match="there is no adapter 'moving'"):
        guest(scores, tokens=TOKENS, adapter="moving")
    assert guest(resume, tokens=TOKENS) == [first, expected(made["one"][1])]
    client._ask("DELETE", "snapshots", "old")
    wait_until(lambda: not versions(served, "moving"))


def test_an_upload_is_its_tenants_alone_and_comes_before_the_operators(
    served, guest, made, tmp_path
):
    async def save():
        await Context(adapter="both").append([1, 2]).save("theirs")

    async def load():
        with refused("not-found", "is gone"):
            await Context.load("theirs")

    ref = served.client.upload_adapter("both", made["two"][0])
    other = Guests(served.other, tmp_path)
    assert guest(scores, tokens=TOKENS, adapter="both")[:2] == [expected(made["two"][1]), ref]
    assert other(scores, tokens=TOKENS, adapter="both")[:2] == [expected(made["served"][1]), "both"]
    with pytest.raises(TartletError, match="there is no adapter"):
        other(scores, tokens=TOKENS, adapter=ref)
    assert served.other.adapters() == []
    guest(save)
    shutil.copytree(served.data / "snapshots/default", served.data / "snapshots/small")
    other(load)


def test_a_bad_upload_changes_nothing_and_says_why(served, client, guest, made):
    folder, model = made["two"]
    ref = client.upload_adapter("kept", folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    config, name = model.peft_config["default"], min(tensors)
    whole = b"".join(adapter_file(folder, None))
    for bad, cause in [
        (tensors | {name: torch.zeros(8, 63)}, "64 by 63, which this model lacks"),
        (tensors | {name: torch.full([8, 64], torch.nan)}, "holds NaN"),
        (tensors | {name: torch.zeros(8, 64, dtype=torch.int8)}, "is int8"),
        (whole[:-100], "cut short"),
        (b"", "cut short"),
        (b"\x80\x02}q\x00X\x01\x00\x00\x00aq\x01K\x01s.", "safetensors"),  # A pickle.
        ((folder / "adapter_model.safetensors").read_bytes(), "no adapter_config"),
    ]:
        with pytest.raises(TartletError, match=cause) as caught:
            if isinstance(bad, bytes):
                client._ask("PUT", "adapters", "kept", content=bad)
            client.upload_adapter("kept", bad, config)
        assert caught.value.kind == "invalid-argument"
    with socket.create_connection(("127.0.0.1", httpx.URL(client.url).port)) as connection:
        head = f"Host: x\r\nAuthorization: Bearer {client.api_key}\r\nContent-Length: {len(whole)}"
        connection.sendall(
            f"PUT /v1/adapters/kept HTTP/1.1\r\n{head}\r\n\r\n".encode() + whole[:999]
        )
        wait_until(lambda: list(served.data.glob("adapters/default/.*.partial")))
    wait_until(lambda: not list(served.data.glob("adapters/default/.*.partial")))
    assert versions(served, "kept") == {ref}
    assert guest(scores, tokens=TOKENS, adapter="kept")[:2] == [expected(model), ref]


def test_adapters_have_a_quota_of_their_own(served, llama, tmp_path):
    large = tiny.make_adapter(llama, tmp_path, r=64, target_modules="all-linear")  # 0.45 MiB.
    for name in "first", "second", "second":
        served.other.upload_adapter(name, large)
    with pytest.raises(TartletError, match=r"may take 1 \(--adapter-space\)"):
        served.other.upload_adapter("third", large)
    assert [each["name"] for each in served.other.adapters()] == ["first", "second"]


def test_an_upload_is_a_model_of_openais_routes(served, client, made):
    async def upload():
        async with tartlet.AsyncClient(client.url, client.api_key) as other:
            return await other.upload_adapter("chatty", made["one"][1]), await other.adapters()

    ref, listed = asyncio.run(upload())
    assert ref in [each["ref"] for each in listed]
    assert "chatty" in [each["id"] for each in client._ask("GET", "models")["data"]]
    body = {"model": "chatty", "prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = client._ask("POST", "completions", json=body)["choices"]
    assert choice["logprobs"]["token_logprobs"][-5:] == expected(made["one"][1])


def test_the_command_line_uploads_lists_and_removes(client, made, tmp_path):
    def adapters(*words):
        return cli("adapters", *words, "--server", client.url, "--api-key", client.api_key)

    folder = shutil.copytree(made["two"][0], tmp_path / "my lora")
    config = folder / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    ref = adapters("upload", folder).stdout.strip()
    assert (
        ref == client.upload_adapter("my-lora", made["two"][0]) and ref in adapters("list").stdout
    )
    assert adapters("remove", "my-lora").returncode == 0
    assert "no uploaded adapter" in adapters("remove", "my-lora").stderr
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "reads only safetensors" in adapters("upload", folder).stderr


def test_map_says_how_to_give_an_inferlet_its_adapter(client, tmp_path):
    (tmp_path / "a.py").write_text("async def main(adapter: str): ...")
    (tmp_path / "rows.jsonl").write_text("{}\n")
    words = "map", "a.py", "--input", "rows.jsonl", "--output", "out.jsonl", "--adapter", "sums"
    done = cli(*words, "--server", client.url, "--api-key", client.api_key, cwd=tmp_path)
    assert "give the inferlet's in --args" in done.stderr


def test_the_sample_of_format_1_works_after_a_restart(llama, tmp_path):
    data = shutil.copytree(TESTS / "data/adapters-1", tmp_path / "data/adapters").parent
    (file,) = data.glob("adapters/default/*.safetensors")
    model = tiny.make_adapter(llama, tmp_path / "same shape", r=1)
    peft.set_peft_model_state_dict(model, load_file(file))
    with tartlet.local(llama, dtype="float32", data_dir=data) as client:
        found = Guests(client, tmp_path)(scores, tokens=TOKENS, adapter="sample")
        assert found[:2] == [expected(model), file.stem]


@pytest.mark.parametrize(("text", "cause"), [("{", "is damaged"), ('{"format": 2}', "Upgrade")])
def test_an_unreadable_manifest_is_named_and_costs_no_file(text, cause, tmp_path):
    shutil.copytree(TESTS / "data/adapters-1", tmp_path / "adapters")
    (tmp_path / "adapters/default/sample.json").write_text(text)
    adapters = Adapters(Settings(data_dir=str(tmp_path)))
    with pytest.raises(TartletError, match=cause):
        asyncio.run(adapters.find("default", "sample"))
    asyncio.run(adapters.sweep([]))
    assert cause in json.dumps(asyncio.run(adapters.summaries("default")))
    assert list(tmp_path.glob("adapters/default/*.safetensors"))


def test_a_manifest_that_can_be_read_again_is_listed_again(tmp_path):
    shutil.copytree(TESTS / "data/adapters-1", tmp_path / "adapters")
    manifest = tmp_path / "adapters/default/sample.json"
    whole = manifest.read_bytes()
    manifest.write_text("{")
    os.utime(manifest.parent, (0, 0))  # Only the listing of a folder that has rested is kept.
    adapters = Adapters(Settings(data_dir=str(tmp_path)))
    assert "error" in asyncio.run(adapters.summaries("default"))[0]
    manifest.write_bytes(whole)
    assert "error" not in asyncio.run(adapters.summaries("default"))[0]
