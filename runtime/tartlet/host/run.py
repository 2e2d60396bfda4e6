"""All that the host keeps for one running inferlet."""

import asyncio
import codecs
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from tartlet.config import Settings
from tartlet.errors import TartletError
from tartlet.events import EVENT_OVERHEAD
from tartlet.files import json_size
from tartlet.host import adapters
from tartlet.host.allowance import Allowance
from tartlet.host.holdings import Holdings
from tartlet.host.journal import JOURNAL_MIB, Replay
from tartlet.host.link import Link
from tartlet.host.mailbox import Mailbox
from tartlet.host.services import Services
from tartlet.host.trace import Trace
from tartlet.text.checker import thread_time
from tartlet_backend.protocol.layout import PAGE_SIZE

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
INLINE_BYTES = 16 << 10  # Text work beyond this leaves the event loop.
MAX_TEXT_BYTES = 4 << 20
RIGHTS = ("spawn", "topics", "store", "fetch", "snapshots", "shares")


def may_block(function: F) -> F:
    """Marks a host function that may return a future. The guest is suspended until it is done."""
    function.may_block = True  # type: ignore[attr-defined]
    return function


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise TartletError(
            "limit-exceeded",
            f"this call has {size:,} bytes of text, and the limit is {MAX_TEXT_BYTES:,}. "
            "Split the text.",
        )


class Resource:
    """Something that a guest holds a handle to."""

    def __init__(self, run: "Run") -> None:
        run.check_room(1)
        self.run = run
        run.resources[self] = None

    @property
    def alive(self) -> bool:
        return self in self.run.resources

    def drop(self) -> None:
        self.run.resources.pop(self, None)

    def restore(self, link: Link) -> None:
        """Tells a new backend of itself, or notes that it is lost."""

    def resume(self, link: Link) -> None:
        """After all are restored, submits again what was under way."""


