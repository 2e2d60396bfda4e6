"""Sample several answers to one prompt and keep the likeliest.

The prompt is computed once, and the answers share each batch. They are ranked by their mean
log-probability per token.
"""

import asyncio
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, Sampler


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    n: Annotated[int, "how many answers to sample"] = 4,
    max_tokens: Annotated[int, "the most tokens in one answer"] = 128,
    temperature: float = 0.8,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> str:
    if n < 1:
        raise InvalidArgument(f"n is {n}, but must be 1 or more.")
    context = Context().extend(messages, prompt)

    async def sample(number: int) -> tuple[float, str, Context]:
        sampler = Sampler(temperature, seed=None if seed is None else seed + number)
        with context.fork() as branch:
            reply = await branch.generate(max_tokens, sampler=sampler)
        score = reply.logprob / max(1, len(reply.tokens))
        return score, reply.text, branch.annotate(score=score)

    samples = await asyncio.gather(*map(sample, range(n)))
    _, text, best = max(samples, key=lambda sample: sample[0])
    best.annotate(chosen=True)
    return text
