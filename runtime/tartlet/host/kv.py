"""The `kv` interface. A sequence mirrors its twin in the backend, and refuses bad calls itself."""

import math
from array import array
from asyncio import Future
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tartlet.errors import TartletError, invalid
from tartlet.files import json_size
from tartlet.host import adapters
from tartlet.host.allowance import Portion
from tartlet.host.capacity import check_fits, check_position
from tartlet.host.holdings import HeldLayout
from tartlet.host.hook_state import HookState
from tartlet.host.hooks import Graph
from tartlet.host.journal import (
    LISTED_BYTES,
    Change,
    Journal,
    appending,
    changing_hooks,
    extended,
)
from tartlet.host.link import HEAVY_WEIGHT, Link
from tartlet.host.models import Model
from tartlet.host.run import Resource, Run, may_block
from tartlet.host.sampling import Grammar
from tartlet.host.transfers import Loading, PendingSequence, Saving, Transfer
from tartlet.naming import check_kv_name
from tartlet_backend.graph.history import to_json
from tartlet_backend.graph.hooks import HookList, check_count
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.layout import ALL

__all__ = ["Page", "PendingSequence", "Sequence", "annotate", "unshare"]
MAX_NOTE = 16 << 20
HOOK_WEIGHT = 8  # For each byte of hooks, which the backend checks between its steps.
MAX_SHARE_SECONDS = 24 * 3600


