"""Continue a text with one direction removed from the residual stream (Arditi et al., 2024).

The direction is the mean hidden state at the last token of the positive examples, less that of the
negative ones. It is projected out of every layer's output, for every token.
"""

import asyncio
import math
from statistics import fmean
from typing import Annotated, Any

from tartlet_sdk import Array, Context, Hook, InvalidArgument, Model


def ablate(at: Any, direction: Array) -> Any:
    return at.hidden - (at.hidden @ direction) * direction


async def main(
    prompt: Annotated[str, "the text to continue"],
    positive: Annotated[list[str], "examples that have what is to be removed"],
    negative: Annotated[list[str], "examples that lack it"],
    layer: Annotated[int | None, "whose output shows it, from 0; else the middle one"] = None,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
) -> str:
    layers = Model.open().layers
    if not positive or not negative:
        raise InvalidArgument("give at least one positive and one negative example.")
    source = (layers - 1) // 2 if layer is None else layer
    look = Hook.residual(source, lambda at: at.record(state=at.hidden))

    async def state(text: str) -> list[float]:
        with Context(hooks=[look]) as context:
            if not (tokens := context.encode(text)):
                raise InvalidArgument("an example is empty.")
            (readout,) = await context.forward(tokens)
        return list(readout.records["state"].tolist())

    async def mean(texts: list[str]) -> list[float]:
        return list(map(fmean, zip(*await asyncio.gather(*map(state, texts)), strict=True)))

    having, lacking = await asyncio.gather(mean(positive), mean(negative))
    if not (length := math.dist(having, lacking)):
        raise InvalidArgument("the positive and the negative examples have the same mean.")
    direction = Array([(a - b) / length for a, b in zip(having, lacking, strict=True)])
    hooks = [Hook.residual(k, ablate, direction=direction) for k in range(layers)]
    return (await Context(hooks=hooks).append(prompt).generate(max_tokens)).text
