"""Adds the words and examples of text/ to the document that FastAPI makes of the routes.

An operation's entry in text/routes/ has:

    summary, about  its title, and what follows the route's docstring
    parameters      by name, a `description` and any `example`
    body            what a body that is no JSON object holds
    answers         by status, what a success means
    examples        by name, a `summary`, any `body`, a `status` unless it is 200, and any `answer`
    errors          names in errors.yaml, besides those of every route that needs a key

A request and its answer have the same name in the document.
"""

from copy import deepcopy
from pathlib import Path

import yaml

from tartlet.daemon.api.reference import refusals
from tartlet.daemon.api.responses import Json

TEXT = Path(__file__).parent / "text"
JSON = "application/json"
ERRORS_WITH_A_KEY = ["no-key", "foreign-page", "too-many-requests", "unavailable"]


def described(generated: Json) -> Json:
    document = deepcopy(generated)
    overview = _read("overview")
    errors = _read("errors")
    document["info"]["description"] = overview["description"]
    document["tags"] = overview["tags"]
    document["components"]["securitySchemes"] = overview["securitySchemes"]
    _describe_fields(document["components"]["schemas"])
    paths: Json = {}  # In the order of the text, which is the viewer's.
    for tag in overview["tags"]:
        for route, entry in _read(f"routes/{tag['name'].lower()}").items():
            method, path = route.split()
            operation = document["paths"][path].pop(method.lower())
            paths.setdefault(path, {})[method.lower()] = operation
            operation["tags"] = [tag["name"]]
            if "security" in operation:
                operation["security"] = [{name: []} for name in overview["securitySchemes"]]
            _describe_request(operation, entry)
            _describe_answers(operation, entry)
            _describe_errors(operation, entry, path, errors)
    for path, undescribed in document["paths"].items():
        paths.setdefault(path, {}).update(undescribed)
    return document | {"paths": paths}


def _read(name: str) -> Json:
    return dict(yaml.safe_load((TEXT / f"{name}.yaml").read_bytes()))


def _describe_fields(schemas: Json) -> None:
    schemas |= refusals.schemas()
    del schemas["HTTPValidationError"], schemas["ValidationError"]  # No route answers with these.
    for schema, descriptions in _read("fields").items():
        for name, field in schemas[schema]["properties"].items():
            if name in descriptions:
                field.setdefault("description", descriptions[name])


def _describe_request(operation: Json, entry: Json) -> None:
    operation["summary"] = entry["summary"]
    operation["description"] += f"\n\n{entry['about']}"
    for parameter in operation.get("parameters", ()):
        parameter |= entry.get("parameters", {}).get(parameter["name"], {})
    if not (body := operation.get("requestBody")):
        return
    if "body" in entry:
        body["description"] = entry["body"]
    examples = {
        name: {"summary": example["summary"], "value": example["body"]}
        for name, example in entry["examples"].items()
        if "body" in example
    }
    if JSON in body["content"]:
        body["content"][JSON]["examples"] = examples
    elif examples:  # A file that can be typed. The viewer offers the first media type.
        as_text = {"schema": {"type": "string"}, "examples": examples}
        body["content"] = {"text/plain": as_text} | body["content"]


def _describe_answers(operation: Json, entry: Json) -> None:
    responses = operation["responses"]
    for status, description in entry["answers"].items():
        responses[str(status)]["description"] = description
    for name, example in entry.get("examples", {}).items():
        if "answer" in example:
            content = responses[str(example.get("status", 200))]["content"]
            is_text = isinstance(example["answer"], str)
            media = next(content[type] for type in content if type.startswith("text/") == is_text)
            shown = {"summary": example["summary"], "value": example["answer"]}
            media.setdefault("examples", {})[name] = shown


def _describe_errors(operation: Json, entry: Json, path: str, errors: Json) -> None:
    names = entry.get("errors", []) + (ERRORS_WITH_A_KEY if "security" in operation else [])
    responses = operation["responses"]
    responses.pop("422", None)  # FastAPI's own. A bad parameter gets 400 here.
    responses |= refusals.responses(path, {name: errors[name] for name in names})
    operation["responses"] = dict(sorted(responses.items()))
