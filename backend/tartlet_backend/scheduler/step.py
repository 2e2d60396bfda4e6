"""One step as a transaction: its plan, and how to commit it or take it back."""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from tartlet_backend.graph.hooks import Chain
from tartlet_backend.kv.evictor import Evictor
from tartlet_backend.kv.page import NOWHERE, RESERVED_BLOCKS, SCRAP_SLOT, Page
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.plan import NO_FEED, OFFSET, PLACEHOLDER, SLOT, StepPlan
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.hooks import NO_READOUT, HookedRow
from tartlet_backend.plan.readouts import GREEDY, Attended
from tartlet_backend.protocol import EMBEDDED, TartletError
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.constraints import CountSlots
from tartlet_backend.scheduler.decode_rows import Chosen, DecodeRows, Row
from tartlet_backend.scheduler.hooks import HookBudget
from tartlet_backend.scheduler.request import Request
from tartlet_backend.scheduler.state_runs import StateRuns


class ScheduledRequest(NamedTuple):
    """A request's part of a step."""

    request: Request
    token_count: int
    readouts: range  # Among the plan's.
    is_last_chunk: bool  # Nothing more of it is left to launch.


class HookedToken(NamedTuple):
    request: Request
    chains: list[Chain]
    token_index: int
    page: Page
    at: int
    is_new: bool  # The step writes its KV, and doesn't only run it again for a readout.


