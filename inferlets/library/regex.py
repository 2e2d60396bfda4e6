r"""Answer with text that matches a regex, by guided generation (Willard and Louf, 2023).

The backend masks each token that would break the pattern. If max_tokens cuts the text,
finish_reason is "length", and the text may be only the start of a match. Classes such as \d and \w
cover all of Unicode, so write [0-9] for plain digits.
"""

from typing import Annotated

from tartlet_sdk import Context, Grammar, Sampler


async def main(
    prompt: Annotated[str, "the user's message"],
    pattern: Annotated[str, "the regex that the whole answer matches"],
    max_tokens: Annotated[int, "the most tokens in the answer"] = 256,
    temperature: Annotated[float, "0 picks the likeliest token"] = 0.0,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, str]:
    sampler, grammar = Sampler(temperature, seed=seed), Grammar.regex(pattern)
    reply = await Context().user(prompt).generate(max_tokens, sampler=sampler, grammar=grammar)
    return {"text": reply.text, "finish_reason": reply.finish_reason}
