"""The library's hooks, against transformers' processors or the papers' rules in NumPy and torch."""

import base64
import inspect
import runpy

import numpy as np
import pytest
import torch
import transformers

import inner
import reference
from stack import ROOT
from tartlet_sdk import Hook, xp

LIBRARY = {
    name: runpy.run_path(str(ROOT / f"inferlets/library/{name}.py"))
    for name in (
        *("samplers", "no-repeat", "dola", "soft-thinking", "logit-lens", "ablation", "patching"),
        *("clamp-feature", "green-list", "deepconf"),
    )
}
TEXT = "the quick dog"


def hook(library, name, **parameters):
    return Hook.logits(LIBRARY[library][name], **parameters)


def some_logits():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        yield (rng.normal(size=2000) * rng.choice([1, 3, 8])).astype(np.float32)


def softmax(x):
    return np.exp(x.astype(np.float64) - np.logaddexp.reduce(x.astype(np.float64)))


def encode(llama, text=TEXT):
    return reference.tokenizer(llama).encode(text)


def decode(llama, tokens):
    return reference.tokenizer(llama).decode(tokens[: tokens.index(2)] if 2 in tokens else tokens)


def test_each_hook_is_under_25_lines():
    functions = [f for names in LIBRARY.values() for f in names.values() if inspect.isfunction(f)]
    hooks = [f for f in functions if f.__code__.co_varnames[:1] == ("at",)]
    assert len(hooks) == 17 and max(len(inspect.getsourcelines(f)[0]) for f in hooks) < 25


@pytest.mark.parametrize(
    ("name", "parameters", "processor"),
    [
        ("typical", {"mass": 0.7}, transformers.TypicalLogitsWarper(0.7)),
        ("eta", {"epsilon": 0.002}, transformers.EtaLogitsWarper(0.002)),
    ],
)
def test_a_truncation_keeps_what_transformers_keeps(name, parameters, processor):
    for logits in some_logits():
        logits[::5] = -np.inf
        ours = hook("samplers", name, **parameters).try_on(logits=logits, temperature=0.8).logits
        theirs = processor(None, torch.tensor(logits[None]) / 0.8)[0].numpy()
        np.testing.assert_allclose(ours / 0.8, theirs, 1e-5)


def test_top_n_sigma_xtc_and_adaptive_temperature_follow_their_rules():
    excluded = 0
    for seed, logits in enumerate(some_logits()):
        kept = hook("samplers", "top_n_sigma", n=1.5).try_on(logits=logits).logits > -np.inf
        assert (kept == (logits >= logits.max() - 1.5 * logits.std())).all()

        p = softmax(logits)
        top = [token for token in np.argsort(-p) if p[token] >= 0.05]
        for chance, gone in (1, top[:-1]), (0, []):
            ours = hook("samplers", "xtc", threshold=0.05, chance=chance).try_on(
                logits=logits, seed=seed
            )
            assert set(np.flatnonzero(ours.logits == -np.inf)) == set(gone)
            excluded += len(gone)

        entropy = -(p * np.log(p)).sum()
        beta = (
            max(np.polyval([-0.037, 0.481, -2.3, 4.917, -1.791], entropy), 1)
            if entropy > 0.5
            else 1
        )
        np.testing.assert_allclose(
            hook("samplers", "adaptive").try_on(logits=logits), logits * beta, 1e-4
        )
    assert excluded > 5


def test_mirostat_follows_its_rule():
    mu, past = 6.0, []
    for logits in some_logits():
        p = softmax(logits)
        kept = (-np.log2(p) <= mu) | (p == p.max())
        token = int(np.flatnonzero(kept)[0])
        trial = hook("samplers", "mirostat", tau=3).try_on(
            logits=logits, past={"mu": past}, drawn=token
        )
        mu -= 0.1 * (-np.log2(p[token] / p[kept].sum()) - 3)
        assert ((trial.logits > -np.inf) == kept).all() and trial.records["mu"] == pytest.approx(
            mu, 1e-5
        )
        past.append(mu)


