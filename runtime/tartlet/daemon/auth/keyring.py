"""The keys that a running daemon accepts."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tartlet import logs
from tartlet.config import DEFAULT_TENANT
from tartlet.daemon.auth.key_file import Key, digest
from tartlet.errors import TartletError

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2


class Caller(NamedTuple):
    tenant: str = DEFAULT_TENANT
    key: str | None = None  # Its id.
    is_operator: bool = False


class KeySource(Protocol):
    def stamp(self) -> tuple[int, ...] | None: ...

    def read(self) -> list[Key]: ...

    async def catch_up(self) -> None:
        """For a copy of the file, which may lag."""


class Keyring:
    """Follows a key file. A private daemon has none, and maybe a `secret` instead."""

    def __init__(self, file: KeySource | None, secret: str | None = None) -> None:
        self.required = secret is not None  # Once true it stays so, even if the file is deleted.
        self.on_revoked: list[Callable[[str], None]] = []  # Each gets the key's id.
        self._file = file
        self._callers = {digest(secret): Caller()} if secret else {}
        self._stamp: tuple[int, ...] | None = None
        self._readable = True
        self._load()

    @property
    def tenants(self) -> set[str]:
        """Those who can be let in."""
        return {c.tenant for c in self._callers.values()} if self.required else {DEFAULT_TENANT}

    def is_usable(self) -> bool:
        """Not while its file is damaged, or is gone and has locked everyone out."""
        return self._readable and not (self._file and self.required and self._stamp is None)

    async def find(self, key: str) -> Caller | None:
        if digest(key) not in self._callers:
            await self.catch_up()
        if not self._readable:
            raise TartletError("internal", "the daemon can't read its keys. See its log.")
        return self._callers.get(digest(key))

    async def catch_up(self) -> None:
        if self._file:
            await self._file.catch_up()
            self.refresh()

    def refresh(self) -> None:
        try:
            self._load()
        except TartletError as error:
            log.error("keys unreadable", extra=logs.fields(message=error.message))

    async def watch(self) -> None:
        """Notices a revocation while no request comes."""
        while self._file:
            await asyncio.sleep(POLL_SECONDS)
            self.refresh()

    def _load(self) -> None:
        if not self._file:
            return
        stamp = self._file.stamp()
        if stamp == self._stamp and self._readable:
            return
        known = stamp == self._stamp
        self._stamp = stamp
        self.required = True
        try:
            keys = [key for key in self._file.read() if key.revoked_at is None]
        except TartletError:
            self._readable = False
            if known:  # It has been reported.
                return
            raise
        before = {(caller.tenant, caller.key) for caller in self._callers.values()}
        self._readable = True
        self._callers = {key.sha256: Caller(key.tenant, key.id, key.operator) for key in keys}
        for tenant, id in before - {(key.tenant, key.id) for key in keys}:
            log.info("key revoked", extra=logs.fields(tenant=tenant, key=id))
            self._end_uses_of(str(id))
            # Cutting a request off takes a turn of the loop, in which it may still start a run.
            asyncio.get_running_loop().call_soon(self._end_uses_of, str(id))

    def _end_uses_of(self, id: str) -> None:
        for end in self.on_revoked:
            end(id)
