"""A run's place among parents and children."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from tartlet.config import Settings
from tartlet.daemon.runs.child_traces import ChildTraces
from tartlet.daemon.runs.records import Record
from tartlet.daemon.runs.replies import ReplyQueue
from tartlet.errors import TartletError


class Family:
    def __init__(
        self,
        settings: Settings,
        record: Record,
        replies: ReplyQueue,
        parent: "Family | None",
        start: Callable[["Family", dict[str, Any]], Awaitable["Family"]],
    ) -> None:
        """`start` launches a child of the given parent."""
        self.record = record
        self._replies = replies
        self._settings = settings
        self._start = start
        self._depth: int = parent._depth + 1 if parent else 0
        # One slot for each child that starts or runs, shared by the whole tree.
        self._slots: set[object] = parent._slots if parent else set()
        self._traces: ChildTraces = (
            parent._traces if parent else ChildTraces(record, settings.guest_output)
        )
        self._children: dict[int, Family] = {}  # Those that run, by the number of their request.
        self._usage: Counter[str] = Counter()  # Of those that have ended.

    async def spawn(self, number: int, order: dict[str, Any]) -> str:
        """Starts a child, passes on what it says, and returns its result."""
        self._check_room()
        self._slots.add(slot := object())
        try:
            child = self._children[number] = await self._start(self, order)
        except BaseException:
            self._slots.remove(slot)
            raise
        record = child.record

        def settle() -> None:
            self._slots.remove(slot)
            del self._children[number]
            self._usage.update(json.loads(record.events[-2][1]))

        record.on_end.append(settle)
        self._replies.post(number, "started", record.id)
        try:
            return await self._follow(number, record)
        except TartletError as error:
            record.stop(error.kind, error.message)
            await record.ended.wait()
            # To the parent's client, `bad-arguments` would mean that its own were wrong.
            kind = "invalid-argument" if error.kind == "bad-arguments" else error.kind
            message = f"the child {record.inferlet} (run {record.id}) failed: {error.message}"
            raise TartletError(kind, message) from None

    def send(self, id: str, message: str | None) -> None:
        """None closes the child's input."""
        child = next((c for c in self._children.values() if c.record.id == id), None)
        if message is None:
            if child:
                child.record.deliver(None)
        elif not child or child.record.input_closed:
            raise TartletError("closed", f"the child has ended, or its input is closed (run {id}).")
        else:
            child.record.deliver(message)

    def cancel(self, number: int) -> bool:
        """Returns whether the request has a running child."""
        if child := self._children.get(number):
            child.record.stop("cancelled", "its parent cancelled it.")
        return child is not None

    def end(self) -> None:
        for child in self._children.values():
            child.record.stop("cancelled", "its parent has ended.")

    async def usage(self) -> dict[str, int]:
        """Of all descendants, once they have ended."""
        for child in list(self._children.values()):
            await child.record.ended.wait()
        return self._usage

    def _check_room(self) -> None:
        if self._depth >= (limit := self._settings.guest_depth):
            message = f"children may be nested {limit:,} deep (--guest-depth)."
            raise TartletError("limit-exceeded", message)
        if len(self._slots) >= (limit := self._settings.guest_children):
            raise TartletError(
                "limit-exceeded",
                f"a run may have {limit:,} children at once, with theirs (--guest-children). "
                "Await or cancel some first.",
            )

    async def _follow(self, number: int, child: Record) -> str:
        async for _, events in child.read(0, follow=True):
            for type, value in events:
                if type == "output":
                    cost = self._replies.charge(value, "its parent")
                    self._replies.post(number, "message", value, cost)
                elif type == "log" and self._has_room_for(value):
                    self.record.add(type, value)
                elif type == "trace":
                    self._traces.pass_on(child, value)
        type, value = child.events[-1]
        if type == "error":
            raise TartletError(**json.loads(value))
        return value

    def _has_room_for(self, printed: str) -> bool:
        """Beyond this, what a child prints is only in its own log."""
        return self.record.size + len(printed) <= self._settings.guest_output << 20
