"""The SDK's only door to the WIT."""

from collections.abc import Callable
from typing import Any, Self

from tartlet_sdk._errors import from_kind

__all__ = [
    "Immutable",
    "agents",
    "call",
    "drop",
    "forward",
    "hooks",
    "kv",
    "models",
    "run_state",
    "runtime",
    "sampling",
    "tokenize",
]

find_native_run: Callable[[], Any] | None = None  # Set by the native host.
_of_this_guest: dict[str, Any] = {}


class NativeErr(Exception):
    """The error case of a `result`, outside the sandbox."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Native:
    """An interface outside the sandbox: that of the native run which the caller belongs to."""

    def __init__(self, interface: str) -> None:
        self._interface = interface

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Debuggers and doctest look for these.
            raise AttributeError(name)
        return getattr(native_run().interface(self._interface), name)


def native_run() -> Any:
    if run := find_native_run and find_native_run():
        return run
    raise RuntimeError(
        "the SDK works only within a run. Use `tartlet run FILE`, `async with tartlet.native()` "
        "or `tartlet.testing.run`, which also takes the file's path."
    )


class Immutable:
    """For what wraps a handle and never changes. A real copy would drop the handle twice."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that can fail. Check the arguments first: a wrong type ends the guest."""
    try:
        return function(*arguments)
    except Err as failure:
        with failure.value as error:
            kind = error.kind()
            message = error.message()
    raise from_kind(kind, message)


def drop(resource: Any) -> None:
    resource.__exit__(None, None, None)


def run_state() -> dict[str, Any]:
    """For what must not outlast the run. Natively, many runs share the SDK's modules."""
    return native_run().sdk_state if Err is NativeErr else _of_this_guest


try:
    from componentize_py_types import Err
    from wit_world.imports import agents, forward, hooks, kv, models, runtime, sampling, tokenize
except ImportError:
    Err = NativeErr
    # The names that are left are the interfaces.
    globals().update({name: _Native(name) for name in __all__ if name not in globals()})
