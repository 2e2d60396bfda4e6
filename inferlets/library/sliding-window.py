"""Read and continue a text of any length, attending only to its latest tokens.

Window attention (Beltagy et al., 2020): old tokens are hidden and their pages go back, so memory
stays constant. Models that were not trained for it do worse once the first tokens go; see
attention-sink. Returns the continuation, and the perplexity of each stretch of the prompt.
"""

import math
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, emit


async def main(
    prompt: Annotated[str, "the text to read and continue"],
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    window: Annotated[int, "how many tokens stay visible"] = 1024,
) -> dict[str, Any]:
    if window < 8 or not prompt:
        raise InvalidArgument("give a prompt, and a window of 8 or more.")
    context, stride = Context(), window // 4
    if "hide" not in context.model.capabilities:
        raise InvalidArgument(
            f"{context.model.name} has recurrent layers, which can't hide tokens."
        )
    tokens = context.encode(prompt)
    context.append(tokens[:1])

    def make_room() -> None:
        context.hide(0, max(0, len(context) + stride - window))

    perplexity, text = [], ""
    for start in range(1, len(tokens), stride):
        make_room()
        steps = await context.read(tokens[start : start + stride])
        perplexity.append(math.exp(-sum(step.logprob for step in steps) / len(steps)))
    for done in range(0, max_tokens, stride):
        make_room()
        reply = await context.generate(min(stride, max_tokens - done))
        # A character that is cut here comes whole with the next reply.
        emit(piece := reply.text.removesuffix("\ufffd"))
        text += piece
        if reply.finish_reason == "stop":
            break
    return {"text": text, "perplexity": perplexity}
