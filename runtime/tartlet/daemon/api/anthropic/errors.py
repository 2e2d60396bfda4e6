"""Errors in Anthropic's shape."""

from fastapi import Response

from tartlet.daemon.api.generation.giving import refusal_with, status_of, typed_event
from tartlet.daemon.api.http import BadParameter
from tartlet.daemon.api.responses import Json
from tartlet.errors import TartletError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def refusal(error: TartletError, status: int | None) -> Response:
    status = status or status_of(error)
    return refusal_with(_body(error, status), status)


def error_event(error: TartletError) -> str:
    return typed_event(_body(error, status_of(error)))


def _body(error: TartletError, status: int) -> Json:
    # By these words, agents know that they must shorten their history.
    lead = "prompt is too long: " if error.kind == "context-full" else ""
    kind = _TYPES.get(status, "invalid_request_error")
    fields: Json = {"type": kind, "message": lead + error.message}
    if isinstance(error, BadParameter) and error.parameter == "thread":
        # By this, the tool runner of Anthropic's SDK knows that it must do without one.
        fields["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
    return {"type": "error", "error": fields}
