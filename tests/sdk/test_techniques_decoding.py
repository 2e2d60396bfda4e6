"""The library's techniques for speed, and those that change the logits."""

import hashlib
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
import tartlet
from reference import SMOL

TEXT = "the quick brown fox jumps"


@pytest.fixture(scope="module")
def weak(llama, tmp_path_factory):
    """The same model with noise in its weights, so that it agrees only some of the time."""
    path = shutil.copytree(llama, tmp_path_factory.mktemp("weak"), dirs_exist_ok=True)
    weights, _ = load_file(path / "model.safetensors"), torch.manual_seed(1)
    noisy = {name: w + 0.03 * torch.randn_like(w) for name, w in sorted(weights.items())}
    save_file(noisy, path / "model.safetensors", metadata={"format": "pt"})
    return path


@pytest.fixture(scope="module")
def pair(own_settings, llama, weak):
    with tartlet.local([llama, weak], dtype="float32") as client:
        yield client


def asking(name, prompt):
    return reference.chat_tokens(name, [{"role": "user", "content": prompt}])


def until_end(tokens):
    return tokens[: [*tokens, 2].index(2)]


def greedy_answer(name, prompt, count):
    tokens = reference.greedy(name, asking(name, prompt), count)
    return tokens[: len(until_end(tokens)) + 1]


