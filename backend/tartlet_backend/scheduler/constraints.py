"""The host's side of what shapes a request's logits: penalties, bans and grammars."""

import time

from tartlet_backend.grammar.masks import SECONDS_PER_STEP, GrammarState
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.plan.readouts import Counts, Shaping
from tartlet_backend.plan.slots import Slots
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.scheduler.run import Run

# A generation keeps one slot of token counts, and a pass has one for each readout.
CountSlots = Slots[tuple["Constraints", int]]


class Constraints:
    def __init__(self, forward: pb.Forward, run: Run, sequence: Sequence) -> None:
        self._run = run
        self._sequence = sequence
        self._samples = forward.HasField("sampler")
        self._options = options = forward.sampler.shaping
        self._has_options = forward.sampler.HasField("shaping")
        self._generate = forward.generate if forward.HasField("generate") else None
        self._penalises = bool(
            options.repetition_penalty or options.frequency_penalty or options.presence_penalty
        )
        self.grammar_state: GrammarState | None = None  # Its own. The sequence may have one too.
        self.has_grammar = self._samples and bool(forward.grammar or sequence.grammar_state)
        self.refusal: TartletError | None = None  # Found while its rows were planned.

    def ready(self) -> bool:
        """Whether its grammars are compiled."""
        if self.grammar_state and not self.grammar_state.ready:
            return False
        attached = self._sequence.grammar_state
        return not (attached and self._samples) or attached.ready

    def out_of_time(self) -> bool:
        """Its tenant has used up this step's time for masks."""
        return self.has_grammar and self._run.tenant.grammar_seconds > SECONDS_PER_STEP

    def shaping(
        self, index: int, number: int, without_masks: bool, slots: CountSlots
    ) -> Shaping | None:
        """For the request's readout of this number, which is at this index of the sequence."""
        if not (self._has_options or self.has_grammar):
            return None
        masks = [] if without_masks else self.masks(index + 1)
        counts = self._counts(index, number, slots) if self._penalises else None
        generate = self._generate
        banned = frozenset[int]()
        if generate and generate.begun + number < self._options.min_tokens:
            banned = frozenset(generate.stop_tokens)
        return Shaping(self._options, counts, banned, masks)

    def masks(self, length: int) -> list[bytes]:
        """For the token after so many."""
        masks = []
        tenant = self._run.tenant
        for state in (self.grammar_state, self._sequence.grammar_state):
            if state and state.start <= length and not self.refusal:
                tokens = self._sequence.tokens(state.start, length)
                began = time.thread_time()
                try:
                    masks.append(state.mask(tokens, tenant.grammar_seconds))
                except TartletError as refusal:
                    self.refusal = refusal
                seconds = time.thread_time() - began
                tenant.grammar_seconds += seconds
                self._run.charge(seconds)
        return [mask for mask in masks if mask]

    def release(self, slots: CountSlots) -> None:
        if self._penalises:
            slots.release(lambda key: key[0] is self)

    def _counts(self, index: int, number: int, slots: CountSlots) -> Counts:
        slot, is_new = slots.take((self, 0 if self._generate else number))
        count_from = self._options.count_from
        # The device adds a generated token, which the host may not have yet.
        adds_token = self._generate is not None and number > 0
        history = None
        if is_new:
            length = index if adds_token else index + 1
            tokens = self._sequence.visible_tokens(length)
            start = min(count_from, length)
            uncounted = len(self._sequence.visible_tokens(start)) if start else 0
            history = tokens[:uncounted], tokens[uncounted:]
        return Counts(slot, history, (adds_token, adds_token and index >= count_from))
