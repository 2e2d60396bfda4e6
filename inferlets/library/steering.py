"""Continue a text, steered by contrastive activation addition (Panickssery et al., 2023).

The steering vector is the mean hidden state at the last token of the positive examples, less that
of the negative ones. It is added to the residual stream of every token, at the same layer.
"""

import asyncio
from statistics import fmean
from typing import Annotated

from tartlet_sdk import Context, InvalidArgument, Model


async def main(
    prompt: Annotated[str, "the text to continue"],
    positive: Annotated[list[str], "examples of what to steer towards"],
    negative: Annotated[list[str], "examples of what to steer away from"],
    scale: Annotated[float, "multiplies the vector"] = 1.0,
    layer: Annotated[int | None, "whose output is steered, from 0; else the middle one"] = None,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
) -> str:
    layers = Model.open().layers
    steered = (layers - 1) // 2 if layer is None else layer
    if not 0 <= steered < layers - 1:  # The last layer's output can be read only after its norm.
        raise InvalidArgument(f"layer is {steered}, but must be from 0 to {layers - 2}.")
    if not positive or not negative:
        raise InvalidArgument("give at least one positive and one negative example.")

    async def state(text: str) -> list[float]:
        with Context().append(text) as context:
            (readout,) = await context.forward(hidden=steered + 1)
        return readout.hidden or []

    async def mean(texts: list[str]) -> list[float]:
        return list(map(fmean, zip(*await asyncio.gather(*map(state, texts)), strict=True)))

    towards, away = await asyncio.gather(mean(positive), mean(negative))
    vector = [scale * (a - b) for a, b in zip(towards, away, strict=True)]
    return (await Context(steering={steered: vector}).append(prompt).generate(max_tokens)).text
