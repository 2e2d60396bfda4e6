"""A tenant's cache of Python bytecode, which the host stores and never interprets.

It is made by a guest that runs no program. If programs handed in their own, a child with few
rights could plant code for its parent. A module is known by its path and its text, so it stays
compiled when the rest of its bundle changes.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import xxhash

from tartlet.errors import TartletError
from tartlet.sandbox.cache import DISK_BLOCK, remove_oldest
from tartlet_backend.process import atomic

SPACE = 256 << 20
MAX_CODE = 16 << 20
TRIM_AFTER = 16 << 20  # Bytes written.
IDLE_SECONDS = 0.5  # For which the compiling guest waits for another module.
_SUFFIX = ".code"
_CHECKSUM_SIZE = 16


class Compiler(Protocol):
    async def compile(self, path: str, source: str) -> str: ...

    def close(self) -> None: ...


class Bytecode:
    def __init__(self, folder: Path, new_compiler: Callable[[], Compiler]) -> None:
        self._folder = folder
        self._new_compiler = new_compiler
        self._compiler: Compiler | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()
        self._until_trim = 0

    def find(self, key: str) -> str:
        try:
            with open(f"{self._folder}/{key}{_SUFFIX}", "rb", buffering=0) as file:
                checksum = file.read(_CHECKSUM_SIZE)
                code = file.read()
        except OSError:
            return ""
        return code.decode() if xxhash.xxh3_128_digest(code) == checksum else ""

    async def make(self, key: str, path: str, source: Callable[[], str]) -> str:
        """Nothing if it fails. The guest that asked then tries itself, and so learns why."""
        async with self._turn:
            if code := self.find(key):
                return code
            code = await self._compile(path, source())
            if not code or len(code) > MAX_CODE:
                return ""
            with suppress(OSError):  # A full disk only costs time.
                await self._keep(key, code.encode())
            return code

    async def _compile(self, path: str, source: str) -> str:
        if self._idle:
            self._idle.cancel()
        self._compiler = self._compiler or self._new_compiler()
        try:
            code = await self._compiler.compile(path, source)
        except BaseException as error:
            self._close_compiler()
            if isinstance(error, TartletError):
                return ""
            raise
        self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_compiler)
        return code

    def _close_compiler(self) -> None:
        if self._compiler:
            self._compiler.close()
            self._compiler = None

    async def _keep(self, key: str, code: bytes) -> None:
        if self._until_trim <= 0:
            others = self._folder / f"*{_SUFFIX}"
            await asyncio.to_thread(remove_oldest, others, SPACE - TRIM_AFTER, DISK_BLOCK)
            self._until_trim = TRIM_AFTER
        self._until_trim -= len(code) + DISK_BLOCK
        with atomic.replacing(self._folder / f"{key}{_SUFFIX}") as partial:
            partial.write_bytes(xxhash.xxh3_128_digest(code) + code)
