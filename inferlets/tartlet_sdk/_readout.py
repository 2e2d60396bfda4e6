"""What a pass finds, and distributions that stay in the backend."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tartlet_sdk import _check, _loop, _wit
from tartlet_sdk._sampler import Sampler, configure, split_top


@dataclass(slots=True)
class Readout:
    """What was found at one index, about the token after it. What was not asked for is None."""

    token: int | None = None
    logprob: float | None = None
    sampled_logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    entropy: float | None = None
    target_logprobs: list[float] | None = None
    logits: Any = None  # These three are lists of floats, or with `arrays` each an Array.
    hidden: Any = None
    attention: Any = None
    distribution: "Distribution | None" = None
    records: dict[str, Any] = field(default_factory=dict)  # Of hooks.


class Distribution(_wit.Immutable):
    """A distribution over the vocabulary that stays in the backend until it is dropped."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @staticmethod
    def mix(parts: Iterable[tuple["Distribution", float]]) -> "Distribution":
        """The weighted sum of log-probabilities, normalised. Weights may be negative."""
        handles = []
        weights = []
        for part, weight in parts:
            _check.instance(part, Distribution, "each part")
            handles.append(part._handle)
            weights.append(_check.number(weight, "a weight"))
        return Distribution(_wit.call(_wit.forward.Distribution.mix, handles, weights))

    def residual(self, proposal: Iterable[tuple[int, float]]) -> "Distribution":
        """max(0, p - q) normalised, where q is given as (token, probability)."""
        pairs = list(proposal)
        tokens = _check.wholes([token for token, _ in pairs], "the proposal's tokens")
        probabilities = _check.floats([p for _, p in pairs], "the proposal's probabilities")
        return Distribution(_wit.call(self._handle.residual, tokens, probabilities))

    async def read(
        self,
        *,
        sampler: Sampler | None = None,
        top: int = 0,
        entropy: bool = False,
        targets: Iterable[int] | None = None,
    ) -> Readout:
        """Reads out as a pass does, without running the model."""
        wanted = _check.wholes(() if targets is None else targets, "targets")
        with _wit.call(_wit.forward.Query.create, self._handle) as query:
            configure(query, sampler, top, entropy)
            ticket = _wit.call(query.start, wanted)
            try:
                await _loop.ready(ticket)
            finally:
                _loop.forget(ticket)
            return collect(query, 1, sampler, top, entropy, len(wanted))[0]


def collect(
    handle: Any, count: int, sampler: Sampler | None, top: int, entropy: bool, targets: int
) -> list[Readout]:
    """Calls only the getters that are needed, and at least one, which raises any failure."""
    if sampler:
        drawn = _wit.call(handle.samples)
        results = list(map(Readout, drawn.tokens, drawn.logprobs, drawn.sampled_logprobs))
    else:
        results = [Readout() for _ in range(count)]
    if top:
        fill(results, "top", split_top(_wit.call(handle.top), top))
    if entropy:
        fill(results, "entropy", _wit.call(handle.entropies))
    if targets:
        fill(results, "target_logprobs", divide(_wit.call(handle.target_logprobs), count))
    if not (sampler or top or entropy or targets):
        _wit.call(handle.check)
    return results


def fill(results: list[Readout], name: str, values: Iterable[Any]) -> None:
    for result, value in zip(results, values, strict=True):
        setattr(result, name, value)


def divide(values: list[Any], count: int) -> list[list[Any]]:
    return [values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)]
