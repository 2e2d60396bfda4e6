"""Measure how well the model predicts a text: its perplexity (Jelinek et al., 1977).

Returns that, and the text and log-probability of each token after the first. For a text longer than
the model's context, see attention-sink.
"""

import math
from statistics import fmean
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument


async def main(prompt: Annotated[str, "the text to measure"]) -> dict[str, Any]:
    context = Context()
    if len(tokens := context.encode(prompt)) < 2:
        raise InvalidArgument("the text needs two tokens or more: nothing predicts the first.")
    steps = await context.append(tokens[:1]).score(tokens[1:])
    return {
        "perplexity": math.exp(-fmean(step.logprob for step in steps)),
        "steps": [{"text": step.text, "logprob": step.logprob} for step in steps],
    }
