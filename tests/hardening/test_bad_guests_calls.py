"""Every function of the WIT, with huge arguments and in random order; and damaged snapshots."""

import json
import random

import pytest
import wasmtime
from watched import slow_to_compile, watch

from stack import FUZZ, TESTS, Guests
from tartlet import TartletError
from tartlet.native_host.wit import interfaces
from tartlet_backend.protocol import snapshot
from tartlet_sdk import Array, Context, Hook

CALLER = TESTS / "guests/caller.py"
WIT = [
    (interface.name, name, parameters)
    for interface in interfaces().values()
    for name, (parameters, _) in interface.functions.items()
]
NAMES = {name.rpartition("]")[2] for _, name, _ in WIT}
# By function and place: the largest value is a valid one, or is checked when the work starts.
TAKE_ANYTHING = """
generation.set-max-tokens 1, pass.set-embeddings 1, pass.set-mask 1, pass.set-positions 1,
pass.set-readouts 1, pass.set-targets 1, sampler.set-allowed 1, sampler.set-banned 1,
sampler.set-count-from 1, sampler.set-min-tokens 1, sampler.set-seed 1, sampler.set-temperature 1,
sampler.set-top-k 1, sequence.set-priority 1, tokenizer.vocabulary 2, sequence.load 2,
model.render-tokens 3, model.split-reply 1, model.split-reply-with-tools 1,
graph.add-integer 1, graph.add-float 1, annotate 0, annotate 1, annotate 2
"""


@pytest.fixture(scope="module")
def watched(llama, thinker, tmp_path_factory):
    limits = {"guest_output": 8, "kv_tokens": 1024, "compile_timeout": 1, "step_tokens": 48}
    with watch(tmp_path_factory.mktemp("calls"), [llama, thinker], **limits) as daemon:
        yield daemon


@pytest.fixture
def client(watched):
    yield watched.client
    watched.assert_unharmed()


def test_a_huge_argument_to_any_function_is_refused_briefly_or_harmless(watched, client):
    run = client.launch(CALLER, wit=WIT)
    assert watched.neighbour() == watched.usual
    outcomes = run.result()
    taken = {name for name, refusal in outcomes.items() if not refusal}
    assert taken == {name.strip() for name in TAKE_ANYTHING.split(",")}
    for name in outcomes.keys() - taken:
        kind, message = outcomes[name]
        assert kind in ("invalid-argument", "limit-exceeded", "not-found", "context-full"), name
        assert len(message) <= 2000, name


def test_random_calls_break_nothing(watched, client):
    called, succeeded = set(), set()
    for first in range(0, 4 * FUZZ, 2):
        runs = [client.launch(CALLER, wit=WIT, seed=first + n, calls=2500) for n in range(2)]
        assert watched.neighbour() == watched.usual
        for run in runs:
            these, those = run.result()
            called, succeeded = called | set(these), succeeded | set(those)
    assert called == NAMES and len(succeeded) > 0.9 * len(NAMES), NAMES - succeeded


def test_a_component_that_is_slow_to_compile_names_the_limit(client, tmp_path):
    (tmp_path / "slow.wasm").write_bytes(wasmtime.wat2wasm(slow_to_compile()))
    with pytest.raises(TartletError, match=r"1 seconds to compile \(--compile-timeout"):
        client.upload(tmp_path / "slow.wasm")


DEEP = "[" * 100_000
ODD = [None, True, -1, 0, 1, 3, 1 << 70, 1.5, 1e999, "", "1", "true", "\ud800", DEEP, [], [1e999]]
ODD += [[0, 0], [0, 64, 2], [8, 0], [-8, 1 << 40], {}, "{}", '{"\\ud800": 1}', "[[1, 2]]", "F16"]
ODD += [
    json.dumps({"adapter": adapter, "steering": steering})
    for adapter in ("", "gone", 5)
    for steering in ({"0": [1e999]}, {"9": [0] * 64}, {"-1": []}, {"0": 10**400}, [])
]


