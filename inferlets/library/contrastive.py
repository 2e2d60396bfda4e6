"""Continue a text with what a weaker model would miss: contrastive decoding (Li et al., 2022).

Of the tokens that the run's model finds plausible, it picks the one whose log-probability most
exceeds the amateur's. That avoids the repetition which both models share.
"""

import math
from typing import Annotated

from tartlet_sdk import Context, InvalidArgument


async def main(
    prompt: Annotated[str, "the text to continue"],
    amateur: Annotated[str, "a smaller served model with the same tokenizer"],
    alpha: Annotated[float, "plausible is at least this share of the top probability"] = 0.1,
    max_tokens: Annotated[int, "the most tokens to add"] = 128,
) -> str:
    if not 0 < alpha <= 1:
        raise InvalidArgument(f"alpha is {alpha}, but must be above 0 and at most 1.")
    expert, weak = Context().append(prompt), Context(amateur)
    model, ends = expert.model, expert.model.stop_tokens
    if weak.model.tokenizer.vocabulary() != model.tokenizer.vocabulary():
        raise InvalidArgument(f"the tokenizers of {amateur} and {model.name} differ.")
    weak.append(expert.tokens)
    before = model.tokenizer.detokenize(expert.tokens)

    async def plausible(width: int) -> dict[int, float]:
        top = await expert.next(top=min(width, model.vocab_size))
        found = {t: logprob for t, logprob in top if logprob >= top[0][1] + math.log(alpha)}
        return found if len(found) < width else await plausible(8 * width)

    room = min(model.context_length, weak.model.context_length) - len(expert)
    for _ in range(min(max_tokens, room)):
        strong = await plausible(32)
        (readout,) = await weak.forward(targets=[list(strong)])
        pairs = zip(strong, readout.target_logprobs or [], strict=True)
        _, token = max((strong[t] - logprob, t) for t, logprob in pairs)
        if token in ends:
            break
        expert.append([token])
        weak.append([token])
    return model.tokenizer.detokenize(expert.tokens)[len(before) :]
