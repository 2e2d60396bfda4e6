"""A step's *runs*, for a model with states: which state each starts from, and which it writes.

A run writes the state after its last row, and any empty checkpoints that it passes. It never writes
over the one that it has read, so a failed step changes no state.
"""

import sys
from functools import cached_property

from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import NOWHERE, Checkpoint, Page
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.kv.states import States
from tartlet_backend.kv.trail import nearest
from tartlet_backend.plan import DEPTH, RUN_FIELDS, SOURCE, TARGET, Numbers
from tartlet_backend.plan.builder import integers
from tartlet_backend.scheduler.request import Request

MOST_PASSED = 8  # Checkpoints that one run fills on its way. Each takes as long as a stream's step.


class StateRuns:
    def __init__(self, states: States, step: int, interval: int) -> None:
        """There is a checkpoint after each `interval` tokens, which are whole pages."""
        states.begin_step()
        self.admitted: list[Request] = []
        self._states = states
        self._step = step
        self._interval = interval
        self._rows: list[int] = []  # RUN_FIELDS numbers for each,
        self._newest: list[int] = []  # and for those of `add_newest`, which come last.
        self._touched: set[Checkpoint] = set()
        self._written: list[Checkpoint] = []
        self._ends: list[tuple[Sequence, int]] = []
        self._within_quota: set[Owner] = set()
        self._passed = 0  # The checkpoints that were filled on the way.
        self._last_end: Checkpoint | None = None  # After the last of `_rows`.
        # Of the open run.
        self._reserved: int | None = None  # The slot for its end.
        self._source = self._depth = self._may_pass = self._reached = 0

    def begin(self, request: Request) -> int | None:
        """The index of its first row. None if it must wait for another step."""
        sequence = request.sequence
        needed = request.first_needed
        index, source = nearest(sequence.pages, needed)
        if request.token_is_on_device and index < len(sequence) - 1:
            return None  # That token is only there for this step.
        if source and source.written_in == self._step:
            if source is not self._last_end:
                return None
            self._source = self._rows[SOURCE - RUN_FIELDS]  # It goes on where a fork has stopped.
            self._depth = self._rows[DEPTH - RUN_FIELDS] + 1
        elif source and not self._bring(source):
            return None
        else:
            self._source = source.slot if source else 0
            self._depth = 0
        self._reserved = self._take_slot(sequence.owner)
        self._may_pass = MOST_PASSED
        self._reached = 0
        return None if self._reserved is None else index

    def add_row(self, sequence: Sequence, page: Page, at: int, index: int) -> bool:
        """For the token at this index. False if the run must end here."""
        self._rows += self._depth, self._source, 0
        self._depth += 1
        self._reached = index + 1
        if self._reached % self._interval == 0:
            self._states.pin(page, is_spare=True)
        checkpoint = page.find_checkpoint(at + 1)
        if not checkpoint or checkpoint.is_filled:
            return True
        # Each admitted request must find two slots.
        if self._may_pass and self._passed < self._states.total - 2 * len(self.admitted):
            self._may_pass -= 1
            self._passed += 1
            if (slot := self._take_slot(sequence.owner)) is not None:
                self._rows[TARGET - RUN_FIELDS] = self._write(checkpoint, slot, sequence)
        return checkpoint.is_filled or not checkpoint.resumers

    def end(self, sequence: Sequence) -> None:
        slot = self._reserved
        self._reserved = None
        if slot is None:
            return
        if self._reached:
            assert sequence.trail
            self._last_end = end = sequence.trail.hold(sequence.pages, self._reached)
            self._ends.append((sequence, self._reached))
            if not end.is_filled:
                self._rows[TARGET - RUN_FIELDS] = self._write(end, slot, sequence)
                return
        self._states.free.append(slot)

    def reserve_newest(self, sequence: Sequence) -> bool:
        """For a run of its last token alone. `add_newest` or `end` must follow."""
        assert sequence.trail
        source = sequence.trail.ahead.get(len(sequence) - 1)
        if not source or source.slot == NOWHERE or source.written_in == self._step:
            return False
        self._touched.add(source)
        self._source = source.slot
        self._reached = 0
        self._reserved = self._take_slot(sequence.owner)
        return self._reserved is not None

    def add_newest(self, sequence: Sequence) -> None:
        assert sequence.trail and self._reserved
        end = sequence.trail.hold(sequence.pages, length := len(sequence))
        if length % self._interval == 0:
            self._states.pin(sequence.pages[-1], is_spare=True)
        self._states.empty(end)
        self._newest += 0, self._source, self._write(end, self._reserved, sequence)
        self._reserved = None
        self._ends.append((sequence, length))

    def plan(self) -> Numbers:
        return integers(self._rows + self._newest).reshape(-1, RUN_FIELDS).T.copy()

    def commit(self) -> None:
        """Once the sampled tokens are appended. A readout at a last token runs that again."""
        for sequence, end in self._ends:
            assert sequence.trail
            sequence.trail.advance(min(end, len(sequence) - 1))

    def roll_back(self) -> None:
        if self._reserved is not None:
            self._states.free.append(self._reserved)
        for checkpoint in self._written:
            self._states.empty(checkpoint)

    @cached_property
    def _wanted(self) -> set[Checkpoint | None]:
        return {nearest(each.sequence.pages, each.first_needed)[1] for each in self.admitted}

    def _is_needed(self, checkpoint: Checkpoint) -> bool:
        return checkpoint in self._touched or checkpoint in self._wanted

    def _bring(self, source: Checkpoint) -> bool:
        """To the device."""
        self._touched.add(source)
        if source.slot == NOWHERE:
            if (slot := self._take_slot(source.owner)) is None:
                return False
            self._states.swap_in(source, slot)
        if not source.resumers:
            self._states.promote(source)
        self._states.note_use(source)
        return True

    def _take_slot(self, owner: Owner) -> int | None:
        if owner.limit < sys.maxsize and owner not in self._within_quota:
            self._within_quota.add(owner)
            self._states.keep_to_quota(owner, self._is_needed)
        return self._states.take_slot(self._is_needed)

    def _write(self, checkpoint: Checkpoint, slot: int, sequence: Sequence) -> int:
        self._states.fill(checkpoint, slot, sequence.owner, self._step)
        self._touched.add(checkpoint)
        self._written.append(checkpoint)
        return slot
