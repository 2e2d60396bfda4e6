"""Vote among sampled answers, dropping unsure ones early: DeepConf (Fu et al., 2025).

A token's confidence is minus the mean log-probability of the 20 likeliest, and a trace's is that of
its least confident window. The first quarter of the traces run to their end, and their median is
the threshold. Any other stops as soon as it falls below it. Those above vote, by their confidence,
for the last match of the pattern.
"""

import asyncio
import math
import re
from collections import defaultdict, deque
from statistics import fmean, median
from typing import Annotated, Any

from tartlet_sdk import Context, Hook, InvalidArgument, Sampler, xp

LONGEST_PAST = 8192


def watch(at: Any, window: int, floor: float) -> None:
    confidence = -xp.mean(xp.top_k(at.logprobs, 20)[0])
    at.record(confidence=confidence)
    if window <= LONGEST_PAST:
        earlier = at.past("confidence", window, xp.inf)
        at.stop(xp.mean(xp.concat([earlier, [confidence]])[1:]) < floor)


async def main(
    prompt: Annotated[str | None, "the user's message"] = None,
    messages: Annotated[list[dict[str, Any]] | None, "a conversation, before any prompt"] = None,
    n: Annotated[int, "how many traces to start"] = 16,
    window: Annotated[int, "over how many tokens confidence is averaged"] = 32,
    pattern: Annotated[str, "a regex for the answer, or whose first group is it"] = (
        r"-?\d+(?:[.,]\d+)*"
    ),
    max_tokens: Annotated[int, "the most tokens in one answer"] = 256,
    temperature: Annotated[float, "higher gives more varied reasoning"] = 0.7,
    seed: Annotated[int | None, "makes sampling repeatable"] = None,
) -> dict[str, Any]:
    if min(n, window, max_tokens) < 1:
        raise InvalidArgument("n, window and max_tokens must be 1 or more.")
    try:
        finder = re.compile(pattern)
    except re.error as error:
        raise InvalidArgument(f"the pattern is not a regex: {error}.") from None
    context, warmup = Context().extend(messages, prompt), math.ceil(n / 4)
    branches: dict[str, Context] = {}

    async def trace(number: int, threshold: float) -> dict[str, Any]:
        sampler = Sampler(temperature, seed=None if seed is None else seed + number)
        # A little below the threshold, so that rounding in the step never decides.
        hook = Hook.logits(watch, window=window, floor=threshold * (1 - 1e-4))
        with context.fork().set_hooks([hook]) as branch:
            steps = (await branch.generate(max_tokens, sampler=sampler)).steps
        recent, lowest = deque[float](maxlen=window), math.inf
        for count, step in enumerate(steps, 1):
            recent.append(step.records["confidence"])
            if len(recent) == window and (lowest := min(lowest, fmean(recent))) < threshold:
                steps = steps[:count]
                break
        text, tokens = "".join(step.text for step in steps), [step.token for step in steps]
        confidence = min(lowest, fmean(recent or [0]))
        branches[text] = branch.annotate(score=confidence)
        return {"text": text, "tokens": tokens, "confidence": confidence}

    traces = await asyncio.gather(*(trace(number, 0) for number in range(warmup)))
    threshold = median(each["confidence"] for each in traces)
    traces += await asyncio.gather(*(trace(number, threshold) for number in range(warmup, n)))
    votes: dict[str, float] = defaultdict(float)
    surest: dict[str | None, str] = {}  # A text for each answer, and under None the surest of all.
    for each in sorted(traces, key=lambda each: each["confidence"]):
        surest[None] = each["text"]
        if each["confidence"] >= threshold and (found := list(finder.finditer(each["text"]))):
            votes[vote := found[-1][min(1, finder.groups)]] += each["confidence"]
            surest[vote] = each["text"]
    answer = max(votes, key=lambda answer: votes[answer], default=None)
    branches[surest[answer]].annotate(label=answer, chosen=True)
    details = {"votes": votes, "threshold": threshold, "traces": traces}
    return {"answer": answer, "text": surest[answer]} | details
