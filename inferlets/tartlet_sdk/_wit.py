"""The SDK's only door to the WIT."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from tartlet_sdk._errors import from_kind

__all__ = [
    "Immutable",
    "call",
    "drop",
    "forward",
    "kv",
    "models",
    "runtime",
    "sampling",
    "tokenize",
]


class _Absent:
    """Outside the sandbox the SDK can be imported, for editors and type checkers, but not used."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError("an inferlet runs in Tartlet's sandbox: use `tartlet run FILE`.")


try:
    from componentize_py_types import Err
    from wit_world.imports import forward, kv, models, runtime, sampling, tokenize
except ImportError:
    forward = kv = models = runtime = sampling = tokenize = _Absent()
    Err = ()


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
            kind, message = error.kind(), error.message()
    raise from_kind(kind, message)


def drop(resource: Any) -> None:
    resource.__exit__(None, None, None)
