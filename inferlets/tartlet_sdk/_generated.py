"""Which of a sequence's tokens the model has written. Immutable, so forks share it."""

import sys
from typing import Any

from tartlet_sdk._errors import InvalidArgument

OPEN = sys.maxsize  # The `stop` of a generation that is under way.


class Generated:
    """The last generation's tokens. Without `logprobs`, a template has rewritten such tokens."""

    __slots__ = ("earlier", "logprobs", "start", "stop")

    def __init__(
        self, earlier: "Generated | None", start: int, stop: int, logprobs: list[float] | None
    ) -> None:
        self.earlier = earlier
        self.start = start
        self.stop = stop
        self.logprobs = logprobs


def generated_before(last: Generated | None, length: int) -> Generated | None:
    while last and last.start >= length:
        last = last.earlier
    if last and last.stop > length:
        return Generated(last.earlier, last.start, length, last.logprobs)
    return last


def rewritten_from(last: Generated | None, length: int) -> Generated | None:
    kept = generated_before(last, length)
    return last if kept is last else Generated(kept, length, length + 1, None)


def rollout(last: Generated | None, tokens: list[int]) -> dict[str, Any]:
    logprobs = [0.0] * len(tokens)
    mask = [0] * len(tokens)
    first = None
    span = generated_before(last, len(tokens))
    while span:
        if span.logprobs is None:
            raise InvalidArgument(
                f"the chat template has rewritten generated tokens, from index {span.start:,} on. "
                "Take the rollout before the next message, or go on with `append`."
            )
        first = span.start
        logprobs[first : span.stop] = span.logprobs[: span.stop - first]
        mask[first : span.stop] = [1] * (span.stop - first)
        span = span.earlier
    if first is None:
        raise InvalidArgument("this context has no token from `generate` or `stream`.")
    return {
        "prompt_ids": tokens[:first],
        "completion_ids": tokens[first:],
        "logprobs": logprobs[first:],
        "env_mask": mask[first:],
    }
