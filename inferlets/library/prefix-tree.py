"""Continue many prompts that overlap, computing what they share once.

The prompts form a tree, as in SGLang's RadixAttention (Zheng et al., 2024), with a fork wherever
they part. Unlike the automatic prefix cache, which matches whole pages, this shares to the token.
"""

import asyncio
from itertools import groupby
from typing import Annotated

from tartlet_sdk import Context


async def main(
    prompts: Annotated[list[str], "the texts to continue"],
    max_tokens: Annotated[int, "the most tokens to add to each"] = 64,
) -> list[str]:
    root = Context()
    encoded = [tuple(root.encode(prompt)) for prompt in prompts]
    leaves: dict[tuple[int, ...], Context] = {}
    branches = [(root, sorted(set(encoded)))] if prompts else []
    for context, group in branches:
        pairs = enumerate(zip(group[0], group[-1], strict=False))
        depth = next((index for index, (a, b) in pairs if a != b), len(group[0]))
        context.append(group[0][len(context) : depth])
        if len(group[0]) == depth:
            leaves[group.pop(0)] = context
        for _, alike in groupby(group, key=lambda tokens: tokens[depth]):
            branches.append((context.fork(), list(alike)))
    replies = await asyncio.gather(*(leaf.generate(max_tokens) for leaf in leaves.values()))
    texts = {tokens: reply.text for tokens, reply in zip(leaves, replies, strict=True)}
    return [texts[tokens] for tokens in encoded]
