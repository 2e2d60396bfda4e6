"""What a trace of tokens says of each: its probability, its alternatives, and hooks' records."""

import math
from array import array
from typing import Any, NamedTuple

from tartlet.text.codec import Codec
from tartlet_backend.graph.types import BOOL, FLOAT, INT, Record
from tartlet_backend.protocol import backend_pb2 as pb

ALTERNATIVES = 5
LONGEST_RECORD = 256  # Numbers. A longer one is only named.
_TYPE_CODES = {BOOL: "B", INT: "q", FLOAT: "f"}
Details = dict[str, Any]


class Reading(NamedTuple):
    """What one readout has found."""

    distribution: Details
    records: Details
    logprobs: dict[int, float]  # Of the tokens that it has named.
    sample: int | None
    offered: set[int]  # Its sample, and the likeliest tokens that the guest has asked for.

    def of_token(self, token: int) -> Details:
        """For a token that follows it."""
        known = {"logprob": _short(self.logprobs[token])} if token in self.logprobs else {}
        return known | self.distribution


class DetailedRequest:
    """Asks the backend for more than the guest has, and takes that out of the answer again."""

    def __init__(self, codec: Codec, top: int, entropy: bool, targets: list[int]) -> None:
        self._codec = codec
        self._own_top = top
        self._own_entropy = entropy
        self._targets = targets
        self._top = max(top, min(ALTERNATIVES, codec.vocab_size))
        self.options = {"top": self._top, "entropy": True}

    def take(self, progress: pb.Progress) -> list[Reading]:
        readings = [self._reading(progress, number) for number in range(len(progress.entropies))]
        if self._own_top < self._top:
            for field in progress.top_tokens, progress.top_logprobs:
                own = [x for number, x in enumerate(field) if number % self._top < self._own_top]
                field[:] = own  # type: ignore[assignment]
        if not self._own_entropy:
            del progress.entropies[:]
        return readings

    def _reading(self, progress: pb.Progress, number: int) -> Reading:
        part = slice(number * self._top, (number + 1) * self._top)
        top = list(zip(progress.top_tokens[part], progress.top_logprobs[part], strict=True))
        logprobs = dict(top)
        offered = {token for token, _ in top[: self._own_top]}
        if width := len(self._targets) // len(progress.entropies):
            part = slice(number * width, (number + 1) * width)
            logprobs.update(zip(self._targets[part], progress.target_logprobs[part], strict=True))
        sample = progress.tokens[number] if progress.tokens else None
        if sample is not None:
            logprobs[sample] = progress.logprobs[number]
            offered.add(sample)
        distribution = {
            "entropy": _short(progress.entropies[number]),
            "top": [[self._text(token), _short(logprob)] for token, logprob in top[:ALTERNATIVES]],
        }
        recorded = progress.effects[number].records if progress.effects else {}
        records = dict(sorted(map(_record, recorded, recorded.values())))
        return Reading(distribution, records and {"records": records}, logprobs, sample, offered)

    def _text(self, token: int) -> str:
        return self._codec.pieces[token].decode(errors="backslashreplace")


def _record(key: str, data: bytes) -> tuple[str, Any]:
    name, type = Record.of_key(key)
    numbers = array(_TYPE_CODES[type.dtype], data)
    if len(numbers) > LONGEST_RECORD:
        return name, None
    values = list(map(_short, numbers))
    return name, values if type.shape else values[0]


def _short(number: float) -> float | None:
    """JSON has no infinity and no NaN."""
    if isinstance(number, int):
        return number
    return float(f"{number:.5g}") if math.isfinite(number) else None
