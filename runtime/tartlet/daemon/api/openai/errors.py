"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import Response

from tartlet.daemon.api.http import BadParameter, answer
from tartlet.errors import TartletError, passes_by_itself

_STATUS = {
    "invalid-argument": 400,
    "bad-arguments": 400,
    "context-full": 400,
    "out-of-memory": 400,
    "limit-exceeded": 400,
    "denied": 403,
    "not-found": 404,
    "no-model": 404,
    "busy": 503,
    "internal": 503,
    "backend-lost": 503,
    "timeout": 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {"context-full": "context_length_exceeded", "no-model": "model_not_found"}


def error_body(error: TartletError, status: int | None = None) -> dict[str, Any]:
    status = status or (429 if passes_by_itself(error) else _STATUS.get(error.kind, 500))
    usual = "server_error" if status >= 500 else "invalid_request_error"
    code = _CODES.get(error.kind, error.kind.replace("-", "_"))
    fields = {
        "message": error.message,
        "type": _TYPES.get(status, usual),
        "param": error.parameter if isinstance(error, BadParameter) else None,
        "code": "invalid_api_key" if status == 401 else code,
    }
    return {"error": fields}


def refusal(error: TartletError, status: int | None) -> Response:
    status = status or _STATUS.get(error.kind, 500)
    response = answer(error_body(error, status), status)
    if status == 500:  # The inferlet raised, or was killed. OpenAI's clients would run it again.
        response.headers["x-should-retry"] = "false"
    return response
