"""Answers a step's readouts on the device, and brings only the answers to the host.

All rows are sampled in one call. Any other work on a whole vocabulary is for the rows that ask.
"""

from collections.abc import Callable, Container, Mapping
from itertools import islice
from typing import Any, Protocol

import numpy as np

from tartlet_backend.plan.readouts import Details, Masks, Options, Readings, Readouts, Shaping
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.sampling.arrays import (
    LOGPROB,
    NORMALISER,
    SAMPLED_LOGPROB,
    TOKEN,
    Arrays,
    SampleKernel,
)
from tartlet_backend.sampling.shaping import Shaper

Probed = dict[tuple[int, str], Any]  # Vectors, by readout and by the field of `Probe`.
_UNSHAPED = Shaping(pb.Shaping())


class LogitsHooks(Protocol):
    readouts: list[int]  # Those that have any.

    def before_draw(self, scores: Any, numbers: list[int], logits: Any, normalisers: Any) -> Any:
        """Gives new scores. Those are of these readouts, and the model's logits are of all."""

    def after_draw(self, tokens: Any, logprobs: Any) -> None:
        """These are of the same readouts."""


class Pending:
    """Readings on their way to the host."""

    def __init__(
        self,
        arrays: Arrays,
        results: Mapping[str, Any],
        options: dict[int, Options] | None = None,
        probed: Probed | None = None,
        hooked: Container[int] = (),
    ) -> None:
        """`results` has the sampler's as "samples", and what `Reader._details` gives.

        `hooked` are the readouts with logits hooks.
        """
        self._hooked = hooked
        self._options = options or {}
        self._probed = probed or {}
        wanted: dict[Any, Any] = dict(results)
        if probed:  # A distribution stays on the device.
            wanted |= {key: x for key, x in probed.items() if key[1] != "distribution"}
        self._arrived = arrays.download(wanted)

    def finish(self) -> Readings:
        results = self._arrived()
        columns = results["samples"].T[:NORMALISER].tolist()
        tokens = map(int, columns[TOKEN])
        samples = zip(tokens, columns[LOGPROB], columns[SAMPLED_LOGPROB], strict=True)
        return Readings(list(samples), self._details(results) if self._options else {})

    def _details(self, results: Mapping[Any, Any]) -> dict[int, Details]:
        probed: dict[int, dict[str, Any]] = {}
        for (number, kind), vector in self._probed.items():
            if kind != "distribution":
                vector = results[number, kind].astype(np.float32).tobytes()
            probed.setdefault(number, {})[kind] = vector
        # Each has something only for the readouts that asked, in their order.
        entropies, targets, hooked_targets = (
            iter(results[name].tolist() if name in results else ())
            for name in ("entropies", "targets", "hooked_targets")
        )
        tops = zip(results.get("top_tokens", ()), results.get("top_logprobs", ()), strict=True)
        details = {}
        for number, options in self._options.items():
            top = [row[: options.top].tolist() for row in next(tops)] if options.top else [[], []]
            entropy = next(entropies) if options.entropy else 0.0
            own_targets = list(islice(targets, len(options.targets)))
            hooked = list(islice(hooked_targets, len(own_targets) * (number in self._hooked)))
            probes = probed.get(number, {})
            details[number] = Details(entropy, top[0], top[1], own_targets, hooked, probes)
        return details


