"""Continue a text with a hidden watermark, or detect one (Kirchenbauer et al., 2023).

The key and the previous token make a quarter of the vocabulary green, and green logits gain the
strength. No list is built: a red draw is kept with probability exp(-strength) and is otherwise
drawn again, which gives the same distribution. The detector needs only the key and the tokenizer.
It returns the z-score of the green count; above 4, a text is taken to be marked.
"""

import hashlib
import math
import random
from itertools import pairwise
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, Sampler

GREEN = 0.25


def is_green(key: str, previous: int, token: int) -> bool:
    return hashlib.sha256(f"{key} {previous} {token}".encode()).digest()[0] < 256 * GREEN


async def main(
    prompt: Annotated[str, "the text to continue, or to examine"],
    key: Annotated[str, "the secret that marks and detects"],
    detect: Annotated[bool, "examine the text for the watermark"] = False,
    strength: Annotated[float, "what green logits gain, from 0 to 5"] = 2.0,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if not 0 <= strength <= 5:
        raise InvalidArgument(f"strength is {strength}, but must be from 0 to 5.")
    context, chance = Context(), random.Random(seed)
    model, ends = context.model, context.model.stop_tokens

    def examine(text: str) -> dict[str, Any]:
        pairs = set(pairwise(model.tokenizer.tokenize(text)))  # A repeated pair is no new evidence.
        excess = sum(is_green(key, *pair) for pair in pairs) - GREEN * len(pairs)
        z = excess / math.sqrt(len(pairs) * GREEN * (1 - GREEN)) if pairs else 0.0
        return {"z": z, "watermarked": z > 4}

    async def draw(previous: int) -> int:
        sampler = Sampler(seed=chance.getrandbits(64))
        (first,) = await context.forward(sampler=sampler, distribution=True)
        token, distribution = first.token, first.distribution
        while True:
            assert token is not None and distribution
            if is_green(key, previous, token) or chance.random() < math.exp(-strength):
                return token
            token = (await distribution.read(sampler=Sampler(seed=chance.getrandbits(64)))).token

    if detect:
        return examine(prompt)
    if not (tokens := context.append(prompt).tokens):
        raise InvalidArgument("the prompt is empty. Give a text to continue.")
    token = tokens[-1]
    for _ in range(min(max_tokens, model.context_length - len(context))):
        if (token := await draw(token)) in ends:
            break
        context.append([token])
    text = model.tokenizer.detokenize(context.tokens)[len(model.tokenizer.detokenize(tokens)) :]
    return {"text": text} | examine(text)