def damage(data, rng):
    """Changes bytes or a part of the header, and mostly makes the checksum hold again."""
    size = int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8 : 8 + size]), bytearray(data[8 + size :])
    how = rng.choice(["bytes", "cut", "metadata", "metadata", "entry", "number", "number"])
    if how in ("bytes", "cut"):
        at = rng.randrange(rng.choice([8, size, len(data)]))
        return data[:at] + (rng.randbytes(4) + data[at + 4 :] if how == "bytes" else b"")
    metadata = header["__metadata__"]
    names = [name for name in header if name != "__metadata__"]
    if how == "number":
        name = rng.choice([name for name in names if not name.startswith("layers")])
        width = {"BOOL": 1, "F32": 4, "I64": 8}[header[name]["dtype"]]
        number = rng.choice([0, 2, 319, (1 << 31) - 1, (1 << 32) - 1, -1]) % (1 << 8 * width)
        at = rng.randrange(*header[name]["data_offsets"], width)
        body[at : at + width] = number.to_bytes(width, "little")
    else:
        part = metadata if how == "metadata" else header[rng.choice(names)]
        key = rng.choice([*part, "variant", "plain"] if how == "metadata" else [*part])
        part[key] = rng.choice(ODD)
        if rng.random() < 0.1:
            del part[key]
    return sealed(header, body)


def sealed(header, body):
    try:
        tensors = {
            name: snapshot.Entry(e["dtype"], e["shape"], bytes(body[slice(*e["data_offsets"])]))
            for name, e in header.items()
            if name != "__metadata__"
        }
        header["__metadata__"]["checksum"] = snapshot.checksum(header["__metadata__"], tensors)
    except (KeyError, TypeError, ValueError):
        pass
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(body)


async def save():
    def hook(at):
        at.record(n=at.past("n", 1, 0)[0] + 1)
        at.feed(Array([0.5] * 64))

    context = Context(hooks=[Hook.logits(hook)]).append(range(30, 70)).hide(3, 36)
    await context.generate(2, ignore_eos=True)
    await context.set_hooks([Hook.residual(0, lambda at: at.hidden * 2)]).save("whole")


async def load_all(names):
    from wit_world.imports import forward, kv, models

    from tartlet_sdk import TartletError
    from tartlet_sdk._loop import answer, ready
    from tartlet_sdk._wit import call

    kinds = []
    for name in names:
        try:
            sequence = await answer(kv.Sequence.load(models.Model.open(None), name, None))
            step = forward.Pass.create(sequence)
            step.set_top(1)
            await ready(call(step.start, [5]))
            kinds.append(call(step.check) or "works")
        except TartletError as error:
            kinds.append(error.kind)
    return kinds


def test_a_damaged_snapshot_is_refused_or_works_whatever_its_checksum(watched, client, tmp_path):
    guest, folder = Guests(client, tmp_path), watched.data / "snapshots/default"
    guest(save)
    data, rng = (folder / "whole.safetensors").read_bytes(), random.Random(0)
    for _ in range(FUZZ):
        names = [f"damaged-{number}" for number in range(300)]
        for number, name in enumerate(names):
            (folder / f"{name}.safetensors").write_bytes(damaged := damage(data, rng))
            try:
                if number % 4 == 0:
                    client._ask("PUT", "snapshots", "imported", content=damaged)
            except TartletError as error:
                assert error.kind in ("damaged", "invalid-argument"), error
        assert len(client._ask("GET", "snapshots")["snapshots"]) > len(names)
        assert set(guest(load_all, names=names)) == {"works", "damaged", "invalid-argument"}


def test_a_forged_snapshot_cannot_ask_for_an_adapter_that_is_not_served(watched, client, tmp_path):
    guest, path = Guests(client, tmp_path), watched.data / "snapshots/default/whole.safetensors"
    guest(save)
    size = int.from_bytes((data := path.read_bytes())[:8], "little")
    metadata = (header := json.loads(data[8 : 8 + size]))["__metadata__"]
    metadata["variant"] = json.dumps({"adapter": "gone", "steering": {}})
    parts = json.loads(metadata["fingerprint"]) | {"adapter": "not served"}
    metadata["fingerprint"] = json.dumps(parts)
    path.write_bytes(sealed(header, data[8 + size :]))
    assert guest(load_all, names=["whole"]) == ["invalid-argument"]


def test_a_graph_from_a_snapshot_is_checked_like_a_new_one(watched, client, tmp_path):
    guest, path = Guests(client, tmp_path), watched.data / "snapshots/default/whole.safetensors"
    guest(save)
    size = int.from_bytes((data := path.read_bytes())[:8], "little")
    metadata = (header := json.loads(data[8 : 8 + size]))["__metadata__"]
    hooks = json.loads(metadata["hooks"])
    hooks["graphs"][0]["nodes"].append(["arange", [], [1 << 30], ""])
    metadata["hooks"] = json.dumps(hooks)
    path.write_bytes(sealed(header, data[8 + size :]))

    async def main():
        await Context.load("whole")

    with pytest.raises(TartletError, match=r"is damaged: its hooks are refused.* elements"):
        guest(main)
