"""Families other than Llama's, through a daemon."""

import pytest

import families
import reference
import tartlet
from inside import refused
from stack import Guests, cli
from tartlet_sdk import Context, Hook, Model

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def served(own_settings):
    paths = [families.model(name) for name in ("gpt2", "gemma4_text, small")]
    with tartlet.local(paths, dtype="float32", context_length=64) as client:
        yield client


def test_the_status_says_how_each_runs(served):
    assert [model["kernels"] for model in served.status()["models"]] == ["transformers", "numba"]


def test_what_the_long_tail_cannot_do_is_refused_with_the_reason(served, tmp_path):
    async def main():
        assert Model.open().context_length == 64
        context = await Context().append(range(10, 60)).prefill()
        with refused("invalid-argument", "no renumbering", "only transformers knows"):
            await context.fork().compact(range(30, 50), renumber=True)
        await context.compact(range(30, 50))
        with refused("invalid-argument", "no positions past its context length"):
            context.append(range(15))
        reply = await context.generate(40, ignore_eos=True)
        return len(reply.tokens), len(context)

    assert Guests(served, tmp_path)(main) == [14, 34]


def test_a_snapshot_with_positions_past_a_shorter_context_is_refused(tmp_path):
    async def save():
        await (context := Context()).forward([5, 6], positions=[500, 501])
        await context.save("far")

    async def load():
        with refused("invalid-argument", "no positions past its context length"):
            await Context.load("far")

    data = {"data_dir": str(tmp_path / "data"), "dtype": "float32"}
    for main, length in (save, None), (load, 64):
        with tartlet.local(families.model("gpt2"), context_length=length, **data) as client:
            (folder := tmp_path / main.__name__).mkdir()
            Guests(client, folder)(main)


def test_embeddings_fed_or_given_take_a_tokens_place_before_its_position(served, tmp_path):
    async def main(row):
        def feed(at):
            at.feed(at.embed(7))

        fed = await Context(hooks=[Hook.logits(feed)]).append([5, 6]).generate(2, top=1)
        (given,) = await Context().append([5, 6]).forward(embeddings=[row], top=1)
        return [fed.steps[1].top[0], given.top[0]]

    path = families.model("gpt2")
    row = reference.model(path).get_input_embeddings().weight[7].tolist()
    best = reference.logprobs(path, [5, 6, 7])[-1, :310].max(0)
    for token, logprob in Guests(served, tmp_path)(main, row=row):
        assert token == best.indices and logprob == pytest.approx(float(best.values), abs=1e-3)


def test_per_layer_embeddings_need_tokens(served, tmp_path):
    async def main():
        def feed(at):
            at.feed(at.embed(7))

        with refused("invalid-argument", "no input embeddings", "needs a token"):
            await Context().forward(embeddings=[[0.0] * 64])
        with refused("invalid-argument", "no input embeddings"):
            Context(hooks=[Hook.logits(feed)])

    Guests(served, tmp_path).on(families.model("gemma4_text, small"))(main)


def test_gpt2_completes_as_in_transformers():
    prompt = "The capital of France is"
    words = "completion", "--prompt", prompt, "--max-tokens", 12, "--temperature", 0
    tokenizer = reference.tokenizer(GPT2)  # First, since a download is announced on stderr.
    expected = tokenizer.decode(reference.greedy(GPT2, tokenizer.encode(prompt), 12))
    done = cli("run", "--model", GPT2, "--dtype", "float32", *words)
    assert (done.stdout.strip(), done.stderr) == (expected.strip(), "")
