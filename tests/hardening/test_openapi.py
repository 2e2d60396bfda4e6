"""Requests made from our own OpenAPI spec, and valid ones with one part spoiled."""

import copy
import json
import random
import re

import jsonschema
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

import tartlet
import tiny
from stack import FUZZ, assert_nothing_in_use
from toolbox import TOOLS, conversation

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
SECONDS = 120  # After which a request counts as hung.
SOURCE = b"""
from tartlet_sdk import Context

async def main(messages: list = [], max_tokens: int = 2):
    await Context().append("the dog").save("kept")
    return "done"
"""
USUAL = {"model": "tiny", "max_tokens": 2}
SAMPLING = USUAL | {
    "n": 2,
    "seed": 1,
    "temperature": 0.5,
    "top_k": -1,
    "top_p": 0.9,
    "min_p": None,
    "repetition_penalty": 1.1,
    "logit_bias": {"70": 2},
    "min_tokens": 1,
    "stop_token_ids": [9],
    "user": "me",
}
FORMAT = {"name": "a", "schema": {"properties": {"a": {"enum": ["b"], "pattern": "b"}}}}
HELLO = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
RESPONSE = {
    "model": "tiny",
    "max_output_tokens": 2,
    "input": [
        *HELLO,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "b"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": {}}],
}
MESSAGE = USUAL | {
    "messages": [
        *HELLO,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
    ],
    "tools": [{"name": "f", "input_schema": {"type": "object"}}],
    "context_management": {"edits": [{"keep": "all"}]},
}
VALID = [
    ("/v1/runs", {"inferlet": "completion", "args": {"prompt": "a", "max_tokens": 2}} | more)
    for more in ({"model": "tiny", "priority": 3, "timeout": 60}, {"stream": True, "trace": True})
] + [
    ("/v1/completions", SAMPLING | {"prompt": "a", "stop": "b", "echo": True, "logprobs": 1}),
    ("/v1/completions", USUAL | {"prompt": [[5, 6]], "stop": ["b"], "echo": True, "stream": True}),
    ("/v1/embeddings", {"model": "tiny", "input": [5, 6], "encoding_format": "base64"}),
    ("/v1/embeddings", {"model": "tiny", "input": ["a"], "dimensions": 64}),
    ("/v1/responses", RESPONSE | {"text": {"format": FORMAT | {"type": "json_schema"}}}),
    (
        "/v1/responses",
        RESPONSE | {"stream": True, "tool_choice": {"type": "function", "name": "f"}},
    ),
    ("/v1/messages", MESSAGE | {"thinking": {"type": "enabled", "budget_tokens": 1}}),
    ("/v1/messages", MESSAGE | {"stream": True, "tool_choice": {"type": "any"}}),
    ("/tokenize", {"messages": HELLO, "tools": TOOLS[:1], "return_token_strs": True}),
    ("/detokenize", {"model": "tiny", "tokens": [5, 6]}),
    *(
        ("/v1/chat/completions", USUAL | {"messages": HELLO} | more)
        for more in (
            {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
            {"messages": conversation(), "tools": TOOLS[:1], "tool_choice": "required"},
            {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"think": True}},
            {"stream": True, "stream_options": {"include_usage": True}, "stop": None},
            {"model": "best-of-n@tiny", "inferlet_args": {"seed": 2}, "temperature": 0.5},
        )
    ),
]
ODD = [
    *(None, True, 0, -1, 320, 1 << 32, 1 << 64, 10**400, 1.5, 1e-320, 1e300, float("nan")),
    *("", "\0", "\ud800", "../x", "<|im_end|>", "é" * 1500, [], [[]], [None], {}, {"": {}}),
]


class Target:
    """A daemon of its own, which lets no guest fetch, and a session that reaches nothing else."""

    def __init__(self, client):
        self.client, self.session = client, requests.Session()
        self.session.trust_env = False  # No proxy.
        self.session.adapters.clear()
        self.session.mount(f"{client.url}/", requests.adapters.HTTPAdapter())
        self.headers = {"Authorization": f"Bearer {client.api_key}"}
        self.spec = self.ask("GET", "/openapi.json").json()
        assert "servers" not in self.spec
        assert set(re.findall(r'"\$ref": "(.)', json.dumps(self.spec))) == {"#"}
        self.schema = schemathesis.openapi.from_dict(copy.deepcopy(self.spec))

    def ask(self, method, path, body=None, **headers):
        headers = self.headers | {"Content-Type": "application/json"} | headers
        url = self.client.url + path
        return self.session.request(method, url, data=body, headers=headers, timeout=SECONDS)

    def judge(self, case, response):
        case.validate_response(response, checks=CHECKS)
        if "event-stream" in str(response.headers.get("content-type")):
            assert '"server_error"' not in response.text and '"internal"' not in response.text

    def check_spec_allows(self, path, body):
        schema = self.spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        whole = schema["schema"] | {"components": self.spec["components"]}
        jsonschema.Draft202012Validator(whole).validate(body)


@pytest.fixture(scope="module")
def shared(own_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("openapi")
    model = tiny.make_model(folder / "tiny", tokenizer=tiny.calling_tokenizer)
    with tartlet.local(model, data_dir=folder / "data") as client:
        yield Target(client)


@pytest.fixture
def target(shared):
    yield shared
    assert_nothing_in_use(shared.client)
    assert shared.ask("GET", "/v1/runs").json() == {"runs": []}
    assert [model["restarts"] for model in shared.client.status()["models"]] == [0]


def test_generated_requests_get_the_answers_that_the_spec_names(target):
    answered = set()
    operations = [result.ok() for result in target.schema.get_all_operations()]
    for operation in sorted(operations, key=lambda operation: operation.method.upper() == "DELETE"):
        target.ask("PUT", "/v1/inferlets/kept", SOURCE).raise_for_status()
        run = target.ask("POST", "/v1/runs", '{"inferlet": "kept"}').json()["id"]
        real = {"id": run, "name": "tiny" if "models" in operation.path else "kept"}
        modes = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]
        has_input = operation.body or operation.query or operation.headers
        cases = st.one_of(modes if has_input else modes[:1])
        try_cases(target, cases, real, answered, (10 if operation.body else 4) * FUZZ)
    assert {"GET /v1/runs/{id}/events", "GET /v1/snapshots/{name}", "POST /v1/runs"} <= answered


def try_cases(target, cases, real, answered, count):
    quick = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}

    @seed(0)
    @settings(max_examples=count, deadline=None, database=None, **quick)
    @given(cases, st.booleans())
    def check(case, made_up):
        if not made_up:  # Few generated names exist.
            case.path_parameters = {name: real[name] for name in case.path_parameters}
            if isinstance(case.body, dict):
                names = {"model": "tiny", "inferlet": "kept"}
                case.body |= {key: names[key] for key in names if key in case.body}
        how = {"session": target.session, "headers": target.headers, "timeout": SECONDS}
        response = case.call(target.client.url, **how)
        target.judge(case, response)
        if response.status_code < 300:
            answered.add(case.operation.label)

    check()


