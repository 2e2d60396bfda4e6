"""One run of an inferlet, from start to end."""

import asyncio
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tartlet.client import arrays
from tartlet.errors import invalid
from tartlet.native_host.block import open_block
from tartlet.native_host.run import Inputs, run_to_end
from tartlet.native_host.source import read_source
from tartlet.schema import mentions_array
from tartlet.testing._model import ScriptedModel
from tartlet_sdk import _arguments


@dataclass
class Outcome:
    result: Any
    emitted: list[Any]
    usage: dict[str, int]


def run(
    inferlet: Callable[..., Any] | str | os.PathLike[str],
    model: ScriptedModel | Sequence[ScriptedModel],
    args: Mapping[str, Any] | None = None,
    *,
    inputs: Inputs = (),
    **settings: Any,
) -> Outcome:
    """Runs a `main`, or that of a file or a folder. `receive` gives `inputs`, and then None.

    The arguments and the result are checked and travel as JSON. What `main` raises is raised here.
    `settings` are the flags of `tartlet run`, such as `allow_fetch="localhost:8000"`.
    """

    async def work() -> Outcome:
        async with open_block(model, inputs, None, settings, lambda _: None) as (run, transcript):
            with ExitStack() as stack:
                if not callable(main := inferlet):
                    stack.callback((program := read_source(Path(main), run.settings)).unload)
                    main = program.load()
                result = await run.call(main, _as_sent(main, args or {}))
        return Outcome(arrays.loads(result), transcript.emitted, transcript.usage or {})

    if not model:
        raise invalid("give a model, such as ScriptedModel.answering('Hello').")
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise invalid("an event loop is running: use `async with tartlet.native(model)` here.")
    return run_to_end(work())


def _as_sent(main: Callable[..., Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """A NumPy array stands for a list here, unless its parameter asks for an Array."""
    schemas = _arguments.parameters_of(main)["properties"]
    return {
        name: json.loads(arrays.dumps(value)) if mentions_array(schemas.get(name, {})) else value
        for name, value in args.items()
    }