class Step:
    """Pages count as computed from the moment their rows join the step.

    Each layer stores the KV of all rows before it attends, so a chunk can already read what
    another chunk of the same step writes.
    """

    def __init__(
        self,
        number: int,
        evictor: Evictor,
        window: int | None,
        decode_rows: DecodeRows,
        count_slots: CountSlots,
        budget: Budget,
    ) -> None:
        self.number = number
        self.evictor = evictor
        self.pool = evictor.pool
        self.window = window
        self._decode_rows = decode_rows
        self._count_slots = count_slots
        self._builder = PlanBuilder()
        self._chosen = Chosen()
        self.hook_budget = HookBudget(budget.hooks)
        self.budget = budget
        self._rates = budget.rates
        states = self.pool.states
        self.runs = states and StateRuns(states, number, budget.checkpoint_interval)

        self.admitted: list[Request] = []  # Those that fit on the device together.
        self.tried: list[Request] = []  # Those that it has tried to add.
        self.scheduled: list[ScheduledRequest] = []  # Those that `add` has taken,
        self.decoding = self._chosen.requests  # and then those that `add_newest_tokens` has.
        self.starved: list[Request] = []  # Those for which no block could be found.
        self.unmasked: list[Request] = []  # Those whose masks wait for the last step's tokens.
        self.withdrawn: set[Request] = set()  # Those whose readouts will be ignored.
        self.has_changed = False  # It has refused a starved request, or has made room for one.

        self.hooked: dict[int, HookedToken] = {}  # By row.

        self._hooked_rows: list[HookedRow] = []
        self._newest_hooked: dict[int, HookedToken] = {}  # By their order in `decoding`.
        self._embedded: list[int] = []
        self._computed_before: list[tuple[Page, int]] = []
        self._copied: list[Page] = []
        self._spare_slots = range(PAGE_SIZE, RESERVED_BLOCKS * PAGE_SIZE)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduled or self.decoding or self._copied)

    @property
    def ends_its_requests(self) -> bool:
        return not self.decoding and all(each.is_last_chunk for each in self.scheduled)

    @property
    def token_count(self) -> int:
        return self._builder.row_count + len(self.decoding)

    @property
    def readout_count(self) -> int:
        return self._builder.readout_count + len(self.decoding)

    def add(self, request: Request, rows: int, readouts: int) -> None:
        """Adds as much of a request as the limits and the pool allow."""
        self.tried.append(request)
        sequence = request.sequence
        if request.reservation is not None and request.growing is request.reservation:
            return self._add_reservation(request, request.reservation)
        builder = self._builder
        first_row = builder.row_count
        first_readout = builder.readout_count
        self._decode_rows.release(request)
        # Such a token goes from the step in flight straight into this one.
        if on_device := request.token_is_on_device:
            sequence.append_token(PLACEHOLDER)
        self.evictor.protect(sequence.pages)
        blocks: list[int] = []
        if not self._add_rows(request, first_row + rows, readouts, blocks):
            self.starved.append(request)
        self._end_chunk(sequence, blocks)
        if self.runs:
            self.runs.end(sequence)
        count = builder.row_count - first_row
        if on_device and not count:
            sequence.truncate(len(sequence) - 1)
        request.fully_launched = (
            request.launched == request.spec.total
            and sequence.first_waiting_page() == len(sequence.pages)
            and request.reservation is None
        )
        if request.spec.needs_eager_step and builder.readout_count > first_readout:
            request.run.charge(self._rates.eager_step)
        if count or request.fully_launched:
            mine = range(first_readout, builder.readout_count)
            self.scheduled.append(ScheduledRequest(request, count, mine, request.fully_launched))

    def add_newest_tokens(self, generations: list[Request]) -> list[Request]:
        """A short way through `add` for most rows: the newest token of a generation that is under
        way, in a page of its own. Gives the others, whose rows are still to be added.

        This loop and `Receiver.receive_decoded` are most of the host's time for a step.
        """
        self.tried += generations
        chosen = self._chosen
        rows = self._decode_rows.rows
        pool = self.pool
        protect = self.evictor.protect
        runs = self.runs
        others = []
        for request in generations:
            sequence = request.sequence
            if on_device := request.launched > request.report.received:
                sequence.append_token(PLACEHOLDER)
            page = sequence.pages[-1]
            at = page.computed
            row = rows.get(request)
            is_own = page.references == 1 and at + 1 == len(page.tokens)
            if not (is_own and row and row.last_page is page and row.moves == pool.moves):
                row = self._prepare_row(request) if is_own else None
            if runs and row and not runs.reserve_newest(sequence):
                row = None
            has_more = self.window or not request.is_plain
            if not row or (has_more and not self._describe_newest(request, page, at)):
                if runs:
                    runs.end(sequence)
                if on_device:
                    sequence.truncate(len(sequence) - 1)
                others.append(request)
                continue
            if runs:
                runs.add_newest(sequence)
            protect(sequence.pages)
            row.page_table[-1] |= 1 << at
            page.computed = at + 1
            page.written_in = self.number
            self._computed_before.append((page, at))

            if not on_device:
                chosen.tokens[len(chosen.rows)] = page.tokens[at]
            chosen.requests.append(request)
            chosen.rows.append(row)
            chosen.feeds.append(request.last_readout if on_device else NO_FEED)
            request.launched += 1
        return others

    def plan(self) -> StepPlan:
        """Once, when all is added."""
        for number, request in enumerate(self.decoding, self._builder.readout_count):
            request.last_readout = number
        decoding = self._decode_rows.advance(self._chosen) if self.decoding else None
        first_row = self._builder.row_count
        for number, token in self._newest_hooked.items():
            self._add_hooks(token, first_row + number, token.request.last_readout)
        plan = self._builder.build(decoding)
        plan.hooks = self._hooked_rows
        plan.embedded = self._embedded
        plan.given_runs = self.runs.plan() if self.runs else None
        return plan

    def commit(self, hook_seconds: Mapping[int, float]) -> None:
        # The host's time says little of work that a GPU, or a CPU's recording, does later.
        for row, token in self.hooked.items():
            estimate = sum(self._rates.of_hooks(chain.cost) for chain in token.chains)
            token.request.run.charge(max(estimate, hook_seconds.get(row, 0)))
        for page in self._copied:
            self.pool.release_source(page)

    def suspects(self) -> list[Request]:
        """Those that may have made it fail."""
        left_out = set(self.starved) - {each.request for each in self.scheduled}
        return [request for request in self.tried if request not in left_out] or self.admitted

    def roll_back(self) -> None:
        if self.runs:
            self.runs.roll_back()
        for page, computed in self._computed_before:
            self.pool.forget_kv(page, computed)
        self.pool.epoch += 1
        self.pool.moves += 1

    def _add_reservation(self, request: Request, reservation: Sequence) -> None:
        """Its pages count as computed, so that they are kept and lost as a prompt's are."""
        self.evictor.protect(reservation.pages)
        for page in reservation.pages:
            if not self.evictor.allocate(page, reservation):
                return self.starved.append(request)
            request.rows_since_result += PAGE_SIZE - page.computed
            page.computed = PAGE_SIZE
        request.fully_launched = True
        self.scheduled.append(ScheduledRequest(request, 0, range(0), True))

    def _prepare_row(self, request: Request) -> Row | None:
        """For a generation whose row is missing or stale, or whose newest token begins a page."""
        row = self._decode_rows.rows.get(request)
        pages = request.sequence.pages
        page = pages[-1]
        begins_page = row and not page.computed and pages[-2:-1] == [row.last_page]
        if not (row and begins_page and row.moves == self.pool.moves):
            row = self._decode_rows.make_row(request)
        if row and not page.computed:
            self.evictor.protect(pages)
            if page.source is not None or not self.evictor.allocate(page, request.sequence):
                return None
            self._decode_rows.add_page(row, page)
        return row

    def _describe_newest(self, request: Request, page: Page, at: int) -> bool:
        """Notes what its persistent row doesn't hold. False if its hooks must wait."""
        chosen = self._chosen
        number = len(chosen.rows)
        sequence = request.sequence
        index = len(sequence) - 1
        if request.hooks:
            chains = request.hooks.chains(index, is_readout=True)
            if not self.hook_budget.take(chains):
                return False
            self._newest_hooked[number] = HookedToken(request, chains, index, page, at, True)
            if page.extras and (extra := page.extras.get(at)):
                chosen.embeddings[number] = extra.embedding
        if self.window:
            chosen.window_starts[number] = self._window_start(sequence, index)
        if sequence.variant:
            chosen.variants.setdefault(sequence.variant, []).append(number)
        if request.has_options:
            self._note_readout(request)
            if options := request.next_options(index, self._count_slots):
                chosen.options[number] = options
        return True

    def _add_hooks(self, token: HookedToken, row: int, readout: int) -> None:
        assert token.request.hooks
        self.hooked[row] = token
        where = self.number, row, readout, token.token_index
        self._hooked_rows += token.request.hooks.rows(token.chains, *where)

    def _add_rows(self, request: Request, row_limit: int, readouts: int, blocks: list[int]) -> bool:
        """Returns False if it stopped for lack of a block."""
        sequence = request.sequence
        builder = self._builder
        wanted = request.next_indices(readouts + 1)
        # Tokens stop short of a readout that is over the limit: it would have to be run again.
        end = wanted.pop() if len(wanted) > readouts else len(sequence)
        wanted.reverse()
        first = sequence.first_waiting_page()
        if wanted:
            first = min(first, sequence.page_of(wanted[-1]))
        if first == len(sequence.pages):
            return True
        resumed = None  # With states, all tokens from this index on run, computed or not.
        if self.runs:
            if (resumed := self.runs.begin(request)) is None:
                return True
            first = min(first, sequence.page_of(resumed))
            if sequence.first_waiting_page() == len(sequence.pages):
                end = wanted[0] + 1
        blocks += [page.block for page in sequence.pages[:first]]
        if NOWHERE in blocks:
            if not all(self.evictor.allocate(page, sequence) for page in sequence.pages[:first]):
                return False
            blocks[:] = [page.block for page in sequence.pages[:first]]

        for number, own in enumerate(sequence.pages[first:], first):
            start = sequence.starts[number]
            if builder.row_count >= row_limit or start >= end:
                break
            fill = min(sequence.starts[number + 1], end) - start
            page, fill = self._prepare(sequence, own, fill)
            if not fill:
                return page.block != NOWHERE
            blocks.append(page.block)
            computed = start + min(page.computed, fill)
            indices = reversed(wanted) if resumed is None else range(max(start, resumed), computed)
            again = [index - start for index in takewhile(computed.__gt__, indices)]
            for at in [*again, *range(page.computed, fill)]:
                is_readout = wanted[-1:] == [start + at]
                if builder.row_count >= row_limit:
                    return True
                if not self._add_row(request, page, blocks, at, is_readout):
                    return True
                if is_readout:
                    attended = None
                    if request.spec.probes and request.spec.probes.attention:
                        attended = self._attended(sequence, page, blocks, at)
                    self._add_readout(request, wanted.pop(), attended)
                if self.runs and not self.runs.add_row(sequence, page, at, start + at):
                    return True
            if page is not own:
                break
        return True

    def _prepare(self, sequence: Sequence, page: Page, fill: int) -> tuple[Page, int]:
        """The page to work on and how far; 0 if the work must wait.

        A copy needs its source computed by an earlier step. Until then the work is the source.
        """
        while (source := page.source) is not None and page.computed == 0:
            needed = min(fill, page.inherited)
            if source.computed < needed:
                page = source
                fill = needed
                continue
            if source.written_in == self.number:
                return source, 0
            if not self.evictor.allocate(page, sequence):
                return page, 0
            if source.block == NOWHERE:
                self.pool.store.swap_in(source.swap_slot, page.block)
            else:
                self.evictor.protect([source])
                self._builder.copies.append((source.block, page.block))
            self._copied.append(page)
            page.irreplaceable |= source.irreplaceable
            self._write(page, min(page.inherited, source.computed))
        if not self.evictor.allocate(page, sequence):
            return page, 0
        self.evictor.protect([page])
        return page, fill

    def _add_row(
        self, request: Request, page: Page, blocks: list[int], at: int, is_readout: bool
    ) -> bool:
        builder = self._builder
        sequence = request.sequence
        number = len(blocks) - 1
        index = sequence.starts[number] + at
        offset = number * PAGE_SIZE + at
        token = page.tokens[at]
        extra = page.extras.get(at) if page.extras else None
        # A token that is run again for a readout leaves its KV alone, since others may share it. If
        # the token now sees other things than it did, it needs fresh KV of its own for this step.
        stale = at < page.computed and index >= sequence.recomputable_prefix and not self.runs
        if stale and not self._spare_slots:
            return False
        if request.hooks and (chains := request.hooks.chains(index, is_readout)):
            if not self.hook_budget.take(chains):
                return False
            readout = builder.readout_count if is_readout else NO_READOUT
            hooked = HookedToken(request, chains, index, page, at, at >= page.computed)
            self._add_hooks(hooked, builder.row_count, readout)
        # Such a row, and one with a mask, is a chunk by itself, with visibility bits of its own.
        if alone := stale or (extra and extra.unseen):
            self._end_chunk(sequence, blocks)
        if stale:
            slot = self._spare_slots[-1]
            self._spare_slots = self._spare_slots[:-1]
            offset = len(blocks) * PAGE_SIZE + slot % PAGE_SIZE
        elif at < page.computed:
            slot = SCRAP_SLOT
        else:
            slot = page.block * PAGE_SIZE + at
            self._write(page, at + 1)
        if extra and extra.embedding:
            builder.embeddings[builder.row_count] = extra.embedding
        if token == EMBEDDED:
            token = 0
            self._embedded.append(builder.row_count)
            if not extra:
                message = f"index {index:,} is an embedding that was not kept. Append something."
                request.constraints.refusal = TartletError("invalid-argument", message)
        if sequence.variant:
            builder.variants.setdefault(sequence.variant, []).append(builder.row_count)
        is_placeholder = request.token_is_on_device and index == len(sequence) - 1
        feed = request.last_readout if is_placeholder else NO_FEED
        window_start = self._window_start(sequence, index)
        builder.add_row(token, page.positions[at], slot, offset, window_start, feed)
        if alone:
            table = blocks
            visible = _visible_before(sequence, page, number, at)
            if stale:
                table = [*blocks, slot // PAGE_SIZE]
                visible = [*visible, 0]
            visible[-1] |= 1 << offset % PAGE_SIZE
            builder.end_chunk(table, visible)
        return True

    def _add_readout(self, request: Request, index: int, attended: Attended | None) -> None:
        """For the row that has just been added."""
        spec = request.spec
        self._note_readout(request)
        options = request.next_options(index, self._count_slots, attended)
        request.last_readout = self._builder.readout_count
        request.launched += 1
        self._builder.add_readout(spec.noise_index(index), spec.sampling or GREEDY, options)

    def _note_readout(self, request: Request) -> None:
        if request.spec.listed:
            request.run.charge(request.spec.listed * self._rates.listed)
        if request.token_is_on_device and request.has_grammar:
            self.unmasked.append(request)

    def _window_start(self, sequence: Sequence, index: int) -> int:
        oldest = index + 1 - self.window if self.window else 0
        return sequence.offset_of(oldest) if oldest > 0 else 0

    def _attended(self, sequence: Sequence, page: Page, blocks: list[int], at: int) -> Attended:
        """For the row that has just been added."""
        index = sequence.starts[len(blocks) - 1] + at
        slot = self._builder.of_last_row(SLOT)
        slots = {
            sequence.starts[number] + within: blocks[number] * PAGE_SIZE + within
            for number, bits in enumerate(_visible_before(sequence, page, len(blocks) - 1, at))
            for within in range(PAGE_SIZE)
            if bits >> within & 1
        }
        slots[index] = page.block * PAGE_SIZE + at if slot == SCRAP_SLOT else slot
        return Attended(list(slots), list(slots.values()), index + 1 - (self.window or index + 1))

    def _end_chunk(self, sequence: Sequence, blocks: list[int]) -> None:
        if self._builder.chunk_is_open:
            last_page, last_at = divmod(self._builder.of_last_row(OFFSET), PAGE_SIZE)
            visible = sequence.visible[: last_page + 1]
            visible[-1] &= (2 << last_at) - 1  # Later slots may not be written yet.
            self._builder.end_chunk(blocks[: last_page + 1], visible)

    def _write(self, page: Page, computed: int) -> None:
        if page.written_in != self.number:
            page.written_in = self.number
            self._computed_before.append((page, page.computed))
        page.computed = computed


def _visible_before(sequence: Sequence, page: Page, number: int, at: int) -> list[int]:
    """The visibility bits of the earlier tokens, as one token sees them."""
    visible = sequence.visible[: number + 1]
    index = sequence.starts[number] + at
    visible[-1] &= (1 << at) - 1
    unseen = page.extras[at].unseen if page.extras and at in page.extras else 0
    for distance in range(min(unseen.bit_length(), index)):
        if unseen >> distance & 1:
            earlier = sequence.page_of(index - 1 - distance)
            visible[earlier] &= ~(1 << index - 1 - distance - sequence.starts[earlier])
    return visible
