"""A model with recurrent layers through a daemon, against transformers."""

import asyncio
import json
import shutil
from base64 import b64encode

import httpx
import pytest
import torch
from test_operations import SECRET, Remote

import families
import reference
import tartlet
import tiny
from inside import refused
from stack import ROOT, SIDES, TESTS, Guests, assert_nothing_in_use, cli
from tartlet import TartletError
from tartlet_sdk import Array, Context, Hook, Model, Sampler, emit, receive, xp
from training import TOKENS, expected, kill_backend, scores, trained

TEXT = torch.randint(5, 300, [600], generator=torch.manual_seed(0)).tolist()
INTERVAL = 256


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    settings = families.HYBRID["qwen3_5_text"] | {"max_position_embeddings": 4096}
    return tiny.make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **settings)


@pytest.fixture(scope="module")
def served(own_settings, hybrid, llama, tmp_path_factory):
    settings = {"dtype": "float32", "states": 40, "data_dir": tmp_path_factory.mktemp("data")}
    with tartlet.local([hybrid, llama], keyless=True, **settings) as client:
        yield client


@pytest.fixture
def client(served):
    yield served
    assert_nothing_in_use(served)
    assert states(served)["in_use"] == states(served)["swapped"] == 0


def states(client):
    return client.status()["models"][0]["states"]


def assert_follow(hybrid, found):
    """Each is some tokens, and the likeliest token after them with its log-probability."""
    for tokens, (token, logprob) in found:
        best = reference.logprobs(hybrid, tokens)[-1, :310].max(0)
        assert (token, logprob) == (best.indices, pytest.approx(float(best.values), abs=1e-3))


@pytest.mark.parametrize("side", SIDES)
def test_a_context_goes_back_and_branches_as_on_any_model(guest, hybrid):
    async def main(text):
        async def look(context):
            found.append([context.tokens, (await context.next(top=1))[0]])

        found = []
        context = await Context().append(text[:300]).prefill()
        await context.generate(20, ignore_eos=True)
        for length in 320, 319, 300, 257, 256, 17, 1:
            await look(context.fork().truncate(length))
        await look(context.truncate(280).append([7, 8]))
        (await context.forward([9, 10, 11, 12], readouts=range(-1, 4))).keep(range(2))
        await look(context)
        (old,) = await context.forward(readouts=[-200], top=1)
        found.append([context.tokens[:-199], old.top[0]])
        await context.share("shared")
        await context.append([13]).save("saved")
        context.close()
        for other in await Context.take("shared"), await Context.load("saved"):
            await look(other)
            await look(other.truncate(100).append([14]))
        Context.unshare("shared")
        return found, [step.logprob for step in await Context().append(text[:5]).score(text[5:40])]

    found, scored = guest(main, text=TEXT)
    assert_follow(hybrid, found)
    logprobs = reference.logprobs(hybrid, TEXT[:40])[range(4, 39), TEXT[5:40]]
    assert scored == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_usage_counts_what_is_computed_again(guest):
    async def main(text, back):
        context = Context(prefix_cache=False).append(text)
        await asyncio.gather(*(context.fork().append([n]).next() for n in range(16)))
        if back:
            await context.truncate(back).next()

    guest(main, text=TEXT, back=0)
    assert 600 + 16 <= (forks := guest.usage["computed_tokens"]) <= 600 + 2 * 16
    guest(main, text=TEXT, back=INTERVAL + 40)
    assert guest.usage["computed_tokens"] == forks + 40


def test_a_second_turn_finds_the_first_in_the_cache(client):
    def turn(messages):
        run = client.launch("chat", messages=messages, max_tokens=8)
        return run.result(), run.usage

    messages = [{"role": "user", "content": "the quick dog " * 40}]
    answer, first = turn(messages)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "so"}]
    _, second = turn(messages)
    assert first["cached_tokens"] == 0
    assert second["cached_tokens"] >= first["computed_tokens"] - 8 - 16 > 100


def test_embeddings_hooks_and_an_adapter_are_there_when_it_computes_again(
    client, guest, hybrid, tmp_path_factory
):
    async def main(text, rows):
        def shift(at):
            return at.hidden + xp.where(at.index == 3, Array([0.5] * 64), 0.0)

        context = Context(adapter="tuned", hooks=[Hook.residual(0, shift)])
        await context.forward(embeddings=rows)
        await context.append(text).save("built")
        loaded = await Context.load("built")
        return [(await each.truncate(20).next(top=1))[0] for each in (context, loaded)]

    def shift(_module, _inputs, output):
        output[:, 3] += 0.5

    folder = tmp_path_factory.mktemp("adapter")
    model = tiny.make_adapter(hybrid, folder, target_modules=["in_proj_qkv", "out_proj", "q_proj"])
    client.upload_adapter("tuned", folder, model=str(hybrid))
    model.base_model.model.model.layers[0].register_forward_hook(shift)
    rows = model.get_input_embeddings().weight[TEXT[:6]].tolist()
    best = model(torch.tensor([TEXT[:20]])).logits[0, -1].log_softmax(-1)[:310].max(0)
    for token, logprob in guest(main, text=TEXT[6:50], rows=rows):
        assert (token, logprob) == (best.indices, pytest.approx(float(best.values), abs=1e-3))


