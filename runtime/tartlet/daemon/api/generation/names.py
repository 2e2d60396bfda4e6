"""What the `model` of a request means: MODEL or an adapter, maybe after TECHNIQUE@."""

from contextlib import suppress
from typing import NamedTuple

from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.catalog import Inferlet
from tartlet.daemon.core import Daemon
from tartlet.errors import TartletError
from tartlet.naming import find_model

DEFAULT = "default"  # The first model, unless a model or an adapter has this name.
Fitting = list[tuple[str, str]]  # Each model with each adapter that fits it.


class Target(NamedTuple):
    model: str
    adapter: str | None
    technique: Inferlet | None

    def defaults(self, daemon: Daemon) -> dict[str, float]:
        """For the sampling fields that a request leaves out."""
        info = daemon.backends[self.model].info
        return dict(info.sampling_defaults) if info and daemon.settings.generation_defaults else {}


async def resolve(daemon: Daemon, tenant: str, name: str) -> Target:
    await daemon.loaded()
    try:
        plain = _split_plain(daemon, name)  # Most requests need no look at the uploads.
        ref, model, adapter = plain or _split_adapted(daemon, name, await _adapters(daemon, tenant))
        technique = await daemon.catalog.find(tenant, ref) if ref else None
    except TartletError as error:
        if error.kind == "not-found":
            raise TartletError("no-model", error.message) from None
        raise
    if technique and not _takes_messages(technique):
        message = f"{ref} can't answer a chat: its main has no argument `messages`."
        raise BadParameter("model", message)
    return Target(model, adapter, technique)


async def resolve_plain(daemon: Daemon, tenant: str, name: str) -> Target:
    if (target := await resolve(daemon, tenant, name)).technique:
        routes = "/v1/chat/completions, /v1/responses and /v1/messages"
        raise BadParameter("model", f"TECHNIQUE@MODEL works only with {routes}.")
    return target


async def all_names(daemon: Daemon, tenant: str) -> list[str]:
    """The models, the adapters, then each model with each technique that needs only messages."""
    techniques = [
        inferlet.name
        for inferlet in await daemon.catalog.all(tenant)
        if _takes_messages(inferlet)
        and inferlet.description["parameters"].get("required") in (None, [], ["messages"])
    ]
    models = list(daemon.backends)
    adapters = []
    for model, adapter in (fitting := await _adapters(daemon, tenant)):
        adapters.append(f"{model}+{adapter}")
        with suppress(TartletError):
            meaning = _split_plain(daemon, adapter) or _split_adapted(daemon, adapter, fitting)
            if meaning == ("", model, adapter):
                adapters.append(adapter)
    return models + adapters + [f"{name}@{model}" for model in models for name in techniques]


def _cuts(name: str) -> list[tuple[str, str]]:
    """A folder's path may hold an @ or a +, and NAME@DIGEST holds an @."""
    parts = name.split("@")
    cuts = [("@".join(parts[:n]), "@".join(parts[n:])) for n in range(min(3, len(parts)))]
    return [*cuts, ("@".join(parts[:-1]), parts[-1])]


def _split_plain(daemon: Daemon, name: str) -> tuple[str, str, None] | None:
    for ref, rest in _cuts(name):
        with suppress(TartletError):
            return ref, find_model(rest, list(daemon.backends)), None
    return None


def _split_adapted(daemon: Daemon, name: str, fitting: Fitting) -> tuple[str, str, str | None]:
    """For a name that `_split_plain` doesn't know, since models come first."""
    for ref, rest in _cuts(name):
        if found := _with_adapter(daemon, rest, fitting):
            return ref, *found
    return ref, _model_or_default(daemon, rest), None


def _model_or_default(daemon: Daemon, name: str) -> str:
    served = list(daemon.backends)
    try:
        return find_model(name, served)
    except TartletError:
        if name != DEFAULT:
            raise
        return find_model(None, served)


def _with_adapter(daemon: Daemon, name: str, fitting: Fitting) -> tuple[str, str] | None:
    base, plus, adapter = name.rpartition("+")
    models = [model for model, each in fitting if each == adapter]
    if not plus:
        if len(models) > 1:
            message = f"the adapter {adapter} fits several models. Name one: {models[0]}+{adapter}."
            raise BadParameter("model", message)
        return (models[0], adapter) if models else None
    try:
        model = _model_or_default(daemon, base)
    except TartletError:
        return None
    if model not in models:
        own = ", ".join(each for its, each in fitting if its == model) or "none"
        raise TartletError("not-found", f"{model} has no adapter {adapter!r}. It has: {own}.")
    return model, adapter


async def _adapters(daemon: Daemon, tenant: str) -> Fitting:
    infos = {model: backend.info for model, backend in daemon.backends.items() if backend.info}
    fitting = []
    for model, info in infos.items():
        served = {adapter for adapter, misfit in info.adapters.items() if not misfit}
        served.update(await daemon.adapters.names(tenant, model))
        fitting += [(model, adapter) for adapter in sorted(served)]
    return fitting


def _takes_messages(inferlet: Inferlet) -> bool:
    return "messages" in inferlet.description["parameters"].get("properties", {})
