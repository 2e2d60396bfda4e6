"""A *readout* asks about the distribution after one row of a step. A *reading* is the answer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.plan.hooks import Effects
from tartlet_backend.protocol import backend_pb2 as pb

# One draw, as the sampling kernels read it. `index` is that of the token to be drawn, counting the
# tokens that were compacted away. The noise depends on the seed and on it.
SAMPLER = np.dtype(
    [
        ("temperature", "f8"),
        ("top_p", "f8"),
        ("min_p", "f8"),
        ("top_k", "i8"),
        ("seed", "u8"),
        ("index", "i8"),
    ]
)
SAMPLER_FIELDS = SAMPLER.itemsize // 8
Samplers = NDArray[np.void]
Masks = Mapping[int, list[bytes]]  # By readout: from each grammar, a bit for each allowed token.


class Sampling(NamedTuple):
    """The fields of SAMPLER but the index. Greedy is a temperature of exactly 0."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    seed: int = 0

    @staticmethod
    def of(temperature: float, top_p: float, min_p: float, top_k: int, seed: int) -> "Sampling":
        if temperature < 1e-6 or top_k == 1:
            return GREEDY
        # Bounded, since float32's infinity would turn the -inf of a masked token into NaN.
        return Sampling(min(temperature, 1e30), top_p, min_p, top_k, seed)


GREEDY = Sampling()


class Counts(NamedTuple):
    """How to bring the token counts of a readout's penalties up to date. They stay on the device.

    The repetition penalty sees all tokens, and the frequency and presence penalties only those
    from the sampler's `count_from` on.
    """

    slot: int
    # If the slot must be filled anew: the tokens before `count_from`, and those from there on.
    history: tuple[list[int], list[int]] | None
    # Whether the token of the readout's own row is yet to be added, for each of the two kinds.
    adds: tuple[bool, bool]


class Shaping(NamedTuple):
    """What is done to the logits of one draw."""

    options: pb.Shaping
    counts: Counts | None = None
    banned: frozenset[int] = frozenset()
    masks: Sequence[bytes] = ()


class Attended(NamedTuple):
    """The tokens that a row attends to."""

    indices: list[int]
    slots: list[int]
    oldest: int  # The first index in its sliding window.


class Probe(NamedTuple):
    logits: bool
    hidden: Sequence[int]
    attention: Attended | None
    attention_layers: Sequence[int]  # Empty for the mean of all.
    distribution: bool


class Options(NamedTuple):
    """What a readout wants besides a plain draw."""

    top: int = 0
    entropy: bool = False
    targets: Sequence[int] = ()
    shaping: Shaping | None = None
    probe: Probe | None = None


class Readouts(NamedTuple):
    rows: NDArray[np.int64]  # Ascending.
    samplers: Samplers
    options: dict[int, Options]  # By readout, for those that have any.

    @staticmethod
    def single(index: int, sampling: Sampling, options: Options | None) -> "Readouts":
        samplers = np.array([(*sampling, index)], SAMPLER)
        return Readouts(np.zeros(1, np.int64), samplers, {0: options} if options else {})


class Details(NamedTuple):
    """The answer to a readout's Options. What was not asked for is meaningless."""

    entropy: float
    top_tokens: list[int]
    top_logprobs: list[float]
    target_logprobs: list[float]
    hooked_target_logprobs: list[float]  # Empty without logits hooks.
    probed: dict[str, Any]  # By the fields of Probe: bytes, or a distribution.


# A token, its log-probability under the model, and that under the sampler: NaN if it left no token.
Sample = tuple[int, float, float]


class Readings(NamedTuple):
    samples: Sequence[Sample] = ()
    details: Mapping[int, Details] = {}  # For the readouts that had options.
    effects: Mapping[int, Effects] = {}  # For those whose hooks had any.
    faults: Mapping[int, str] = {}  # Of residual hooks, by row.
    hook_seconds: Mapping[int, float] = {}  # By row: the time that the host has spent on them.
