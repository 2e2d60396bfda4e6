"""The `forward` interface. Its other resources have modules of their own."""

import binascii
from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from tartlet.errors import TartletError, invalid
from tartlet.host.generation import Generation
from tartlet.host.hooks import Column, columns, encode
from tartlet.host.kv import Sequence
from tartlet.host.readouts import MAX_ARRAY_NUMBERS, MAX_NUMBERS, Distribution, Query, check_numbers
from tartlet.host.run import Run
from tartlet.host.token_details import CANDIDATES
from tartlet.host.work import Work
from tartlet_backend.protocol import EMBEDDED, Feature
from tartlet_backend.protocol import backend_pb2 as pb

__all__ = ["Distribution", "Generation", "Pass", "Query"]
MAX_LAYERS = 256


class Pass(Work):
    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._once: dict[str, Any] = {}
        self._logits = self._attention = self._keeps_distributions = False
        self._arrays = self._records = False
        self._logits_hooks = True
        self._hidden: list[int] = []
        self._attention_layers: list[int] = []
        self._untaken: list[Distribution] = []
        self._readouts: list[int] = []
        self._length_before = self._edits_after = 0

    @staticmethod
    def create(run: Run, sequence: Sequence) -> "Pass":
        return Pass(sequence)

    def set_logits(self, wanted: bool) -> None:
        self._logits = wanted

    def set_hidden(self, layer: int | None) -> None:
        self.set_hidden_layers([] if layer is None else [layer])

    def set_hidden_layers(self, layers: list[int]) -> None:
        _check_count(layers)
        if layers and max(layers) > (last := self._link.info.layers):
            raise invalid(f"hidden is {max(layers):,}, but the last state is number {last}.")
        if layers:
            self._link.require(Feature.RESIDUAL)
        self._hidden = layers

    def set_attention_layers(self, layers: list[int]) -> None:
        _check_count(layers)
        if layers and max(layers) > (last := self._link.info.layers - 1):
            raise invalid(f"there is no attention of layer {max(layers):,}: the last is {last}.")
        if recurrent := set(layers).intersection(self._link.info.state_layers):
            raise invalid(
                f"there is no attention of layer {min(recurrent)}: it has a state instead."
            )
        self._attention_layers = layers

    def set_arrays(self, wanted: bool) -> None:
        self._arrays = wanted

    def set_records(self, wanted: bool) -> None:
        self._records = wanted

    def set_logits_hooks(self, enabled: bool) -> None:
        self._logits_hooks = enabled

    def set_attention(self, wanted: bool) -> None:
        self._attention = wanted

    def set_distributions(self, wanted: bool) -> None:
        self._keeps_distributions = wanted

    def set_readouts(self, indices: list[int]) -> None:
        self._once["readouts"] = indices

    def set_targets(self, tokens: list[int]) -> None:
        self._once["targets"] = tokens

    def set_positions(self, positions: list[int]) -> None:
        self._once["positions"] = positions

    def set_embeddings(self, vectors: list[float]) -> None:
        self._once["embeddings"] = vectors

    def set_embeddings_data(self, base64: str) -> None:
        if (count := len(base64) * 3 // 16) > MAX_ARRAY_NUMBERS:
            raise TartletError(
                "limit-exceeded",
                f"these embeddings have {count:,} numbers, and the limit for a pass is "
                f"{MAX_ARRAY_NUMBERS:,}. Split them.",
            )
        try:
            self._once["embeddings"] = array("f", binascii.a2b_base64(base64, strict_mode=True))
        except ValueError:
            raise invalid("the embeddings must be Base64 of float32.") from None

    def set_mask(self, mask: list[bool]) -> None:
        self._once["mask"] = mask

    def start(self, tokens: list[int]) -> int:
        sequence = self._sequence
        once = self._once
        self._once = {}
        sequence.check_idle()
        self._check_sampler()
        extras: dict[str, list[bytes]] = {}
        if "embeddings" in once:
            if tokens:
                raise invalid("a pass takes tokens or embeddings, not both.")
            self._link.require(Feature.EMBEDDINGS)
            extras["embeddings"] = sequence.vectors(once["embeddings"], "an embedding")
            tokens = [EMBEDDED] * len(extras["embeddings"])
        if "mask" in once:
            extras["unseen"] = _unseen(once["mask"], len(tokens))
            if any(extras["unseen"]):
                self._link.require(Feature.MASKS)
        targets = once.get("targets", [])
        length = sequence.length() + len(tokens)
        attends = self._attention or self._attention_layers
        if attends:
            self._link.require(Feature.ATTENTION)
        probing = self._logits or attends or self._keeps_distributions or self._hidden
        readouts: list[int] = []
        numbers = 0
        records = self._records and length and sequence.has_hooks()
        if self._sampler is not None or self._top or self._entropy or targets or probing or records:
            if length == 0:
                raise invalid("an empty context has no next token. Append something first.")
            readouts = once.get("readouts", [length - 1])
            numbers = self._check_readouts(readouts, targets, length)
        for_hooks: dict[str, Any] = {}
        if readouts and sequence.has_hooks():
            numbers += self._check_hooks(readouts)
            past = sequence.hooks.past_for(readouts[0]) if self._logits_hooks else []
            for_hooks = {"past": past, "without_logits_hooks": not self._logits_hooks}
        portion = self._reserve(len(readouts), numbers)
        sequence.append(tokens, once.get("positions"), **extras)
        self._portion = portion
        self._length_before = length - len(tokens)
        self._edits_after = sequence.edits
        self._drop_untaken()
        if self.run.trace:
            self.run.trace.begin(self, "pass", sequence)
        self._readouts = readouts
        self._detailed = None
        if readouts:
            self._ask_for_details(targets)
        probes = self._probes(readouts) if probing else None
        return self._submit(readouts=readouts, targets=targets, probes=probes, **for_hooks)

    def logits(self) -> "array[float]":
        return _listed(self._finished().logits)

    def hidden(self) -> "array[float]":
        return _listed(self._finished().hidden)

    def attention(self) -> "array[float]":
        return _listed(self._finished().attention)

    def data(self, kind: str) -> str:
        if kind not in ("logits", "hidden", "attention"):
            raise invalid("the kind of data is logits, hidden or attention.")
        return encode(getattr(self._finished(), kind))

    def hooked_target_logprobs(self) -> list[float]:
        return self._finished().hooked_target_logprobs[:]

    def records(self) -> list[Column]:
        return columns(self._finished().effects)

    def distributions(self) -> list[Distribution]:
        self._finished()
        taken = self._untaken
        self._untaken = []
        return taken

    def keep(self, indices: list[int]) -> None:
        sequence = self._sequence
        first = self._length_before
        self._finished()
        sequence.check_idle()
        if sequence.edits != self._edits_after:
            raise invalid("keep must directly follow its pass, but the sequence has changed.")
        if any(a >= b for a, b in pairwise([*indices, sequence.length() - first])):
            raise invalid("the indices to keep must ascend, and be among the pass's tokens.")
        sequence.keep(first, [first + index for index in indices])

    def drop(self) -> None:
        super().drop()
        self._drop_untaken()

    def _resubmit(self) -> None:
        for distribution in self._untaken:
            distribution.lost = False
        super()._resubmit()

    def _drop_untaken(self) -> None:
        while self._untaken:
            self._untaken.pop().drop()

    def _probes(self, readouts: list[int]) -> pb.Probes:
        if self._keeps_distributions:
            compacted = self._sequence.compacted
            self._untaken = [Distribution(self.run, self._link, i, compacted) for i in readouts]
        names = [distribution.id for distribution in self._untaken]
        return pb.Probes(
            logits=self._logits,
            hidden=self._hidden,
            attention=self._attention or bool(self._attention_layers),
            attention_layers=self._attention_layers,
            distributions=names,
        )

    def _check_readouts(self, readouts: list[int], targets: list[int], length: int) -> int:
        """Counts the numbers of the targets and the probes."""
        info = self._link.info
        count = len(readouts)
        if any(a >= b for a, b in pairwise(readouts)):
            raise invalid("the indices of readouts must ascend.")
        if readouts and readouts[-1] >= length:
            raise invalid(f"cannot read out at index {readouts[-1]:,} of {length:,} tokens.")
        for index in readouts:
            if index < self._sequence.length():
                self._sequence.check_visible(index, "read out at")
        if targets and (not count or len(targets) % count):
            raise invalid(f"{len(targets):,} targets don't divide among {count:,} readouts.")
        self._link.codec.check(targets)
        hidden = len(self._hidden) * info.hidden_size if self._hidden else 0
        heads = len(self._attention_layers) * info.heads or self._attention
        widths = hidden, self._logits * info.vocab_size, heads * length
        check_numbers(max(len(targets), self._top * count))
        check_numbers(max(widths) * count, MAX_ARRAY_NUMBERS if self._arrays else MAX_NUMBERS)
        if self._keeps_distributions:
            Distribution.check_room(self.run, count)
        return len(targets) + sum(widths) * count

    def _check_hooks(self, readouts: list[int]) -> int:
        """Counts the numbers that they record."""
        hooks = self._sequence.hooks
        chain = hooks.history.current.logits
        for name, graph, _ in chain.hooks if chain and self._logits_hooks else ():
            effects = graph.effects_before_draw if self._sampler is None else graph.effects
            if refused := effects & {"stop", "feed"}:
                raise invalid(
                    f"the hook {name} calls `{min(refused)}`, which only a generation can follow. "
                    "For a pass, `score` or `read`, set other hooks first, or on a fork."
                )
        numbers = sum(map(hooks.recorded_numbers, readouts))
        check_numbers(numbers, MAX_ARRAY_NUMBERS)
        return numbers

    def _receive(self, progress: pb.Progress) -> None:
        if progress.HasField("error"):
            return self._abort(TartletError(progress.error.kind, progress.error.message))
        self._release()
        readings = self._take_readings(progress)
        if readings and (trace := self.run.trace):
            by_index = dict(zip(self._readouts, readings, strict=True))
            offers_any = self._logits or self._keeps_distributions or self._top > CANDIDATES
            trace.read(self._sequence, by_index, offers_any, self._length_before)
        super()._receive(progress)

    def _kept_length(self) -> int:
        return self._length_before


def _check_count(layers: list[int]) -> None:
    if len(layers) > MAX_LAYERS:
        raise invalid(f"a pass reports up to {MAX_LAYERS} layers, not {len(layers):,}.")


def _listed(vectors: Iterable[bytes]) -> "array[float]":
    numbers = array("f", b"".join(vectors))
    check_numbers(len(numbers))
    return numbers


def _unseen(mask: list[bool], count: int) -> list[bytes]:
    """A mask as the protocol has it."""
    if len(mask) != count * count:
        raise invalid(
            f"a mask for {count:,} tokens has {count * count:,} members, not {len(mask):,}."
        )
    rows = []
    for index in range(count):
        row = mask[index * count : (index + 1) * count]
        if not row[index] or any(row[index + 1 :]):
            raise invalid(f"in the mask, token {index:,} must see itself and no later token.")
        bits = int("".join("0" if seen else "1" for seen in row[:index]) or "0", 2)
        rows.append(bits.to_bytes((bits.bit_length() + 7) // 8, "little"))
    return rows
