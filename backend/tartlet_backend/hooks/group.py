"""The rows of one step that run the same graphs together."""

from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tartlet_backend.graph.types import BOOL, FLOAT, INT, Record
from tartlet_backend.hooks.operations import Operations, split_mix
from tartlet_backend.hooks.program import Program, run
from tartlet_backend.plan.hooks import HookedRow

_NOISE_STREAM = 0x686F6F6B73  # Keeps `uniform` apart from the sampler's noise.


class Model(Protocol):
    """Both take and give the executor's arrays."""

    def embed(self, tokens: Any) -> Any: ...

    def unembed(self, vectors: Any) -> Any: ...


class Shared(NamedTuple):
    """What all groups of a step use."""

    operations: Operations
    model: Model | None
    tokens: Any  # Of all its rows, if any hook reads them.


class Carried(NamedTuple):
    """What stays on the device for the next token of a group's rows."""

    tokens: Any  # As in `Windows`.
    pasts: dict[Record, tuple[Any, NDArray[np.bool_]]]  # Values, and which of them are there.
    feed: tuple[Any, Any] | None  # Vectors, and whether each counts.


class Group:
    """It is also the `at` of its programs."""

    def __init__(
        self,
        members: list[HookedRow],
        programs: list[Program],
        data: list[list[Any]],
        earlier: list[tuple[Carried, int] | None],
        shared: Shared,
    ) -> None:
        """`data` is for each hook. `earlier` has the last step's row of each without windows."""
        self.members = members
        self.chain = members[0].chain
        self.earlier = earlier
        self.programs = programs
        self._data = data
        self._shared = shared
        self._operations = shared.operations
        self.rows = select(self._operations, [member.row for member in members])

        self.current: Any = None  # The logits or the vectors, as the hooks so far have left them.
        self.layers: dict[int, Any] = {}  # Outputs, with the embedding as -1.
        self.readout_logits: Any = None  # Both are the model's, for all readouts of the step.
        self.readout_normalisers: Any = None
        self.drawn: tuple[Any, Any]
        self.records: dict[str, Any] = {}
        self.checks: list[tuple[int, Any]] = []  # A hook's number, and whether each row is sound.
        self.stops: list[tuple[int, Any]] = []
        self.fed: tuple[Any, Any] | None = None
        self._number = 0  # Of the hook that runs,
        self._input: Any = None  # and `current` as it has found it.
        self._noises = 0
        self._paused: list[tuple[int, list[Any]]] = []

    def run_hook(self, number: int) -> None:
        """Up to its draw."""
        program = self.programs[number]
        self._number = number
        self._input = self.current
        values = program.start(self, self._data[number])
        run(program.before_draw, values)
        draw = self.members[0].draw
        if program.after_draw and draw and draw.is_made:
            self._paused.append((number, values))

    def resume(self, tokens: Any, logprobs: Any) -> None:
        self.drawn = tokens, logprobs
        for number, values in self._paused:
            self._number = number
            run(self.programs[number].after_draw, values)
        self._paused.clear()

    def carry(self, newest: Callable[[Record], tuple[Any, NDArray[np.bool_]]]) -> Carried:
        """`newest` gives what this step has recorded for these rows."""
        pasts = {}
        for record, (values, known) in self._pasts.items():
            value, is_known = newest(record)
            values = self._operations.xp.concatenate([values[:, 1:], value[:, None]], 1)
            pasts[record] = values, np.concatenate([known[:, 1:], is_known[:, None]], 1)
        return Carried(self._recent[:, 1:] if self.chain.recent else None, pasts, self.fed)

    # What a graph reads.

    def token(self) -> Any:
        return self.recent(1)[:, 0]

    def index(self) -> Any:
        return self._upload([member.token_index for member in self.members], INT)

    def recent(self, count: int) -> Any:
        return self._recent[:, -count:]

    def embedding(self) -> Any:
        return self.layers[-1]

    def layer(self, number: int) -> Any:
        is_own = number == self.chain.hooks[self._number].graph.layer
        return self._input if is_own else self.layers[number]

    def stream(self) -> Any:
        return self._input

    def model_logits(self) -> Any:
        return self._of_readouts(self.readout_logits)

    def normaliser(self) -> Any:
        return self._of_readouts(self.readout_normalisers)

    def temperature(self) -> Any:
        return self._upload([m.draw.temperature for m in self.members if m.draw], FLOAT)

    def uniform(self, *shape: int) -> Any:
        draws = [member.draw for member in self.members if member.draw]
        seeds = np.array([draw.seed ^ _NOISE_STREAM for draw in draws], np.uint64).view(np.int64)
        keys = split_mix(split_mix(seeds) + np.array([draw.noise_index for draw in draws]))
        self._noises += 1
        keys = self._operations.upload(keys + self._noises)
        elements = self._operations.arange(int(np.prod(shape)))
        return self._operations.hash(keys[:, None], elements).reshape(len(keys), *shape)

    def past(self, fill: Any, count: int, name: str) -> Any:
        values, known = next(each for record, each in self._pasts.items() if record.name == name)
        values = values[:, -count:]
        known = known[:, -count:]
        if known.all():
            return values
        mask = self._upload(known.reshape(*known.shape, *[1] * (fill.ndim - 1)), BOOL)
        return self._operations.xp.where(mask, values, fill[:, None])

    def embed(self, ids: Any) -> Any:
        assert self._shared.model
        ids = ids.clip(0, self.chain.hooks[0].graph.model.vocab - 1)
        return self._through(self._shared.model.embed, ids.reshape(-1), ids.shape)

    def unembed(self, vectors: Any) -> Any:
        assert self._shared.model
        *leading, width = vectors.shape
        logits = self._through(self._shared.model.unembed, vectors.reshape(-1, width), leading)
        return logits[..., : self.chain.hooks[0].graph.model.vocab]

    def drawn_token(self) -> Any:
        return self.drawn[0]

    def drawn_logprob(self) -> Any:
        return self.drawn[1]

    # What a graph does.

    def result(self, value: Any, is_sound: Any) -> None:
        self.current = self._of_all(value)
        self.checks.append((self._number, self._of_all(is_sound)))

    def record(self, value: Any, name: str) -> None:
        self.records[name] = self._of_all(value)

    def stop(self, when: Any) -> None:
        self.stops.append((self._number, self._of_all(when)))

    def feed(self, vectors: Any, is_sound: Any, when: Any) -> None:
        """A later one takes the place of an earlier one."""
        when = self._of_all(when)
        self.checks.append((self._number, is_sound | ~when))
        if self.fed:
            vectors = self._operations.xp.where(when[:, None], vectors, self.fed[0])
            when = when | self.fed[1]
        self.fed = self._of_all(vectors), when

    @cached_property
    def _recent(self) -> Any:
        operations = self._operations
        own = self._shared.tokens[self.rows][:, None]
        if self.chain.recent < 2:
            return own

        def of_host(members: list[HookedRow]) -> Any:
            return self._upload([m.windows.tokens for m in members if m.windows], INT)

        parts = [
            carried.tokens[select(operations, rows)] if carried else of_host(members)
            for carried, rows, members in self.runs()
        ]
        return operations.xp.concatenate([joined(operations, parts), own], 1)

    @cached_property
    def _pasts(self) -> dict[Record, tuple[Any, NDArray[np.bool_]]]:
        pasts = {}
        for record, count in self.chain.pasts.items():
            values = []
            known = []
            for carried, rows, members in self.runs():
                if carried:
                    values.append(carried.pasts[record][0][select(self._operations, rows)])
                    known.append(carried.pasts[record][1][rows])
                else:
                    of_host, is_known = _past_of_host(members, record, count)
                    values.append(self._operations.upload(of_host))
                    known.append(is_known)
            pasts[record] = joined(self._operations, values), np.concatenate(known)
        return pasts

    def runs(self) -> list[tuple[Carried | None, list[int], list[HookedRow]]]:
        """The members in runs that were in one group a step ago, with their rows there."""
        runs = []
        pairs = zip(self.earlier, self.members, strict=True)
        for _, each in groupby(pairs, lambda pair: pair[0] and id(pair[0][0])):
            sources, members = zip(*each, strict=True)
            rows = [source[1] for source in sources if source]
            runs.append((sources[0] and sources[0][0], rows, list(members)))
        return runs

    def _through(self, function: Callable[[Any], Any], rows: Any, shape: Any) -> Any:
        operations = self._operations
        return operations.adopt(function(operations.release(rows))).reshape(*shape, -1)

    def _of_readouts(self, values: Any) -> Any:
        rows = select(self._operations, [member.readout for member in self.members])
        return self._operations.convert(values[rows], FLOAT)

    def _of_all(self, value: Any) -> Any:
        return self._operations.expand(value, len(self.members))

    def _upload(self, values: Any, dtype: str) -> Any:
        return self._operations.upload(np.asarray(values, dtype))


def select(operations: Operations, numbers: list[int]) -> Any:
    """An index for these rows. If they are consecutive, it copies nothing."""
    run = range(numbers[0], numbers[0] + len(numbers))
    if numbers == list(run):
        return slice(run.start, run.stop)
    return operations.upload(np.array(numbers, np.int64))


def joined(operations: Operations, parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else operations.xp.concatenate(parts)


def _past_of_host(
    members: list[HookedRow], record: Record, count: int
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    dtype, shape = record.type
    key = record.key
    values = np.zeros((len(members), count, *shape), dtype)
    known = np.zeros((len(members), count), np.bool_)
    for row, member in enumerate(members):
        tokens = member.windows.past[-count:] if member.windows else []
        found = {n: each[key] for n, each in enumerate(tokens, count - len(tokens)) if key in each}
        if found:
            places = list(found)
            values[row, places] = np.frombuffer(b"".join(found.values()), dtype).reshape(-1, *shape)
            known[row, places] = True
    return values, known
