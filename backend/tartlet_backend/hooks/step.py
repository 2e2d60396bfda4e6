"""All hooks of one step: between the layers, and around the draw."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph.types import BOOL, FLOAT, Record
from tartlet_backend.hooks.group import Carried, Group, joined, select
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.hooks.outcome import Outcome, download
from tartlet_backend.hooks.program import Program
from tartlet_backend.plan.hooks import NO_READOUT

EMBEDDING = -1  # As a layer.
Token = tuple[int, int, bool]  # Its owner, its index, and whether this is of its logits hooks.
Kept = list[tuple[list[Any], list[Program]]]  # For each group: its checks, and what has made them.
MOST_DEFERRED_ELEMENTS = 1 << 25  # Deferred work has the arrays of all layers at once.
quietly = np.errstate(all="ignore")


class StepHooks:
    """Its methods are called in their order here. They take and give the executor's arrays."""

    def __init__(self, groups: list[Group], operations: Operations, feeds: list[int]) -> None:
        """`feeds` has the plan's FEED of each row."""
        self._groups = groups
        self._operations = operations
        self._at_readouts = [group for group in groups if group.members[0].draw]
        self._in_layers = [group for group in groups if not group.members[0].draw]
        elements = sum(len(g.members) * g.chain.cost.elements for g in self._in_layers)
        self._is_small = elements <= MOST_DEFERRED_ELEMENTS
        self.readouts = [member.readout for g in self._at_readouts for member in g.members]
        self._places: dict[Group, Any] = {}  # Each one's rows among those that are drawn again.
        # By layer: groups, each with the numbers of its hooks there.
        self._work: defaultdict[int, dict[Group, list[int]]] = defaultdict(dict)
        for group in groups:
            for layer in group.chain.layers:
                self._work[layer][group] = []
            for number, hook in enumerate(group.chain.hooks):
                if hook.graph.layer is not None:
                    self._work[hook.graph.layer].setdefault(group, []).append(number)
        self._seconds = dict.fromkeys(groups, 0.0)
        self._feeds = list(self._find_feeds(feeds))
        # For a replay's notes, if there is a `signature`. Steps with the same one share it.
        self.memo: dict[Any, Any] | None = None
        # Those after which the model must pause.
        self.layers = {*self._work, *([EMBEDDING] if self._feeds else [])}

    def feed(self, embeddings: Any) -> None:
        """Puts fed vectors in their place, once. `after_layer` does it if that is still to do."""
        embeddings = self._operations.adopt(embeddings)
        for rows, vectors, when in self._feeds:
            embeddings[rows] = self._operations.xp.where(when[:, None], vectors, embeddings[rows])
        self._feeds.clear()

    def signature(self) -> list[Any] | None:
        """All that the work between the layers depends on, if that only changes vectors."""
        residual = self._in_layers
        only_writes = all(group.chain.effects == {"result"} for group in residual)
        if self._feeds or not only_writes or any(group.chain.layers for group in self._groups):
            return None
        return [[(member.row, member.chain.digest) for member in g.members] for g in residual]

    def keep(self, layers: Container[int]) -> Kept:
        """For `repeat`. It has no hook, which would keep a guest's arrays on its quota."""
        return [
            ([x for x in g.checks if g.chain.hooks[x[0]].graph.layer in layers], g.programs)
            for g in self._in_layers
        ]

    def repeat(self, kept: Kept) -> None:
        """In place of `after_layer`, where a step's fused calls run again on the same arrays."""
        for group, (checks, _) in zip(self._in_layers, kept, strict=True):
            group.checks += checks

    def may_defer(self, layer: int) -> bool:
        """Whether the hooks are small, and only fused calls read any numbers after this layer."""
        work = self._work[layer].items()
        fused = (group.programs[number].is_all_fused for group, own in work for number in own)
        consecutive = (isinstance(group.rows, slice) for group, _ in work)
        return layer != EMBEDDING and self._is_small and all(fused) and all(consecutive)

    @quietly
    def after_layer(self, layer: int, residual: Any, update: Any) -> None:
        """The layer's output is their sum. There may be no update."""
        if layer not in self.layers:
            return
        operations = self._operations
        residual = operations.adopt(residual)
        update = None if update is None else operations.adopt(update)
        if layer == EMBEDDING:
            self.feed(residual)
        # A row's residual hooks come first, since its logits hooks read what they leave.
        for group, numbers in self._work[layer].items():
            group.current = output = operations.read_output(residual, update, group.rows)
            began = time.perf_counter()
            for number in numbers:
                group.run_hook(number)
            self._seconds[group] += time.perf_counter() - began
            if group.current is not output:
                operations.write_output(residual, update, group.rows, group.current)
            if layer in group.chain.layers:
                group.layers[layer] = group.current

    @quietly
    def before_draw(self, scores: Any, numbers: list[int], logits: Any, normalisers: Any) -> Any:
        """This and the next are a `sampling.reader.LogitsHooks`."""
        operations = self._operations
        scores, logits, normalisers = map(operations.adopt, (scores, logits, normalisers))
        places = {number: place for place, number in enumerate(numbers)}
        changed = []
        for group in self._at_readouts:
            readouts = [member.readout for member in group.members]
            self._places[group] = own = select(operations, [places[n] for n in readouts])
            group.readout_logits = logits
            group.readout_normalisers = normalisers
            group.current = given = operations.convert(scores[own], FLOAT)
            began = time.perf_counter()
            for number in range(len(group.chain.hooks)):
                group.run_hook(number)
            self._seconds[group] += time.perf_counter() - began
            if group.current is not given:
                changed.append(group)
        if len(changed) == 1 and len(changed[0].members) == len(numbers):
            return operations.release(changed[0].current)
        if changed:  # A hook may still read the old ones.
            scores = operations.copy(scores)
        for group in changed:
            scores[self._places[group]] = group.current
        return operations.release(scores)

    @quietly
    def after_draw(self, tokens: Any, logprobs: Any) -> None:
        operations = self._operations
        tokens = operations.adopt(tokens)
        logprobs = operations.convert(operations.adopt(logprobs), FLOAT)
        for group, own in self._places.items():
            began = time.perf_counter()
            group.resume(tokens[own], logprobs[own])
            self._seconds[group] += time.perf_counter() - began

    def carry(self) -> dict[Token, tuple[Carried, int]]:
        """For the tokens that follow the readouts: what their groups leave, and a row of that."""
        carried = {}
        for group in self._groups:
            draw = group.members[0].draw
            if group.chain.remembers and (not draw or draw.is_made):
                state = group.carry(partial(self._newest, group))
                for number, member in enumerate(group.members):
                    if member.readout != NO_READOUT:
                        carried[member.owner, member.token_index + 1, bool(draw)] = state, number
        return carried

    def download(self) -> Callable[[], Outcome]:
        """Starts the copies. What it returns waits for them."""
        seconds: dict[int, float] = defaultdict(float)
        for group, spent in self._seconds.items():
            for member in group.members:
                seconds[member.row] += spent / len(group.members)
        return download(self._groups, self._operations, seconds)

    def _find_feeds(self, feeds: list[int]) -> Iterator[tuple[Any, Any, Any]]:
        """Rows whose input may be a vector that has not reached the host, the vectors, and
        whether each row is fed."""
        for group in self._at_readouts:
            if "feed" not in group.chain.effects:
                continue
            for carried, carried_rows, members in group.runs():
                if not carried or not carried.feed:
                    continue
                fed = [number for number, member in enumerate(members) if feeds[member.row] >= 0]
                if fed:
                    targets = select(self._operations, [members[number].row for number in fed])
                    sources = select(self._operations, [carried_rows[number] for number in fed])
                    vectors, when = carried.feed
                    yield targets, vectors[sources], when[sources]

    def _newest(self, group: Group, record: Record) -> tuple[Any, NDArray[np.bool_]]:
        """What was recorded for a group's rows: by itself, or by residual hooks of those rows."""
        operations = self._operations
        if record in group.chain.records:
            return group.records[record.name], np.ones(len(group.members), BOOL)
        recorders = {
            member.row: (other, number)
            for other in self._groups
            if record in other.chain.records and other not in self._at_readouts
            for number, member in enumerate(other.members)
        }
        sources = [recorders.get(member.row, (None, 0)) for member in group.members]
        parts = []
        for other, run in groupby(sources, lambda source: source[0]):
            rows = [number for _, number in run]
            if other:
                parts.append(other.records[record.name][select(operations, rows)])
            else:  # The token came before the hook that records.
                dtype, shape = record.type
                parts.append(operations.upload(np.zeros((len(rows), *shape), dtype)))
        return joined(operations, parts), np.array([bool(other) for other, _ in sources])
