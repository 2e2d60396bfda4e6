"""Turn texts into vectors for search, as in SGPT (Muennighoff, 2022).

A vector is the mean of the final hidden states, weighted by position, since a later token has seen
more of the text. It has length 1, so a dot product is a cosine.
"""

import asyncio
import math
from typing import Annotated

from tartlet_sdk import Context, InvalidArgument

CHUNK = 64  # Tokens whose states are in the guest's memory at once, for each text.


async def embed(text: str | list[int], adapter: str | None) -> list[float]:
    with Context(adapter=adapter) as context:
        tokens = context.encode(text) if isinstance(text, str) else text
        total = [0.0] * context.model.hidden_size
        for start in range(0, len(tokens), CHUNK):
            chunk = tokens[start : start + CHUNK]
            result = await context.forward(chunk, readouts=range(len(chunk)), hidden=-1)
            for weight, readout in enumerate(result, start + 1):
                total = [a + weight * b for a, b in zip(total, readout.hidden or [], strict=True)]
    length = math.hypot(*total)
    return [value / length for value in total]


async def main(
    prompts: Annotated[list[str] | None, "the texts to embed"] = None,
    tokens: Annotated[list[list[int]] | None, "further texts, as lists of token ids"] = None,
    adapter: str | None = None,
) -> list[list[float]]:
    texts: list[str | list[int]] = [*(prompts or ()), *(tokens or ())]
    if not texts or not all(texts):
        raise InvalidArgument("give prompts, and no empty text, which has no embedding.")
    vectors: list[list[float]] = []
    for start in range(0, len(texts), 16):
        vectors += await asyncio.gather(*(embed(t, adapter) for t in texts[start : start + 16]))
    return vectors
