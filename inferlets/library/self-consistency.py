"""Sample several lines of reasoning and vote on their answers (Wang et al., 2022).

A sample's answer is the last match of the pattern, by default its last number. The prompt is
computed once. Returns the winning answer, a sample that gives it, and the votes.
"""

import asyncio
import re
from collections import Counter
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument, Sampler


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    n: Annotated[int, "how many answers to sample"] = 8,
    pattern: Annotated[str, "a regex for the answer, or whose first group is it"] = (
        r"-?\d+(?:[.,]\d+)*"
    ),
    max_tokens: Annotated[int, "the most tokens in one answer"] = 256,
    temperature: Annotated[float, "higher gives more varied reasoning"] = 0.7,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if n < 1:
        raise InvalidArgument(f"n is {n}, but must be 1 or more.")
    try:
        finder = re.compile(pattern)
    except re.error as error:
        raise InvalidArgument(f"the pattern is not a regex: {error}.") from None
    context = Context().extend(messages, prompt)

    async def sample(number: int) -> tuple[str | None, str, Context]:
        sampler = Sampler(temperature, seed=None if seed is None else seed + number)
        with context.fork() as branch:
            text = (await branch.generate(max_tokens, sampler=sampler)).text
        found = [match[min(1, finder.groups)] for match in finder.finditer(text)]
        answer = found[-1] if found else None
        return answer, text, branch.annotate(label=answer)

    samples = await asyncio.gather(*map(sample, range(n)))
    votes = Counter(answer for answer, _, _ in samples if answer is not None)
    winner = votes.most_common(1)[0][0] if votes else None
    text, branch = next((text, branch) for answer, text, branch in samples if answer == winner)
    branch.annotate(chosen=True)
    return {"answer": winner, "text": text, "votes": dict(votes.most_common())}
