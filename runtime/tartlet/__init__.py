"""Tartlet's Python interface. Only the names below, `testing` and `trl` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tartlet.errors import TartletError

if TYPE_CHECKING:
    from tartlet.client.arrays import loads
    from tartlet.client.asynchronous import AsyncClient, AsyncRun
    from tartlet.client.synchronous import Client, Run
    from tartlet.native_host.block import native
    from tartlet.private import local

__all__ = ["AsyncClient", "AsyncRun", "Client", "Run", "TartletError", "loads", "local", "native"]

_HOMES = {
    "AsyncClient": "client.asynchronous",
    "AsyncRun": "client.asynchronous",
    "Client": "client.synchronous",
    "Run": "client.synchronous",
    "loads": "client.arrays",
    "local": "private",
    "native": "native_host.block",
}


def __getattr__(name: str) -> Any:
    # On demand, so that a worker doesn't pay for importing an HTTP client.
    if name not in _HOMES:
        raise AttributeError(f"module 'tartlet' has no attribute {name!r}")
    return getattr(import_module(f"tartlet.{_HOMES[name]}"), name)
