"""Sorts a plan's hooked rows into groups, and keeps what one step leaves for the next."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tartlet_backend.graph.graph import Graph
from tartlet_backend.graph.hooks import Chain
from tartlet_backend.graph.types import BOOL, FLOAT, INT
from tartlet_backend.hooks.group import Carried, Group, Model, Shared
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.hooks.outcome import Outcome
from tartlet_backend.hooks.program import Program
from tartlet_backend.hooks.step import StepHooks, Token
from tartlet_backend.plan import FEED, StepPlan
from tartlet_backend.plan.hooks import HookedRow

_DTYPES = {bool: BOOL, int: INT, float: FLOAT}
Data = list[list[Any]]  # For each hook of a chain, the arrays of its data nodes.


class HookRunner:
    def __init__(self, operations: Operations, model: Model | None) -> None:
        self.operations = operations
        self._model = model
        self._programs: WeakKeyDictionary[Graph, Program] = WeakKeyDictionary()
        # These are from the last step.
        self._signature: list[Any] | None = None
        self._memo: dict[Any, Any] = {}
        self._data: dict[tuple[bytes, ...], Data] = {}
        self._carried: dict[Token, tuple[Carried, int]] = {}

    def begin(self, plan: StepPlan, tokens: Callable[[], Any]) -> StepHooks | None:
        """`tokens` gives those of the plan's rows, as an array of the executor."""
        earlier_data = self._data
        carried = self._carried
        memo = self._memo
        if earlier_data:
            self._memo = {}
            self._data = {}
            self._carried = {}
        if not plan.hooks:
            return None
        by_key: dict[tuple[bool, bool, bytes], list[HookedRow]] = {}
        for row in plan.hooks:
            key = bool(row.draw), bool(row.draw and row.draw.is_made), row.chain.key
            by_key.setdefault(key, []).append(row)

        shared = Shared(self.operations, self._model, self._tokens(plan, tokens))
        groups = []
        for (at_readouts, _, _), members in sorted(by_key.items()):  # Residual hooks first.
            chain = members[0].chain
            digests = tuple(member.chain.digest for member in members)
            chains = [chain] if len(set(digests)) == 1 else [member.chain for member in members]
            digests = digests[: len(chains)]
            data = self._data[digests] = earlier_data.get(digests) or self._upload(chains)
            earlier = [
                carried[each.owner, each.token_index, at_readouts]
                if chain.remembers and not each.windows
                else None
                for each in members
            ]
            programs = [self._program(hook.graph) for hook in chain.hooks]
            groups.append(Group(members, programs, data, earlier, shared))
        hooks = StepHooks(groups, self.operations, plan.rows[FEED].tolist())
        signature = hooks.signature()
        if signature:
            hooks.memo = self._memo = memo if signature == self._signature else {}
        self._signature = signature
        return hooks

    def end(self, hooks: StepHooks) -> Callable[[], Outcome]:
        """After the draw, if there is one. What it returns waits for the device."""
        self._carried = hooks.carry()
        return hooks.download()

    def _tokens(self, plan: StepPlan, tokens: Callable[[], Any]) -> Any:
        """Now, since this step's draw may overwrite those of the last."""
        if not any(row.chain.recent for row in plan.hooks):
            return None
        given = self.operations.copy(self.operations.adopt(tokens()))
        if plan.embedded:
            self.operations.fill_rows(given, self.operations.upload(np.array(plan.embedded)), -1)
        return given

    def _program(self, graph: Graph) -> Program:
        if not (program := self._programs.get(graph)):
            program = self._programs[graph] = Program(graph, self.operations)
        return program

    @np.errstate(all="ignore")
    def _upload(self, chains: list[Chain]) -> Data:
        """A row for each chain where they differ. All numbers of a dtype travel together."""
        data: Data = [[None] * len(hook.data) for hook in chains[0].hooks]
        numbers: dict[str, list[Any]] = {}
        places = []
        for number, hooks in enumerate(zip(*(chain.hooks for chain in chains), strict=True)):
            for place, values in enumerate(zip(*(hook.data for hook in hooks), strict=True)):
                differ = len(set(map(_identity, values))) > 1
                values = values if differ else values[:1]
                if dtype := _DTYPES.get(type(values[0])):
                    start = len(numbers.setdefault(dtype, []))
                    numbers[dtype] += values
                    places.append((number, place, dtype, slice(start, start + len(values))))
                else:
                    arrays = [each.on_device for each in values]
                    data[number][place] = (
                        self.operations.xp.concatenate(arrays) if differ else arrays[0]
                    )
        uploaded = {d: self.operations.upload(np.array(values, d)) for d, values in numbers.items()}
        for number, place, dtype, part in places:
            data[number][place] = uploaded[dtype][part]
        return data


def _identity(parameter: Any) -> str:
    return repr(parameter) if type(parameter) in _DTYPES else str(parameter.digest)
