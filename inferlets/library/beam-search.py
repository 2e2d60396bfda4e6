"""Search for the likeliest continuations of a text, keeping several beams at each step.

Returns the beams, best first. A beam's score is its log-probability over its length to the power
of the length penalty (after Wu et al., 2016). Beams are forks, so they share their common past.
"""

import asyncio
from typing import Annotated, Any

from tartlet_sdk import Context, InvalidArgument


async def main(
    prompt: Annotated[str, "the text to continue"],
    beams: Annotated[int, "how many continuations to keep"] = 4,
    max_tokens: Annotated[int, "the most tokens to add"] = 32,
    length_penalty: Annotated[float, "higher favours longer continuations"] = 1.0,
) -> list[dict[str, Any]]:
    if min(beams, max_tokens) < 1:
        raise InvalidArgument("beams and max_tokens must be 1 or more.")
    root = Context().append(prompt)
    model = root.model
    start = len(root)
    ends = root.model.stop_tokens
    width = min(beams * (1 + len(ends)), model.vocab_size)  # Enough even if some end here.
    limit = min(max_tokens, model.context_length - start)
    live = [(0.0, root)]
    finished: list[tuple[float, list[int], Context]] = []

    for length in range(1, limit + 1):
        tops = await asyncio.gather(*(context.next(top=width) for _, context in live))
        candidates = [
            (total + logprob, context, token)
            for (total, context), top in zip(live, tops, strict=True)
            for token, logprob in top
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        live, divisor = [], length**length_penalty
        for rank, (total, context, token) in enumerate(candidates):
            if token in ends or length == limit:
                if rank < beams:
                    with context.fork().append([token]).annotate(score=total / divisor) as beam:
                        finished.append((total / divisor, beam.tokens[start:], beam))
            elif len(live) < beams:
                live.append((total, context.fork().append([token])))
        finished = sorted(finished, key=lambda beam: beam[:2], reverse=True)[:beams]
        if not live or (len(finished) == beams and live[0][0] / divisor <= finished[-1][0]):
            break

    def text(tokens: list[int]) -> str:
        return model.tokenizer.detokenize(token for token in tokens if token not in ends)

    for rank, (_, _, beam) in enumerate(finished):
        beam.annotate(label=f"beam {rank + 1}", chosen=rank == 0)
    return [{"text": text(ids), "tokens": ids, "score": score} for score, ids, _ in finished]
