"""Which adapter a name means. The daemon knows the tenant's uploads, and gives them to backends."""

import json
from asyncio import Future
from collections.abc import Callable
from typing import Any, TypeVar

from tartlet.errors import TartletError, invalid
from tartlet.host.link import Link
from tartlet.host.services import Services

T = TypeVar("T")
LONGEST_NAME = 256


def resolve(services: Services, link: Link, name: str, use: Callable[[str], T]) -> T | Future[T]:
    """`use` gets the exact version, once the backend has that."""

    def choose(answer: str) -> T:
        return use(json.loads(answer) or _of_operator(link, name))

    if not _may_have_uploads(services, link) or len(name) > LONGEST_NAME:
        return use(_of_operator(link, name))
    return services.ask_and_wait("use_adapter", {"model": link.name, "name": name}, choose)


def names(services: Services, link: Link) -> list[str] | Future[list[str]]:
    def with_uploads(answer: str) -> list[str]:
        served = (name for name, misfit in link.info.adapters.items() if not misfit)
        return sorted({*served, *json.loads(answer)})

    if not _may_have_uploads(services, link):
        return with_uploads("[]")
    return services.ask_and_wait("adapter_names", {"model": link.name}, with_uploads)


def fetch(
    services: Services, link: Link, run: int, ref: str, then: Callable[[TartletError | None], None]
) -> None:
    """For sequences that the backend has already. Their work waits, and fails if this does."""

    def hear(type: str, value: Any, cost: int) -> None:
        services.release(cost)
        if type == "result" and json.loads(value):
            return then(None)
        gone = f"the adapter {ref} of this context is gone. Upload it again."
        error = value if type == "error" else TartletError("not-found", gone)
        if run in link.rebuilders:
            failure = {"kind": error.kind, "message": error.message}
            link.send(refuse_adapter={"run": run, "adapter": ref, "error": failure})
        then(error)

    if "@" not in ref:
        return then(None)
    try:
        services.ask("use_adapter", {"model": link.name, "name": ref}, hear)
    except TartletError as error:
        hear("error", error, 0)


def _may_have_uploads(services: Services, link: Link) -> bool:
    return services.is_connected and link.info.adapter_rank > 0


def _of_operator(link: Link, name: str) -> str:
    adapters = link.info.adapters
    if name not in adapters:
        served = ", ".join(sorted(adapters)) or "none; see --adapter"
        message = f"there is no adapter {name[:LONGEST_NAME]!r}. Served: {served}."
        raise TartletError("not-found", f"{message} For uploads, see `tartlet adapters list`.")
    if adapters[name]:
        raise invalid(f"the adapter {name} is not for {link.name}: {adapters[name]}.")
    return name