def places_in(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places_in(value[key])


@pytest.mark.parametrize("number", range(len(VALID)))
def test_a_valid_request_with_one_odd_value_is_answered_or_refused(target, number):
    (path, valid), chance = VALID[number], random.Random(number)
    case = target.schema[path]["POST"].Case()
    target.check_spec_allows(path, valid)
    target.judge(case, answer := target.ask("POST", path, json.dumps(valid)))
    assert answer.status_code == 200, answer.text
    for _ in range(20 * FUZZ):
        body = copy.deepcopy(valid)
        holder, key = chance.choice(list(places_in(body)))
        odd = chance.choice(ODD)
        if isinstance(holder, dict) and isinstance(odd, str) and chance.random() < 0.3:
            holder[odd] = holder.pop(key)
        elif key in ("max_tokens", "max_output_tokens") and not (
            isinstance(odd, int) and odd != 320
        ):
            continue  # It would only take long.
        else:
            holder[key] = odd
        print(ascii(body)[:1000])
        target.judge(case, answer := target.ask("POST", path, json.dumps(body)))
        if answer.ok:
            target.check_spec_allows(path, body)


@pytest.mark.parametrize("path", ["/v1/runs", "/v1/completions"])
def test_refusals_from_outside_the_routes_have_the_same_shape(target, path):
    case = target.schema[path]["POST"].Case()
    for status, answer in [
        (401, target.ask("POST", path, "{}", Authorization="Bearer wrong")),
        (400, target.ask("POST", path, b"\xff{")),
        (400, target.ask("POST", path, "[" * 1000)),
        (400, target.ask("POST", path, "1" * 5000)),
        (400, target.ask("POST", path)),
        (404, target.ask("POST", f"{path}/", "{}")),
    ]:
        assert answer.status_code == status, answer.text
        target.judge(case, answer)


def test_the_session_has_no_way_to_another_address(target):
    with pytest.raises(requests.exceptions.InvalidSchema):
        target.session.get_adapter(target.client.url + "0/")
