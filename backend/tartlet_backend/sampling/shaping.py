"""What a sampler does to logits before the temperature: penalties, then bias, then masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.plan.readouts import Shaping
from tartlet_backend.sampling.arrays import Arrays, sum_by_token
from tartlet_backend.sampling.penalties import Penalties


class Shaper:
    def __init__(self, arrays: Arrays, vocab_size: int) -> None:
        self._arrays = arrays
        self._vocab_size = vocab_size
        self._penalties = Penalties(arrays, vocab_size)

    def shape(self, logits: Any, shapings: list[Shaping], tokens: Any) -> None:
        """Changes the logits in place. `tokens` are the rows' own, which only penalties need."""
        penalised = {n: (s.options, s.counts) for n, s in enumerate(shapings) if s.counts}
        if penalised:
            self._penalties.apply(logits, penalised, tokens)
        for row, shaping in zip(logits, shapings, strict=True):
            self._bias(row, shaping)
        if any(map(_has_mask, shapings)):
            allowed = self._arrays.upload([self._allowed(each) for each in shapings], np.bool_)
            logits[:] = self._arrays.xp.where(allowed, logits, -np.inf)

    def _bias(self, row: Any, shaping: Shaping) -> None:
        arrays = self._arrays
        if tokens := shaping.options.bias_tokens[:]:
            distinct, amounts = sum_by_token(tokens, shaping.options.biases[:])
            row[arrays.upload(distinct, np.int64)] += arrays.upload(amounts, np.float32)

    def _allowed(self, shaping: Shaping) -> NDArray[np.bool_]:
        options = shaping.options
        allowed = np.full(self._vocab_size, not options.allowed)
        allowed[options.allowed[:]] = True
        allowed[options.banned[:]] = False
        for mask in shaping.masks:
            bits = np.frombuffer(mask, np.uint8)
            allowed &= np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        # `min_tokens` holds off the end, unless a grammar is complete and allows nothing else.
        ends = list(shaping.banned)
        if ends and not (shaping.masks and np.count_nonzero(allowed) == allowed[ends].sum()):
            allowed[ends] = False
        return allowed


def _has_mask(shaping: Shaping) -> bool:
    options = shaping.options
    return bool(options.allowed or options.banned or shaping.banned or shaping.masks)
