"""Adapters as models, a model's sampling defaults, the tokenizer's routes, and stored responses."""

import asyncio
import json
import os
import shutil
import time
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch

import reference
import tartlet
import tiny
from agents_kit import HELLO
from stack import TESTS, serve
from tartlet.config import Settings
from tartlet.daemon.auth.key_file import KeyFile
from tartlet.daemon.storage.responses import Responses

SAMPLE = "resp_0123456789ab0123456789abcdef0123456789ab"
CONFIG = "[tenants.brief]\nresponse_ttl = 0.001\n[tenants.none]\nresponse_space = 0\n"
ADAPTED = """
from tartlet_sdk import Context

async def main(messages: list, max_tokens: int, adapter: str | None = None):
    return (await Context(adapter=adapter).extend(messages).generate(max_tokens)).text
"""


@pytest.fixture(scope="module")
def served(own_settings, llama, tmp_path_factory):
    """Its data folder has a response that an earlier daemon has stored."""
    folder = tmp_path_factory.mktemp("served")
    model = shutil.copytree(llama, folder / "tiny")
    tiny.edit_json(model / "generation_config.json", do_sample=True, top_k=1, temperature=0.7)
    adapted = tiny.make_adapter(llama, folder / "lora")
    keys = {t: KeyFile(folder / "data").create(t)[1] for t in ("default", "brief", "none")}
    shutil.copy(TESTS / "data/responses-1.sqlite", folder / "data/responses.sqlite")
    (folder / "config.toml").write_text(CONFIG)
    words = ["--model", model, "--dtype", "float32", "--data-dir", folder / "data"]
    words += [f"--adapter={name}={folder / 'lora'}" for name in ("pirate", "tiny")]
    with serve(*words, "--generation-defaults", "--config", folder / "config.toml") as (url, _):
        apis = {t: openai.OpenAI(base_url=f"{url}/v1", api_key=key) for t, key in keys.items()}
        yield SimpleNamespace(url=url, model=model, adapted=adapted, folder=folder, **apis)
        for api in apis.values():
            api.close()


def chat(api, model, **request):
    answer = api.chat.completions.create(model=model, messages=HELLO, max_tokens=8, **request)
    return answer.choices[0].message.content


def test_an_adapter_answers_as_in_peft(served, llama, tmp_path):
    api, prompt = served.default, reference.chat_tokens(llama, HELLO)
    tokens = list(prompt)
    for _ in range(8):
        tokens.append(int(served.adapted(torch.tensor([tokens])).logits[0, -1, :310].argmax()))
    expected = reference.tokenizer(llama).decode(tokens[len(prompt) :])
    (tmp_path / "mine.py").write_text(ADAPTED)
    with tartlet.Client(served.url, api.api_key) as client:
        client.upload(tmp_path / "mine.py")
    for name in ("pirate", "tiny+pirate", f"{served.model}+tiny", "mine@pirate"):
        assert chat(api, name) == expected != chat(api, "tiny")
    body = {"model": "pirate", "prompt": prompt, "max_tokens": 8}
    assert api.post("completions", cast_to=object, body=body)["choices"][0]["text"] == expected
    ours, base = (
        api.embeddings.create(model=name, input="a b").data for name in ("pirate", "tiny")
    )
    assert ours != base


def test_adapters_are_listed_and_a_wrong_one_is_explained(served):
    listed = [model.id for model in served.default.models.list() if "@" not in model.id]
    assert listed == [str(served.model), f"{served.model}+pirate", "pirate", f"{served.model}+tiny"]
    with pytest.raises(openai.NotFoundError, match="It has: pirate, tiny"):
        chat(served.default, "tiny+parrot")
    with pytest.raises(openai.BadRequestError, match="no argument `adapter`"):
        chat(served.default, "mcts@pirate")


def test_a_models_defaults_serve_only_what_a_request_leaves_out(served, llama):
    greedy = reference.greedy(llama, reference.chat_tokens(llama, HELLO), 8)
    expected = reference.tokenizer(llama).decode(greedy)
    assert chat(served.default, "tiny", seed=1) == expected
    response = served.default.responses.create(model="tiny", input="hello", max_output_tokens=8)
    assert response.output_text == expected
    assert chat(served.default, "tiny", seed=1, extra_body={"top_k": 0}) != expected


def test_the_tokenizers_routes_agree_with_transformers(client, thinker):
    def post(path, **body):
        return httpx.post(client.url + path, json=body | {"model": thinker.name}).json()

    theirs, text = reference.tokenizer(thinker), "the dog é"
    found = post("/tokenize", prompt=text)
    tokens = theirs.encode(text)
    assert found == {
        "count": len(tokens),
        "max_model_len": 256,
        "tokens": tokens,
        "token_strs": None,
    }
    bare = post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert bare["tokens"] == tokens[1:] and len(bare["token_strs"]) == len(tokens) - 1
    assert post("/detokenize", tokens=tokens[1:]) == {"prompt": text}
    assert post("/tokenize", messages=HELLO)["tokens"] == reference.chat_tokens(thinker, HELLO)
    assert "either prompt or messages" in post("/tokenize")["error"]["message"]
    assert "outside the vocabulary" in post("/detokenize", tokens=[9999])["error"]["message"]


def test_a_response_of_format_1_is_followed_and_belongs_to_its_tenant(served):
    before = served.default.responses.retrieve(SAMPLE)
    request = {"model": "tiny", "input": "so", "max_output_tokens": 1}
    after = served.default.responses.create(**request, previous_response_id=SAMPLE)
    items = served.default.responses.input_items.list(after.id, order="asc")
    assert [item.content[0].text for item in items] == ["hello", before.output_text, "so"]
    referring = served.default.responses.create(
        **request | {"input": [{"id": before.output[0].id}]}
    )
    (item,) = served.default.responses.input_items.list(referring.id)
    assert item.content[0].text == before.output_text
    for call in (served.brief.responses.retrieve, served.brief.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(SAMPLE)
    # What is acknowledged is in the file, for any later daemon.
    record = with_responses(served.folder / "data", lambda kept: kept.get("default", after.id))
    assert json.loads(record)["response"]["id"] == after.id


def test_a_tenants_responses_expire_and_need_space(served):
    request = {"model": "tiny", "input": "so", "max_output_tokens": 1}
    id = served.brief.responses.create(**request).id
    time.sleep(0.01)
    with pytest.raises(openai.NotFoundError, match="--response-ttl"):
        served.brief.responses.retrieve(id)
    with pytest.raises(openai.BadRequestError, match=r'--response-space.*"store": false'):
        served.none.responses.create(**request)
    assert served.none.responses.create(**request, store=False).output


def with_responses(folder, work, **settings):
    async def opened():
        responses = Responses(Settings(data_dir=str(folder), **settings))
        try:
            return await work(responses)
        finally:
            await responses.close()

    return asyncio.run(opened())


def test_a_full_quota_drops_only_the_oldest_of_that_tenant(tmp_path):
    async def work(responses):
        await responses.save("other", "0", os.urandom(350_000).hex())
        for id in "0123":
            await responses.save("a", id, os.urandom(350_000).hex())
        with pytest.raises(tartlet.TartletError, match="--response-space"):
            await responses.save("a", "4", os.urandom(1_100_000).hex())
        assert [id for id in "01234" if await responses.get("a", id)] == ["2", "3"]
        assert await responses.delete("a", "3")
        await responses.save("a", "5", os.urandom(350_000).hex())
        assert await responses.get("a", "2") and await responses.get("other", "0")

    with_responses(tmp_path, work, response_space=1)
