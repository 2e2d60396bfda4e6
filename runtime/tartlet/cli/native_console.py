"""The standard streams of `tartlet run --native`, which the command, the guest and pdb share."""

import asyncio
import io
import json
import os
import secrets
import select
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from tartlet.client import arrays
from tartlet.client.output import EventPrinter
from tartlet.errors import TartletError
from tartlet.native_host.run import NativeRun


class Console:
    """Keeps stdout for the run's events, while the guest shares the process."""

    def __init__(self, as_json: bool, from_library: bool) -> None:
        self._as_json = as_json
        self._from_library = from_library
        self._printer = EventPrinter(as_json)
        self._stdout: TextIO = sys.stdout
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if sys.stdin:  # Otherwise pdb would read ahead, and take the lines meant for `receive`.
            sys.stdin = io.TextIOWrapper(_Stdin(0, closefd=False), sys.stdin.encoding, "replace")
        if as_json and "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = _break_on_stderr
        self._early: list[tuple[str, str]] | None = []  # From the top level of the inferlet.

    def start(self) -> None:
        early = self._early or []
        self._early = None
        for event in [("started", json.dumps(secrets.token_hex(6))), *early]:
            self.report(*event)

    def report(self, type: str, value: str) -> None:
        if self._early is not None:
            return self._early.append((type, value))
        with redirect_stdout(self._stdout):
            self._printer.show({"type": type, "value": arrays.loads(value)})
            if type == "receiving":
                self._printer.prompt()

    def end(self, usage: str, type: str, value: str) -> int:
        """Returns the exit status."""
        error = json.loads(value) if type == "error" else None
        self.report("usage", usage)
        if error and self._from_library and not self._as_json:
            self._printer.end_line()  # Its flags are the cause, and its source would not help.
            raise TartletError(error["kind"], error["message"])
        self.report(type, value)
        return 0 if not error else 2 if error["kind"] == "bad-arguments" else 1

    @contextmanager
    def lent_to(self, run: NativeRun) -> Iterator[None]:
        """What the guest prints goes to stderr, or with --json into `log` events."""
        own = self._stdout
        own.flush()
        # By the descriptor, for native libraries, and so that pdb keeps its line editing.
        with open(os.dup(1), "w", encoding=own.encoding, errors="replace") as self._stdout:
            os.dup2(2, 1)
            try:
                with ExitStack() as stack:
                    if self._as_json:
                        log = io.TextIOWrapper(
                            io.BufferedWriter(_Log(run)),
                            "utf-8",
                            "backslashreplace",
                            line_buffering=True,
                        )
                        stack.callback(log.flush)
                        stack.enter_context(redirect_stdout(log))
                        stack.enter_context(redirect_stderr(log))
                    yield
            finally:
                own.flush()
                os.dup2(self._stdout.fileno(), 1)
                self._stdout = own


class _Log(io.RawIOBase):
    def __init__(self, run: NativeRun) -> None:
        self._run = run

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._run.host.enter(self._run.print, bytes(data))
        return len(data)


class _Stdin(io.FileIO):
    def read(self, size: int | None = -1) -> bytes:
        return super().read(1 if size and size > 0 else size)


def _break_on_stderr() -> None:
    """Keeps pdb's own output from becoming `log` events."""
    import pdb

    pdb.Pdb(stdout=sys.__stderr__).set_trace(sys._getframe(1))


async def lines() -> AsyncIterator[str]:
    """Those of stdin. It is read only while the event loop runs, and so never at a breakpoint."""
    line = bytearray()
    with suppress(OSError):
        while sys.stdin and ((byte := await _next_byte()) or line):
            line += byte
            if byte in (b"\n", b""):
                yield line.decode("utf-8-sig", "replace").rstrip("\r\n")
                line.clear()


async def _next_byte() -> bytes:
    loop = asyncio.get_running_loop()
    while not select.select([0], [], [], 0)[0]:
        loop.add_reader(0, (readable := asyncio.Event()).set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(0)
    return os.read(0, 1)
