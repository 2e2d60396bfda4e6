"""Tenants' adapters, each by its NAME@DIGEST. The daemon has their files, and sends them here."""

import threading
import time
from dataclasses import dataclass
from typing import Any

from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.sequence import Sequence
from tartlet_backend.scheduler.run import Tenant

KEEP_SECONDS = 30  # After its last use.


@dataclass
class _Arrival:
    """A job, in the words of a sequence that awaits it."""

    done: bool = False
    failure: tuple[str, str] | None = None


class HeldAdapters:
    def __init__(self, pool: Pool, loaded: dict[str, Any]) -> None:
        """The executor reads `loaded`."""
        self._pool = pool
        self._loaded = loaded
        self._used_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._awaited: dict[str, dict[Tenant, _Arrival]] = {}

    def add(self, ref: str, adapter: Any) -> None:
        self._loaded.setdefault(ref, adapter)
        self.touch(ref)
        for arrival in self._awaited.pop(ref, {}).values():
            arrival.done = True

    def touch(self, ref: str) -> bool:
        """Whether it is here. If so, it stays for a while. For any thread."""
        with self._lock:
            if ref in self._loaded:
                self._used_at[ref] = time.monotonic()
            return ref in self._loaded

    def require(self, sequence: Sequence, tenant: Tenant) -> None:
        """After a restart or a snapshot, a sequence may be here before its adapter."""
        ref = sequence.variant.adapter if sequence.variant else ""
        if "@" in ref and not self.touch(ref):
            arrival = self._awaited.setdefault(ref, {}).setdefault(tenant, _Arrival())
            sequence.awaits.append(arrival)

    def refuse(self, ref: str, tenant: Tenant, failure: tuple[str, str]) -> None:
        if arrival := self._awaited.get(ref, {}).pop(tenant, None):
            arrival.failure = failure
            arrival.done = True

    def sweep(self) -> set[str]:
        """Lets go of those that have been unused for long, and gives those in use."""
        if not (self._loaded or self._awaited):
            return set()
        variants = {sequence.variant for sequence in self._pool.sequences}
        in_use = {variant.adapter for variant in variants if variant and "@" in variant.adapter}
        for ref in in_use:
            self.touch(ref)
        with self._lock:
            for ref, used_at in list(self._used_at.items()):
                if time.monotonic() - used_at > KEEP_SECONDS:
                    del self._loaded[ref], self._used_at[ref]
        self._awaited = {ref: each for ref, each in self._awaited.items() if ref in in_use}
        return in_use
