"""An inferlet's files, loaded into this process."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tartlet import files
from tartlet.bundles.archive import OWN, Archive
from tartlet.config import Settings
from tartlet.errors import TartletError, invalid
from tartlet.native_host.bundled import BundledProgram
from tartlet.program import Program as Packed
from tartlet.program import declaration_of, own_sources, read_program
from tartlet_sdk._program import Program


def read_source(path: Path, settings: Settings) -> Program:
    return source_of(read_program(path), path, settings)


def source_of(packed: Packed, path: Path, settings: Settings) -> Program:
    """`packed` is what `read_program` has made of the path."""
    if packed.is_component:
        raise invalid(f"{path} is a WebAssembly component, and only Python runs natively.")
    path = path.expanduser()
    folder = os.path.join(os.path.abspath(path if path.is_dir() else path.parent), "")
    limit = settings.upload_size << 20
    if not packed.is_bundle:
        return Program(packed.sources(limit), folder)
    archive = Archive(packed.body, limit)
    entry = Path(folder, packed.filename)
    if not (declaration := declaration_of(files.read_bytes(entry), entry.name)):
        raise invalid(f"{path} is a packed bundle. To run natively, name its source.")
    own = [name.removeprefix(OWN) for name in archive.names if name.startswith(OWN)]
    packages = None
    if declaration.dependencies:
        from tartlet.bundles.installer import install  # Slow to import.

        packages = install(declaration.dependencies).folder
    return BundledProgram(own_sources(archive), folder, own, packages)


@contextmanager
def explaining(program: Program) -> Iterator[None]:
    """Turns what the guest raises into the error that the sandbox would report."""
    try:
        yield
    except (KeyboardInterrupt, TartletError):
        raise
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise TartletError(*program.explain(error)) from None
