"""Continue a text with a hidden watermark, or detect one (Kirchenbauer et al., 2023).

The key and the previous token make a quarter of the vocabulary green, and green logits gain the
strength. The detector needs only the key and the tokenizer. It returns the z-score of the green
count; above 4, a text is taken to be marked. This is `watermark` as a hook, at nearly the speed of
plain generation. Their marks differ, and this one's hash is not cryptographic.
"""

import hashlib
import math
from itertools import pairwise
from typing import Annotated, Any

from tartlet_sdk import Context, Hook, InvalidArgument, Sampler, xp

GREEN = 0.25


def is_green(secret: int, previous: Any, token: Any) -> Any:
    """For traced values in the hook, and for plain numbers in the detector."""
    return xp.hash(secret + previous, token) < GREEN


def favour_green(at: Any, secret: int, strength: float) -> Any:
    green = is_green(secret, at.token, xp.arange(len(at.logits)))
    return xp.where(green, at.logits + strength, at.logits)


async def main(
    prompt: Annotated[str, "the text to continue, or to examine"],
    key: Annotated[str, "the secret that marks and detects"],
    detect: Annotated[bool, "examine the text for the watermark"] = False,
    strength: Annotated[float, "what green logits gain"] = 2.0,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
    temperature: Annotated[float, "higher gives more varied text"] = 1.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if strength < 0:
        raise InvalidArgument(f"strength is {strength}, but must be 0 or more.")
    secret = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8])
    context = Context()

    def examine(text: str) -> dict[str, Any]:
        tokens = context.model.tokenizer.tokenize(text)
        pairs = set(pairwise(tokens))  # A repeated pair is no new evidence.
        excess = sum(is_green(secret, *pair) for pair in pairs) - GREEN * len(pairs)
        z = excess / math.sqrt(len(pairs) * GREEN * (1 - GREEN)) if pairs else 0.0
        return {"z": z, "watermarked": z > 4}

    if detect:
        return examine(prompt)
    context.append(prompt).set_hooks([Hook.logits(favour_green, secret=secret, strength=strength)])
    reply = await context.generate(max_tokens, sampler=Sampler(temperature, seed=seed))
    return {"text": reply.text} | examine(reply.text)
