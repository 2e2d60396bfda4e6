"""Sends the examples of a daemon's OpenAPI document, each after what its description asks for."""

import re
from contextlib import chdir
from typing import NamedTuple

import tiny

JSON = "application/json"
UPLOAD = ("PUT /v1/inferlets/{name}", "plain")
RUN = ("POST /v1/runs", "plain")
CONVERSATION = ("POST /v1/runs", "detached")
SAVE = ("POST /v1/runs", "upload")
ADAPTER = ("PUT /v1/adapters/{name}", "plain")
RESPONSE = ("POST /v1/responses", "plain")
# The example that must come first. Its answer has the `id`, or is the file.
FIRST = {
    SAVE: UPLOAD,
    "GET /v1/runs": RUN,
    "GET /v1/runs/{id}": RUN,
    "GET /v1/runs/{id}/events": RUN,
    "DELETE /v1/runs/{id}": CONVERSATION,
    "POST /v1/runs/{id}/input": CONVERSATION,
    "DELETE /v1/runs/{id}/input": CONVERSATION,
    "POST /v1/runs/{id}/detach": CONVERSATION,
    "DELETE /v1/inferlets/{name}": UPLOAD,
    "GET /v1/inferlets/{name}/source": UPLOAD,
    "GET /v1/snapshots": SAVE,
    "GET /v1/snapshots/{name}": SAVE,
    "PUT /v1/snapshots/{name}": ("GET /v1/snapshots/{name}", "plain"),
    "DELETE /v1/snapshots/{name}": SAVE,
    "GET /v1/adapters": ADAPTER,
    "DELETE /v1/adapters/{name}": ADAPTER,
    "GET /v1/responses/{id}": RESPONSE,
    "DELETE /v1/responses/{id}": RESPONSE,
    "GET /v1/responses/{id}/input_items": RESPONSE,
}


class Answer(NamedTuple):
    status: int
    media_type: str | None
    value: object  # None for no content, or a file.


class Examples:
    def __init__(self, http, model, folder):
        self.http, self.model, self.folder = http, model, folder
        self.document = http.get("/openapi.json").json()
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, methods in self.document["paths"].items()
            for method, operation in methods.items()
        }

    def answers(self, route):
        """The documented successes, by the names of their examples."""
        found = {}
        for status, response in self.operations[route]["responses"].items():
            if status == "204":
                found["plain"] = Answer(204, None, None)
            for media_type, media in response.get("content", {}).items() if status < "3" else ():
                is_file = media_type == "application/octet-stream"
                examples = {"plain": {"value": None}} if is_file else media["examples"]
                found |= {
                    name: Answer(int(status), media_type, example["value"])
                    for name, example in examples.items()
                }
        return found

    def send(self, route, name="plain"):
        first = FIRST.get((route, name)) or FIRST.get(route)
        earlier = first and self.send(*first).raise_for_status()
        chained = {"id": earlier.json()["id"]} if "{id}" in route else {}
        return self.request(route, chained, **self._body(route, name, earlier))

    def request(self, route, values, **options):
        """With the examples of its parameters, where `values` has no other."""
        given = {"path": {}, "query": {}}
        for parameter in self.operations[route].get("parameters", ()):
            if parameter["required"] or "example" in parameter or parameter["name"] in values:
                value = values.get(parameter["name"]) or parameter["example"]
                given[parameter["in"]][parameter["name"]] = value
        method, path = route.format(**given["path"]).split(" ", 1)
        return self.http.request(method, path, params=given["query"], **options)

    def bodies(self, route):
        content = self.operations[route].get("requestBody", {}).get("content", {})
        return {
            name: (media_type, example["value"])
            for media_type, media in content.items()
            for name, example in media.get("examples", {}).items()
        }

    def _body(self, route, name, earlier):
        if route == "PUT /v1/snapshots/{name}":
            return {"content": earlier.content}
        if route == "PUT /v1/weights":
            return {"content": (self.model / "model.safetensors").read_bytes()}
        if route == "PUT /v1/adapters/{name}":
            return {"content": self._adapter(self.operations[route]["description"])}
        if "requestBody" not in self.operations[route]:
            return {}
        media_type, value = self.bodies(route)[name]
        if media_type == JSON:
            return {"json": value}
        return {"content": value, "headers": {"Content-Type": media_type}}

    def _adapter(self, description):
        """Made by the code in the description."""
        if not (file := self.folder / "upload.safetensors").exists():
            tiny.make_adapter(self.model, self.folder)
            with chdir(self.folder):
                exec(re.search("```python(.*)```", description, re.DOTALL)[1], {})
        return file.read_bytes()