def test_vectors_that_a_hook_fed_are_there_when_it_computes_again(guest):
    async def main():
        def feed(at):
            at.feed(at.embedding * 3)

        context = Context(hooks=[Hook.logits(feed)]).append([5, 6])
        steps = (await context.generate(30, ignore_eos=True)).steps
        await context.save("fed")
        again = [
            await each.truncate(22).generate(1) for each in (context, await Context.load("fed"))
        ]
        return [step.logprob for step in (steps[20], *(reply.steps[0] for reply in again))]

    first, *again = guest(main)
    assert again == pytest.approx([first] * 2, abs=1e-3)


def test_what_a_state_cannot_do_is_known_beforehand_and_refused_with_the_reason(guest, llama):
    async def main(other):
        context = await Context().append(range(10, 50)).prefill()
        why = "invalid-argument", "recurrent layers"
        with refused(*why):
            context.hide(3, 9)
        with refused(*why):
            await context.compact(range(5, 40))
        with refused(*why):
            context.pages()
        with refused(*why):
            await context.forward([1, 2], mask=[[True, False], [False, True]])
        with refused("invalid-argument", "layer 0", "a state"):
            await context.forward(attention_layers=[0], arrays=True)
        result = await context.forward([1, 2], mask=[[True, False], [True, True]], attention=True)
        with refused(*why):
            result.keep([1])
        assert len(context) == 42 and abs(sum(result[0].attention) - 1) < 1e-3
        return sorted(context.model.capabilities), sorted(Model.open(other).capabilities)

    own, usual = guest(main, other=str(llama))
    assert own == ["adapters", "attention", "hooks", "positions"]
    assert usual == sorted([*own, "compact", "hide", "join", "mask"])


def test_status_and_metrics_count_the_states(client, guest):
    async def main():
        contexts = [await Context(prefix_cache=False).append([n, 9]).prefill() for n in range(5)]
        emit(None)
        await receive()
        return len(contexts)

    next(iter(run := guest.launch(main)))
    counts = states(client)
    assert counts["total"] == 40 == sum(counts[name] for name in ("free", "cached", "in_use"))
    assert 5 <= counts["in_use"] <= 10 and "states" not in client.status()["models"][1]
    metrics = httpx.get(f"{client.url}/metrics", trust_env=False).text.splitlines()
    (line,) = [x for x in metrics if x.startswith("tartlet_states{") and "in_use" in x]
    assert float(line.split()[-1]) == counts["in_use"]
    assert "STATES" in cli("status", "--server", client.url).stdout
    run.close_input()
    run.result()


ANSWER = {"prompt": "the dog", "max_tokens": 6}
EXAMPLES = {"positive": ["the dog"], "negative": ["a fox"]}
CANNOT = {
    "attention-sink": ANSWER,
    "modular-prompt": ANSWER | {"modules": ["a fox"]},
    "sliding-window": ANSWER,
    "snapkv": ANSWER,
}


def library_arguments(other):
    encoder = b64encode(torch.eye(2, 64).numpy().tobytes()).decode()
    feature = {"encoder": encoder, "bias": [0, 0], "feature": 0, "direction": [1] * 64, "to": 2}
    own = {
        "ablation": ANSWER | EXAMPLES,
        "budget-forcing": ANSWER | {"max_thinking": 4},
        "clamp-feature": ANSWER | feature | {"layer": 0, "k": 1},
        "classify": {"prompt": "the dog", "labels": ["yes", "no"]},
        "code-act": {"prompt": "the dog", "max_steps": 0},  # Random weights never end their code.
        "contrastive": ANSWER | {"amateur": other},
        "embed": {"prompts": ["the dog"]},
        "green-list": ANSWER | {"key": "k"},
        "json": {"prompt": "the dog", "schema": {"type": "boolean"}},
        "logit-lens": {"prompt": "the dog"},
        "map-reduce": ANSWER | {"texts": ["a fox", "a dog"]},
        "patching": {"clean": "1 2", "corrupted": "3 4", "answer": "a", "other": "b"},
        "perplexity": {"prompt": "the quick dog"},
        "prefix-tree": {"prompts": ["the dog", "the fox"], "max_tokens": 6},
        "react": {"prompt": "the dog", "max_steps": 1},
        "regex": ANSWER | {"pattern": "a|b"},
        "smc": ANSWER | {"pattern": "a|b"},
        "speculative": ANSWER | {"draft": other},
        "steering": ANSWER | EXAMPLES | {"layer": 0},
        "watermark": ANSWER | {"key": "k"},
    }
    names = [file.stem for file in sorted((ROOT / "inferlets/library").glob("*.py"))]
    return {name: own.get(name, ANSWER) for name in names if not name.startswith("openai-")}