class Sequence(Resource):
    def __init__(self, run: Run, link: Link) -> None:
        super().__init__(run)
        self.link = link
        self.id = next(link.ids)
        self.layout = HeldLayout(run.holdings(link))
        self.history = array("I")  # Its tokens.
        self.position_ids = array("I")
        self.variant = pb.Variant()  # Replaced, never changed: forks share it.
        self.hooks = HookState()
        self.edits = 0  # Counts its changes.
        self.compacted = 0  # The tokens that `compact` has removed, which still count for noise.
        self.lost = False  # The backend has restarted, and its KV can't be computed again.
        self._journal: Journal | None = None  # A plain history needs none.
        self._journal_when_compacted: Journal | None = None
        self._options: dict[str, Any] = {}  # What `configure` has set, besides the grammar.
        self._grammar: tuple[str, int] | None = None  # With its start.
        self._portions: dict[str, Portion] = {}  # For grammar and variant. Forks share it.
        # Set while a pass or a generation runs on it; ends that work with an error.
        self.abort: Callable[[TartletError], None] | None = None

    @staticmethod
    def create(run: Run, model: Model) -> "Sequence":
        sequence = Sequence(run, model.link)._announce()
        if run.trace:
            run.trace.open(sequence, "create")
        return sequence

    @staticmethod
    def join(run: Run, pages: list["Page"]) -> "Sequence":
        if len({page.link for page in pages}) != 1:
            raise invalid("pages to join must be at least one, and all of one model.")
        variants = {id(page.variant): page.variant for page in pages}.values()
        if any(variant != pages[0].variant for variant in variants):
            raise invalid("pages to join must have one adapter and one steering.")
        layout = HeldLayout(pages[0].layout.holdings)
        link = pages[0].link
        for page in pages:
            page.check_intact()
            layout.adopt(page.layout, 0)
        check_fits(link, layout, 0)
        portion = run.allowance.take(pages[0].variant.ByteSize())
        changes = (
            (start + offset, listed)
            for start, page in zip(layout.starts, pages, strict=False)
            for offset, listed in page.changes
        )
        hooks = HookState().changed(changes, run.allowance)
        sequence = Sequence(run, link)._announce()
        sequence.layout = layout
        sequence.compacted = max(page.compacted for page in pages)
        sequence._vary(pages[0].variant, portion)
        for page in pages:
            sequence.history += page.history
            sequence.position_ids += page.position_ids
        link.send(
            join={"sequence": sequence.id, "parts": [{"sequence": page.id} for page in pages]}
        )
        sequence.hooks = hooks
        sequence._send_hooks(hooks.history.to_json())
        if run.trace:
            run.trace.open(sequence, "join")
        return sequence

    def length(self) -> int:
        return len(self.history)

    def tokens(self) -> list[int]:
        return self.history.tolist()

    def is_plain(self) -> bool:
        return self.layout.is_plain

    def trace_number(self) -> int:
        return self.run.trace.number(self) if self.run.trace else 0

    def set_priority(self, priority: int) -> None:
        self._configure(priority=min(priority, self.run.settings.max_priority))

    def set_prefix_cache(self, enabled: bool) -> None:
        self._configure(prefix_cache=enabled)

    @may_block
    def set_adapter(self, name: str) -> Future[None] | None:
        def use(exact: str) -> None:
            self._vary(pb.Variant(adapter=exact, steering=self.variant.steering))

        return adapters.resolve(self.run.services, self.link, name, use)

    def adapter(self) -> str | None:
        return self.variant.adapter or None

    def set_steering(self, layer: int, vector: list[float]) -> None:
        self.link.require(Feature.RESIDUAL)
        if layer >= (layers := self.link.info.layers):
            raise invalid(f"cannot steer at layer {layer:,}: the last is {layers - 1}.")
        if len(vectors := self.vectors(vector, "a steering vector")) != 1:
            raise invalid(f"a steering vector must have {self.link.info.hidden_size:,} numbers.")
        steering = dict(self.variant.steering) | {layer: vectors[0]}
        self._vary(pb.Variant(adapter=self.variant.adapter, steering=steering))

    def set_grammar(self, grammar: Grammar | None) -> None:
        self.check_idle()
        portion = self.run.allowance.take(len(grammar.text) if grammar else 0)
        self._portions = self._portions | {"grammar": portion}
        self._grammar = (grammar.text, len(self.history)) if grammar else None
        self._send(configure={"sequence": self.id, "grammar": grammar.text if grammar else ""})

    def set_hooks(self, hooks: list[Graph]) -> None:
        self.check_idle()
        if any(graph.link is not self.link for graph in hooks):
            raise invalid(f"a hook was made for another model than {self.link.name}.")
        check_count(len(hooks))
        self._change_hooks(len(self.history), HookList([graph.finished() for graph in hooks]))

    def has_hooks(self) -> bool:
        return bool(self.hooks.history)

    def append(
        self, tokens: list[int], positions: list[int] | None = None, **extras: list[bytes]
    ) -> None:
        """`extras` are the fields of that name of the protocol's Append."""
        self.check_idle()
        if "embeddings" not in extras:
            self.link.codec.check(tokens)
        check_fits(self.link, self.layout, len(tokens))
        self.layout.check_room(len(tokens))
        if positions is not None:
            self._check_positions(positions, len(tokens))
        elif self.layout.visible[-1:] == [0]:  # The backend has forgotten the last position.
            positions = [self.next_position() + number for number in range(len(tokens))]
        if tokens:
            check_position(self.link, max(positions or [self.next_position() + len(tokens) - 1]))
            fields = {"tokens": tokens, "positions": positions} | extras
            is_unusual = positions is not None or bool(extras)
            if is_unusual or self._journal:
                self._record(appending(fields), may_begin=is_unusual)
            if is_unusual:
                self._note_unusual(positions or [], extras)
            self._send(append={"sequence": self.id} | fields)
            if self.run.trace:
                self.run.trace.append(self, tokens)
            self._extend(tokens, positions)

    def fork(self) -> "Sequence":
        branch = self._twin()
        if self.run.trace:
            self.run.trace.fork(branch, self)
        return branch

    def truncate(self, length: int) -> None:
        self.check_idle(even_if_lost=True)
        if length > len(self.history):
            raise invalid(f"cannot truncate to {length:,} tokens: there are {len(self.history):,}.")
        self.cut(length)

    def truncate_keeping_hooks(self, length: int) -> None:
        current = self.hooks.history.current
        self.truncate(length)
        if self.hooks.history.current is not current:
            self._change_hooks(length, current)

    def hide(self, start: int, stop: int) -> None:
        self.check_idle()
        length = len(self.history)
        if not start <= stop <= length:
            raise invalid(f"cannot hide from {start:,} to {stop:,}: there are {length:,} tokens.")
        if start == stop and Feature.HIDING in self.link.info.unsupported:
            return
        self.link.require(Feature.HIDING)
        self._record(Change("hide", {"start": start, "stop": stop}), may_begin=True)
        self.layout.hide(start, stop)
        self.edits += 1
        self._send(hide={"sequence": self.id, "start": start, "stop": stop})
        self.link.weight += HEAVY_WEIGHT
        if self.run.trace:
            self.run.trace.hide(self, start, stop)

    def pages(self) -> list["Page"]:
        self.check_intact()
        self.link.require(Feature.JOINING)
        numbers = [number for number, bits in enumerate(self.layout.visible) if bits]
        self.run.check_room(len(numbers) + 1)
        frozen = self._twin()  # A generation may be ahead of what the guest has read.
        self._send(compute=frozen.id)
        self.link.weight += HEAVY_WEIGHT
        pages = [Page(frozen, number) for number in numbers]
        frozen.drop()
        return pages

    def compact(self, keep: list[int], renumber: bool) -> "PendingSequence":
        self.check_intact()
        self.link.require(Feature.COMPACTING)
        if any(a >= b for a, b in pairwise(keep)):
            raise invalid("the indices to keep must ascend.")
        for index in keep:
            self.check_visible(index, "keep")
        positions = range(len(keep)) if renumber else [self.position_ids[index] for index in keep]
        if any(new != self.position_ids[index] for index, new in zip(keep, positions, strict=True)):
            self.link.require(Feature.RENUMBERING)
        state = pb.State(
            tokens=[self.history[index] for index in keep],
            positions=positions,
            variant=self.variant,
            compacted=self.compacted + len(self.history) - len(keep),
        )
        self.hooks.write_to(state, keep)
        order = pb.Compact(keep=keep, state=state)

        def make() -> Sequence:
            twin = self._twin()
            change = Change("recompact", {"compact": order}, 2 * order.ByteSize())
            twin._journal_when_compacted = twin._journal_with(change)
            return twin

        return PendingSequence(self.run, make, compact=order)

    def save(self, name: str, note: str) -> "Transfer":
        self.run.require("snapshots")
        return Saving(self.run, self.link, self._twin, check_kv_name(name), self.state(note))

    @staticmethod
    def load(run: Run, model: Model, name: str, expect: list[int] | None) -> "PendingSequence":
        run.require("snapshots")
        return Loading(
            run, model.link, Sequence.maker(run, model.link), check_kv_name(name), expect
        )

    def share(self, name: str, note: str, seconds: float) -> "Transfer":
        self.run.require("shares")
        if not 0 < seconds <= MAX_SHARE_SECONDS:
            raise invalid(f"a share lasts up to {MAX_SHARE_SECONDS:,} seconds, not {seconds:g}.")
        order = pb.Share(name=check_kv_name(name), seconds=seconds, state=self.state(note))
        order.most_pages = self.layout.holdings.limit
        return Transfer(self.run, self._twin, share=order)

    @staticmethod
    def take(run: Run, model: Model, name: str) -> "PendingSequence":
        run.require("shares")
        name = check_kv_name(name)
        return PendingSequence(run, Sequence.maker(run, model.link), take=name)

    def drop(self) -> None:
        if self.alive:
            super().drop()
            if self.abort:
                self.abort(TartletError("closed", "the sequence was closed while this ran on it."))
            self._send(drop=self.id)
            self.layout.truncate(0)
            self.hooks = HookState()
            self._journal = self._journal_when_compacted = None
            if self.run.trace:
                self.run.trace.close(self)

    def restore(self, link: Link) -> None:
        if link is not self.link:
            return
        is_plain = self.is_plain()
        options = {"priority": self.run.priority, "prefix_cache": True} | self._options
        replay = self.run.replay
        if not replay:
            with self.run.replaying(link):
                return self.restore(link)
        has_arrays = self._journal and self._journal.arrays <= replay.arrays
        self.lost = not (is_plain or (has_arrays and link.may_replay))
        if self.lost:
            self._journal = None
            return
        if is_plain:
            replay.play_plain(self._as_plain_history(), self.id, options)
        elif self._journal:
            replay.play(self._journal, self.id, options)
        replay.adapters.add(self.variant.adapter)
        if self._grammar:
            grammar, start = self._grammar
            self._send(configure={"sequence": self.id, "grammar": grammar, "grammar_start": start})

    # The rest is for passes, generations and transfers.

    @staticmethod
    def maker(run: Run, link: Link) -> Callable[[], "Sequence"]:
        return lambda: Sequence(run, link)._announce()

    def become(self, result: pb.Progress) -> None:
        """Takes on what a transfer has made of its twin in the backend."""
        check_position(self.link, max(result.state.positions, default=0))
        self._portions = {"variant": self.run.allowance.take(result.state.variant.ByteSize())}
        self.hooks = HookState.of_state(self.run, self.link, result.state)
        result.state.ClearField("arrays")
        self.layout.truncate(0)
        self.layout.fill_in(result.starts[:], result.visible[:])
        state = result.state
        self._grammar = None
        self._journal = self._journal_when_compacted
        self._journal_when_compacted = None
        self.history = array("I", state.tokens)
        self.position_ids = array("I", state.positions)
        self.variant = state.variant
        if not state.recomputable:
            self.layout.end_recomputable(0)
        self.compacted = state.compacted

    def compute_anew(self) -> None:
        """Lets go of its KV. It is `lost` if that can't be computed again."""
        self._send(drop=self.id)
        self.restore(self.link)

    def add_generated(self, tokens: list[int], were_fed: list[bool]) -> None:
        """For tokens that the backend has. Only it knows the vectors that hooks have fed."""
        if any(were_fed):
            self._journal = None
            self.layout.end_recomputable(len(self.history) + were_fed.index(True))
        if self._journal and tokens:
            self._record(appending({"tokens": tokens}))
        self._extend(tokens)

    def keep(self, first: int, indices: list[int]) -> None:
        """Of the computed tokens from `first` on, only these stay."""
        in_place = sum(index == destination for destination, index in enumerate(indices, first))
        first += in_place
        indices = indices[in_place:]
        if not indices:
            return self.cut(first)
        self.link.require(Feature.PICKING)
        tokens, positions = (
            [each[i] for i in indices] for each in (self.history, self.position_ids)
        )
        fields = {"first": first, "indices": indices}
        self._record(Change("keep", fields, LISTED_BYTES * len(indices)), may_begin=True)
        del self.history[first:], self.position_ids[first:]
        self.layout.truncate(first)
        self.layout.end_recomputable(first)
        if self.run.trace:
            self.run.trace.truncate(self, first)
            self.run.trace.append(self, tokens)
        self._extend(tokens, positions)
        self._send(keep={"sequence": self.id} | fields)

    def vectors(self, numbers: list[float], name: str) -> list[bytes]:
        size = self.link.info.hidden_size
        if len(numbers) % size:
            raise invalid(f"{name} must have {size:,} numbers, but there are {len(numbers):,}.")
        if not math.isfinite(sum(numbers)):
            raise invalid(f"{name} holds NaN or infinity.")
        return [
            array("f", numbers[at : at + size]).tobytes() for at in range(0, len(numbers), size)
        ]

    def cut(self, length: int) -> None:
        del self.history[length:], self.position_ids[length:]
        self.layout.truncate(length)
        self._record(Change("truncate", {"length": length}))
        self.hooks = self.hooks.truncated(length)
        self.edits += 1
        self._send(truncate={"sequence": self.id, "length": length})
        if self._grammar and length < self._grammar[1]:
            self._grammar = None
        if self.lost and self.alive and self.layout.recomputable_prefix == ALL:
            self.restore(self.link)
        if self.run.trace:
            self.run.trace.truncate(self, length)

    def check_intact(self) -> None:
        if self.lost:
            raise self.link.kv_lost("the KV that this guest has built by hand")

    def check_idle(self, even_if_lost: bool = False) -> None:
        if not self.alive:
            raise TartletError("closed", "the sequence is closed.")
        if self.lost and not even_if_lost:
            self.check_intact()
        if self.abort:
            raise TartletError(
                "busy", "a pass or a generation is running on this sequence. Await it, or fork."
            )

    def check_visible(self, index: int, purpose: str) -> None:
        if index >= len(self.history):
            raise invalid(f"cannot {purpose} index {index:,} of {len(self.history):,} tokens.")
        if not self.layout.is_visible(index):
            raise invalid(f"cannot {purpose} index {index:,}: that token is hidden.")

    def _twin(self) -> "Sequence":
        """A fork for the host's own use, which a trace doesn't show."""
        twin = Sequence(self.run, self.link)
        twin.history = self.history[:]
        twin.position_ids = self.position_ids[:]
        twin.variant = self.variant
        twin.hooks = self.hooks
        twin.layout = self.layout.copy()
        twin.lost = self.lost
        twin._journal = self._journal
        if self._journal:
            self._journal.forked_at = len(self.history)
        twin.compacted = self.compacted
        twin._options = self._options
        twin._grammar = self._grammar
        twin._portions = self._portions
        self.link.weight += len(self.layout.visible)
        self._send(fork={"sequence": twin.id, "parent": self.id, "length": len(self.history)})
        return twin

    def _extend(self, tokens: list[int], positions: list[int] | None = None) -> None:
        first = self.next_position()
        self.history.extend(tokens)
        self.position_ids.extend(positions or range(first, first + len(tokens)))
        self.layout.grow(len(tokens))
        self.edits += 1

    def _record(self, change: Change, may_begin: bool = False) -> None:
        """`may_begin` is for a change that is about to make it more than a plain history."""
        needs_none = self.layout.recomputable_prefix == ALL and not may_begin
        self._journal = None if needs_none else self._journal_with(change)

    def _journal_with(self, change: Change) -> Journal | None:
        allowance = self.run.journal_allowance
        if self.layout.recomputable_prefix == ALL:
            return extended(None, [*self._as_plain_history(), change], allowance, self.link)
        return self._journal and extended(self._journal, [change], allowance, self.link)

    def _as_plain_history(self) -> list[Change]:
        hooks = self.hooks.history
        return [
            Change("configure", {"variant": self.variant}),
            Change("append", {"tokens": self.history[:]}, 4 * len(self.history)),
            changing_hooks(hooks.to_json(), (change.hooks for change in hooks)),
        ]

    def _vary(self, variant: pb.Variant, portion: Portion | None = None) -> None:
        self.check_idle()
        if self.history:
            raise invalid("an adapter and steering are chosen while a sequence is empty.")
        portion = portion or self.run.allowance.take(variant.ByteSize())
        self.variant = variant
        self._portions = self._portions | {"variant": portion}
        self._record(Change("configure", {"variant": variant}))
        self._send(configure={"sequence": self.id, "variant": variant})

    def _change_hooks(self, start: int, hooks: HookList) -> None:
        self.hooks = self.hooks.changed([(start, hooks)], self.run.allowance)
        changes = to_json([(start, hooks)])
        self._record(changing_hooks(changes, [hooks]))
        self._send_hooks(changes)

    def _send_hooks(self, changes: str) -> None:
        if changes:
            self._send(configure={"sequence": self.id, "hooks": changes})
            self.link.weight += HOOK_WEIGHT * len(changes)

    def _configure(self, **options: Any) -> None:
        self._options = self._options | options
        self._send(configure={"sequence": self.id} | options)

    def _send(self, **command: Any) -> None:
        if not self.lost:
            self.link.send(**command)

    def _note_unusual(self, positions: list[int], extras: dict[str, list[bytes]]) -> None:
        """For tokens that are about to be appended."""
        self.layout.note_positions(positions)
        for each in extras.values():
            marked = (index for index, extra in enumerate(each, len(self.history)) if extra)
            self.layout.end_recomputable(next(marked, ALL))

    def _announce(self) -> "Sequence":
        self._send(create={"sequence": self.id, "run": self.run.number_in(self.link)})
        return self

    def state(self, note: str) -> pb.State:
        self.check_intact()
        if json_size(note) > MAX_NOTE:
            raise TartletError("limit-exceeded", f"a note may have {MAX_NOTE >> 20} MiB.")
        bounds = pairwise([-1, *self.layout.visible_indices(), len(self.history)])
        hidden = [edge for a, b in bounds if a + 1 < b for edge in (a + 1, b)]
        state = pb.State(
            tokens=self.history,
            positions=self.position_ids,
            hidden=hidden,
            note=note,
            variant=self.variant,
            recomputable=self.layout.recomputable_prefix == ALL,
            compacted=self.compacted,
        )
        return self.hooks.write_to(state)

    def next_position(self) -> int:
        return self.position_ids[-1] + 1 if self.position_ids else 0

    def _check_positions(self, positions: list[int], count: int) -> None:
        if len(positions) != count:
            raise invalid(f"there are {len(positions):,} positions for {count:,} tokens.")
        end = max(self.link.info.context_length, self.next_position() + count)
        if positions and max(positions) >= end:
            raise invalid(f"position {max(positions):,} is out of range: the last is {end - 1:,}.")


def annotate(
    run: Run, sequence: int, label: str | None, score: float | None, chosen: bool | None
) -> None:
    if run.trace and sequence:
        run.trace.annotate(sequence, label, score, chosen)


def unshare(run: Run, model: Model, name: str) -> None:
    run.require("shares")
    name = check_kv_name(name)
    model.link.send(unshare={"run": run.number_in(model.link), "name": name})


class Page(Sequence):
    """In the backend, a sequence of one page."""

    def __init__(self, whole: Sequence, number: int) -> None:
        super().__init__(whole.run, whole.link)
        span = slice(*whole.layout.starts[number : number + 2])
        self.history = whole.history[span]
        self.position_ids = whole.position_ids[span]
        self.variant = whole.variant
        self.compacted = whole.compacted
        self.changes = whole.hooks.history.between(span.start, span.stop)  # Of its hooks.
        self.layout.adopt(whole.layout, number)
        self._announce()
        self._send(join={"sequence": self.id, "parts": [{"sequence": whole.id, "page": number}]})

    def positions(self) -> list[int]:
        return self.position_ids.tolist()

    def visible(self) -> list[bool]:
        return list(map(self.layout.is_visible, range(len(self.history))))
