"""Errors as the openai package raises them, and clients that go away."""

import httpx
import openai
import pytest

from stack import wait_until
from toolbox import TOOLS, tool

# The openai package discourages /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HELLO = [{"role": "user", "content": "hello"}]
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "whole"}}}
ENDLESS = """
import asyncio
from tartlet_sdk import Context, emit

async def main(messages: list, text: str = ""):
    context = await Context().extend(messages).prefill()
    emit(text)
    await asyncio.sleep(600)
"""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"max_tokens": "9"}, "max_tokens", "integer"),
        ({"temprature": 1}, "temprature", "Did you mean temperature"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "'minimal'"),
        ({"modalities": ["audio"]}, "modalities", "'text'"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "messages", "role must be"),
        ({"messages": [{"role": "user"}]}, "messages", "content is missing"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "messages", "only text"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"the": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"9999": 1}}, None, "outside the vocabulary"),
        ({"response_format": {"type": "xml"}}, "response_format", "json_object"),
        ({"response_format": BAD_SCHEMA}, None, "#/type"),
        ({"tools": [{"type": "custom"}]}, "tools", "must be"),
        ({"tool_choice": "required"}, "tool_choice", "with tools"),
        ({"tools": TOOLS, "tool_choice": tool("gone")}, "tool_choice", "one of them"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "can't set"),
        ({"inferlet_args": {"n": 1}}, "inferlet_args", "TECHNIQUE@MODEL"),
    ],
)
def test_a_bad_chat_request_names_its_cause(shared_api, llama, stream, body, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        shared_api.chat.completions.create(
            model=llama.name, messages=HELLO, stream=stream, extra_body=body
        )
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        ({"prompt": [7] * 1025}, "context_length_exceeded", "1,024"),
        ({"prompt": [[7], [9999]]}, "invalid_argument", "outside the vocabulary"),
        ({"prompt": [-1]}, "invalid_argument", "whole numbers"),
        ({"prompt": ["a", [7]]}, "invalid_argument", "either kind"),
        ({"prompt": []}, "invalid_argument", "either kind"),
        ({"prompt": ""}, "invalid_argument", "empty"),
        ({"prompt": ["a"] * 99, "n": 99}, "invalid_argument", "9,801 choices"),
        ({"best_of": 3}, "invalid_argument", "best_of"),
        ({"suffix": "."}, "invalid_argument", "suffix"),
    ],
)
def test_a_bad_completion_request_names_its_cause(api, llama, body, code, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        api.completions.create(model=llama.name, prompt="a", extra_body=body)
    assert caught.value.code == code


def test_embeddings_are_not_shortened_and_not_of_nothing(api, llama):
    with pytest.raises(openai.BadRequestError, match="64 dimensions"):
        api.embeddings.create(model=llama.name, input="a", dimensions=8)
    with pytest.raises(openai.BadRequestError, match="empty text"):
        api.embeddings.create(model=llama.name, input=["a", ""])


def test_a_wrong_model_name_is_explained(api, llama):
    for name, cause in [("gpt", "Served:"), ("mcts@gpt", "'gpt'"), (f"mct@{llama}", "mean mcts")]:
        with pytest.raises(openai.NotFoundError, match=cause) as caught:
            api.chat.completions.create(model=name, messages=HELLO)
        assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("gpt")
    with pytest.raises(openai.BadRequestError, match="no argument `messages`"):
        api.chat.completions.create(model=f"embed@{llama}", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="only with /v1/chat"):
        api.completions.create(model=f"mcts@{llama}", prompt="a")


@pytest.mark.parametrize(
    "body",
    [
        "{",
        "[]",
        '{"model": "MODEL", "messages": [{"role": "user", "content": "\\ud800"}]}',
        '{"model": "MODEL", "messages": [{"role": "user", "content": "a", "b": NaN}]}',
    ],
)
def test_a_body_that_is_not_good_json_gets_the_same_shape(client, llama, body):
    answer = httpx.post(
        f"{client.url}/v1/chat/completions",
        content=body.replace("MODEL", llama.name),
        headers={"Content-Type": "application/json"},
    )
    assert answer.status_code == 400
    assert set(answer.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("when", ["whole", "before the first delta", "streaming"])
def test_a_client_that_goes_away_ends_its_runs(api, client, llama, tmp_path, when):
    (path := tmp_path / "endless.py").write_text(ENDLESS)
    request = {"model": f"{client.upload(path)}@{llama}", "messages": HELLO, "n": 2}
    if when == "streaming":
        body = {"inferlet_args": {"text": "a"}}
        with api.chat.completions.create(**request, stream=True, extra_body=body) as stream:
            next(stream)
            assert len(client._ask("GET", "runs")["runs"]) == 2
    else:
        with pytest.raises(openai.APITimeoutError):
            api.chat.completions.create(**request, stream=when != "whole", timeout=0.5)
    wait_until(lambda: not client._ask("GET", "runs")["runs"])
    last = client._ask("GET", "runs", params={"all": True})["runs"][-2:]
    assert [(run["inferlet"], run["state"]) for run in last] == [("endless", "failed")] * 2
    client._ask("DELETE", "inferlets", "endless")
