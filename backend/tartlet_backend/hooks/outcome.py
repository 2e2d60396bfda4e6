"""What hooks have found, on its way to the host."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tartlet_backend.hooks.group import Group, select
from tartlet_backend.hooks.lowering import LARGEST_HIDDEN
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.plan.hooks import NO_READOUT, Effects

# Effects by readout, and then by row: faults in the layers, and the time of its hooks.
Outcome = tuple[dict[int, Effects], dict[int, str], dict[int, float]]


def download(
    groups: list[Group], operations: Operations, seconds: dict[int, float]
) -> Callable[[], Outcome]:
    wanted: dict[tuple[int, str, str], Any] = {}
    summaries = []
    for number, group in enumerate(groups):
        reading = [n for n, member in enumerate(group.members) if member.readout != NO_READOUT]
        summaries.append(_Summary(number, group, reading))
        if group.checks:
            wanted[number, "faults", ""] = ~operations.xp.stack([x for _, x in group.checks])
        if group.stops:
            wanted[number, "stops", ""] = operations.xp.stack([x for _, x in group.stops])
        if group.fed:
            wanted[number, "fed", "vectors"], wanted[number, "fed", "when"] = group.fed
        if group.records and reading:
            rows = select(operations, reading)
            wanted |= {(number, "record", name): x[rows] for name, x in group.records.items()}
    arrived = operations.download(wanted)
    return lambda: (*_outcome(summaries, arrived()), seconds)


class _Summary:
    """What is needed of a group once its arrays have arrived. The others may go before that."""

    def __init__(self, number: int, group: Group, reading: list[int]) -> None:
        """`reading` are the places of the members that have a readout."""
        self._number = number
        self._members = group.members
        self._reading = reading
        self._records = [r for r in group.chain.records if r.name in group.records]
        self._checked = [hook for hook, _ in group.checks]
        self._stopping = [hook for hook, _ in group.stops]
        self._feeds = bool(group.fed)

    def report(
        self, arrays: Mapping[Any, Any], effects: dict[int, dict[str, Any]], faults: dict[int, str]
    ) -> None:
        members = self._members
        number = self._number
        for record in self._records if self._reading else ():
            key = record.key
            for place, value in zip(
                self._reading, arrays[number, "record", record.name], strict=True
            ):
                effects[members[place].readout].setdefault("records", {})[key] = value.tobytes()
        if self._feeds:
            for place in np.flatnonzero(arrays[number, "fed", "when"]).tolist():
                vector = arrays[number, "fed", "vectors"][place]
                effects[members[place].readout]["feed"] = vector.tobytes()
        for which, place in np.argwhere(arrays[number, "stops", ""]) if self._stopping else ():
            name = members[place].chain.hooks[self._stopping[which]].name
            effects[members[place].readout].setdefault("stopped_by", name)
        for which, place in np.argwhere(arrays[number, "faults", ""]) if self._checked else ():
            member = members[place]
            name = member.chain.hooks[self._checked[which]].name
            message = (
                f"the hook {name} gave NaN or +inf, or a vector with a number beyond "
                f"±{LARGEST_HIDDEN:g}, at index {member.token_index:,}. The cause may be a "
                "division by 0, or a sum over logits of which some are -inf."
            )
            if member.draw:
                effects[member.readout].setdefault("fault", message)
            else:
                faults.setdefault(member.row, message)


def _outcome(
    summaries: list[_Summary], arrays: Mapping[Any, Any]
) -> tuple[dict[int, Effects], dict[int, str]]:
    effects: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    faults: dict[int, str] = {}
    for summary in summaries:
        summary.report(arrays, effects, faults)
    return {readout: Effects(**fields) for readout, fields in effects.items()}, faults