class Reader:
    def __init__(self, arrays: Arrays, sample: SampleKernel, vocab_size: int) -> None:
        self.arrays = arrays
        self._sample = sample
        self._vocab_size = vocab_size
        self._shaper = Shaper(arrays, vocab_size)

    def start(
        self,
        logits: Any,
        readouts: Readouts,
        own_tokens: Callable[[], Any] | None = None,
        late_masks: Masks | None = None,
        probed: Probed | None = None,
        hooks: LogitsHooks | None = None,
    ) -> tuple[Any, Pending]:
        """Gives the sampled tokens, still on the device. Nothing here waits for it.

        `own_tokens` gives the token of each readout's row, and `probed` are the vectors that were
        taken from within the model.
        """
        options = readouts.options
        late_masks = late_masks or {}
        shapings = {
            number: each.shaping._replace(masks=late_masks.get(number, each.shaping.masks))
            for number, each in options.items()
            if each.shaping
        }
        hooked = set(hooks.readouts if hooks else ())
        if hooked:
            shapings = {n: shapings.get(n, _UNSHAPED) for n in sorted(hooked | shapings.keys())}
        samplers = readouts.samplers
        if shapings:  # They are drawn below.
            samplers = samplers.copy()
            samplers["temperature"][list(shapings)] = 0
        tokens, samples = self._sample(logits, samplers, self._vocab_size)
        results = {"samples": samples}
        if shapings:
            if len(shapings) == len(logits) and all(x is _UNSHAPED for x in shapings.values()):
                # Hooks read these too, and then need no wide copy of their own.
                logits = scores = self.arrays.widen(logits[:, : self._vocab_size])
            else:
                scores = self._shape(logits, shapings, own_tokens)
            results |= self._draw_again(
                logits, scores, readouts, [*shapings], hooks, tokens, samples
            )
        probed = dict(probed or {})
        if options:
            results |= self._details(logits, samples[:, NORMALISER], options, probed)
        return tokens, Pending(self.arrays, results, options, probed, hooked)

    def _draw_again(
        self,
        logits: Any,
        scores: Any,
        readouts: Readouts,
        numbers: list[int],
        hooks: LogitsHooks | None,
        tokens: Any,
        samples: Any,
    ) -> dict[str, Any]:
        """Replaces those readouts' tokens and samples. Gives any more results."""
        normalisers = samples[:, NORMALISER]
        hooked = hooks.readouts if hooks else []
        if hooks and hooked:
            scores = hooks.before_draw(scores, numbers, logits[:, : self._vocab_size], normalisers)
        drawn, found = self._sample(scores, readouts.samplers[numbers], self._vocab_size)
        if hooks and hooked:
            hooks.after_draw(drawn, found[:, SAMPLED_LOGPROB])
        rows = self.arrays.upload(numbers, np.int64)
        where = slice(None) if len(numbers) == len(samples) else rows  # A slice is faster.
        tokens[where] = drawn
        samples[where, TOKEN] = found[:, TOKEN]
        samples[where, LOGPROB] = logits[rows, drawn] - normalisers[where]
        samples[where, SAMPLED_LOGPROB] = found[:, SAMPLED_LOGPROB]
        asking = readouts.options.keys() & hooked
        own = [readouts.options[number].targets if number in asking else () for number in numbers]
        pairs = [(row, token) for row, targets in enumerate(own) for token in targets]
        return (
            {"hooked_targets": self._targets(scores, found[:, NORMALISER], pairs)} if pairs else {}
        )

    def _shape(
        self, logits: Any, shapings: dict[int, Shaping], own_tokens: Callable[[], Any] | None
    ) -> Any:
        """Those readouts' logits after penalties, bias and masks."""
        logits = logits[:, : self._vocab_size]
        rows = self.arrays.upload(list(shapings), np.int64)
        scores = self.arrays.widen(self.arrays.take(logits, rows))
        own = None
        if own_tokens and any(shaping.counts for shaping in shapings.values()):
            own = own_tokens()[rows]
        self._shaper.shape(scores, list(shapings.values()), own)
        return scores

    def _targets(self, logits: Any, normalisers: Any, pairs: list[tuple[int, int]]) -> Any:
        """The log-probability of each pair of a row and a token."""
        rows, targets = self.arrays.upload(pairs, np.int64).T
        return logits[rows, targets] - normalisers[rows]

    def _details(
        self, logits: Any, normalisers: Any, options: dict[int, Options], probed: Probed
    ) -> dict[str, Any]:
        arrays = self.arrays
        logits = logits[:, : self._vocab_size]

        def of_rows(x: Any, numbers: list[int]) -> Any:
            return x if len(numbers) == len(x) else arrays.take(x, arrays.upload(numbers, np.int64))

        results = {}
        if asking := [number for number, each in options.items() if each.top]:
            most = max(options[number].top for number in asking)
            largest, results["top_tokens"] = arrays.top(of_rows(logits, asking), most)
            results["top_logprobs"] = largest - of_rows(normalisers, asking)[:, None]
        if asking := [number for number, each in options.items() if each.entropy]:
            logprobs = of_rows(logits, asking) - of_rows(normalisers, asking)[:, None]
            results["entropies"] = -(arrays.xp.exp(logprobs) * logprobs.clip(min=-1e30)).sum(-1)
        if pairs := [(number, token) for number, each in options.items() for token in each.targets]:
            results["targets"] = self._targets(logits, normalisers, pairs)
        for number, each in options.items():
            if each.probe and each.probe.logits:
                probed[number, "logits"] = arrays.widen(logits[number])
            if each.probe and each.probe.distribution:
                probed[number, "distribution"] = arrays.log_softmax(arrays.widen(logits[number]))
        return results
