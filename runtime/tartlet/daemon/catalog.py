"""What can be run: uploads, the library, and files that were sent without a name."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tartlet import files
from tartlet.config import Settings
from tartlet.daemon.storage.uploads import Uploads
from tartlet.daemon.supervisor.compiling import Compiler, stamp, unpack
from tartlet.errors import TartletError, invalid, suggestion
from tartlet.program import Program, check_name, read_program
from tartlet.sandbox.cache import note_use

# For each tenant.
KEPT_PROGRAMS = 1024
KEPT_BYTES = 256 << 20
CHECKS_AT_ONCE = 4  # For each tenant. Each runs a guest, which no quota of runs counts.
Payload = dict[str, Any]  # What a worker needs to start a program.


@dataclass(frozen=True)
class Inferlet:
    name: str
    digest: str
    origin: str  # upload, library or unnamed.
    description: dict[str, Any]

    @property
    def ref(self) -> str:
        return f"{'' if self.origin == 'unnamed' else self.name}@{self.digest}"

    def to_json(self) -> dict[str, Any]:
        names = {"name": self.name, "digest": self.digest, "ref": self.ref, "origin": self.origin}
        return self.description | names


class Catalog:
    def __init__(
        self,
        settings: Settings,
        uploads: Uploads,
        describe: Callable[[str, Payload], Awaitable[Any]],
    ) -> None:
        """`describe` calls a program's export of that name, for a tenant."""
        self._settings = settings
        self._limit = settings.upload_size << 20
        self._describe = describe
        self._uploads = uploads
        self._compiler = Compiler(settings)
        self._library = {
            path.stem: read_program(path) for path in sorted(files.LIBRARY.glob("*.py"))
        }
        self._described: dict[str, Inferlet] = {}  # Of the library.
        self._describing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        # By tenant and ref, least recently used first.
        self._recent: defaultdict[str, dict[str, tuple[Inferlet, Payload, int]]] = defaultdict(dict)
        self._preparing = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._stamp: object = None
        self._found: dict[tuple[str, str], Inferlet] = {}
        self._checks = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(CHECKS_AT_ONCE)
        )

    async def add(self, tenant: str, name: str | None, program: Program) -> Inferlet:
        """Checks a program. With a name it is stored; without, kept in memory for a while."""
        if name is not None:
            check_name(name)
        elif program.is_bundle and (known := self._recent[tenant].get(f"@{program.digest}")):
            # A client sends it before each run, and a check would import all its packages.
            await self._uploads.keep_unnamed(tenant, program, known[0].description)
            return known[0]
        async with self._checks[tenant]:
            payload = await self._prepare(tenant, program)
            description = _check_description(await self._describe(tenant, payload))
        if name is None:
            await self._uploads.keep_unnamed(tenant, program, description)
            inferlet = Inferlet(program.filename, program.digest, "unnamed", description)
        else:
            await self._uploads.put(tenant, name, program, description)
            inferlet = Inferlet(name, program.digest, "upload", description)
        self._remember(tenant, inferlet, payload)
        return inferlet

    async def find(self, tenant: str, ref: str) -> Inferlet:
        if ref.startswith("@") and ref in self._recent[tenant]:
            return self._recent[tenant][ref][0]
        if ref.startswith("@") and (kept := await self._uploads.unnamed(tenant, ref[1:])):
            return Inferlet(kept[0].filename, ref[1:], "unnamed", kept[1])
        if (now := await self._uploads.stamp()) != self._stamp:
            self._stamp = now
            self._found = {}
        found = self._found  # So that a launch waits for no thread and no database.
        if (tenant, ref) not in found:
            found[tenant, ref] = await self._look_up(tenant, ref)
        return found[tenant, ref]

    def library_ref(self, name: str) -> str:
        """Means the library's inferlet even where an upload has taken its name."""
        return f"{name}@{self._library[name].digest}"

    async def payload(self, tenant: str, inferlet: Inferlet) -> Payload:
        if payload := self._recall(tenant, inferlet.ref):
            return payload
        # Launches that come together would each hold a copy of a large program.
        async with self._preparing.setdefault((tenant, inferlet.ref), asyncio.Lock()):
            if not (payload := self._recall(tenant, inferlet.ref)):
                payload = await self._prepare(tenant, await self._program(tenant, inferlet))
                self._remember(tenant, inferlet, payload)
        return payload

    async def sources(self, tenant: str, inferlet: Inferlet) -> tuple[dict[str, str], bool]:
        """Its own Python files by path, the entry first, and whether it is a bundle."""
        if "bundle" not in (payload := await self.payload(tenant, inferlet)):
            return dict(payload.get("sources", {})), False
        program = await self._program(tenant, inferlet)
        return await asyncio.to_thread(program.sources, self._limit), True

    async def all(self, tenant: str) -> list[Inferlet]:
        uploads = await self._uploads.latest(tenant)
        own = {u.name: Inferlet(u.name, u.digest, "upload", u.description) for u in uploads}
        library = [
            await self._from_library(tenant, name) for name in self._library if name not in own
        ]
        return [*own.values(), *library]

    async def remove(self, tenant: str, ref: str) -> None:
        if not await self._uploads.remove(tenant, *_split(ref)):
            await self.find(tenant, ref)
            raise invalid(f"{ref} is not an upload, and only uploads can be removed.")

    async def _look_up(self, tenant: str, ref: str) -> Inferlet:
        name, digest = _split(ref)
        if upload := await self._uploads.find(tenant, name, digest):
            return Inferlet(name, upload.digest, "upload", upload.description)
        if name in self._library and digest in (None, self._library[name].digest):
            return await self._from_library(tenant, name)
        known = {upload.name for upload in await self._uploads.latest(tenant)} | set(self._library)
        hint = suggestion(name, known) or " See `tartlet list`."
        raise TartletError("not-found", f"there is no inferlet {ref[:200]!r}.{hint}")

    async def _from_library(self, tenant: str, name: str) -> Inferlet:
        async with self._describing[name]:
            if name not in self._described:
                program = self._library[name]
                description = await self._describe(tenant, await self._prepare(tenant, program))
                self._described[name] = Inferlet(name, program.digest, "library", description)
        return self._described[name]

    async def _program(self, tenant: str, inferlet: Inferlet) -> Program:
        if inferlet.origin == "library":
            return self._library[inferlet.name]
        if inferlet.origin == "upload":
            return await self._uploads.program(tenant, inferlet.name, inferlet.digest)
        if kept := await self._uploads.unnamed(tenant, inferlet.digest):
            return kept[0]
        raise TartletError("not-found", f"{inferlet.name} is no longer kept. Send it again.")

    async def _prepare(self, tenant: str, program: Program) -> Payload:
        if program.is_component:
            return {"component": await self._compiler.code_of(tenant, program)}
        if program.is_bundle:
            entry, bundle = await asyncio.to_thread(unpack, self._settings, tenant, program)
            return {"sources": entry, "bundle": bundle}
        return {"sources": await asyncio.to_thread(program.sources, self._limit)}

    def _recall(self, tenant: str, ref: str) -> Payload | None:
        """Nothing if its file has left the cache folder, or has changed."""
        if ref not in (recent := self._recent[tenant]):
            return None
        recent[ref] = recent.pop(ref)
        payload = recent[ref][1]
        path, then = payload.get("component") or payload.get("bundle") or (None, None)
        if path:
            note_use(path)
        return payload if not path or (then and stamp(path) == then) else None

    def _remember(self, tenant: str, inferlet: Inferlet, payload: Payload) -> None:
        recent = self._recent[tenant]
        size = len(json.dumps(inferlet.description))
        size += sum(map(len, payload.get("sources", {}).values()))
        recent.pop(inferlet.ref, None)
        while recent and (
            len(recent) >= KEPT_PROGRAMS
            or size + sum(kept[2] for kept in recent.values()) > KEPT_BYTES
        ):
            del recent[next(iter(recent))]
        recent[inferlet.ref] = inferlet, payload, size


def _split(ref: str) -> tuple[str, str | None]:
    name, versioned, digest = ref.encode(errors="replace").decode().partition("@")
    return name, digest if versioned else None


def _check_description(given: Any) -> dict[str, Any]:
    """A component can describe itself with any JSON at all."""
    if isinstance(given, dict):
        summary = given.get("summary", "")
        parameters = given.get("parameters", {})
        text = given.get("description", summary)
        if isinstance(summary, str) and isinstance(text, str) and isinstance(parameters, dict):
            properties = parameters.get("properties", {})
            if isinstance(properties, dict) and all(
                isinstance(p, dict) for p in properties.values()
            ):
                return {"summary": summary, "description": text, "parameters": parameters}
    raise invalid("describe must return an object with a summary and a JSON Schema of parameters.")
