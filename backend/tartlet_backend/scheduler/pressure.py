"""Who is refused when no block can be found, even by dropping KV that can be computed again."""

from collections.abc import Iterable

from tartlet_backend.kv.evictor import pages_of
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.protocol import TRY_AGAIN, TartletError
from tartlet_backend.protocol.layout import PAGE_SIZE

EXCESS = 2  # A tenant with so many times what another needs loses KV for good, if it must.


def is_over_quota(sequence: Sequence) -> bool:
    return sequence.owner.held >= sequence.owner.limit


def equal_share(sequence: Sequence) -> float:
    """Of the pages that are held, between those who hold them and the sequence's tenant."""
    holders = {owner for owner in sequence.pool.owners if owner.held} | {sequence.owner}
    return sum(owner.held for owner in holders) / len(holders)


def refusal(sequence: Sequence) -> TartletError:
    """For one that gets no block."""
    if is_over_quota(sequence):
        limit = sequence.owner.limit
        advice = TRY_AGAIN if sequence.pages_with(0) <= limit else "Shorten the context."
        return TartletError(
            "limit-exceeded",
            f"a tenant's runs may hold the KV of {limit * PAGE_SIZE:,} tokens together "
            f"(--tenant-tokens). {advice}",
        )
    advice = "Close contexts, or raise --kv-tokens or --swap-tokens."
    return TartletError("out-of-memory", f"{_sizes(sequence.pool)} are full. {advice} {TRY_AGAIN}")


def for_good(message: str) -> str:
    """For a refusal that all later work on a sequence gets too."""
    return message.replace(TRY_AGAIN, "This context is lost: make it anew.")


def check_move_fits(sequence: Sequence, more: int) -> None:
    """Waiting for room that can never be found would cost others their KV."""
    pool = sequence.pool
    if (needed := sequence.pages_with(0) + more) > pool.total + pool.swap_total:
        raise TartletError(
            "out-of-memory",
            f"the old pages and the new need room for {needed * PAGE_SIZE:,} tokens, more than "
            f"{_sizes(pool)} hold. Raise --kv-tokens or --swap-tokens.",
        )


def reclaim_for(sequence: Sequence, spared: Iterable[Sequence]) -> list[Sequence]:
    """Takes the KV of sequences of a tenant that has far more, the least important first.

    Gives those sequences. Work on them fails from now on, unless they can be computed again.
    """
    pool = sequence.pool
    needed = sum(not page.has_memory for page in sequence.pages) + 1
    bound = EXCESS * (sequence.owner.held + needed)
    share = equal_share(sequence)
    spared_pages = pages_of(spared)
    taken: list[Sequence] = []
    for owner in sorted(pool.owners, key=lambda owner: owner.held, reverse=True):
        if taken or owner.held <= max(bound, share):
            break
        goal = max(bound, owner.held - needed)
        theirs = [each for each in pool.sequences if each.owner is owner and not each.expendable]
        for each in sorted(theirs, key=lambda each: each.priority):
            own = (page for page in pages_of([each]) if page not in spared_pages)
            if owner.held > goal and any(page.has_memory for page in own):
                each.forfeit(forfeiture(pool))
                taken.append(each)
    return taken


def forfeiture(pool: Pool) -> tuple[str, str]:
    return "out-of-memory", (
        f"{_sizes(pool)} were full, and this tenant held more than its share, so the KV of this "
        "context was taken for another. Make the context anew, and close those that are done."
    )


def _sizes(pool: Pool) -> str:
    tokens, swap = (f"{pages * PAGE_SIZE:,}" for pages in (pool.total, pool.swap_total))
    return f"the KV pool of {tokens} tokens and the swap space of {swap}"
