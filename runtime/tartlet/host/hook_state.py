"""What hooks add to a sequence: which of them each token has, and the past that they read."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tartlet.errors import TartletError
from tartlet.host.allowance import Allowance, Portion
from tartlet.host.link import Link
from tartlet.host.run import Run
from tartlet.host.uploads import Upload
from tartlet_backend.graph.history import History, parse
from tartlet_backend.graph.hooks import HookList
from tartlet_backend.protocol import backend_pb2 as pb

NODE_BYTES = 256
ENTRY_BYTES = 64
PAST_BYTES = 256  # For a token and for each of its records, besides their values.
PastTokens = Iterable[tuple[int, Mapping[str, bytes]]]  # As the protocol's, the oldest first.


class Past(NamedTuple):
    """The generated tokens as a linked list, so that forks share it."""

    end: int
    records: Mapping[str, bytes]
    earlier: "Past | None"
    portion: Portion


class HookState(NamedTuple):
    """Immutable. Each method that takes an allowance may exceed it, or a limit of `History`."""

    history: History = History()
    past: Past | None = None
    portion: Portion | None = None  # For the history.

    @staticmethod
    def of_state(run: Run, link: Link, state: pb.State) -> "HookState":
        uploads = {each.digest: each for each in run.uploads if each.link is link}
        for array in state.arrays:
            if array.digest not in uploads:
                uploads[array.digest] = Upload.of_backend(run, link, array)
        changes = parse(state.hooks, link.sizes, uploads.__getitem__)
        past = ((token.end, dict(token.records)) for token in state.past)
        return HookState().changed(changes, run.allowance).with_past(past, run.allowance)

    def changed(self, changes: Iterable[tuple[int, HookList]], allowance: Allowance) -> "HookState":
        if not (history := self.history.changed(changes)):
            return HookState(past=self.past)
        _, _, graphs, entries = history[-1]
        size = NODE_BYTES * sum(len(graph.nodes) for graph in graphs) + ENTRY_BYTES * entries
        return HookState(history, self.past, allowance.take(size))

    def with_past(self, tokens: PastTokens, allowance: Allowance) -> "HookState":
        past = self.past
        for end, records in tokens:
            size = sum(PAST_BYTES + len(value) for value in records.values())
            try:
                past = Past(end, records, past, allowance.take(PAST_BYTES + size))
            except TartletError as error:
                cause = f"`past` keeps {PAST_BYTES + size:,} bytes for each generated token, and"
                raise TartletError(error.kind, f"{cause} {error.message}") from None
        return self._replace(past=past)

    def after_steps(self, length: int, steps: pb.Progress, allowance: Allowance) -> "HookState":
        """For generated tokens that follow so many."""
        if not (self.past or self.history.current.pasts):
            return self
        return self.with_past(self._past_of(length, steps), allowance)

    def truncated(self, length: int) -> "HookState":
        past = self.past
        while past and past.end > length:
            past = past.earlier
        if past is self.past and not self.history:
            return self
        return HookState(self.history.truncated(length), past, self.portion)

    def past_for(self, first: int, unread: pb.Progress | None = None) -> list[pb.PastToken]:
        """What the current hooks can see from readouts at an index and later.

        `unread` are steps that follow the sequence's end. The readout is then at the last of them.
        """
        chain = self.history.current.logits
        if not (chain and chain.pasts):
            return []
        reaches = chain.pasts_by_key
        tokens = [*self._past_of(first + 1, unread)][::-1] if unread else []
        age = 0
        for end, records, _, _ in self._newest_first():
            age += end <= first + 1
            if age > chain.longest_past:
                break
            tokens.append((end, {k: v for k, v in records.items() if age <= reaches.get(k, -1)}))
        return [pb.PastToken(end=end, records=records) for end, records in reversed(tokens)]

    def write_to(self, state: pb.State, keep: Sequence[int] | None = None) -> pb.State:
        """With `keep`, for a sequence of only those tokens."""
        state.hooks = (self.history if keep is None else self.history.keeping(keep)).to_json()
        tokens = list(self._newest_first())
        if keep is not None:  # What a removed token has recorded stays as long as it can be read.
            kept: Collection[int] = set(keep)
            reach = max(self.history.current.pasts.values(), default=0)
            tokens = tokens[:reach] + [token for token in tokens[reach:] if token.end - 1 in kept]
        for end, records, _, _ in reversed(tokens):
            state.past.add(end=end if keep is None else bisect_left(keep, end), records=records)
        return state

    def recorded_numbers(self, index: int) -> int:
        """At most, at a readout. Each record counts a few more, for its name."""
        lists = {self.history.at(index), self.history.current}
        return sum(each.recorded_numbers + 16 * len(each.records) for each in lists)

    def _newest_first(self) -> Iterator[Past]:
        past = self.past
        while past:
            yield past
            past = past.earlier

    def _past_of(self, length: int, steps: pb.Progress) -> PastTokens:
        keys = [record.key for record in self.history.current.pasts]
        for number in range(len(steps.tokens)):
            records = steps.effects[number].records if keys else {}
            yield length + number + 1, {key: records[key] for key in keys if key in records}
