"""Python: the interpreter component, with the inferlet's source inside it."""

from pathlib import Path

from tartlet.config import Settings
from tartlet.errors import invalid
from tartlet.program import read_program
from tartlet.sandbox.compiler import componentize

_ENTRY = """import entry

SOURCES = {sources!r}


class WitWorld(entry.WitWorld):
    def _answer(self, work):
        # Only the daemon knows the limit on memory, which an error's message would name.
        self.load(list(SOURCES), list(SOURCES.values()), "allowed")
        return super()._answer(work)
"""


def build(entry: Path, whole_folder: bool, scratch: Path) -> bytes:
    program = read_program(entry.parent if whole_folder else entry)
    if program.is_bundle:
        raise invalid(
            f"{entry} has a [tool.tartlet] table, and a component can't hold files or packages. "
            "It needs no build: give it to `tartlet run` or `tartlet upload` as it is."
        )
    sources = program.sources(Settings.upload_size << 20)
    return componentize(scratch / "python", _ENTRY.format(sources=sources))
