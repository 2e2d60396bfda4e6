"""The routes that manage inferlets."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tartlet.daemon.api import responses
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.http import FILE_BODY, answer
from tartlet.daemon.catalog import Catalog
from tartlet.program import Program

Filename = Annotated[str | None, Query(max_length=255, description="The name for tracebacks.")]


def inferlet_routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.put("/v1/inferlets/{name}", response_model=responses.Inferlet, openapi_extra=FILE_BODY)
    async def upload(who: Who, name: str, request: Request, filename: Filename = None) -> Response:
        """Stores Python source, a zip with main.py, a bundle, or a WebAssembly component."""
        program = Program(filename or f"{name}.py", await request.body())
        return answer((await catalog.add(who.tenant, name, program)).to_json())

    @router.post("/v1/inferlets", response_model=responses.Inferlet, openapi_extra=FILE_BODY)
    async def send_unnamed(who: Who, request: Request, filename: Filename = None) -> Response:
        """Takes a file without storing it. Run it soon, by the `ref` of the answer."""
        program = Program(filename or "inferlet.py", await request.body())
        return answer((await catalog.add(who.tenant, None, program)).to_json())

    @router.get("/v1/inferlets", response_model=responses.Inferlets)
    async def list_inferlets(who: Who) -> Response:
        """The uploads, then the library."""
        return answer(
            {"inferlets": [inferlet.to_json() for inferlet in await catalog.all(who.tenant)]}
        )

    @router.get("/v1/inferlets/{name}", response_model=responses.Inferlet)
    async def describe(who: Who, name: str) -> Response:
        """An inferlet's summary, and the JSON Schema of its arguments."""
        return answer((await catalog.find(who.tenant, name)).to_json())

    @router.get("/v1/inferlets/{name}/source", response_model=responses.Source)
    async def source(who: Who, name: str) -> Response:
        """An inferlet's Python files by path, the entry first. A component has none."""
        inferlet = await catalog.find(who.tenant, name)
        files, is_bundle = await catalog.sources(who.tenant, inferlet)
        return answer({"files": files, "bundle": is_bundle})

    @router.delete("/v1/inferlets/{name}", status_code=204)
    async def remove(who: Who, name: str) -> None:
        """Removes all versions of an upload, or with NAME@DIGEST that one."""
        await catalog.remove(who.tenant, name)

    return router