def test_each_inferlet_of_the_library_works_or_says_why_not(client, llama):
    outcomes = {}
    for name, arguments in (library_arguments(str(llama)) | CANNOT).items():
        try:
            outcomes[name] = client.run(name, **arguments)
        except TartletError as error:
            outcomes[name] = error
    failed = {name: x.message for name, x in outcomes.items() if isinstance(x, TartletError)}
    assert failed.keys() == CANNOT.keys(), failed
    assert all("recurrent layers" in line and "\n" not in line for line in failed.values())
    for name in "jacobi", "prompt-lookup", "speculative":
        assert outcomes[name]["text"] == outcomes["chat"]


def test_streams_go_on_after_a_crash_and_new_weights_meet_no_old_state(hybrid, tmp_path):
    async def main(text):
        stream = Context().append(text).stream(300, sampler=Sampler(0.9, seed=1), ignore_eos=True)
        steps = [await anext(stream)]
        emit(None)
        await receive()
        return [step.token for step in steps + [step async for step in stream]]

    with tartlet.local(hybrid, dtype="float32", data_dir=tmp_path / "data") as client:
        guest = Guests(client, tmp_path / "guest")
        guest.folder.mkdir()
        found = []
        for kills in False, True:
            next(iter(run := guest.launch(main, text=TEXT[:40])))
            if kills:
                kill_backend(client)
            run.close_input()
            found.append(run.result())
        assert found[0] == found[1]
        guest(scores, tokens=TOKENS)
        version = client.update_weights((model := trained(hybrid)).named_parameters())
        assert guest(scores, tokens=TOKENS) == [expected(model), None, [version]]


def test_a_traced_stream_goes_on_with_a_backend_that_is_back_with_other_sizes(hybrid, tmp_path):
    """By default they follow the free memory, and so differ at each start."""

    async def main():
        stream = Context().append([5, 6, 7]).stream(300, ignore_eos=True)
        steps = [await anext(stream)]
        emit(None)
        await receive()
        return [step.token for step in steps + [step async for step in stream]]

    remote = Remote(hybrid, "--states", 40, "--swap-tokens", 4096, "--threads", 2)
    settings = {"backend_secret": SECRET, "data_dir": tmp_path / "data"}
    with remote, tartlet.local(backend=remote.url, **settings) as client:
        guest = Guests(client.options(trace="tokens"), tmp_path)
        records = []
        for event in (run := guest.launch(main)).events():
            if event["type"] == "trace":
                records.append(event["value"])
            elif event["type"] == "output":
                remote.child.kill()
                remote.process.wait(30)
                remote.start("--states", 30, "--swap-tokens", 2048, "--threads", 1)
                run.close_input()
        tokens = run.result()
        assert states(client)["total"] == 30
    logprobs = [
        each["logprob"] for x in records if x["event"] == "generate" for each in x["details"]
    ]
    rows = reference.logprobs(hybrid, [5, 6, 7, *tokens])[2:-1]
    assert logprobs == pytest.approx(rows[range(300), tokens].tolist(), abs=1e-3)


def test_the_sample_of_a_snapshot_with_states_opens_and_states_count_for_a_guest(tmp_path):
    async def load():
        context = await Context.load("states")
        return await context.next(top=3)

    async def hoard():
        with refused("limit-exceeded", "--guest-tokens", "state counts as"):
            return [await Context().append([n]).prefill() for n in range(12)]  # The pages fit.

    async def go_back():
        context = await Context().append(range(16)).prefill()
        forks = [context.fork() for _ in range(12)]
        with refused("limit-exceeded", "--guest-tokens", "state counts as"):
            for length, fork in enumerate(forks, 2):
                await fork.truncate(length).next()

    sample = TESTS / "data/snapshot-2"
    (folder := tmp_path / "data/snapshots/default").mkdir(parents=True)
    shutil.copy(sample / "states.safetensors", folder)
    settings = {"dtype": "float32", "guest_tokens": 256, "data_dir": tmp_path / "data"}
    with tartlet.local(sample / "hybrid", **settings) as client:
        (tmp_path / "guest").mkdir()
        guest = Guests(client, tmp_path / "guest")
        expected = json.loads((sample / "states.json").read_text())
        assert guest(load) == [pytest.approx(pair, abs=1e-3) for pair in expected]
        assert guest.usage["computed_tokens"] == 1
        guest(hoard)
        guest(go_back)


@pytest.mark.parametrize(
    "limits", [{"states": 6, "kv_tokens": 256, "swap_tokens": 0}, {"guest_tokens": 512}]
)
def test_openais_routes_take_more_choices_than_a_guest_may_hold_states(hybrid, tmp_path, limits):
    def texts(route, **body):
        body |= {"model": "default", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
        choices = client._ask("POST", *route.split("/"), json=body)["choices"]
        return [choice.get("message", choice) for choice in choices]

    with tartlet.local(hybrid, dtype="float32", data_dir=tmp_path, **limits) as client:
        alone = [texts("completions", prompt=[5, n])[0]["text"] for n in range(6, 36)]
        together = texts("completions", prompt=[[5, n] for n in range(6, 36)], n=2)
        assert [choice["text"] for choice in together] == [x for x in alone for _ in range(2)]
        chat = {"messages": [{"role": "user", "content": "the dog"}]}
        assert texts("chat/completions", **chat, n=30) == texts("chat/completions", **chat) * 30
