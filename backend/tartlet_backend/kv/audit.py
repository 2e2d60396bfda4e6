"""The one check of the pool's invariants, for tests and for `tartlet status --check`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from tartlet_backend.kv.page import GAP, NOWHERE, RESERVED_BLOCKS, Page
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.kv.states import States
from tartlet_backend.protocol.layout import PAGE_SIZE


def audit(pool: Pool) -> list[str]:
    """What is wrong. Each block is reserved, free, cached or in use, and has one owner."""
    references = Counter(page for sequence in pool.sequences for page in sequence.pages)
    del references[GAP]
    problems = [problem for sequence in pool.sequences for problem in _check_sequence(sequence)]

    nodes = list(pool.cache.roots.values())
    for node in nodes:
        for key, child in (node.children or {}).items():
            has_key = key == child.key and len(key) >= PAGE_SIZE
            if child.parent is not node or not has_key or list(key[:PAGE_SIZE]) != child.tokens:
                problems.append("a page is in the wrong place in the prefix cache")
            references[child] += 1
            nodes.append(child)
    pages = list(references)
    for page in pages:
        if page.source is not None:
            pages += [] if page.source in references else [page.source]
            references[page.source] += 1
    problems += [problem for page in pages for problem in _check_page(page, references[page])]

    if set(pool.cache.idle) != {p for p in pages if p.parent and references[p] == 1}:
        problems.append("the cache's idle pages are not those that only the cache holds")
    if any(page.block == NOWHERE for page in pool.cache.idle):
        problems.append("an idle page has no block")
    problems += _check_tenants(pool, pages)
    problems += _check_states(pool.states, pool.sequences, pages) if pool.states else []
    blocks = [*range(RESERVED_BLOCKS), *pool.free, *(page.block for page in pages)]
    problems += _check_owners("block", blocks, RESERVED_BLOCKS + pool.total)
    slots = [*pool.free_slots, *(page.swap_slot for page in pages)]
    return [*problems, *_check_owners("swap slot", slots, pool.slots_made)]


def _check_sequence(sequence: Sequence) -> Iterator[str]:
    if not len(sequence.pages) == len(sequence.visible) == len(sequence.starts) - 1:
        yield f"a sequence of {len(sequence)} tokens has {len(sequence.pages)} pages"
        return
    for number, (page, visible) in enumerate(zip(sequence.pages, sequence.visible, strict=True)):
        fill = sequence.fill(number)
        if (page is GAP) != (visible == 0) or visible >> fill:
            yield f"page {number} of a sequence has the wrong tokens visible"
        if fill < 1 or (page is not GAP and fill > len(page.tokens)):
            yield f"a sequence counts {fill} tokens in a page that has {len(page.tokens)}"


def _check_page(page: Page, references: int) -> Iterator[str]:
    if page.references != references:
        yield f"a page counts {page.references} references, but has {references}"
    if not page.computed <= len(page.tokens) == len(page.positions) <= PAGE_SIZE:
        yield f"a page has {len(page.tokens)} tokens, of which {page.computed} are computed"
    homes = (page.block != NOWHERE) + (page.swap_slot != NOWHERE)
    if homes > 1 or (page.computed and not homes):
        yield f"a page's KV is in {homes} places"


def _check_tenants(pool: Pool, pages: list[Page]) -> Iterator[str]:
    resident = Counter(page.owner for page in pages if page.block != NOWHERE)
    swapped = Counter(page.owner for page in pages if page.swap_slot != NOWHERE)
    cached = Counter(page.owner for page in pool.cache.idle)
    for owner in pool.owners:
        counted = owner.blocks, sum(map(len, owner.resident.values())), owner.slots, owner.cached
        if counted != (resident[owner], resident[owner], swapped[owner], cached[owner]):
            yield "a tenant's pages are miscounted"


def _check_states(
    states: States, sequences: Iterable[Sequence], pages: list[Page]
) -> Iterator[str]:
    trails = [sequence.trail for sequence in sequences if sequence.trail]
    resumers = Counter(each for trail in trails for each in trail.ahead.values())
    references = resumers + Counter(each for trail in trails for each in trail.behind.values())
    references += Counter(page.pinned for page in pages if page.pinned)
    if any((x.references, x.resumers) != (count, resumers[x]) for x, count in references.items()):
        yield "a checkpoint's references are miscounted"
    resident = {each for each in references if each.slot != NOWHERE}
    swapped = {each for each in references if each.swap_slot != NOWHERE}
    expected = resident - resumers.keys(), resident & resumers.keys(), swapped
    listed = (
        set(states.cached),
        {each for owner in states.owners for each in owner.states},
        {each for owner in states.owners for each in owner.swapped_states},
    )
    if listed != expected or resident & swapped or states.spare.keys() - states.cached.keys():
        yield "a checkpoint is in the wrong list"
    slots = [0, *states.free, *states.freed, *(each.slot for each in resident)]
    yield from _check_owners("state slot", slots, 1 + states.total)
    slots = [*states.free_swap_slots, *(each.swap_slot for each in swapped)]
    yield from _check_owners("swapped state", slots, states.swap_slots_made)


def _check_owners(what: str, owned: list[int], total: int) -> Iterator[str]:
    counts = Counter(owned)
    if wrong := [number for number in range(total) if counts[number] != 1]:
        yield f"{len(wrong)} {what}s have no owner or several, the first being {wrong[0]}"
