"""The repetition, frequency and presence penalties, from token counts that stay on the device.

Beside its counts, a slot lists the tokens that have come, so that only their logits are touched.
A token that is listed twice, or that has not come, does no harm there: the counts decide.
"""

from typing import Any

import numpy as np

from tartlet_backend.plan.readouts import Counts
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.sampling.arrays import Arrays

ALL, COUNTED = range(2)  # The two kinds of `Counts`.


class Penalties:
    def __init__(self, arrays: Arrays, vocab_size: int) -> None:
        self._arrays = arrays
        self._vocab_size = vocab_size
        # By slot. They grow as more of them is used.
        self._counts = arrays.zeros(0, 2, vocab_size)
        self._listed = arrays.upload(np.zeros((0, 0)), np.int64)
        self._lengths: dict[int, int] = {}

    def apply(self, logits: Any, wanted: dict[int, tuple[pb.Shaping, Counts]], tokens: Any) -> None:
        """Changes the rows that are `wanted`. `tokens` has each row's own."""
        arrays = self._arrays
        changes = [counts for _, counts in wanted.values()]
        rows, slots = arrays.upload([list(wanted), [each.slot for each in changes]], np.int64)
        self._update(changes, slots, tokens[rows])
        settings = [
            (options.repetition_penalty or 1, options.frequency_penalty, options.presence_penalty)
            for options, _ in wanted.values()
        ]
        repetition, frequency, presence = arrays.upload(settings, arrays.real).T[:, :, None]

        longest = max(self._lengths[each.slot] for each in changes)
        listed = self._listed[:, :longest][slots]
        seen, counted = (self._counts[:, kind][slots[:, None], listed] for kind in (ALL, COUNTED))
        values = logits[rows[:, None], listed]
        lowered = values.clip(min=0) / repetition + values.clip(max=0) * repetition
        amounts = counted * frequency + counted.clip(max=1) * presence
        # Rounded in any precision, since that decides the ties of a scripted model.
        amounts = arrays.xp.asarray(amounts, dtype=arrays.xp.float32)
        logits[rows[:, None], listed] = arrays.xp.where(seen > 0, lowered, values) - amounts

    def _update(self, changes: list[Counts], slots: Any, tokens: Any) -> None:
        arrays = self._arrays
        for slot, history, _ in changes:
            if history:
                self._fill(slot, *history)
            self._reserve(slot, self._lengths[slot] + 1)
        ends = arrays.upload([self._lengths[change.slot] for change in changes], np.int64)
        self._listed[slots, ends] = tokens
        self._counts[slots, :, tokens] += arrays.upload([c.adds for c in changes], arrays.real)
        for change in changes:
            self._lengths[change.slot] += 1

    def _fill(self, slot: int, uncounted: list[int], counted: list[int]) -> None:
        arrays = self._arrays
        tokens = np.array(uncounted + counted, np.int64)
        distinct, numbers = np.unique(tokens, return_inverse=True)
        times = [
            np.bincount(each, minlength=len(distinct))
            for each in (numbers, numbers[len(uncounted) :])
        ]
        real = distinct < self._vocab_size  # Embeddings are no tokens.
        length = self._lengths[slot] = int(real.sum())
        self._reserve(slot, length)
        listed = arrays.upload(distinct[real], np.int64)
        self._listed[slot, :length] = listed
        self._counts[slot] = arrays.zeros(2, self._vocab_size)
        self._counts[slot][:, listed] = arrays.upload([each[real] for each in times], arrays.real)

    def _reserve(self, slot: int, length: int) -> None:
        arrays = self._arrays
        slots, width = self._listed.shape
        if slot >= len(self._counts):
            counts = arrays.zeros(1 << slot.bit_length(), 2, self._vocab_size)
            counts[: len(self._counts)] = self._counts
            self._counts = counts
        if slot >= slots or length > width:
            shape = len(self._counts), max(width, 1 << length.bit_length())
            listed = arrays.upload(np.zeros(shape, np.int64), np.int64)
            listed[:slots, :width] = self._listed
            self._listed = listed
