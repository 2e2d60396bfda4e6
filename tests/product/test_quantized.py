"""A GGUF file, through a daemon."""

import json
import shutil

import pytest
import torch

import ggufs
import reference
import tartlet
import tiny
from inside import refused
from stack import Guests, cli
from tartlet_sdk import Context, Hook

TOKENS = list(range(40, 60))


@pytest.fixture(scope="module")
def files(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    (file,) = ggufs.convert([shutil.copytree(llama, root / "llama")])
    adapted = tiny.make_adapter(llama, root / "adapter", target_modules=["q_proj", "k_proj"])
    return file, root / "adapter", adapted


def test_adapters_hooks_readouts_and_snapshots_work_as_ever(files, llama, own_settings, tmp_path):
    file, adapter, adapted = files

    async def main(tokens):
        def size(at):
            at.record(size=at.hidden @ at.hidden)

        found = []
        for context in Context(), Context(adapter="a"), Context(hooks=[Hook.residual(0, size)]):
            steps = await context.append(tokens[:1]).score(tokens[1:], top=3)
            found.append([step.logprob for step in steps])
        context = Context().append(tokens)
        await context.save("saved")
        nexts = [await each.next() for each in (await Context.load("saved"), context)]
        return found, steps[-1].records["size"], nexts

    async def elsewhere():
        with refused("invalid-argument", "differs in", "quantization", "with weights in"):
            await Context.load("saved")

    data = {"data_dir": str(tmp_path / "data")}
    with tartlet.local(file, adapter=f"a={adapter}", **data) as client:
        assert client.status()["models"][0]["kernels"] == "numba"
        (plain, with_adapter, hooked), size, nexts = Guests(client, tmp_path)(main, tokens=TOKENS)
    with tartlet.local(llama, **data) as client:
        (folder := tmp_path / "other").mkdir()
        Guests(client, folder)(elsewhere)

    assert dict(nexts[0]) == pytest.approx(dict(nexts[1]), abs=1e-5)
    ids = torch.tensor([TOKENS])
    exact = reference.logprobs(llama, TOKENS)[range(19), TOKENS[1:]].tolist()
    exact_adapted = adapted(ids).logits[0].log_softmax(-1)[range(19), TOKENS[1:]].tolist()
    assert plain == hooked == pytest.approx(exact, abs=0.3)
    assert with_adapter == pytest.approx(exact_adapted, abs=0.3)
    assert with_adapter != pytest.approx(exact, abs=0.6)
    hidden = reference.model(llama)(ids, output_hidden_states=True).hidden_states[1][0, -2].detach()
    assert size == pytest.approx(float(hidden @ hidden), rel=0.05)


def test_the_check_passes_with_a_gguf_file(files):
    done = cli("check", "--model", files[0], "--dtype", "float32", "--json")
    names = [json.loads(line).get("name") for line in done.stdout.splitlines()]
    assert done.returncode == 0 and "numba kernel: Q8_0 product" in names, done.stdout


def test_quantize_reaches_the_backend(tmp_path):
    model = tiny.make_model(tmp_path / "model", intermediate_size=40)
    words = "completion", "--prompt", "the", "--max-tokens", 2
    done = cli("run", "--model", model, "--quantize", "int8", "--kernels", "torch", *words)
    assert done.returncode == 0 and "some weights are not quantized" in done.stderr