def test_dry_and_n_gram_follow_their_rules():
    rng, logits = np.random.default_rng(0), np.zeros(7, np.float32)
    for length in 1, 2, 5, 30, 60, 60, 60, 60:
        tokens = rng.choice(6, length, p=[0.4, 0.4, 0.05, 0.05, 0.05, 0.05]).tolist()
        for n in 1, 2, 3:
            ours = hook("no-repeat", "n_gram", n=n, window=64).try_on(logits=logits, tokens=tokens)
            processor = transformers.NoRepeatNGramLogitsProcessor(n)
            theirs = processor(torch.tensor([tokens]), torch.tensor(logits[None]))[0]
            assert ours.logits.tolist() == theirs.tolist()

        expected = np.zeros(7)
        for end in range(1, length):
            match = 0
            while match < end and tokens[end - 1 - match] == tokens[-1 - match] != 5:
                match += 1
            if match >= 2 and tokens[end] != 5:
                expected[tokens[end]] = min(expected[tokens[end]], -0.8 * 1.75 ** (match - 2))
        ours = hook("no-repeat", "dry", n=2, window=64, breakers=[5]).try_on(
            logits=logits, tokens=tokens
        )
        np.testing.assert_allclose(ours, expected, 1e-5)


def test_the_inferlets_of_those_hooks_answer(client, llama):
    prompt = reference.chat_tokens(llama, [{"role": "user", "content": "hello"}])
    options = {"prompt": "hello", "max_tokens": 24}
    rules = LIBRARY["samplers"]["RULES"]
    runs = {
        rule: client.launch("samplers", rule=rule, seed=1, temperature=2, **options)
        for rule in rules
    }
    assert len({run.result() for run in runs.values()}) > 3
    narrow = client.run("samplers", value=0, temperature=9, **options)
    assert narrow == decode(llama, reference.greedy(llama, prompt, 24))

    processor = transformers.NoRepeatNGramLogitsProcessor(1)
    expected = inner.greedy(llama, prompt, 24, lambda x, t: processor(torch.tensor([t]), x[None]))
    assert (
        client.run("no-repeat", rule="n-gram", n=1, **options) == decode(llama, expected) != narrow
    )
    assert client.run("no-repeat", n=1, **options)


def test_dola_contrasts_the_layer_that_differs_most(client, llama):
    layers = []

    def dola(logits, tokens):
        mature = logits.softmax(-1)
        early = inner.unembed(llama, inner.outputs(llama, tokens)[:, -1]).softmax(-1)
        middle = ((mature + early) / 2).log()
        divergence = sum(torch.xlogy(p, p) - p * middle for p in (mature, early)).sum(-1)
        layers.append(int(divergence.argmax()))
        contrast = (
            (mature / early[layers[-1]]).log().where(mature >= 0.1 * mature.max(), -torch.inf)
        )
        penalise = transformers.RepetitionPenaltyLogitsProcessor(1.2)
        return penalise(torch.tensor([tokens]), contrast[None])

    prompt = reference.chat_tokens(llama, [{"role": "user", "content": "hello"}])
    expected = inner.greedy(llama, prompt, 10, dola)
    result = client.run("dola", prompt="hello", layers=[1, 0], max_tokens=10)
    assert result == {"text": decode(llama, expected), "layers": layers[: len(result["layers"])]}
    assert expected != reference.greedy(llama, prompt, 10)


def test_soft_thinking_feeds_mixtures_until_it_is_cold(client, llama):
    table = reference.model(llama).model.embed_tokens.weight.detach()
    inputs = table[reference.chat_tokens(llama, [{"role": "user", "content": "hello"}])]
    thought, streak = [], 0
    while streak < 2:  # Soon: with random weights, rounding errors triple at each step.
        whole = inner.logits(llama, embeddings=inputs) / 0.6
        logits, tokens = whole.topk(4)
        streak = streak + 1 if torch.special.entr(whole.softmax(-1)).sum() < 3.5 else 0
        thought.append(int(tokens[0]))
        inputs = torch.cat([inputs, (logits.softmax(-1) @ table[tokens])[None]])
    inputs = torch.cat([inputs, table[encode(llama, " so")]])
    options = {"top": 4, "cold": 3.5, "patience": 2, "ending": " so", "max_tokens": 1}
    assert client.run("soft-thinking", prompt="hello", **options) == {
        "thought": decode(llama, thought),
        "stopped_by": "hook:think_softly",
        "text": decode(llama, [int(inner.logits(llama, embeddings=inputs).argmax())]),
    }


