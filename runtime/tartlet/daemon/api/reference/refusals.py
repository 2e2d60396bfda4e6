"""The errors of an operation, in the shape of the API that its route belongs to."""

import json

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tartlet.daemon.api import dialects, http
from tartlet.daemon.api.anthropic import errors as anthropic
from tartlet.daemon.api.openai import errors as openai
from tartlet.daemon.api.responses import Failure, Json
from tartlet.errors import TartletError

_REF = "#/components/schemas/{model}"
_RETRY = {"description": "Seconds to wait.", "required": True, "schema": {"type": "integer"}}
_SCHEME = {"description": "`Bearer`", "required": True, "schema": {"type": "string"}}
_HEADERS = {
    401: {"WWW-Authenticate": _SCHEME},
    429: {"Retry-After": _RETRY},
    503: {"Retry-After": _RETRY},
}


class Refusal(BaseModel):
    error: Failure


class OpenAIFailure(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIRefusal(BaseModel):
    error: OpenAIFailure


class AnthropicFailure(BaseModel):
    type: str
    message: str


class AnthropicRefusal(BaseModel):
    type: str
    error: AnthropicFailure


_SHAPES: dict[http.Refuse, type[BaseModel]] = {
    http.refusal: Refusal,
    openai.refusal: OpenAIRefusal,
    anthropic.refusal: AnthropicRefusal,
}


def schemas() -> Json:
    shapes = _SHAPES.values()
    _, found = models_json_schema([(shape, "validation") for shape in shapes], ref_template=_REF)
    return dict(found["$defs"])


def responses(path: str, errors: dict[str, Json]) -> Json:
    """`errors` are entries of errors.yaml. Those with the same status share a response."""
    statuses = {error["status"] for error in errors.values()}
    return {
        str(status): _response(dialects.refusal_for(path), status, errors) for status in statuses
    }


def _response(refuse: http.Refuse, status: int, all_errors: dict[str, Json]) -> Json:
    errors = {name: error for name, error in all_errors.items() if error["status"] == status}
    schema = {"$ref": _REF.format(model=_SHAPES[refuse].__name__)}
    examples = {name: {"value": _body(refuse, error)} for name, error in errors.items()}
    response = {
        "description": " ".join(error["when"] for error in errors.values()),
        "content": {"application/json": {"schema": schema, "examples": examples}},
    }
    return response | ({"headers": _HEADERS[status]} if status in _HEADERS else {})


def _body(refuse: http.Refuse, entry: Json) -> Json:
    """Written by the code that writes the real one."""
    error = TartletError(entry["kind"], entry["message"])
    if "parameter" in entry:
        error = http.BadParameter(entry["parameter"], entry["message"])
    return dict(json.loads(bytes(refuse(error, entry["status"]).body)))
