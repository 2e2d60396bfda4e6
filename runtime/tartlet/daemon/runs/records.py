"""Runs as the daemon sees them: a log of events that clients read from any point."""

import asyncio
import json
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tartlet.config import Settings
from tartlet.daemon.runs.replies import ReplyQueue
from tartlet.errors import TartletError, overloaded
from tartlet.events import EVENT_OVERHEAD, NO_USAGE

# Of a tenant's runs that have ended, for `logs`.
KEPT_RUNS = 1000
KEPT_BYTES = 256 << 20
MOST_UNREAD = 4 << 20  # Bytes of events by which a guest may be ahead of its client.


class Record:
    def __init__(
        self,
        tenant: str = "",
        inferlet: str = "",
        parent: str | None = None,
        key: str | None = None,
        id_prefix: str = "",
    ) -> None:
        self.id = id_prefix + secrets.token_hex(6)
        self.tenant = tenant
        self.inferlet = inferlet
        self.parent = parent  # The id of the run that spawned it.
        self.key = key  # The id of the API key that started it, or its ancestor.
        self.started_at = time.time()
        self.ended_at: float | None = None
        self.events: list[tuple[str, str]] = []  # A type, and a value in JSON.
        self.size = 0
        self.input_closed = self.detached = False
        self.traces_tokens = False  # Then its children are traced too.
        self.replies: ReplyQueue | None = None
        self._size_read: int | None = None  # By the reader that sets the pace, if there is one.
        self._held = False
        self.tell_worker: Callable[..., None] = lambda *message: None
        self.on_request: Callable[[list[Any]], None] = lambda request: None
        self.ended = asyncio.Event()
        self.on_end: list[Callable[[], object]] = []
        self._news = asyncio.Event()
        self.add("started", json.dumps(self.id))

    def add(self, type: str, value: str) -> None:
        self.events.append((type, value))
        self.size += len(value) + EVENT_OVERHEAD
        self._news.set()
        self._keep_pace()
        if type in ("result", "error"):
            self.ended_at = time.time()
            self.ended.set()
            while self.on_end:
                self.on_end.pop()()

    def fail(self, error: TartletError) -> None:
        """For a run whose worker can no longer end it."""
        self.add("usage", json.dumps(NO_USAGE))
        self.add("error", json.dumps(error.to_json()))

    def detach(self) -> None:
        self.detached = True
        self._keep_pace()

    def stop(self, kind: str, message: str) -> None:
        if not self.ended_at:
            self.tell_worker("stop", self.id, kind, message)

    def deliver(self, message: str | None) -> None:
        """Passes on a message in JSON, or with None the end of input."""
        if message is not None and (self.ended_at or self.input_closed):
            raise TartletError("closed", f"run {self.id} takes no more input.")
        cost = self.replies.charge(message, f"run {self.id}") if message and self.replies else 0
        self.input_closed |= message is None
        self.tell_worker("deliver", self.id, message, cost)

    async def read(
        self, cursor: int, follow: bool, paces: bool = False
    ) -> AsyncIterator[tuple[int, list[tuple[str, str]]]]:
        """Batches of events, each with the number of its first one.

        With `paces`, which is for a reader from the start, the guest waits when it falls behind.
        """
        if paces:
            self._size_read = 0
        while True:
            if batch := self.events[cursor : cursor + 256]:
                yield cursor, batch
                cursor += len(batch)
                if paces and self._size_read is not None:
                    self._size_read += sum(len(value) + EVENT_OVERHEAD for _, value in batch)
                    self._keep_pace()
            elif self.ended_at or not follow:
                return
            else:
                self._news.clear()
                await self._news.wait()

    async def result(self) -> Any:
        await self.ended.wait()
        type, value = self.events[-1]
        if type == "error":
            raise TartletError(**json.loads(value))
        return json.loads(value)

    def summary(self) -> dict[str, Any]:
        state = {"result": "done", "error": "failed"}.get(self.events[-1][0], "running")
        times = {"started_at": self.started_at, "ended_at": self.ended_at}
        names = {"id": self.id, "inferlet": self.inferlet, "parent": self.parent}
        return names | {"state": state, "detached": self.detached} | times

    def _keep_pace(self) -> None:
        behind = self._size_read is not None and self.size - self._size_read > MOST_UNREAD
        if (held := behind and not self.detached) != self._held:
            self._held = held
            self.tell_worker("hold", self.id, held)


class _Ended:
    """Those that ended last."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self._size = 0

    def add(self, record: Record) -> None:
        self.records[record.id] = record
        self._size += record.size
        while len(self.records) > KEPT_RUNS or (self._size > KEPT_BYTES and len(self.records) > 1):
            self._size -= self.records.pop(next(iter(self.records))).size


class Records:
    """Each tenant has its own budget for those that ended, and another for the detached among them.

    So neither other tenants nor other traffic push out a result that nobody has read yet.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running = defaultdict[str, dict[str, Record]](dict)
        self._ended = defaultdict[tuple[str, bool], _Ended](_Ended)
        self._starting: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter(done=0, failed=0)

    @property
    def running(self) -> list[Record]:
        return [record for runs in self._running.values() for record in runs.values()]

    @property
    def idle(self) -> bool:
        return not any(self._running.values()) and not any(self._starting.values())

    @contextmanager
    def reserving(self, tenant: str) -> Iterator[None]:
        """Counts a run that has yet to be added."""
        limit = self._settings.of(tenant).max_runs
        if len(self._running[tenant]) + self._starting[tenant] >= limit:
            raise overloaded(
                f"this tenant may have {limit:,} runs at once, with detached ones and children "
                "(--max-runs). Wait for one, or see `tartlet ps` and kill it."
            )
        self._starting[tenant] += 1
        try:
            yield
        finally:
            self._starting[tenant] -= 1

    def add(self, record: Record) -> None:
        self._running[record.tenant][record.id] = record
        record.on_end.append(lambda: self._retire(record))

    def detach(self, record: Record) -> None:
        if record.ended_at and not record.detached:
            self._ended[record.tenant, True].add(record)
        record.detach()

    def get(self, tenant: str, id: str) -> Record:
        if not (record := next((runs[id] for runs in self._rooms(tenant) if id in runs), None)):
            raise missing_run(id)
        return record

    def of(self, tenant: str) -> set[Record]:
        return {record for runs in self._rooms(tenant) for record in runs.values()}

    def trim_buffers(self) -> None:
        """Ends the largest runs of a tenant whose runs keep too much here together."""
        for tenant, runs in self._running.items():
            limit = self._settings.of(tenant).buffer_space
            sizes = Counter(
                {r: r.size + (r.replies.unread if r.replies else 0) for r in runs.values()}
            )
            if (excess := sizes.total() - (limit << 20)) <= 0:
                continue
            message = (
                f"a tenant's runs may have {limit:,} MiB of output and unread messages together "
                "(--buffer-space), and this one had the most."
            )
            for record, size in sizes.most_common():
                record.stop("limit-exceeded", message)
                if (excess := excess - size) <= 0:
                    break

    def _rooms(self, tenant: str) -> list[dict[str, Record]]:
        ended = (self._ended[tenant, detached].records for detached in (False, True))
        return [self._running[tenant], *ended]

    def _retire(self, record: Record) -> None:
        del self._running[record.tenant][record.id]
        self._ended[record.tenant, record.detached].add(record)
        self.outcomes[record.summary()["state"]] += 1


def missing_run(id: str) -> TartletError:
    return TartletError("not-found", f"there is no run {id[:64]!r}. See `tartlet ps --all`.")