def test_the_logit_lens_shows_each_layers_likeliest_token(client, llama):
    chances, tokens = inner.unembed(llama, inner.outputs(llama, encode(llama))).softmax(-1).max(-1)
    rows = client.run("logit-lens", prompt=TEXT)
    assert "".join(row["token"] for row in rows) == TEXT
    for index, row in enumerate(rows):
        texts = [reference.tokenizer(llama).decode(token) for token in tokens[:, index]]
        assert [each["next"] for each in row["layers"]] == texts
        assert [each["probability"] for each in row["layers"]] == pytest.approx(
            chances[:, index], abs=1e-4
        )


def test_ablation_projects_the_direction_out_of_every_layer(client, llama):
    positive, negative = ["the fox", "the sun"], ["hello"]
    states = [inner.outputs(llama, encode(llama, text))[0, -1] for text in positive + negative]
    direction = torch.nn.functional.normalize((states[0] + states[1]) / 2 - states[2], dim=0)
    with inner.changing(
        llama, dict.fromkeys((0, 1), lambda x: x - (x @ direction)[:, None] * direction)
    ):
        expected = inner.greedy(llama, encode(llama), 16)
    ours = client.run("ablation", prompt=TEXT, positive=positive, negative=negative, max_tokens=16)
    assert (
        ours == decode(llama, expected) != decode(llama, reference.greedy(llama, encode(llama), 16))
    )


def test_patching_finds_what_each_output_restores(client, llama):
    good, bad = encode(llama, "x=1;y"), encode(llama, "x=2;y")
    (answer,), (other,) = encode(llama, "1"), encode(llama, "2")

    def lead(tokens):
        return float((logits := inner.logits(llama, tokens))[answer] - logits[other])

    clean, most, least = inner.outputs(llama, good), lead(good), lead(bad)
    expected = np.zeros((2, 5))
    for k, i in np.ndindex(2, 5):
        patch = lambda x, k=k, i=i: torch.cat([x[:i], clean[k, [i]], x[i + 1 :]])  # noqa: E731
        with inner.changing(llama, {k: patch}):
            expected[k, i] = (lead(bad) - least) / (most - least)
    result = client.run("patching", clean="x=1;y", corrupted="x=2;y", answer="1", other="2")
    np.testing.assert_allclose(result["recovered"], expected, atol=2e-3)


def test_a_feature_of_16384_is_clamped(client, llama):
    generator = torch.Generator().manual_seed(0)
    encoder, bias, direction = (
        torch.randn(n, generator=generator) for n in [(16384, 64), 16384, 64]
    )
    encoder /= 64
    feature = int((encoder @ inner.outputs(llama, encode(llama))[0, -1] + bias).topk(9).indices[-1])
    activations = []

    def clamp(x):
        values, indices = (x @ encoder.T + bias).relu().topk(32)
        own = (values * (indices == feature)).sum(-1)
        activations.append(float(own[-1]))
        return x + (3 - own)[:, None] * direction

    with inner.changing(llama, {0: clamp}):
        expected = inner.greedy(llama, encode(llama), 8)
    weights = {"encoder": base64.b64encode(encoder.numpy()).decode(), "bias": bias.tolist()}
    options = {"feature": feature, "direction": direction.tolist(), "to": 3, "max_tokens": 8}
    result = client.run("clamp-feature", prompt=TEXT, layer=0, **weights, **options)
    assert result == {
        "text": decode(llama, expected),
        "activations": pytest.approx(activations, abs=1e-3),
    }
    assert activations[0] > 0 and 0 in activations


def test_green_list_raises_a_quarter_of_the_logits_by_the_previous_token():
    logits, secret = next(some_logits()), (1 << 64) - 5
    ours = hook("green-list", "favour_green", secret=secret, strength=2).try_on(
        logits=logits, token=9
    )
    green = np.array([xp.hash(4, token) < 0.25 for token in range(2000)])
    np.testing.assert_allclose(ours, logits + 2 * green, 1e-6)
    assert 420 < green.sum() < 580


def test_green_list_is_detected_with_its_key_and_only_in_marked_text(smol):
    options = {"prompt": "Once upon a time, a fox", "key": "k", "max_tokens": 80, "seed": 1}
    runs = [smol.client.launch("green-list", strength=each, **options) for each in (4, 0)]
    marked, plain = (run.result()["text"] for run in runs)
    cases = (marked, "k"), (marked, "other"), (plain, "k")
    found = [
        smol.client.run("green-list", prompt=text, key=key, detect=True) for text, key in cases
    ]
    assert [each["watermarked"] for each in found] == [True, False, False]
