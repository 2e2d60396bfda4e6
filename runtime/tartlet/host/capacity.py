"""How long a sequence may grow, by the model's context and by the size of the KV pool."""

from tartlet.errors import TartletError
from tartlet.host.link import Link
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol.layout import PAGE_SIZE, Layout
from tartlet_backend.protocol.snapshot import MAX_LENGTH


def remaining(link: Link, layout: Layout, next_position: int) -> tuple[int, int]:
    """How many more tokens the model takes, and how many the pool could hold."""
    info = link.info
    in_context = min(info.context_length - layout.visible_count(), MAX_LENGTH - len(layout))
    if Feature.FAR_POSITIONS in info.unsupported:
        in_context = min(in_context, info.context_length - next_position)
    free_pages = info.pool_pages - layout.pages_with(0)
    return in_context, free_pages * PAGE_SIZE + layout.free_in_last_page()


def check_position(link: Link, position: int) -> None:
    """After hiding or compacting, a short context may have far positions."""
    if position >= link.info.context_length:
        link.require(Feature.FAR_POSITIONS)


def check_fits(link: Link, layout: Layout, more: int) -> None:
    info = link.info
    if len(layout) + more > info.context_length:
        if (visible := layout.visible_count() + more) > info.context_length:
            advice = "Shorten it." if info.state_layers else "Shorten it, or hide old tokens."
            raise TartletError(
                "context-full",
                f"the context would have {visible:,} tokens, but {info.name} takes "
                f"{info.context_length:,}. {advice}",
            )
        if len(layout) + more > MAX_LENGTH:
            message = f"a context may have {MAX_LENGTH:,} tokens with the hidden ones. Compact it."
            raise TartletError("limit-exceeded", message)
    if (pages := layout.pages_with(more)) > info.pool_pages:
        raise TartletError(
            "out-of-memory",
            f"the context would have {layout.visible_count() + more:,} tokens in {pages:,} pages, "
            f"but the whole KV pool holds {info.pool_pages * PAGE_SIZE:,} in {info.pool_pages:,}. "
            "Shorten it, or raise --kv-tokens.",
        )
