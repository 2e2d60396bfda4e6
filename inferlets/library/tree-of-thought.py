"""Reason by searching a tree of thoughts (Yao et al., 2023).

A thought is a paragraph. At each level the kept branches each propose several, the model judges
them, and the best go on. Branches are forks, so they share their common past. Returns the best
answer, and the candidates of each level with their values, best first.
"""

import asyncio
import math
import random
from typing import Annotated, Any, NamedTuple

from tartlet_sdk import Context, InvalidArgument, Sampler

QUESTION = "Is your reasoning correct so far? Answer Yes or No."


class Branch(NamedTuple):
    context: Context
    text: str = ""
    value: float = 0.0
    ended: bool = False


async def judge(context: Context) -> float:
    """The probability of Yes, against No."""
    with context.fork().user(QUESTION) as asked:
        scores = await asyncio.gather(asked.score("Yes"), asked.score("No"))
    yes, no = (sum(step.logprob for step in steps) for steps in scores)
    return (1 + math.tanh((yes - no) / 2)) / 2


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    depth: Annotated[int, "the most thoughts in the answer"] = 4,
    n: Annotated[int, "how many thoughts each branch proposes"] = 3,
    beams: Annotated[int, "how many branches are kept at each level"] = 2,
    max_tokens: Annotated[int, "the most tokens in one thought"] = 64,
    temperature: Annotated[float, "higher gives more varied thoughts"] = 0.7,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if min(depth, n, beams, max_tokens) < 1:
        raise InvalidArgument("depth, n, beams and max_tokens must be 1 or more.")
    seeds = random.Random(seed)

    async def think(parent: Branch) -> Branch:
        context, sampler = parent.context.fork(), Sampler(temperature, seed=seeds.getrandbits(64))
        reply = await context.generate(max_tokens, sampler=sampler, stop="\n\n")
        ended = isinstance(reply.stopped_by, int)
        value = await judge(context)
        return Branch(context.annotate(score=value), context.messages[-1]["content"], value, ended)

    kept = [Branch(Context().extend(messages, prompt).assistant("", open=True))]
    levels: list[list[dict[str, Any]]] = []
    while len(levels) < depth and (growing := [branch for branch in kept if not branch.ended]):
        proposed = await asyncio.gather(*map(think, growing * n))
        distinct = {branch.text: branch for branch in proposed + [b for b in kept if b.ended]}
        ranked = sorted(distinct.values(), key=lambda branch: -branch.value)
        levels.append([{"text": branch.text, "value": branch.value} for branch in ranked])
        kept = ranked[:beams]
    kept[0].context.annotate(chosen=True)
    return {"text": kept[0].text, "levels": levels}
