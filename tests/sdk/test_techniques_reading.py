"""The library's constraints, and its techniques that read the model's insides."""

import re

import jsonschema
import pytest
import torch
import transformers

import reference
import tartlet
from reference import SMOL

TEXT = "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun. "
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"enum": ["small", "large"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["name", "size", "legs"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("seed", range(3))
def test_json_fits_the_schema_even_from_a_model_of_noise(client, seed):
    result = client.run("json", prompt="hello", schema=SCHEMA, temperature=1, seed=seed)
    assert result["finish_reason"] == "stop"
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(result["value"])


def test_json_that_is_cut_says_so(client):
    result = client.run("json", prompt="hello", schema=SCHEMA, max_tokens=3)
    assert (result["finish_reason"], result["value"]) == ("length", None)
    assert result["text"].startswith("{")


def test_regex_gives_varied_matches(client):
    pattern = r"(fox|dog) [0-9]{2,4}-[a-f]{3}"
    results = [
        client.run("regex", prompt="hello", pattern=pattern, temperature=1, seed=seed)
        for seed in range(4)
    ]
    assert all(r["finish_reason"] == "stop" and re.fullmatch(pattern, r["text"]) for r in results)
    assert len({result["text"] for result in results}) > 1


def test_classify_gives_the_probabilities_of_transformers_from_one_prefix(client, llama):
    labels, tokenizer = ["dog", "dogs", "fox", "x"], reference.tokenizer(llama)
    prompt = reference.chat_tokens(llama, [{"role": "user", "content": TEXT * 3}])
    totals = []
    for label in labels:
        ids = [*tokenizer.encode(label), 2]
        rows = reference.logprobs(llama, prompt + ids)[len(prompt) - 1 : -1]
        totals.append(rows[range(len(ids)), ids].sum())
    expected = dict(zip(labels, torch.stack(totals).softmax(-1).tolist(), strict=True))
    run = client.launch("classify", prompt=TEXT * 3, labels=labels)
    assert run.result() == pytest.approx(expected, rel=1e-2)
    assert list(run.result()) == sorted(labels, key=expected.get, reverse=True)
    assert run.usage["computed_tokens"] < len(prompt) + 6 * len(labels)


@pytest.mark.parametrize(
    ("whole", "cut"), [('The link is <a href="http', ":"), ("The capital of France is", " Par")]
)
def test_token_healing_continues_as_if_the_prompt_had_ended_between_tokens(smol, whole, cut):
    tokenizer = reference.tokenizer(SMOL)
    expected = tokenizer.decode(reference.greedy(SMOL, tokenizer.encode(whole), 4))
    unhealed = tokenizer.decode(reference.greedy(SMOL, tokenizer.encode(whole + cut), 3))
    healed = smol.client.run("token-healing", prompt=whole + cut, max_tokens=3)
    assert cut + healed == expected and healed != unhealed


def test_snapkv_keeps_what_the_end_attends_to_and_sees_nothing_else(client, llama):
    tokenizer = reference.tokenizer(llama)
    tokens = tokenizer.encode(TEXT * 3)
    result = client.run("snapkv", prompt=TEXT * 3, budget=32, max_tokens=6)

    eager = transformers.AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")
    attention = torch.cat(eager(torch.tensor([tokens]), output_attentions=True).attentions)
    votes = attention.mean((0, 1))[-8:, :-8].sum(0)
    chosen = torch.avg_pool1d(votes[None], 5, 1, 2)[0].topk(24).indices
    kept = sorted(chosen.tolist()) + list(range(len(tokens) - 8, len(tokens)))
    assert result["kept"] == kept

    new, dropped = [], sorted(set(range(len(tokens))) - set(kept))
    for _ in range(6):
        mask = torch.ones(2 * [len(tokens + new)]).tril().bool()
        mask[len(tokens) - 1 :, dropped] = False  # The last token is run again.
        new.append(int(reference.logprobs(llama, tokens + new, mask=mask)[-1, :310].argmax()))
    assert result["text"] == tokenizer.decode(new[: [*new, 2].index(2)])


def test_perplexity_is_that_of_the_loss_of_transformers(guest, thinker):
    ids = torch.tensor([reference.tokenizer(thinker).encode(TEXT)])
    result = guest.on(thinker).client.run("perplexity", prompt=TEXT)
    loss = reference.model(thinker)(ids, labels=ids).loss
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert "".join(step["text"] for step in result["steps"]).strip() == TEXT.strip()


def test_embed_is_the_weighted_mean_of_the_final_states_of_transformers(client, llama):
    texts = ["hello", TEXT * 4]
    for text, vector in zip(texts, client.run("embed", prompts=texts), strict=True):
        ids = torch.tensor([reference.tokenizer(llama).encode(text)])
        states = reference.model(llama).model(ids).last_hidden_state[0]
        expected = torch.arange(1.0, len(states) + 1) @ states
        assert vector == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("tree-of-thought", {"beams": 0}, "1 or more"),
        ("mcts", {"n": 0}, "1 or more"),
        ("self-consistency", {"pattern": "("}, "not a regex"),
        ("deepconf", {"window": 0}, "1 or more"),
        ("budget-forcing", {"min_thinking": 9, "max_thinking": 8}, "min_thinking"),
        ("classify", {"labels": []}, "at least one label"),
        ("watermark", {"key": "tart", "strength": 99}, "strength is 99"),
        ("steering", {"positive": ["a"], "negative": ["b"], "layer": 1}, "layer is 1"),
        ("snapkv", {"budget": 0}, "budget is 0"),
        ("perplexity", {}, "two tokens"),
    ],
)
def test_a_senseless_flag_is_refused_with_its_cause(client, name, args, cause):
    with pytest.raises(tartlet.TartletError, match=cause) as caught:
        client.run(name, prompt="a", **args)
    assert caught.value.kind == "invalid-argument"
