"""Choose among labels by the likelihood of each as the answer (Brown et al., 2020).

The prompt is computed once, and the labels share a batch. A label is scored with the end of the
turn, so one that starts another gains nothing by it. Returns their probabilities, best first.
"""

import asyncio
import math
from typing import Annotated

from tartlet_sdk import Context, InvalidArgument


async def main(
    prompt: Annotated[str, "the user's message, which should name the labels"],
    labels: Annotated[list[str], "the possible answers"],
) -> dict[str, float]:
    if not labels or not all(labels):
        raise InvalidArgument("give at least one label, and no empty one.")
    context = Context().user(prompt).assistant("", open=True)
    ends = context.model.stop_tokens

    async def score(label: str) -> tuple[float, str]:
        with context.fork() as branch:
            steps = await branch.read(branch.encode(label, special=False))
            (last,) = await branch.forward(targets=[ends])
        ending = sum(map(math.exp, last.target_logprobs or [0]))
        return sum(step.logprob for step in steps) + math.log(ending), label

    ranked = sorted(await asyncio.gather(*map(score, dict.fromkeys(labels))), reverse=True)
    weights = {label: math.exp(logprob - ranked[0][0]) for logprob, label in ranked}
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}
