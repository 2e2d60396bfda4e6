"""Continue a text, holding closer to it: classifier-free guidance (Sanchez et al., 2023).

Two contexts read the same new tokens, one after the prompt and one after the negative prompt. Each
token comes from negative + scale * (prompt - negative), in log-probabilities mixed in the backend.
"""

import asyncio
from typing import Annotated

from tartlet_sdk import Context, Distribution, Sampler


async def main(
    prompt: Annotated[str, "the text to continue"],
    negative: Annotated[str | None, "the text to move away from; else the last token alone"] = None,
    scale: Annotated[float, "1 is no guidance, and higher is more"] = 1.5,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    temperature: Annotated[float, "0 picks the likeliest token"] = 0.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> str:
    context, sampler = Context().append(prompt), Sampler(temperature, seed=seed)
    other = Context().append(negative or context.tokens[-1:])
    model, ends = context.model, context.model.stop_tokens
    before = model.tokenizer.detokenize(context.tokens)

    for _ in range(min(max_tokens, model.context_length - max(len(context), len(other)))):
        (near,), (far,) = await asyncio.gather(
            context.forward(distribution=True), other.forward(distribution=True)
        )
        assert near.distribution and far.distribution
        guided = Distribution.mix([(near.distribution, scale), (far.distribution, 1 - scale)])
        token = (await guided.read(sampler=sampler)).token
        if token is None or token in ends:
            break
        context.append([token])
        other.append([token])
    return model.tokenizer.detokenize(context.tokens)[len(before) :]
