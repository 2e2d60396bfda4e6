"""The examples of the OpenAPI document get the documented answers, also from the page at /docs."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jsonschema
import pytest
from selenium.webdriver.common.keys import Keys

import tartlet
from api_examples import JSON, Examples
from browser import Page, chromium
from stack import wait_until

# Under each path, the fields that depend on the model or the moment. Only their types are compared.
VARYING = {
    "/": r"(\w+_)?id|created|\w+_at|(?!max_)\w+_tokens",
    "/v1/runs": "value|result",
    "/v1/chat": "content|finish_reason|text|logprob|score",
    "/v1/completions": "text|finish_reason",
    "/v1/embeddings": "embedding",
    "/v1/models": "display_name",
    "/v1/responses": "text|delta|status|sequence_number",
    "/v1/messages": "text|stop_reason",
    "/tokenize": "count|max_model_len|tokens|token_strs",
    "/detokenize": "prompt",
    "/v1/snapshots": "bytes|model|tokens",
    "/v1/adapters": "bytes|models|digest|ref",
    "/v1/weights": "model",
    "/v1/status": r"\w*(pid|version)|name|device|dtype|kernels|steps|runs"
    "|total|free|cached|in_use|idle",
}
OF_THE_ENDING = ("completed_at", "incomplete_details")  # Which is null depends on the model.
PRECEDING = 2  # The DOM's DOCUMENT_POSITION_PRECEDING.


@pytest.fixture(scope="module")
def keyed(own_settings, llama, tmp_path_factory):
    with tartlet.local(llama, data_dir=tmp_path_factory.mktemp("reference")) as client:
        yield client


@pytest.fixture(scope="module")
def examples(keyed, llama, tmp_path_factory):
    headers = {"Authorization": f"Bearer {keyed.api_key}"}
    with httpx.Client(base_url=keyed.url, headers=headers, trust_env=False, timeout=120) as http:
        yield Examples(http, llama, tmp_path_factory.mktemp("adapter"))


def differences(real, shown, varying, key=""):
    """An example may leave out members of a list, but no field."""
    if key in OF_THE_ENDING:
        return []
    if isinstance(real, dict) and isinstance(shown, dict):
        if real.keys() != shown.keys():
            return [f"{key}: the fields {real.keys() ^ shown.keys()}"]
        return [x for k in shown for x in differences(real[k], shown[k], varying, k)]
    if isinstance(real, list) and isinstance(shown, list) and real and shown:
        nearest = (min((differences(r, s, varying, key) for r in real), key=len) for s in shown)
        return [x for found in nearest for x in found]
    same = type(real) is type(shown) if re.fullmatch(varying, key) else real == shown
    return [] if same else [f"{key}: {real!r:.200}, not {shown!r:.200}"]


def events_in(text):
    data = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def check_schema(examples, schema, value):
    jsonschema.validate(value, schema | {"components": examples.document["components"]})


def check_answer(examples, route, name, shown):
    answer = examples.send(route, name)
    assert answer.status_code == shown.status, answer.text
    if shown.status == 204:
        return [] if not answer.content else ["it has content"]
    assert answer.headers["Content-Type"].startswith(shown.media_type)
    varying = "|".join(fields for path, fields in VARYING.items() if f" {path}" in route)
    if route.startswith("GET /v1/inferlets"):  # Any edit of the library changes its digests.
        varying += "|digest|ref"
    if shown.media_type == JSON:
        schema = examples.operations[route]["responses"][str(shown.status)]["content"][JSON]
        check_schema(examples, schema["schema"], answer.json())
        check_schema(examples, schema["schema"], shown.value)
        return differences(answer.json(), shown.value, varying)
    if shown.media_type == "text/event-stream":
        real, events = events_in(answer.text), events_in(shown.value)
        return differences(real, events, varying) + differences(events, real, varying)
    if shown.media_type == "text/plain":
        comments = [line for line in shown.value.splitlines() if line.startswith("#")]
        return [line for line in comments if line not in answer.text.splitlines()]
    return [] if answer.content else ["the file is empty"]


def test_every_example_gets_the_documented_answer(examples):
    wrong = {}
    for route, operation in examples.operations.items():
        answers, bodies = examples.answers(route), examples.bodies(route)
        assert answers and bodies.keys() <= answers.keys(), f"{route} has no example"
        for media_type, value in bodies.values():
            check_schema(examples, operation["requestBody"]["content"][media_type]["schema"], value)
        for name, shown in answers.items():
            wrong[route, name] = check_answer(examples, route, name, shown)
    assert not {example: found for example, found in wrong.items() if found}


def test_everything_is_described(examples):
    for route, operation in examples.operations.items():
        assert operation.get("tags") and operation.get("description"), route
        assert all(each.get("description") for each in operation.get("parameters", ())), route
        assert "Successful Response" not in json.dumps(operation), route
    schemas = examples.document["components"]["schemas"]
    fields = [(n, *field) for n in schemas for field in schemas[n]["properties"].items()]
    assert not [(schema, name) for schema, name, field in fields if "description" not in field]


def check_refusal(examples, route, answer, status):
    assert answer.status_code == status, (route, answer.text)
    documented = examples.operations[route]["responses"][str(status)]
    assert all(header in answer.headers for header in documented.get("headers", ()))
    media = documented["content"][JSON]
    check_schema(examples, media["schema"], answer.json())
    shown = [example["value"] for example in media["examples"].values()]
    assert not differences(shown, [answer.json()], "message"), route


def test_refusals_are_the_documented_ones(examples):
    for route, operation in examples.operations.items():
        if "security" in operation:
            answer = examples.request(route, {}, headers={"Authorization": "Bearer wrong"})
            check_refusal(examples, route, answer, 401)
        if "{" in route and not route.startswith("PUT"):
            answer = examples.request(route, {"id": "unknown", "name": "unknown"})
            check_refusal(examples, route, answer, 404)
        _, body = examples.bodies(route).get("plain", (None, None))
        if isinstance(body, dict):
            answer = examples.request(route, {}, json=body | {"unknown": 1})
            check_refusal(examples, route, answer, 400)
            answer = examples.request(route, {}, json=body | {"model": "unknown"})
            check_refusal(examples, route, answer, 404)


def test_both_documented_headers_carry_the_key(examples, keyed):
    schemes = examples.document["components"]["securitySchemes"]
    assert examples.operations["GET /v1/status"]["security"] == [{name: []} for name in schemes]
    bearer, named = schemes.values()
    for headers in (
        {"Authorization": f"{bearer['scheme']} {keyed.api_key}"},
        {named["name"]: keyed.api_key},
    ):
        assert httpx.get(f"{keyed.url}/v1/status", headers=headers, trust_env=False).is_success


def test_an_adapter_named_default_comes_before_the_first_model(examples):
    def logprobs(model):
        body = {"model": model, "prompt": "the dog", "echo": True, "logprobs": 0, "max_tokens": 0}
        answer = examples.http.post("/v1/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["logprobs"]["token_logprobs"][1:]

    plain = logprobs("default")
    examples.send("PUT /v1/adapters/{name}")
    file = (examples.folder / "upload.safetensors").read_bytes()
    examples.http.put("/v1/adapters/default", content=file).raise_for_status()
    try:
        assert logprobs("default") == pytest.approx(logprobs("default+tuned"), abs=1e-3) != plain
    finally:
        examples.http.delete("/v1/adapters/default")


@pytest.fixture(scope="module")
def prefixed(keyed):
    """A proxy that serves the daemon under /llm, and nothing elsewhere."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/llm/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix("/llm")
            answer = http.request(self.command, path, headers=self.headers.items(), content=body)
            self.send_response_only(answer.status_code)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_GET

    with (
        httpx.Client(base_url=keyed.url, trust_env=False, timeout=120) as http,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/llm"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def tab_to(page, selector):
    """Forwards or backwards, whichever way it lies."""
    target = page[selector]
    script = "return document.activeElement.compareDocumentPosition(arguments[0])"
    for _ in range(30):
        if not (position := page.browser.execute_script(script, target)):
            return
        page.press(*([Keys.SHIFT, Keys.TAB] if position & PRECEDING else [Keys.TAB]))
    pytest.fail(f"Tab doesn't reach {selector}")


def brightness(page, selector, property):
    red, green, blue = page[selector].value_of_css_property(property)[5:].split(",")[:3]
    return (int(red) + int(green) + int(blue)) / 3


@pytest.mark.parametrize(
    ("scheme", "field", "header"),
    [("light", "#auth-bearer-value", "Authorization"), ("dark", "#api_key_value", "x-api-key")],
)
def test_the_viewer_makes_a_request_by_keyboard(
    browser, keyed, prefixed, examples, scheme, field, header
):
    base = keyed.url if scheme == "light" else prefixed
    page = Page(browser, f"{base}/docs?url=other.json&configUrl=other.json")
    page.scheme(scheme)
    wait_until(lambda: len(page.all(".opblock")) == len(examples.operations))
    assert (brightness(page, ".info .title", "color") > 128) == (scheme == "dark")

    tab_to(page, ".btn.authorize")
    page.press(Keys.ENTER)
    tab_to(page, field)
    page.press(keyed.api_key, Keys.ENTER)
    tab_to(page, "form:has(button[aria-label^=Remove]) .btn-done")
    page.press(Keys.ENTER)
    tab_to(page, "#operations-Runs-run_v1_runs_post .opblock-summary-control")
    page.press(Keys.ENTER)
    tab_to(page, ".execute")
    page.press(Keys.ENTER)

    answer = json.loads(page[".live-responses-table .highlight-code code"].text)
    assert answer["result"] == examples.http.get(f"/v1/runs/{answer['id']}").json()["result"]
    assert f"{base}/v1/runs" in (curl := page.text(".curl")) and f"{header}: " in curl
    asked = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert all(url.startswith(f"{base}/") and "other" not in url for url in asked), asked
    assert browser.execute_script("return [localStorage.length, sessionStorage.length]") == [0, 0]
    assert not browser.get_cookies() and not page.complaints()