def next_logprobs(name, tokens):
    return reference.logprobs(name, tokens)[-1, :310].log_softmax(-1)


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at four sigma, with the rare tokens as one class."""
    seen = torch.bincount(torch.tensor(tokens), minlength=len(probabilities))
    expected = probabilities * len(tokens)
    common = expected >= 5
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, expected))
    freedom = int(common.sum()) - int(common.all())
    assert freedom >= 3
    assert ((seen - expected) ** 2 / expected).nansum() < freedom + 4 * math.sqrt(2 * freedom)


def test_prompt_lookup_copies_in_few_passes_what_greedy_decoding_gives(smol):
    prompt = (
        "Fix the spelling in this text:\n\nThe old lighthouse stood on the cliff above the harbour,"
        " and evry night its keeper climbed the stairs to light the lamp."
    )
    result = smol.client.run("prompt-lookup", prompt=prompt, max_tokens=48)
    tokens, answer = asking(SMOL, prompt), result["tokens"]
    likeliest = reference.logprobs(SMOL, tokens + answer)[len(tokens) - 1 : -1].argmax(-1)
    assert answer == likeliest.tolist() and (answer[-1] == 2 or len(answer) == 48)
    assert result["text"] == reference.tokenizer(SMOL).decode(until_end(answer))
    assert result["passes"] < len(answer) / 2


@pytest.mark.parametrize("name", ["prompt-lookup", "jacobi"])
@pytest.mark.parametrize("count", [0, 1, 60])
def test_guessing_ahead_leaves_the_greedy_answer_unchanged(client, llama, name, count):
    result = client.run(name, prompt=TEXT, max_tokens=count)
    assert result["tokens"] == greedy_answer(llama, TEXT, count)


def test_jacobi_needs_fewer_passes_than_tokens(smol):
    prompt = "Count from 1 to 20, with commas."
    result = smol.client.run("jacobi", prompt=prompt, max_tokens=32)
    tokens, answer = asking(SMOL, prompt), result["tokens"]
    likeliest = reference.logprobs(SMOL, tokens + answer)[len(tokens) - 1 : -1].argmax(-1)
    assert answer == likeliest.tolist() and result["passes"] < len(answer)


def test_speculative_greedy_output_is_the_targets(pair, llama, weak):
    result = pair.run("speculative", prompt=TEXT, draft=str(weak), max_tokens=40)
    assert result["tokens"] == greedy_answer(llama, TEXT, 40) != greedy_answer(weak, TEXT, 40)
    assert len(result["tokens"]) / 5 < result["passes"] < len(result["tokens"])


def test_speculative_sampled_output_has_the_targets_distribution(pair, llama, weak):
    options = {"prompt": TEXT, "draft": str(weak), "draft_tokens": 2, "temperature": 0.5}
    runs = [pair.launch("speculative", max_tokens=60, seed=seed, **options) for seed in range(16)]
    prompt, drawn, expected = asking(llama, TEXT), [], torch.zeros(6)
    for tokens in (run.result()["tokens"] for run in runs):
        p, q = (
            (reference.logprobs(name, prompt + tokens)[len(prompt) - 1 : -1, :310] * 2).softmax(-1)
            for name in (llama, weak)
        )
        # Tokens are pooled by their rank, and by whether the draft proposes them too seldom.
        classes = (-p).argsort().argsort().clamp(max=2) * 2 + (p > q)
        drawn += classes[range(len(tokens)), tokens].tolist()
        expected.index_add_(0, classes.flatten(), p.flatten())
    assert_drawn_from(drawn, expected / len(drawn))
    assert sum(run.result()["passes"] for run in runs) < 0.85 * len(drawn)


@pytest.mark.parametrize(("name", "flag"), [("speculative", "draft"), ("contrastive", "amateur")])
def test_a_second_model_with_another_tokenizer_is_refused(client, thinker, name, flag):
    with pytest.raises(tartlet.TartletError, match=r"tokenizers .*differ"):
        client.run(name, prompt=TEXT, **{flag: str(thinker)})


@pytest.mark.parametrize("negative", [None, "the dog sleeps"])
def test_guidance_gives_the_text_of_transformers(client, llama, negative):
    tokenizer = reference.tokenizer(llama)
    ids = torch.tensor([tokenizer.encode(TEXT)])
    expected = reference.model(llama).generate(
        ids,
        guidance_scale=2.5,
        negative_prompt_ids=negative and torch.tensor([tokenizer.encode(negative)]),
        suppress_tokens=list(range(310, 320)),
        max_new_tokens=12,
    )
    tokens = until_end(expected[0, ids.shape[1] :].tolist())
    text = client.run("guidance", prompt=TEXT, negative=negative, scale=2.5, max_tokens=12)
    assert text == tokenizer.decode(tokens)
    assert tokens != reference.greedy(llama, ids[0].tolist(), len(tokens))


@pytest.mark.parametrize("alpha", [0.3, 0.005])
def test_contrastive_picks_the_plausible_token_that_the_amateur_misses(pair, llama, weak, alpha):
    tokenizer = reference.tokenizer(llama)
    prompt, tokens = tokenizer.encode(TEXT), []
    for _ in range(12):
        expert, amateur = (next_logprobs(name, prompt + tokens) for name in (llama, weak))
        implausible = expert.exp() < alpha * expert.exp().max()
        tokens.append(int((expert - amateur).masked_fill(implausible, -math.inf).argmax()))
    text = pair.run("contrastive", prompt=TEXT, amateur=str(weak), alpha=alpha, max_tokens=12)
    assert text == tokenizer.decode(until_end(tokens))
    assert tokens != reference.greedy(llama, prompt, 12)


def test_the_watermark_is_detected_with_its_key_and_only_in_marked_text(smol):
    def z(text, key):
        return smol.client.run("watermark", prompt=text, key=key, detect=True)["z"]

    options = {"prompt": "Once upon a time", "key": "tart", "max_tokens": 80, "seed": 1}
    runs = [smol.client.launch("watermark", strength=s, **options) for s in (2.5, 0)]
    marked, plain = (run.result() for run in runs)
    assert marked["watermarked"] and z(marked["text"], "tart") == marked["z"] > 4
    assert abs(z(marked["text"], "pie")) < 3 and abs(z(plain["text"], "tart")) < 3


def test_the_watermark_samples_as_if_green_logits_were_raised(client, llama):
    def sample(seed):
        return client.run("watermark", prompt=TEXT, key="tart", max_tokens=1, seed=seed)["text"]

    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(sample, range(200)))
    tokenizer = reference.tokenizer(llama)
    prompt = tokenizer.encode(TEXT)
    hashes = [hashlib.sha256(f"tart {prompt[-1]} {t}".encode()).digest()[0] for t in range(310)]
    raised = (next_logprobs(llama, prompt) + 2 * (torch.tensor(hashes) < 64)).softmax(-1)
    # Tokens that are broken characters read alike, so each counts as the first of its text.
    pieces = [tokenizer.decode(until_end([token])) for token in range(310)]
    classes = torch.tensor([pieces.index(piece) for piece in pieces])
    expected = torch.zeros(310).index_add(0, classes, raised)
    assert_drawn_from([pieces.index(text) for text in texts], expected)


def test_steering_gives_the_text_of_transformers_with_a_hook(client, llama):
    tokenizer, model = reference.tokenizer(llama), reference.model(llama)
    positive, negative, prompt = ["the sun", "hello there"], ["the dog"], tokenizer.encode(TEXT)

    @torch.inference_mode()
    def mean(texts):
        runs = [
            model(torch.tensor([tokenizer.encode(t)]), output_hidden_states=True) for t in texts
        ]
        return torch.stack([run.hidden_states[1][0, -1] for run in runs]).mean(0)

    vector = 0.5 * (mean(positive) - mean(negative))
    with model.model.layers[0].register_forward_hook(lambda _, __, output: output + vector):
        tokens = reference.greedy(llama, prompt, 10)
    text = client.run(
        "steering", prompt=TEXT, positive=positive, negative=negative, scale=0.5, max_tokens=10
    )
    assert text == tokenizer.decode(until_end(tokens))
    assert tokens != reference.greedy(llama, prompt, 10)
