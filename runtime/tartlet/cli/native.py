"""`tartlet run --native`."""

import argparse
import json
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from tartlet import files
from tartlet.cli.native_console import Console, lines
from tartlet.cli.options import read_settings
from tartlet.config import Settings
from tartlet.errors import TartletError, invalid, suggestion
from tartlet.events import NO_USAGE
from tartlet.native_host.backends import private_backends
from tartlet.native_host.daemon_thread import DaemonThread
from tartlet.native_host.host import Host
from tartlet.native_host.run import NativeRun, run_to_end, time_limit, timed_out
from tartlet.native_host.source import explaining, read_source
from tartlet.program import is_path
from tartlet_sdk import _arguments

GRACE_SECONDS = 2  # For a guest that is past its timeout to reach an `await`.


def run_natively(
    options: argparse.Namespace, name: str, read_flags: Callable[[dict[str, Any]], dict[str, Any]]
) -> int:
    """`read_flags` turns the inferlet's description into its arguments."""
    settings = native_settings(options)
    program = read_source(source_path(name), settings)
    console = Console(options.json, from_library=not is_path(name))

    async def work() -> int:
        host = Host()
        priority = 128 if options.priority is None else options.priority
        run = NativeRun(host, settings, console.report, lines(), priority)
        backends = AsyncExitStack()  # They start last, and also end last.
        async with backends, DaemonThread(host, settings) as daemon, run.active():
            # Loaded once, so that a breakpoint at its top level is met once. No model is there yet.
            with console.lent_to(run), explaining(program):
                description = _arguments.describe(main := program.load())
            args = read_flags(description)
            await backends.enter_async_context(private_backends(host, settings))
            daemon.serve(run)
            console.start()
            try:
                with console.lent_to(run), explaining(program):
                    async with _time_limit(options.timeout, console):
                        outcome = "result", await run.call(main, args)
            except TartletError as error:
                outcome = "error", json.dumps(error.to_json())
            await run.end()
            return console.end(json.dumps(run.usage), *outcome)

    return run_to_end(work())


def native_settings(options: argparse.Namespace) -> Settings:
    if options.server:
        raise invalid(
            "a daemon never runs native code. Drop --native, or --server and TARTLET_SERVER."
        )
    return read_settings(options)


def source_path(name: str) -> Path:
    """Never an upload: whoever can reach a daemon may have written that."""
    if is_path(name):
        return Path(name)
    library = {path.stem: path for path in files.LIBRARY.glob("*.py")}
    if name not in library:
        message = f"the library has no inferlet {name!r}.{suggestion(name, library)}"
        raise TartletError("not-found", f"{message} For an upload, give --native its file.")
    return library[name]


@asynccontextmanager
async def _time_limit(seconds: float | None, console: Console) -> AsyncIterator[None]:
    if seconds is None:
        yield
        return
    error = timed_out(seconds)

    def give_up() -> None:
        try:
            console.end(json.dumps(NO_USAGE), "error", json.dumps(error.to_json()))
        finally:
            os._exit(1)

    (watchdog := threading.Timer(min(seconds + GRACE_SECONDS, 1e9), give_up)).start()
    try:
        async with time_limit(seconds):
            yield
    finally:
        watchdog.cancel()