class Run:
    def __init__(
        self,
        settings: Settings,
        links: dict[str, Link],
        report: Callable[[str, str], None],
        tenant: str = "default",
        priority: int = 128,
        services: Services | None = None,
        rights: Iterable[str] | None = None,
    ) -> None:
        """`links` has the default model first. `report` takes an event's type and JSON value.

        Only a child has `rights`. Any other run may do everything.
        """
        self.settings = settings
        self.links = links
        self.report = report
        self.tenant = tenant
        self.priority = min(priority, settings.max_priority)
        self.resources: dict[Resource, None] = {}
        self.uploads: WeakSet[Any] = WeakSet()  # Of `uploads.py`.
        self.allowance = Allowance(settings.guest_memory)
        self.journal_allowance = Allowance(JOURNAL_MIB)
        self.replay: Replay | None = None  # While it tells a new backend of its resources.
        self.tickets = itertools.count(1)
        self.ready: dict[int, None] = {}
        self.on_ready: Callable[[], None] | None = None
        self.trace: Trace | None = None
        self.services = services or Services(settings, None)
        self.is_child = rights is not None
        self.rights = set(RIGHTS if rights is None else rights)
        self.inbox = self.new_mailbox()
        self.handed: dict[int, Resource] = {}  # The parent's sequences, until the guest asks.
        self.busy_seconds = 0.0  # Of CPU time since it last waited,
        self.cpu_seconds = 0.0  # and in all.
        self.generated_tokens = self.distributions = 0
        self._output_bytes = 0
        self._printed = codecs.getincrementaldecoder("utf-8")("replace")
        self._backend_runs: dict[Link, int] = {}
        self._holdings: dict[Link, Holdings] = {}

    def start_trace(self, tokens: bool) -> None:
        self.trace = Trace(self.report, self.settings.guest_output, tokens)
        self.report = self.trace.report

    def check_room(self, handles: int) -> None:
        if len(self.resources) + handles > (limit := self.settings.guest_handles):
            raise TartletError(
                "limit-exceeded",
                f"a guest may hold {limit:,} handles (--guest-handles). Close what is done.",
            )

    def require(self, right: str) -> None:
        if right not in self.rights:
            raise TartletError(
                "denied",
                f"this child lacks the right {right!r}. "
                f"Its parent can give it, with Inferlet(..., rights=[{right!r}]).",
            )

    def charge_cpu(self, seconds: float) -> None:
        self.busy_seconds += seconds
        self.cpu_seconds += seconds

    def check_size(self, text: str, name: str, is_json: bool = True) -> str:
        """For text on its way to another run or to the store."""
        size = json_size(text) if is_json else len(text.encode())
        if size > (limit := self.settings.message_size) << 10:
            raise TartletError(
                "limit-exceeded",
                f"{name} has {size:,} bytes, and the limit is {limit:,} KiB (--message-size).",
            )
        return text

    def new_mailbox(self) -> Mailbox:
        return Mailbox(self.signal, self.services.release)

    def signal(self, ticket: int) -> None:
        self.ready[ticket] = None
        if self.on_ready:
            self.on_ready()

    def number_in(self, link: Link) -> int:
        """The run's name in a backend, which hears of it only when it makes a sequence there."""
        if link not in self._backend_runs:
            number = self._backend_runs[link] = next(link.ids)
            link.rebuilders[number] = lambda: self._rebuild(link)
            self._open(link)
        return self._backend_runs[link]

    @contextmanager
    def replaying(self, link: Link) -> Iterator[None]:
        """Within it, sequences can be made anew in the backend."""
        arrays = (upload.digest for upload in self.uploads if upload.link is link)
        self.replay = replay = Replay(link, number := self.number_in(link), arrays)
        try:
            yield
        finally:
            self.replay = None
        replay.finish()
        for ref in replay.adapters:
            adapters.fetch(self.services, link, number, ref, lambda error: None)

    def holdings(self, link: Link) -> Holdings:
        if link not in self._holdings:
            self._holdings[link] = Holdings(link, self.settings.guest_tokens)
        return self._holdings[link]

    def offload(self, size: int, work: Callable[[], T]) -> T | asyncio.Future[T]:
        """Does text work for the guest: at once if it is small, else in a thread, at its cost."""
        check_text_size(size)
        if size <= INLINE_BYTES:
            return work()

        def charged() -> T:
            started = thread_time()
            try:
                return work()
            finally:
                self.charge_cpu(thread_time() - started)

        return asyncio.get_running_loop().run_in_executor(None, charged)

    def check_output(self, text: str) -> int:
        """For JSON. Gives its cost."""
        limit = self.settings.guest_output
        if self._output_bytes + (cost := json_size(text) + EVENT_OVERHEAD) > limit << 20:
            message = f"a run may emit, print and return {limit} MiB in all (--guest-output)."
            raise TartletError("limit-exceeded", message)
        return cost

    def charge_output(self, text: str) -> None:
        self._output_bytes += self.check_output(text)

    def print(self, data: bytes) -> None:
        if text := self._printed.decode(data):
            self.charge_output(value := json.dumps(text))
            self.report("log", value)

    def deliver(self, message: str | None, cost: int = 0) -> None:
        """Takes the client's or the parent's next message, or with None the end of them."""
        if message is None:
            self.inbox.close()
        else:
            self.inbox.put(message, cost)

    async def close(self) -> dict[str, int]:
        """Releases all that the guest left, and returns the usage of the run and its children."""
        children = self.services.close()
        for resource in reversed(list(self.resources)):
            resource.drop()
        below = await children
        closing = (link.close_run(number) for link, number in self._backend_runs.items())
        usages = await asyncio.gather(*closing)
        own = {
            "computed_tokens": sum(usage.computed_tokens for usage in usages),
            "cached_tokens": sum(usage.cached_tokens for usage in usages),
            "generated_tokens": self.generated_tokens,
        }
        return {name: count + below.get(name, 0) for name, count in own.items()}

    def _open(self, link: Link) -> None:
        order = {"run": self._backend_runs[link], "priority": self.priority, "tenant": self.tenant}
        most_pages = -(-(self.settings.tenant_tokens or 0) // PAGE_SIZE)
        link.send(
            open_run=order | {"weight": self.settings.tenant_weight, "most_pages": most_pages}
        )

    def _rebuild(self, link: Link) -> None:
        self._open(link)
        for upload in [upload for upload in self.uploads if upload.link is link]:
            upload.restore(link)
        with self.replaying(link):
            for resource in (resources := list(self.resources)):
                resource.restore(link)
        for resource in resources:
            if resource.alive:
                resource.resume(link)
