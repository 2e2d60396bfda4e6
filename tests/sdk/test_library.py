import pytest
import torch

import reference
from reference import SMOL
from tartlet_sdk import Context, Sampler


def test_completion_streams_what_transformers_generates(smol):
    run = smol.client.launch("completion", prompt="Once upon a time", max_tokens=12)
    tokenizer = reference.tokenizer(SMOL)
    expected = tokenizer.decode(reference.greedy(SMOL, tokenizer.encode("Once upon a time"), 12))
    assert "".join(run) == run.result() == expected


def test_chat_remembers_the_conversation(smol):
    run = smol.client.launch("chat", max_tokens=8)
    messages, expected = [], ""
    for question in ("My name is Ada.", "What is my name?"):
        run.send(question)
        messages.append({"role": "user", "content": question})
        tokens = reference.greedy(SMOL, reference.chat_tokens(SMOL, messages), 8)
        answer = reference.tokenizer(SMOL).decode(tokens[: [*tokens, 2].index(2)])
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    run.close_input()
    assert "".join(run) == expected


def test_best_of_n_keeps_the_likeliest_sample(guest):
    async def main():
        samplers = [Sampler(0.8, seed=seed) for seed in range(3, 9)]
        replies = [await Context().user("hello").generate(6, sampler=s) for s in samplers]
        return {reply.text: reply.logprob / len(reply.tokens) for reply in replies}

    scores = guest(main)
    best = guest.client.run("best-of-n", prompt="hello", n=6, max_tokens=6, seed=3)
    assert len(scores) > 1 and best == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("prompt", "penalty"),
    [
        ("The best way to learn a language is", 1.0),
        ("<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2", 0.5),
    ],
)
def test_beam_search_gives_the_beams_of_transformers(smol, prompt, penalty):
    beams = smol.client.run(
        "beam-search", prompt=prompt, beams=4, max_tokens=14, length_penalty=penalty
    )
    ids = torch.tensor([reference.tokenizer(SMOL).encode(prompt)])
    expected = reference.model(SMOL).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=14,
        length_penalty=penalty,
        return_dict_in_generate=True,
        output_scores=True,
    )
    rows = expected.sequences[:, ids.shape[1] :].tolist()
    assert [beam["tokens"] for beam in beams] == [row[: [*row, 2].index(2) + 1] for row in rows]
    assert [beam["score"] for beam in beams] == pytest.approx(
        expected.sequences_scores.tolist(), abs=1e-3
    )
