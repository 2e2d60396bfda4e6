"""The APIs of others that a daemon speaks, and how each tells of an error."""

from collections.abc import Callable
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from tartlet.daemon.api import http, run_routes
from tartlet.daemon.api.anthropic import errors as anthropic
from tartlet.daemon.api.openai import answers
from tartlet.daemon.api.openai import errors as openai
from tartlet.daemon.api.openai.responses import writing
from tartlet.errors import TartletError, invalid

ErrorEvent = Callable[[TartletError], str]


class Dialect(NamedTuple):
    paths: tuple[str, ...]  # What they start with.
    refusal: http.Refuse
    error_event: ErrorEvent


_CHOICES = ("/v1/models", "/v1/completions", "/v1/chat/", "/v1/embeddings")
DIALECTS = (
    Dialect((*_CHOICES, "/tokenize", "/detokenize"), openai.refusal, answers.error_event),
    Dialect(("/v1/responses",), openai.refusal, writing.error_event),
    Dialect(("/v1/messages",), anthropic.refusal, anthropic.error_event),
)
PATHS = tuple(path for dialect in DIALECTS for path in dialect.paths)


def install(app: FastAPI) -> None:
    for dialect in DIALECTS:
        http.refuse_under(app, dialect.paths, dialect.refusal)

    @app.exception_handler(404)
    @app.exception_handler(405)
    async def no_route(request: Request, missed: HTTPException) -> Response:
        """Any API's client may have asked, so a 404 has the fields of all their errors."""
        path = request.scope["path"][:200]
        message = f"there is no route {request.method} {path!r}. /docs lists those that there are."
        if (status := missed.status_code) == 405:
            message = f"{path!r} takes no {request.method}. /docs lists its methods."
            refused = http.refusal_to(request, invalid(message), status)
            refused.headers.update(missed.headers or {})
            return refused
        error = TartletError("not-found", message)
        fields = error.to_json() | openai.error_body(error)["error"]
        request.app.state.refused[404] += 1
        return http.answer({"type": "error", "error": fields | {"type": "not_found_error"}}, 404)


def error_event_for(path: str) -> ErrorEvent:
    fitting = (dialect.error_event for dialect in DIALECTS if path.startswith(dialect.paths))
    return next(fitting, run_routes.error_event)


def refusal_for(path: str) -> http.Refuse:
    fitting = (dialect.refusal for dialect in DIALECTS if path.startswith(dialect.paths))
    return next(fitting, http.refusal)
