"""Finds the Python function behind each function that a guest can import."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn, cast

from tartlet.errors import TartletError

PACKAGE = "tartlet:inferlet/"
BUNDLES = "tartlet:interpreter/bundles"  # For the interpreter alone.


def find(interface: str, function: str) -> Callable[..., Any]:
    """The result takes the calling run, then the function's arguments."""
    if not interface.startswith(PACKAGE) and interface != BUNDLES:
        from tartlet.sandbox import wasi  # It loads Wasmtime, which a native run does without.

        def absent(*_: object) -> NoReturn:
            raise TartletError("denied", f"the sandbox has no {function} in {interface}.")

        return wasi.FUNCTIONS.get(interface, {}).get(function, absent)

    # `[method]sequence.set-top` in `kv` is `tartlet.host.kv.Sequence.set_top`.
    package = "tartlet.sandbox" if interface == BUNDLES else "tartlet.host"
    module = import_module(f"{package}.{interface.partition('/')[2]}")
    resource, _, name = function.rpartition("]")[2].rpartition(".")
    home = getattr(module, resource.title().replace("-", "")) if resource else module
    name = name.replace("-", "_")
    if not function.startswith("[method]"):
        return cast(Callable[..., Any], getattr(home, name))

    def method(run: object, resource: object, *arguments: object) -> Any:
        return getattr(resource, name)(*arguments)

    vars(method)["may_block"] = hasattr(getattr(home, name, None), "may_block")
    return method
