"""One forward pass, with full control."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tartlet_sdk import _check, _loop, _wit
from tartlet_sdk._errors import InvalidArgument
from tartlet_sdk._sampler import Sampler, configure, split_top
from tartlet_sdk._sequence import Sequence


@dataclass(slots=True)
class Readout:
    """What a pass found at one index, about the token after it. What was not asked for is None."""

    token: int | None = None
    logprob: float | None = None
    sampled_logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    entropy: float | None = None
    target_logprobs: list[float] | None = None


class Pass:
    """Set up once, then run step after step. With nothing to read out, it only computes."""

    def __init__(
        self,
        sequence: Sequence,
        *,
        sampler: Sampler | None = None,
        top: int = 0,
        entropy: bool = False,
    ) -> None:
        _check.instance(sequence, Sequence, "sequence")
        self._sequence, self._sampler, self._top, self._entropy = sequence, sampler, top, entropy
        self._handle = self._create()

    async def run(
        self,
        tokens: Iterable[int] = (),
        *,
        positions: Iterable[int] | None = None,
        readouts: Iterable[int] | None = None,
        targets: Iterable[Iterable[int]] | None = None,
    ) -> list[Readout]:
        """Appends `tokens`, computes all that waits, and reads out.

        `readouts` are ascending indices in the sequence, by default the last. `targets` has, for
        each, the same number of tokens to score. A sample is not appended. If the pass fails or is
        cancelled, `tokens` are taken back.
        """
        sequence = self._sequence
        ids = _check.tokens(tokens, sequence.model.vocab_size)
        places = None if positions is None else _check.wholes(positions, "positions")
        indices = None if readouts is None else _check.wholes(readouts, "readouts")
        count = 1 if indices is None else len(indices)
        wanted = [] if targets is None else _flatten(targets, count)
        sequence._claim()
        if self._handle is None or self._made_for is not sequence._handle:
            self._handle = self._create()
        handle = self._handle
        if places is not None:
            sequence._flush()
            handle.set_positions(places)
        if indices is not None:
            handle.set_readouts(indices)
        if wanted:
            handle.set_targets(wanted)

        length, held = len(sequence), sequence._held
        ticket = _wit.call(handle.start, sequence._tokens[held:] + ids)
        sequence._tokens += ids
        sequence._held, sequence._work = len(sequence), weakref.ref(self)
        try:
            await _loop.ready(ticket)
            return self._read(count, len(wanted))
        except BaseException:
            self._handle = None
            _wit.drop(handle)  # Takes the tokens back, unless the pass had already succeeded.
            _loop.forget(ticket)
            sequence._held = sequence._handle.length() if sequence._handle else held
            sequence._cut(length)
            raise
        finally:
            sequence._work = None

    def _yield_to_change(self) -> bool:
        return False

    def _create(self) -> Any:
        self._sequence._check_open()
        handle = _wit.call(_wit.forward.Pass.create, self._sequence._handle)
        self._made_for = self._sequence._handle  # `compact` replaces it.
        configure(handle, self._sampler, self._top, self._entropy)
        return handle

    def _read(self, count: int, targets: int) -> list[Readout]:
        handle = self._handle
        if self._sampler:
            drawn = _wit.call(handle.samples)
            results = list(map(Readout, drawn.tokens, drawn.logprobs, drawn.sampled_logprobs))
        elif self._top or self._entropy or targets:
            results = [Readout() for _ in range(count)]
        else:
            _wit.call(handle.check)
            return []
        if self._top:
            for result, top in zip(
                results, split_top(_wit.call(handle.top), self._top), strict=True
            ):
                result.top = top
        if self._entropy:
            for result, entropy in zip(results, _wit.call(handle.entropies), strict=True):
                result.entropy = entropy
        if targets:
            logprobs, each = _wit.call(handle.target_logprobs), targets // count
            for number, result in enumerate(results):
                result.target_logprobs = logprobs[number * each : (number + 1) * each]
        return results


def _flatten(targets: Iterable[Iterable[int]], readouts: int) -> list[int]:
    lists = [_check.wholes(tokens, "each member of targets") for tokens in targets]
    if len(lists) != readouts or len(set(map(len, lists))) > 1:
        raise InvalidArgument(
            f"targets must be {readouts} lists of one length, one for each readout."
        )
    return [token for tokens in lists for token in tokens]
