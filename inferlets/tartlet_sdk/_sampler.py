"""How a token is drawn."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tartlet_sdk import _check, _wit
from tartlet_sdk._errors import InvalidArgument


@dataclass(frozen=True)
class Sampler:
    """The options apply in the order in which they stand here. Temperature 0 is greedy.

    With a seed, a draw depends only on the distribution and the index of the new token.
    """

    temperature: float = 1.0
    _: KW_ONLY
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= _check.number(self.temperature, "temperature") < math.inf:
            raise InvalidArgument(
                f"temperature is {self.temperature}, but must be finite and 0 or more."
            )
        if self.top_p is not None and not 0 < _check.number(self.top_p, "top_p") <= 1:
            raise InvalidArgument(f"top_p is {self.top_p}, but must be above 0 and at most 1.")
        if self.min_p is not None and not 0 <= _check.number(self.min_p, "min_p") <= 1:
            raise InvalidArgument(f"min_p is {self.min_p}, but must be from 0 to 1.")
        if self.top_k is not None:
            _check.whole(self.top_k, "top_k")
        if self.seed is not None:
            _check.whole(self.seed, "seed", (1 << 64) - 1)

    def _give_to(self, work: Any) -> None:
        """Sets these options on a pass or a generation, which copies them."""
        with _wit.call(_wit.sampling.Sampler.create) as handle:
            handle.set_temperature(float(self.temperature))
            if self.top_k:
                handle.set_top_k(self.top_k)
            if self.top_p:
                handle.set_top_p(float(self.top_p))
            if self.min_p:
                handle.set_min_p(float(self.min_p))
            if self.seed is not None:
                handle.set_seed(self.seed)
            work.set_sampler(handle)


def configure(work: Any, sampler: Sampler | None, top: int, entropy: bool) -> None:
    """Says what a pass or a generation reads out."""
    if sampler is not None:
        _check.instance(sampler, Sampler, "sampler")
        sampler._give_to(work)
    if _check.whole(top, "top"):
        _wit.call(work.set_top, top)
    if entropy:
        work.set_entropy(True)


def split_top(candidates: Any, top: int) -> list[list[tuple[int, float]]]:
    pairs = list(zip(candidates.tokens, candidates.logprobs, strict=True))
    return [pairs[start : start + top] for start in range(0, len(pairs), top)]
