"""Read and continue a text of any length, keeping its first and its latest tokens.

StreamingLLM (Xiao et al., 2023): a model parks spare attention on the first tokens, so those stay
while the middle is dropped, and what is kept is renumbered to stay within the trained positions.
Returns the continuation, and the perplexity of each stretch of the prompt.
"""

import math
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, emit

SINKS = 4


async def main(
    prompt: Annotated[str, "the text to read and continue"],
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    window: Annotated[int, "how many tokens are kept"] = 1024,
) -> dict[str, Any]:
    if window < 8 or not prompt:
        raise InvalidArgument("give a prompt, and a window of 8 or more.")
    context, stride = Context(), window // 4
    if "compact" not in context.model.capabilities:
        raise InvalidArgument(
            f"{context.model.name} has recurrent layers, which can't drop tokens."
        )
    tokens = context.encode(prompt)
    context.append(tokens[:1])

    async def make_room() -> None:
        if (excess := len(context) + stride - window) > 0:
            keep = [*range(SINKS), *range(SINKS + excess, len(context))]
            await context.compact(keep, renumber=True)

    perplexity, text = [], ""
    for start in range(1, len(tokens), stride):
        await make_room()
        steps = await context.read(tokens[start : start + stride])
        perplexity.append(math.exp(-sum(step.logprob for step in steps) / len(steps)))
    for done in range(0, max_tokens, stride):
        await make_room()
        reply = await context.generate(min(stride, max_tokens - done))
        # A character that is cut here comes whole with the next reply.
        emit(piece := reply.text.removesuffix("\ufffd"))
        text += piece
        if reply.finish_reason == "stop":
            break
    return {"text": text, "perplexity": perplexity}
