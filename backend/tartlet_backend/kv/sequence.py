"""A token history as a list of views of pages."""

import copy
from array import array
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Protocol

from tartlet_backend.grammar.masks import GrammarState
from tartlet_backend.graph.history import History
from tartlet_backend.kv.owner import Owner
from tartlet_backend.kv.page import GAP, Extra, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.standing import Standing
from tartlet_backend.kv.trail import Trail, nearest
from tartlet_backend.plan import Variant
from tartlet_backend.protocol import EMBEDDED
from tartlet_backend.protocol.layout import PAGE_SIZE, Layout


class Job(Protocol):
    """Work that computes pages in the context in which they were made."""

    @property
    def done(self) -> bool: ...

    @property
    def failure(self) -> tuple[str, str] | None: ...


class Arrival(NamedTuple):
    waiting: int  # The tokens that were still to be computed,
    traded: int  # those of them that now lie in the cache's pages,
    again: int  # and those of these that a fork has been given before.


class Failed(NamedTuple):
    """In place of a job: all later work on the sequence fails so."""

    failure: tuple[str, str]
    done: bool = True


class Sequence(Layout):
    """Changes take effect at once and can't fail: none of them needs device memory."""

    def __init__(self, pool: Pool, owner: Owner, priority: int, scope: Hashable | None) -> None:
        """`scope` names the prefix cache's tree that it uses, if any."""
        super().__init__()
        self.pool = pool
        self.owner = owner
        self.priority = priority
        self.scope = scope
        self.pages: list[Page] = []
        self.variant: Variant | None = None
        self.grammar_state: GrammarState | None = None
        self.hooks = History()
        self.awaits: list[Job] = []
        # After a renumbering: its first tokens as they were computed, at their first positions.
        # The next one rotates these keys, so that rounding errors don't add up.
        self.originals: Sequence | None = None
        self.expendable = False  # True of such originals: they go before a request would fail.
        self.is_stale = False  # Some of its KV may be of older weights.
        self.standing = Standing()
        self.trail = Trail(pool.states) if pool.states else None
        self._computed_pages = 0  # At least so many leading pages are computed, in `_epoch`.
        self._epoch = pool.epoch
        self._path: list[Page] = []  # The cache's node for each of its leading pages.
        # Its first tokens, up to the last hidden one, since a gap has none. Forks share this.
        self._remembered = array("I")
        pool.sequences[self] = None

    def offset_of(self, index: int) -> int:
        """Where a token lies when the pages are laid end to end, each PAGE_SIZE wide."""
        number = self.page_of(index)
        return number * PAGE_SIZE + min(index - self.starts[number], PAGE_SIZE - 1)

    def first_waiting_page(self) -> int:
        """The number of the first page with a token to compute, or else the number of pages."""
        number = self._computed_pages if self._epoch == self.pool.epoch else 0
        while number < len(self.pages) and self.pages[number].computed >= self.fill(number):
            number += 1
        self._computed_pages = number
        self._epoch = self.pool.epoch
        return number

    def waiting_tokens(self) -> int:
        numbers = range(self.first_waiting_page(), len(self.pages))
        return sum(max(0, self.fill(number) - self._have(self.pages[number])) for number in numbers)

    def tokens_from_first_waiting(self) -> int:
        """At least `waiting_tokens`, and in constant time."""
        if (first := self.first_waiting_page()) == len(self.pages):
            return 0
        return max(0, len(self) - self.starts[first] - self._have(self.pages[first]))

    def pages_freed_from(self, number: int) -> int:
        """Those that it alone keeps in use, from this page on."""
        return sum(
            page.has_memory and page.references == 1 + (page.parent is not None)
            for page in self.pages[number:]
        )

    def note_use(self) -> None:
        """Its pages are then the last of their priority to be swapped."""
        self.pool.used.pop(self, None)
        if self.pages:
            self.pool.used[self] = None

    def append(self, tokens: Iterable[int], positions: Iterable[int] = ()) -> None:
        """Without positions, the last token must not lie in a gap."""
        tokens = list(tokens)
        if not (positions := list(positions)):
            first = self.pages[-1].positions[self.fill(len(self.pages) - 1) - 1] + 1 if self else 0
            positions = list(range(first, first + len(tokens)))
        else:
            self.note_positions(positions)
        if free := self.free_in_last_page() if tokens else 0:
            page = self._own_last_page()
            page.tokens += tokens[:free]
            page.positions += positions[:free]
        for at in range(free, len(tokens), PAGE_SIZE):
            self.pages.append(Page(tokens[at : at + PAGE_SIZE], positions[at : at + PAGE_SIZE]))
        self.grow(len(tokens))

    def append_token(self, token: int) -> None:
        """`append` for one, with a short way for the usual case."""
        page = self.pages[-1]
        fill = self.starts[-1] - self.starts[-2]
        if fill == PAGE_SIZE and page is not GAP:
            self.pages.append(Page([token], [page.positions[-1] + 1]))
            return self.add_page(1, 1)
        if page.references > 1 or fill != len(page.tokens):
            return self.append([token])
        page.tokens.append(token)
        page.positions.append(page.positions[-1] + 1)
        self.starts[-1] += 1
        self.visible[-1] |= 1 << fill
        if self._computed_pages == len(self.pages):
            self._computed_pages -= 1

    def has_kv_of(self, index: int, page: Page) -> bool:
        """Whether its token at an index lies in this page, or was copied from there."""
        if index >= len(self):
            return False
        own, at = self.locate(index)
        while own is not page and own.source is not None and at < own.inherited:
            own = own.source
        return own is page

    def forget_kv(self, index: int) -> None:
        """Its tokens from an index on count as not computed."""
        number = self.page_of(index)
        for page, start in zip(self.pages[number:], self.starts[number:], strict=False):
            if page is not GAP:
                self.pool.forget_kv(page, max(0, index - start))

    def set_extra(self, index: int, extra: Extra) -> None:
        """For a token that has just been appended."""
        page, at = self.locate(index)
        page.extras = (page.extras or {}) | {at: extra}
        self.end_recomputable(index)

    def locate(self, index: int) -> tuple[Page, int]:
        number = self.page_of(index)
        return self.pages[number], index - self.starts[number]

    def tokens(self, start: int, stop: int) -> list[int]:
        """The hidden ones too."""
        remembered = self._remembered[start:stop].tolist()
        if (start := start + len(remembered)) >= stop:
            return remembered
        first = self.page_of(start)
        tokens = list[int]()
        for number in range(first, self.page_of(stop - 1) + 1):
            tokens += self.pages[number].tokens[: self.fill(number)]
        return remembered + tokens[start - self.starts[first] : stop - self.starts[first]]

    def fed_vectors(self, indices: Iterable[int]) -> dict[int, bytes]:
        """Of these visible tokens, counted from 0: the inputs that hooks gave in their place.

        With states, any token may have to run again, so embeddings count too.
        """
        return {
            number: extra.embedding
            for number, (page, at) in enumerate(map(self.locate, indices))
            if page.extras and (extra := page.extras.get(at))
            if extra.embedding and (self.trail or page.tokens[at] != EMBEDDED)
        }

    def visible_tokens(self, stop: int) -> list[int]:
        tokens = self.tokens(0, stop)
        if self.recomputable_prefix >= stop:
            return tokens
        return [tokens[index] for index in self.visible_indices() if index < stop]

    def fork(self, length: int) -> "Sequence":
        branch = copy.copy(self)
        for name in ("pages", "starts", "visible", "awaits", "_path"):
            setattr(branch, name, getattr(self, name).copy())
        branch.standing = Standing(self.standing.seated)  # It has the same pages.
        if self.expendable:
            self.owner.expendable[branch] = None
        for page in branch.pages:
            page.references += 1
        branch.grammar_state = self.grammar_state.copy() if self.grammar_state else None
        if self.originals is not None:
            branch.originals = self.originals.fork(min(length, len(self.originals)))
        self.pool.sequences[branch] = None
        branch.trail = self.trail and self.trail.copy()
        branch.truncate(length)
        for each in (branch, self) if length == len(self) else (branch,):
            if each.trail and length > 1:  # Before the last token, which a readout runs again.
                each.trail.hold(each.pages, length - 1)
                each.trail.advance(length - max(1, each.tokens_from_first_waiting()))
        return branch

    def truncate(self, length: int) -> None:
        super().truncate(length)
        if self.trail:
            self.trail.truncate(length)
        del self._path[length // PAGE_SIZE :]
        self.is_stale &= length > 0
        self.hooks = self.hooks.truncated(length)
        if length < len(self._remembered):
            self._remembered = self._remembered[:length]
        if self.originals and length < len(self.originals):
            self.originals.truncate(length)
        if self.grammar_state and length < self.grammar_state.start:
            self.grammar_state = None

    def hide(self, start: int, stop: int) -> None:
        """All its tokens must be computed, or be in the hands of a job that it awaits."""
        if start < stop:
            self._remember(stop)
            del self._path[start // PAGE_SIZE :]
            keep_for_good(self.pages[self.page_of(start) :])
            super().hide(start, stop)

    def adopt(self, other: "Sequence", numbers: Collection[int]) -> None:
        """Appends pages of another sequence as they are. The same holds for them as for `hide`.

        Unless it takes them all into an empty sequence, they need `keep_for_good`.
        """
        if not self:
            self._remembered = other._remembered if len(numbers) == len(other.pages) else array("I")
        for number in numbers:
            self.end_recomputable(len(self))
            other.pages[number].references += 1
            self.pages.append(other.pages[number])
            self.add_page(other.fill(number), other.visible[number])
            if other.visible[number].bit_count() < other.fill(number):  # It may become a gap.
                self._remember(len(self))
        self.is_stale |= other.is_stale
        if other.trail:  # It takes all of them.
            self.trail = other.trail.copy()
        self.awaits += [job for job in other.awaits if job not in self.awaits]

    def close(self) -> None:
        if self.trail:
            self.trail.leave_to_cache(self.pages)
        self.truncate(0)
        self.hooks = History()
        self.pool.sequences.pop(self, None)
        self.pool.used.pop(self, None)
        self.owner.expendable.pop(self, None)
        self.set_originals(None)

    def forfeit(self, failure: tuple[str, str]) -> None:
        """Lets go of all its KV. If that can't be computed again, later work gets this failure."""
        if self.trail:
            self.trail.truncate(0)
        pages = self.pages
        self.pages = [
            page if page is GAP else Page(page.tokens[:], page.positions[:], page.extras)
            for page in pages
        ]
        self._path = []
        self._computed_pages = 0
        for page in reversed(pages):
            self.pool.release(page)
        self.pool.moves += 1
        self.set_originals(None)
        if not self.is_plain:
            self.awaits = [Failed(failure)]

    def set_expendable(self, expendable: bool) -> None:
        self.expendable = expendable
        self.owner.expendable.pop(self, None)
        if expendable:
            self.owner.expendable[self] = None

    def set_originals(self, originals: "Sequence | None") -> None:
        if self.originals is not None:
            self.originals.close()
        self.originals = originals

    def as_first_computed(self, index: int) -> tuple[Page, int]:
        """Like `locate`, but for the token's KV before any renumbering, if that is still there."""
        originals = self.originals
        return (originals if originals and index < len(originals) else self).locate(index)

    def arrive(self) -> Arrival:
        """Looks for its prefix in the cache, as a request arrives."""
        uncomputed = self.pages[self.first_waiting_page() :]
        again = sum(PAGE_SIZE - self._have(page) for page in uncomputed if page.traded)
        return Arrival(self.waiting_tokens(), self.match_prefix(), again)

    def match_prefix(self) -> int:
        """Offers its full pages, and trades waiting ones for the cache's. Counts those tokens."""
        cache = self.pool.cache
        path = self._path
        gained = 0
        end = min(len(self), self.recomputable_prefix) // PAGE_SIZE
        if end <= len(path) or self.scope is None or self.is_stale or not cache.limit:
            return 0
        while path and path[-1].parent is None:  # Evicted meanwhile.
            path.pop()
        released = []
        for number in range(len(path), end):
            own = self.pages[number]
            parent = path[-1] if path else cache.root((self.scope, self.variant))
            hooks = self.hooks.kv_key(*self.starts[number : number + 2]) if self.hooks else ()
            path.append(node := cache.match(parent, own, hooks))
            if node is not own and own.computed < PAGE_SIZE and own.computed <= node.computed:
                gained += PAGE_SIZE - self._have(own)
                cache.hold(node)
                own.traded = True
                self.pages[number] = node
                released.append(own)
                if self.trail:
                    node.add_checkpoints(own.checkpoints_within(PAGE_SIZE))
                    last_traded = node
        if self.trail and released:  # Others may part from the cached text there too.
            self.trail.states.pin(last_traded)
        for page in released:  # Only now: letting go can evict, and cut the path.
            self.pool.release(page)
        return gained

    def _remember(self, stop: int) -> None:
        if (known := len(self._remembered)) < stop:
            self._remembered = self._remembered + array("I", self.tokens(known, stop))

    @staticmethod
    def _have(page: Page) -> int:
        if page.computed or page.source is None:
            return page.computed
        return min(page.inherited, page.source.computed)

    def _replace(self, first: int, end: int, gap: bool) -> None:
        for page in reversed(self.pages[first:end]):
            self.pool.release(page)
        self.pages[first:end] = [GAP] * gap
        self._computed_pages = min(self._computed_pages, first)

    def _own_last_page(self) -> Page:
        """The last page, made private and cut to this sequence's view of it."""
        last = len(self.pages) - 1
        page = self.pages[last]
        fill = self.fill(last)
        self._computed_pages = min(self._computed_pages, last)
        extras = page.extras and {at: extra for at, extra in page.extras.items() if at < fill}
        if page.references > 1:  # The copy takes over this sequence's reference.
            page = Page(page.tokens[:fill], page.positions[:fill], source=page, inherited=fill)
            self.pages[last] = page
        elif fill < len(page.tokens):
            del page.tokens[fill:], page.positions[fill:]
            page.computed = min(page.computed, fill)
            page.inherited = min(page.inherited, fill)
            if self.trail:
                self.trail.states.unpin(page)
                for at in [at for at in page.checkpoints or () if at > fill]:
                    del (page.checkpoints or {})[at]
        page.extras = extras
        return page


def note_new_weights(sequences: Collection[Sequence]) -> None:
    """After the prefix cache has been cleared."""
    for sequence in sequences:
        has_kv = any(page.computed or page.source for page in sequence.pages)
        # A page that a fork has traded for the cache's may have a state, and no KV yet.
        has_state = sequence.trail and nearest(sequence.pages, len(sequence))[1]
        # A job that it awaits may hold KV of the old weights for it.
        sequence.is_stale |= has_kv or bool(has_state) or not sequence.is_plain
        sequence._path = []
    # A stale one may yet compute these on top of its old KV.
    tainted = {page for sequence in sequences if sequence.is_stale for page in sequence.pages}
    for sequence in sequences:
        sequence.is_stale |= not tainted.isdisjoint(sequence.pages)


def keep_for_good(pages: Iterable[Page]) -> None:
    """For pages that a holder couldn't compute again as they are."""
    for page in pages:
        page.irreplaceable = True
        while page.source:
            page = page.source
            page.irreplaceable = True
