"""The `kv` interface. A sequence mirrors its twin in the backend, and refuses bad calls itself."""

from array import array
from collections.abc import Callable

from tartlet.errors import TartletError, invalid
from tartlet.host.link import Link
from tartlet.host.models import Model
from tartlet.host.run import Resource, Run


class Sequence(Resource):
    def __init__(self, run: Run, link: Link) -> None:
        super().__init__(run)
        self.link, self.id = link, next(link.ids)
        self.history, self.places = array("I"), array("I")  # Tokens, and their positions.
        self.closed = False
        # Set while a pass or a generation runs on it; ends that work with an error.
        self.abort: Callable[[TartletError], None] | None = None

    @staticmethod
    def create(run: Run, model: Model) -> "Sequence":
        sequence = Sequence(run, model.link)
        model.link.send(create={"sequence": sequence.id, "run": run.number_in(model.link)})
        return sequence

    def length(self) -> int:
        return len(self.history)

    def tokens(self) -> list[int]:
        return self.history.tolist()

    def append(self, tokens: list[int], positions: list[int] | None = None) -> None:
        self.check_idle()
        self.link.codec.check(tokens)
        self.check_fits(len(self.history) + len(tokens))
        if positions is not None:
            self._check_positions(positions, len(tokens))
        if tokens:
            self.link.send(append={"sequence": self.id, "tokens": tokens, "positions": positions})
            self.extend(tokens, positions)

    def fork(self) -> "Sequence":
        branch = Sequence(self.run, self.link)
        branch.history, branch.places = self.history[:], self.places[:]
        self.link.send(fork={"sequence": branch.id, "parent": self.id, "length": len(self.history)})
        return branch

    def truncate(self, length: int) -> None:
        self.check_idle()
        if length > len(self.history):
            raise invalid(f"cannot truncate to {length:,} tokens: there are {len(self.history):,}.")
        self.cut(length)

    def pages(self) -> list["Page"]:
        size = self.link.info.page_size
        starts = range(0, len(self.history), size)
        self.run.check_room(len(starts))
        return [Page(self, slice(start, start + size)) for start in starts]

    def drop(self) -> None:
        super().drop()
        if self.abort:
            self.abort(TartletError("closed", "the sequence was closed while this ran on it."))
        self.closed = True
        self.link.send(drop=self.id)

    # The rest is for passes and generations.

    def extend(self, tokens: list[int], positions: list[int] | None = None) -> None:
        """Records tokens that the backend has."""
        first = self._next_position()
        self.history.extend(tokens)
        self.places.extend(positions or range(first, first + len(tokens)))

    def cut(self, length: int) -> None:
        del self.history[length:], self.places[length:]
        self.link.send(truncate={"sequence": self.id, "length": length})

    def check_idle(self) -> None:
        if self.closed:
            raise TartletError("closed", "the sequence is closed.")
        if self.link.lost:
            raise TartletError(self.link.lost.kind, self.link.lost.message)
        if self.abort:
            raise TartletError(
                "busy", "a pass or a generation is running on this sequence. Await it, or fork."
            )

    def check_fits(self, length: int) -> None:
        info = self.link.info
        if length > info.context_length:
            raise TartletError(
                "context-full",
                f"the context would have {length:,} tokens, but {info.name} takes "
                f"{info.context_length:,}. Shorten it.",
            )
        if length > (pool := info.pool_pages * info.page_size):
            raise TartletError(
                "out-of-memory",
                f"the context would have {length:,} tokens, but the whole KV pool holds {pool:,}. "
                "Shorten it, or raise --kv-tokens.",
            )

    def _next_position(self) -> int:
        return self.places[-1] + 1 if self.places else 0

    def _check_positions(self, positions: list[int], count: int) -> None:
        if len(positions) != count:
            raise invalid(f"there are {len(positions):,} positions for {count:,} tokens.")
        end = max(self.link.info.context_length, self._next_position() + count)
        if positions and max(positions) >= end:
            raise invalid(f"position {max(positions):,} is out of range: the last is {end - 1:,}.")


class Page(Resource):
    def __init__(self, sequence: Sequence, span: slice) -> None:
        super().__init__(sequence.run)
        self._tokens, self._positions = sequence.history[span], sequence.places[span]

    def tokens(self) -> list[int]:
        return self._tokens.tolist()

    def positions(self) -> list[int]:
        return self._positions.tolist()
