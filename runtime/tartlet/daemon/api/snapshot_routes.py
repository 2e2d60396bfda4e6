"""The routes that manage snapshots. Saving and loading them is the backends' work."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from tartlet.config import Settings
from tartlet.daemon.api import responses
from tartlet.daemon.api.authentication import Who
from tartlet.daemon.api.http import FILE_BODY, allow_streaming, answer
from tartlet.daemon.storage.open_files import chunks_of
from tartlet.daemon.storage.snapshots import Snapshots, keep

FILE: responses.Responses = {200: {"content": {"application/octet-stream": {}}}}


def snapshot_routes(settings: Settings, snapshots: Snapshots) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/snapshots", response_model=responses.Snapshots)
    async def list_snapshots(who: Who) -> Response:
        """The snapshots by name."""
        return answer({"snapshots": await snapshots.summaries(who.tenant)})

    @router.get("/v1/snapshots/{name}", response_class=Response, responses=FILE)
    async def export_snapshot(who: Who, name: str) -> Response:
        """The snapshot's file."""
        handle, size = await snapshots.begin_reading(who.tenant, name)
        headers = {"Content-Length": str(size)}
        media_type = "application/octet-stream"
        return StreamingResponse(chunks_of(snapshots, handle), 200, headers, media_type)

    @router.put("/v1/snapshots/{name}", response_model=responses.Snapshot, openapi_extra=FILE_BODY)
    async def import_snapshot(who: Who, name: str, request: Request) -> Response:
        """Stores an exported file, once its checksum holds."""
        allow_streaming(request, settings)
        return answer(await keep(snapshots, who.tenant, name, request.stream()))

    @router.delete("/v1/snapshots/{name}", status_code=204)
    async def remove_snapshot(who: Who, name: str) -> None:
        """Contexts that were loaded from it are not affected."""
        await snapshots.remove(who.tenant, name)

    return router
