"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import Response

from tartlet.daemon.api.generation.giving import refusal_with, status_of
from tartlet.daemon.api.http import BadParameter
from tartlet.errors import TartletError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {"context-full": "context_length_exceeded", "no-model": "model_not_found"}


def error_body(error: TartletError, status: int | None = None) -> dict[str, Any]:
    status = status or status_of(error)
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
    return refusal_with(error_body(error, status), status or status_of(error))
