"""What a trace of tokens says of each: its probability, its alternatives, and hooks' records."""

import math
from array import array
from typing import Any, NamedTuple

from tartlet.text.codec import Codec
from tartlet_backend.graph.types import BOOL, FLOAT, INT, Record
from tartlet_backend.protocol import backend_pb2 as pb

ALTERNATIVES = 5
CANDIDATES = 64  # Of a readout's `top` and of its targets, so many are remembered.
LONGEST_RECORD = 256  # Numbers. A longer one is only named.
MOST_RECORDED = 1 << 18  # The same for all of one answer: other runs wait while it is read.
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
        self._room_for_records = 0
        self.options = {"top": self._top, "entropy": True}

    def readings(self, progress: pb.Progress) -> list[Reading]:
        self._room_for_records = MOST_RECORDED
        return [self._reading(progress, number) for number in range(len(progress.entropies))]

    def remove_extras(self, progress: pb.Progress) -> None:
        if self._own_top < self._top:
            for field in progress.top_tokens, progress.top_logprobs:
                own = [x for number, x in enumerate(field) if number % self._top < self._own_top]
                field[:] = own  # type: ignore[assignment]
        if not self._own_entropy:
            del progress.entropies[:]

    def _reading(self, progress: pb.Progress, number: int) -> Reading:
        part = _candidates(number, self._top)
        top = list(zip(progress.top_tokens[part], progress.top_logprobs[part], strict=True))
        logprobs = dict(top)
        offered = {token for token, _ in top[: self._own_top]}
        if width := len(self._targets) // len(progress.entropies):
            part = _candidates(number, width)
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
        records = dict(sorted(map(self._record, recorded, recorded.values())))
        return Reading(distribution, records and {"records": records}, logprobs, sample, offered)

    def _text(self, token: int) -> str:
        return self._codec.pieces[token].decode(errors="backslashreplace")

    def _record(self, key: str, data: bytes) -> tuple[str, Any]:
        name, type = Record.of_key(key)
        numbers = array(_TYPE_CODES[type.dtype], data)
        if len(numbers) > min(LONGEST_RECORD, self._room_for_records):
            return name, None
        self._room_for_records -= len(numbers)
        values = list(map(_short, numbers))
        return name, values if type.shape else values[0]


def _candidates(readout: int, width: int) -> slice:
    return slice(readout * width, readout * width + min(width, CANDIDATES))


def _short(number: float) -> float | None:
    """JSON has no infinity and no NaN."""
    if isinstance(number, int):
        return number
    return float(f"{number:.5g}") if math.isfinite(number) else None
