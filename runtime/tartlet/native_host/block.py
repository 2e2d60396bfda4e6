"""`tartlet.native`."""

import json
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeAlias

from tartlet.client import arrays
from tartlet.config import load_settings
from tartlet.errors import invalid
from tartlet.native_host.backends import private_backends
from tartlet.native_host.daemon_thread import DaemonThread
from tartlet.native_host.host import Host
from tartlet.native_host.run import Inputs, NativeRun, open_blocks


class Scripted(Protocol):
    """A `tartlet.testing.ScriptedModel`."""

    name: str

    def _serving(self, host: Host) -> AbstractContextManager[None]: ...


ModelChoice: TypeAlias = "str | os.PathLike[str] | Scripted"
Models: TypeAlias = "ModelChoice | Sequence[ModelChoice] | None"


@dataclass
class Transcript:
    """`usage` is None until the block has ended."""

    emitted: list[Any] = field(default_factory=list)
    usage: dict[str, int] | None = None


@asynccontextmanager
async def native(
    model: Models = None,
    *,
    inputs: Inputs = (),
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> AsyncIterator[Transcript]:
    """Within the block `tartlet_sdk` works in this process, with no sandbox, as one run.

    What is emitted is printed and kept. `receive` gives `inputs`, and then None. `settings` are
    the flags of `tartlet run`, such as `dtype="float32"`.
    """
    from tartlet.client.output import EventPrinter  # Slow to import, and unit tests never need it.

    printer = EventPrinter(as_json=False, brief=True)
    try:
        async with open_block(model, inputs, config, settings, printer.show) as (_, transcript):
            yield transcript
    finally:
        printer.end_line()


@asynccontextmanager
async def open_block(
    model: Models,
    inputs: Inputs,
    config: str | os.PathLike[str] | None,
    settings: dict[str, Any],
    show: Callable[[dict[str, Any]], None],
) -> AsyncIterator[tuple[NativeRun, Transcript]]:
    if isinstance(inputs, str):
        raise invalid("inputs is one string, but must be a list of messages.")
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    scripted = [each for each in models if hasattr(each, "_serving")]
    if any(callable(each) for each in models):
        raise invalid("a function is not a model. Wrap it: tartlet.testing.ScriptedModel(script).")
    if scripted and len({each.name for each in scripted}) < len(models):
        raise invalid("the models must be all real, or all scripted with a name each.")
    given = settings | {"model": None if scripted else model}
    chosen = load_settings(given, os.fspath(config) if config else None)
    host = Host()
    transcript = Transcript()

    def report(type: str, value: str) -> None:
        if type == "output":
            transcript.emitted.append(arrays.loads(value))
            show({"type": type, "value": transcript.emitted[-1]})
        elif type == "log":
            show({"type": type, "value": json.loads(value)})

    async with AsyncExitStack() as stack:
        for each in scripted:
            stack.enter_context(each._serving(host))
        if not scripted:
            await stack.enter_async_context(private_backends(host, chosen))
        # A unit test takes neither of these from the environment or from a config file.
        if scripted and settings.get("data_dir") is None:
            folder = stack.enter_context(TemporaryDirectory(prefix="tartlet-"))
            chosen = replace(chosen, data_dir=folder)
        if scripted and settings.get("allow_fetch") is None:
            chosen = replace(chosen, allow_fetch=())
        daemon = await stack.enter_async_context(DaemonThread(host, chosen))
        daemon.serve(run := NativeRun(host, chosen, report, inputs))
        open_blocks.append(run)
        try:
            async with run.active():
                yield run, transcript
        finally:
            open_blocks.remove(run)
            transcript.usage = run.usage
