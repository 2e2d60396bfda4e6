"""The routes that change what a model computes: tenants' adapters, and new weights."""

from fastapi import APIRouter, Request, Response

from tartlet.daemon.api import responses
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.http import FILE_BODY, allow_streaming, answer
from tartlet.daemon.core import Daemon
from tartlet.errors import TartletError
from tartlet.naming import find_model


def training_routes(daemon: Daemon) -> APIRouter:
    router = APIRouter()

    async def model_for(name: str | None) -> str:
        await daemon.loaded()
        return find_model(name, list(daemon.backends))

    @router.get("/v1/adapters", response_model=responses.Adapters)
    async def list_adapters(who: Who) -> Response:
        """The newest version of each of the tenant's adapters."""
        return answer({"adapters": await daemon.data.adapters.summaries(who.tenant)})

    @router.put("/v1/adapters/{name}", response_model=responses.Adapter, openapi_extra=FILE_BODY)
    async def upload_adapter(
        who: Who, name: str, request: Request, model: str | None = None
    ) -> Response:
        """Stores a safetensors file that has PEFT's settings in its metadata, as `adapter_config`.

        It must fit `model`, or without that any served model.
        """
        allow_streaming(request, daemon.settings)
        found = await model_for(model)
        models = list(daemon.backends) if model is None else [found]
        return answer(await daemon.adapters.upload(who.tenant, name, models, request.stream()))

    @router.delete("/v1/adapters/{name}", status_code=204)
    async def remove_adapter(who: Who, name: str) -> None:
        """Contexts and snapshots that use it keep their version."""
        await daemon.data.adapters.remove(who.tenant, name)

    @router.put("/v1/weights", response_model=responses.Weights, openapi_extra=FILE_BODY)
    async def update_weights(who: Who, request: Request, model: str | None = None) -> Response:
        """Replaces a model's weights with those of one safetensors file. For an operator."""
        if not (who.is_operator or daemon.is_private):
            message = "new weights need a key from `tartlet keys create TENANT --operator`."
            raise TartletError("denied", message)
        allow_streaming(request, daemon.settings)
        backend = daemon.backends[await model_for(model)]
        version = await daemon.weights.update(backend, request.stream())
        return answer({"model": backend.name, "weights_version": version})

    return router
