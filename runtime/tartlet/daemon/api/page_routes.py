"""The page at the root. It holds no tenant's data."""

from pathlib import Path

from fastapi import FastAPI, Response

from tartlet.errors import TartletError

FOLDER = Path(__file__).parent / "page"
MEDIA_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".py": "text/plain",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # With no trusted types, the browser refuses to parse any string of a script as HTML.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page_routes(app: FastAPI) -> None:
    files = {
        path.relative_to(FOLDER).as_posix(): path
        for path in FOLDER.rglob("*")
        if path.suffix in MEDIA_TYPES
    }

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return Response((FOLDER / "index.html").read_bytes(), 200, HEADERS, "text/html")

    @app.get("/page/{name:path}", include_in_schema=False)
    def page_file(name: str) -> Response:
        if (path := files.get(name)) is None:
            raise TartletError("not-found", f"the page has no file {name!r}.")
        return Response(path.read_bytes(), 200, HEADERS, MEDIA_TYPES[path.suffix])
