"""Gets what workers load into the cache, unless it is there and whole."""

import asyncio
from base64 import b64encode
from collections import defaultdict
from pathlib import Path

from tartlet.bundles.archive import OWN, Archive
from tartlet.config import Settings
from tartlet.daemon.supervisor import children
from tartlet.errors import TartletError
from tartlet.program import Program, decode_source
from tartlet.sandbox import cache, unpacked
from tartlet_backend.process import checksums

COMPILER = "tartlet.sandbox.compiler"
CODE_FOR_EACH_BYTE = 4  # About how much larger than a component its machine code is.
LEAST_BUNDLE_SPACE = 256 << 20  # A tenant that may store nothing still sends programs to run.
Code = tuple[str, str]  # A path, and its `stamp`.


async def interpreter() -> Path:
    try:
        path = cache.interpreter_path()
    except OSError as error:
        message = f"cannot use the cache folder: {error}. Set TARTLET_CACHE_DIR."
        raise TartletError("internal", message) from None
    if not await asyncio.to_thread(checksums.is_intact, path):
        await children.run_to_end(COMPILER, {"target": str(path)}, "the sandbox's build")
    return path


def stamp(path: str | Path) -> str:
    """Changes when the file does."""
    try:
        stat = Path(path).stat()
    except OSError:
        return ""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def unpack(settings: Settings, tenant: str, program: Program) -> tuple[dict[str, str], Code]:
    """A bundle's entry file by its path, and where workers find all its files. It blocks."""
    archive = Archive(program.body, settings.upload_size << 20)
    entry = decode_source(archive.read(OWN + archive.entry), archive.entry)
    try:
        if not checksums.is_intact(target := cache.bundle_path(tenant, program.digest)):
            unpacked.write(archive, target)
            space = max(settings.of(tenant).upload_space << 20, LEAST_BUNDLE_SPACE)
            cache.remove_oldest(cache.bundle_path(tenant, "*"), space)
    except OSError as error:
        message = f"cannot unpack the bundle in the cache folder: {error}. Set TARTLET_CACHE_DIR."
        raise TartletError("internal", message) from None
    return {archive.entry: entry}, (str(target), stamp(target))


class Compiler:
    """Compiles one component at a time. Tenants take turns."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._busy = asyncio.Lock()
        self._next = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def code_of(self, tenant: str, program: Program) -> Code:
        target = cache.component_path(tenant, program.digest)
        if not await asyncio.to_thread(checksums.is_intact, target):
            async with self._next[tenant], self._busy:
                if not await asyncio.to_thread(checksums.is_intact, target):
                    await interpreter()
                    await self._compile(program, target)
                    space = CODE_FOR_EACH_BYTE * self._settings.of(tenant).upload_space << 20
                    others = cache.component_path(tenant, "*")
                    await asyncio.to_thread(cache.remove_oldest, others, space)
        return str(target), stamp(target)

    async def _compile(self, program: Program, target: Path) -> None:
        seconds = self._settings.compile_timeout
        memory = self._settings.compile_memory
        job = {"wasm": b64encode(program.body).decode(), "target": str(target)}
        try:
            async with asyncio.timeout(seconds):
                await children.run_to_end(COMPILER, job | {"memory": memory << 20}, "the compiler")
        except TimeoutError:
            message = f"the component took over {seconds:g} seconds to compile (--compile-timeout)."
            raise TartletError("limit-exceeded", message) from None
        except children.Died as error:
            cause = f"It may need more than {memory:,} MiB for this component (--compile-memory)."
            raise TartletError("limit-exceeded", f"{error.message} {cause}") from None
