"""/docs and its files. They are the same on every daemon, and need no key."""

from functools import cache
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse

from tartlet.daemon.api.reference.document import described
from tartlet.errors import TartletError

VIEWER = Path(__file__).parent / "viewer"
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
HEADERS = {
    # Swagger UI has its icons in data URLs. It sets Markdown as HTML, so no trusted types.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_reference_routes(app: FastAPI) -> None:
    generated = app.openapi
    app.openapi = cache(lambda: described(generated()))  # type: ignore[method-assign]
    files = {
        path.relative_to(VIEWER).as_posix(): path
        for path in VIEWER.rglob("*")
        if path.suffix in MEDIA_TYPES
    }

    @app.get("/docs", include_in_schema=False)
    def docs() -> Response:
        return FileResponse(VIEWER / "index.html", 200, HEADERS, "text/html")

    @app.get("/docs/{name:path}", include_in_schema=False)
    def docs_file(name: str) -> Response:
        if (path := files.get(name)) is None:
            raise TartletError("not-found", f"the reference has no file {name!r}.")
        return FileResponse(path, 200, HEADERS, MEDIA_TYPES[path.suffix])
