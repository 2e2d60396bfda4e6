"""The runs behind one request, and the pieces of choices that they give."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from tartlet.daemon.api.generation.names import Target
from tartlet.daemon.auth.keyring import Caller
from tartlet.daemon.core import Daemon, Order
from tartlet.daemon.runs.records import Record
from tartlet.errors import invalid

Row = list[tuple[str, float | None]]  # A token and then the likeliest: hexadecimal, and logprob.


@dataclass(slots=True)
class Piece:
    index: int
    text: str
    logprobs: list[Row] | None = None
    finish_reason: str | None = None  # On a choice's last piece.
    # The next four are there too.
    result: Any = None  # A technique's.
    stop_string: str | None = None
    reasoning_tokens: int = 0
    tokens: list[int] | None = None  # All, with the prompt's.
    prompt_tokens: int = 0  # On the first and the last piece of a model's own answer.


class Runs:
    """Whoever makes one calls `stop` in the end."""

    def __init__(self, daemon: Daemon, caller: Caller, target: Target) -> None:
        self._daemon = daemon
        self._caller = caller
        self.target = target
        self._records: list[Record] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0

    async def launch(self, ref: str, arguments: dict[str, Any]) -> Record:
        try:
            text = json.dumps(arguments, allow_nan=False)
        except (ValueError, RecursionError) as error:
            raise invalid(f"the request is not valid JSON: {error}.") from None
        record = await self._daemon.launch(self._caller, ref, Order(text, self.target.model))
        self._records.append(record)
        return record

    async def launch_own(self, name: str, arguments: dict[str, Any]) -> Record:
        """One of the library's that take an adapter."""
        adapter = {"adapter": self.target.adapter}
        return await self.launch(self._daemon.catalog.library_ref(name), arguments | adapter)

    async def tokenize(self, **arguments: Any) -> dict[str, Any]:
        """A guest does it, so that it counts against the tenant's share."""
        record = await self.launch(self._daemon.catalog.library_ref("openai-tokenize"), arguments)
        return dict(await record.result())

    async def choices(self, name: str, arguments: dict[str, Any]) -> AsyncIterator[list[Piece]]:
        """From one of the library's inferlets that emit pieces."""
        record = await self.launch_own(name, arguments | {"at_once": self._choices_at_once()})
        async for _, events in record.read(0, follow=True, paces=True):
            if pieces := [Piece(**json.loads(value)) for type, value in events if type == "output"]:
                self.prompt_tokens = max(self.prompt_tokens, *(p.prompt_tokens for p in pieces))
                yield pieces
        self.prompt_tokens = await record.result()
        self.count([record])

    def _choices_at_once(self) -> int | None:
        """With recurrent layers, each holds a state, and so may its prompt."""
        info = self._daemon.backends[self.target.model].info
        if not (info and info.pool_states):
            return None
        states = info.pool_states
        if limit := self._daemon.settings.of(self._caller.tenant).guest_tokens:
            states = min(states, limit // 2 // (info.state_pages * info.page_size))  # Half for KV.
        return max(1, states // 2)

    def count(self, records: list[Record]) -> None:
        """Of runs with one input. The later ones find in the cache what the first has computed."""
        usages = list(map(usage_of, records))
        self.cached_tokens = min(usage["cached_tokens"] for usage in usages)
        self.generated_tokens = sum(usage["generated_tokens"] for usage in usages)

    @property
    def cached_prompt_tokens(self) -> int:
        return min(self.cached_tokens, self.prompt_tokens)

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_prompt_tokens},
        }

    def stop(self) -> None:
        for record in self._records:
            record.stop("cancelled", "its request has ended.")


def usage_of(record: Record) -> dict[str, int]:
    """Of a run that has ended."""
    return dict(json.loads(next(v for type, v in reversed(record.events) if type == "usage")))
