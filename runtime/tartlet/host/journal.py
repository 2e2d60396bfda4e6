"""What was done to a sequence since it was a plain history, for a new backend to do again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tartlet.errors import TartletError
from tartlet.host.allowance import Allowance
from tartlet.host.link import Link
from tartlet_backend.graph.hooks import HookList

# Past any of these, a sequence has no journal any more, and would be lost with its backend.
JOURNAL_MIB = 64  # For all of a run's.
MOST_EDITS = 4096  # Hides, keeps and compacts. Each takes a step of its own.
MOST_CONTEXTS = 4  # All tokens that were appended, in lengths of the model's context.
MOST_ARRAYS = 256
ENTRY_BYTES = 512  # Besides its data.
LISTED_BYTES = 40  # For a number in a list.
_EDITS = ("hide", "keep", "recompact")


class Change(NamedTuple):
    command: str  # Of the protocol,
    fields: dict[str, Any]  # and those besides its sequence.
    size: int = 0
    # The digests of its hooks' arrays. To hold those would keep them on the guest's quota.
    arrays: frozenset[str] = frozenset()


def changing_hooks(changes: str, lists: Iterable[HookList]) -> Change:
    arrays = (array.digest for each in lists for hook in each.hooks for array in hook.arrays)
    return Change("configure", {"hooks": changes}, len(changes), frozenset(arrays))


def appending(fields: dict[str, Any]) -> Change:
    vectors = sum(sum(map(len, fields.get(name, ()))) for name in ("embeddings", "unseen"))
    return Change("append", fields, vectors + LISTED_BYTES * len(fields) * len(fields["tokens"]))


class Journal:
    """Its last entry. Entries never change, so forks share those from before they parted."""

    __slots__ = ("_portion", "arrays", "change", "earlier", "edits", "forked_at", "tokens")

    def __init__(self, earlier: "Journal | None", change: Change, allowance: Allowance) -> None:
        self._portion = allowance.take(ENTRY_BYTES + change.size)
        self.earlier = earlier
        self.change = change
        self.tokens: int = len(change.fields.get("tokens", ())) + (earlier.tokens if earlier else 0)
        self.edits: int = (change.command in _EDITS) + (earlier.edits if earlier else 0)
        self.arrays: frozenset[str] = earlier.arrays if earlier else frozenset()
        if not change.arrays <= self.arrays:
            self.arrays |= change.arrays
        self.forked_at: int | None = None  # The sequence's length, if it was forked here.


def extended(
    journal: Journal | None, changes: list[Change], allowance: Allowance, link: Link
) -> Journal | None:
    """None past the limits."""
    try:
        for change in changes:
            journal = Journal(journal, change, allowance)
    except TartletError:
        return None
    if not journal or journal.edits > MOST_EDITS or len(journal.arrays) > MOST_ARRAYS:
        return None
    return journal if journal.tokens <= MOST_CONTEXTS * link.info.context_length else None


class Replay:
    """Sends a run's journals. What forks have in common is done once, and is shared again."""

    def __init__(self, link: Link, run: int, arrays: Iterable[str] = ()) -> None:
        """`arrays` are the digests of those that the run still has."""
        self.arrays = frozenset(arrays)
        self.adapters: set[str] = set()  # Those that its sequences have.
        self._link = link
        self._run = run
        self._at_forks: dict[Journal, int] = {}  # A sequence as it was after that entry.

    def play_plain(self, changes: list[Change], sequence: int, options: dict[str, Any]) -> None:
        """Makes the sequence of this number. `options` are for Configure."""
        self._link.send(create={"sequence": sequence, "run": self._run})
        for change in [Change("configure", options), *changes]:
            self._apply(change, sequence)

    def play(self, journal: Journal, sequence: int, options: dict[str, Any]) -> None:
        entries = []
        entry: Journal | None = journal
        while entry and entry not in self._at_forks:
            entries.append(entry)
            entry = entry.earlier
        if entry:
            self._fork(sequence, self._at_forks[entry], entry)
            self._apply(Change("configure", options), sequence)
        else:
            self.play_plain([], sequence, options)
        for entry in reversed(entries):
            self._apply(entry.change, sequence)
            if entry.forked_at is not None:
                self._at_forks[entry] = next(self._link.ids)
                self._fork(self._at_forks[entry], sequence, entry)

    def finish(self) -> None:
        for sequence in self._at_forks.values():
            self._link.send(drop=sequence)

    def _apply(self, change: Change, sequence: int) -> None:
        self._link.send(**{change.command: {"sequence": sequence} | change.fields})

    def _fork(self, sequence: int, parent: int, entry: Journal) -> None:
        self._link.send(fork={"sequence": sequence, "parent": parent, "length": entry.forked_at})
