"""The `runtime` interface."""

import asyncio
import math

from tartlet.errors import TartletError
from tartlet.files import ascii_line
from tartlet.host.mailbox import Mailbox, Message
from tartlet.host.run import Resource, Run, may_block

MAX_MESSAGE = 2000  # A message may quote an argument of any size.


class Error:
    def __init__(self, error: TartletError) -> None:
        self._kind = error.kind
        self._message = error.message
        if len(error.message) > MAX_MESSAGE:
            half = MAX_MESSAGE // 2 - 2
            self._message = f"{error.message[:half]}...{error.message[-half:]}"

    def kind(self) -> str:
        return self._kind

    def message(self) -> str:
        return self._message


class Pending(Resource):
    """Each kind of work has a subclass, with a `take` of its own."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ticket = next(run.tickets)

    def ticket(self) -> int:
        return self._ticket

    def drop(self) -> None:
        super().drop()
        self.run.ready.pop(self._ticket, None)


class Receiver(Pending):
    """Waits for a message. The message stays in its mailbox until it is taken."""

    def __init__(self, run: Run, mailbox: Mailbox) -> None:
        super().__init__(run)
        self._mailbox = mailbox
        self._taken = False
        self._answer: Message = None
        self._cost = 0  # Counts as unread for as long as the host keeps the answer.
        mailbox.join(self._ticket)

    def take(self) -> str | None:
        if not self._taken:
            self._answer, self._cost = self._mailbox.take(self._ticket)
            self._taken = True
        if isinstance(self._answer, TartletError):
            raise TartletError(self._answer.kind, self._answer.message)
        return self._answer

    def drop(self) -> None:
        super().drop()
        self._mailbox.leave(self._ticket)
        self.run.services.release(self._cost)


@may_block
def wait(run: Run, timeout: float | None) -> list[int] | asyncio.Future[list[int]]:
    def take_ready() -> list[int]:
        ready = run.ready
        run.ready = {}
        return list(ready)

    polling = timeout is not None and not timeout > 0  # NaN too.
    if run.ready or not polling:
        run.busy_seconds = 0.0
    if run.ready or polling:
        return take_ready()

    loop = asyncio.get_running_loop()
    future: asyncio.Future[list[int]] = loop.create_future()

    def answer() -> None:
        if not future.done():
            future.set_result(take_ready())

    def wake() -> None:
        run.on_ready = None
        loop.call_soon(answer)  # After the rest of the backend's frame, which may ready more.

    run.on_ready = wake
    if timeout is not None and timeout < math.inf:
        timer = loop.call_later(timeout, answer)
        future.add_done_callback(lambda _: timer.cancel())
    return future


def emit(run: Run, text: str) -> None:
    if run.is_child:
        run.check_size(text, "a message to the parent")
    run.check_output(text)  # Parsed, it takes many times its size.
    value = ascii_line(text, "what was emitted")
    run.charge_output(value)
    run.report("output", value)


def receive(run: Run) -> Pending:
    pending = Receiver(run, run.inbox)
    if run.inbox.starved:
        try:
            run.charge_output("null")
        except TartletError:
            pending.drop()
            raise
        run.report("receiving", "null")
    return pending
