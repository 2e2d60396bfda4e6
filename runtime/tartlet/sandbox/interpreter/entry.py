"""The exports of the interpreter component. This file runs inside the sandbox.

Its top level runs once, when the component is built, and every guest starts from that snapshot.
"""

import asyncio
import gc
import io
import os
import random
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import bundled  # type: ignore[import-not-found]
import filesystem  # type: ignore[import-not-found]
import preloaded  # type: ignore[import-not-found]
import wit_world
from componentize_py_types import Err
from wit_world.imports.runtime import Failure

from tartlet_sdk import _arguments, _json, _loop
from tartlet_sdk._program import Program


def _no_second_loop() -> NoReturn:
    raise RuntimeError("Tartlet runs `main` in its own event loop. Remove asyncio.run(), or await.")


asyncio.events.new_event_loop = asyncio.new_event_loop = _no_second_loop
preloaded.load()
filesystem.find_aliases()
# The stock streams have no buffer, and drop what a single write doesn't take.
sys.stdout = sys.stderr = io.TextIOWrapper(
    io.BufferedWriter(io.FileIO(1, "w")), "utf-8", "backslashreplace", line_buffering=True
)


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    # Each call of an export gets a new instance of this class.
    program: Program
    memory_mib: int

    def load(self, paths: list[str], sources: list[str], memory_mib: int) -> None:
        random.seed(int.from_bytes(os.urandom(16)))  # The snapshot holds one state for all.
        if hasattr(WitWorld, "program"):  # That of the rehearsal.
            WitWorld.program.unload()
        WitWorld.program = Program(dict(zip(paths, sources, strict=True)))
        WitWorld.memory_mib = memory_mib
        preloaded.make_way(paths)

    def mount(self, files: Any, listing: str) -> None:
        WitWorld.program = bundled.BundledProgram(self.program, files, listing)

    def compile(self, path: str, source: str) -> str:
        return str(bundled.marshalled(path, source))

    def run(self, args: str) -> str:
        def call() -> Any:
            main = self.program.load()
            return _loop.run(main(**_arguments.bind(main, _json.loads(args))))

        return self._answer(call)

    def describe(self) -> str:
        return self._answer(lambda: _arguments.describe(self.program.load()))

    def _answer(self, work: Callable[[], Any]) -> str:
        reserve = bytes(1 << 18)  # Evictor to report a MemoryError in.
        try:
            return _json.dumps(work(), "the result of main")
        except BaseException as error:
            del reserve
            kind, message, traceback = self.program.explain(error)
            if isinstance(error, MemoryError):
                kind = "limit-exceeded"
                message = (
                    f"the guest ran out of its {self.memory_mib} MiB of memory (--guest-memory)."
                )
            elif isinstance(error, RecursionError):
                kind = "limit-exceeded"
                depth = sys.getrecursionlimit()
                message += f" (over {depth:,} calls; see sys.setrecursionlimit and --guest-stack)"
            texts = (
                text.encode("utf-8", "backslashreplace").decode() for text in (message, traceback)
            )
            raise Err(Failure(kind, *texts)) from None
        finally:
            sys.stdout.flush()


preloaded.warm_up()
gc.collect()
preloaded.fill_holes()
gc.freeze()  # A collection would write to, and so copy, the snapshot's shared pages.
