"""Of the `agents` interface: children."""

from typing import Any

from tartlet.errors import TartletError, invalid, suggestion
from tartlet.files import parse_json
from tartlet.host.agents_loans import Loan
from tartlet.host.agents_requests import Answer, check_message, check_timeout
from tartlet.host.kv import Sequence
from tartlet.host.run import RIGHTS, Resource, Run
from tartlet.host.runtime import Pending, Receiver
from tartlet.naming import find_model


class Launch(Resource):
    def __init__(self, run: Run, rights: list[str], **program: str) -> None:
        run.require("spawn")
        run.check_room(1)
        self._size = sum(map(len, program.values()))
        run.services.reserve(self._size)
        super().__init__(run)
        how = {"model": next(iter(run.links), None), "priority": run.priority, "timeout": None}
        self._order: dict[str, Any] = {"rights": rights, **program, **how}
        self._loans: list[Loan] = []
        self._started = False

    @staticmethod
    def named(run: Run, inferlet: str) -> "Launch":
        if len(inferlet) > 128 or "\n" in inferlet:
            raise invalid("this is no inferlet's name. For Python text, use Inferlet(source=...).")
        return Launch(run, list(run.rights), inferlet=inferlet)

    @staticmethod
    def python(run: Run, source: str) -> "Launch":
        run.check_size(source, "the source", is_json=False)
        return Launch(run, [], source=source.removeprefix("\ufeff"))

    def set_rights(self, rights: list[str]) -> None:
        for right in rights:
            if right not in RIGHTS:
                hint = suggestion(right[:64], RIGHTS) or f" There are: {', '.join(RIGHTS)}."
                raise invalid(f"there is no right {right[:64]!r}.{hint}")
            self.run.require(right)
        self._order["rights"] = list(set(rights))

    def set_model(self, name: str) -> None:
        self._order["model"] = find_model(name, list(self.run.links))

    def set_timeout(self, seconds: float) -> None:
        self._order["timeout"] = check_timeout(seconds)

    def hand(self, sequence: Sequence, note: str) -> int:
        self._check_unstarted()
        self._loans.append(Loan(sequence, note))
        return len(self._loans) - 1

    def start(self, args: str) -> "Child":
        self._check_unstarted()
        if not isinstance(parse_json(self.run.check_size(args, "args"), "args"), dict):
            raise invalid("args must be a JSON object.")
        child = Child(self.run, self._order | {"args": args}, self._loans)
        self._loans = []
        self._started = True
        return child

    def drop(self) -> None:
        super().drop()
        self.run.services.reserve(-self._size)
        for loan in self._loans:
            loan.drop()

    def _check_unstarted(self) -> None:
        if self._started:
            raise TartletError("closed", "this launch has started already. Make another.")


class Child(Pending):
    def __init__(self, run: Run, order: dict[str, Any], loans: list[Loan]) -> None:
        super().__init__(run)
        self._order = order
        self._loans = loans
        self._number = 0  # Of the request, once it is sent.
        self._start: str | TartletError | None = None  # The run's id, or why it has none.
        self._messages = run.new_mailbox()
        self._outcome = run.new_mailbox()
        for loan in loans:
            loan.on_done = self._ask
        self._ask()

    def id(self) -> str:
        if self._start is None:
            raise TartletError("busy", "the child has not started yet. Wait for its ticket.")
        if isinstance(self._start, TartletError):
            raise TartletError(self._start.kind, self._start.message)
        return self._start

    def send(self, json: str) -> Pending:
        return Answer(self.run, "send", child=self.id(), message=check_message(self.run, json))

    def close_input(self) -> None:
        self.run.services.tell("close_input", child=self.id())

    def receive(self) -> Pending:
        return Receiver(self.run, self._messages)

    def outcome(self) -> Pending:
        return Receiver(self.run, self._outcome)

    def cancel(self) -> None:
        if self._number:
            self.run.services.cancel(self._number)
        elif self._start is None:
            self._hear("error", TartletError("cancelled", "the child was cancelled."), 0)

    def drop(self) -> None:
        super().drop()
        if isinstance(self._start, str):
            self.close_input()
        else:
            self.cancel()
        self._messages.discard()
        self._outcome.discard()

    def _ask(self) -> None:
        if all(loan.done for loan in self._loans):
            order = self._order
            self._order = {}
            order["loans"] = [[loan.model, loan.name] for loan in self._loans]
            try:
                for loan in self._loans:
                    loan.take()
                self._number = self.run.services.ask("spawn", order, self._hear)
            except TartletError as error:
                self._hear("error", error, 0)

    def _hear(self, type: str, value: Any, cost: int) -> None:
        if self._start is None:
            self._start = value
            if self.alive:
                self.run.signal(self.ticket())
        if type == "message":
            self._messages.put(value, cost)
        elif type != "started":
            self._outcome.put(value, cost)
            self._outcome.close()
            self._messages.close()
            while self._loans:
                self._loans.pop().drop()
