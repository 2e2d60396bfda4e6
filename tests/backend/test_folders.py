"""Model folders as the hub has them, and one clear line for those that can't be served."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
from tokenizers import Tokenizer

import reference
import tiny
from tartlet.errors import TartletError
from tartlet.text.codec import Codec
from tartlet.text.template import ChatTemplate
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.folder import open_folder
from tartlet_backend.loading.loader import load
from tartlet_backend.loading.text import describe_text
from tartlet_backend.protocol import BackendOptions

OPTIONS = BackendOptions("m", "cpu", "float32", 64)
MESSAGES = [{"role": "user", "content": "héllo <b> {{ 1 }}"}]
TOOLS = [{"type": "function", "function": {"name": "é<", "parameters": {}}}]


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "a modèl")


def template_of(folder):
    info = describe_text(open_folder(str(folder)))
    return ChatTemplate("m", info.chat_templates, info.special_tokens)


@pytest.mark.parametrize("place", ["file", "config", "list"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_templates_render_as_in_transformers(folder, place, tools):
    source = (
        "{{ eos_token }}\n  {% generation %}{{ tools | tojson }}{% endgeneration %}\n" + tiny.CHATML
    )
    if place == "file":
        (folder / "chat_template.jinja").write_text(source)
    else:
        named = [
            {"name": "tool_use", "template": source},
            {"name": "default", "template": tiny.CHATML},
        ]
        tiny.edit_json(
            folder / "tokenizer_config.json", chat_template=named if place == "list" else source
        )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    variables = {"tools": tools, "add_generation_prompt": True}
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, **variables)
    assert template_of(folder).render(MESSAGES, variables) == expected


def test_a_processors_template_that_takes_only_lists_still_shows_the_text(folder):
    source = "{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}"
    tiny.edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    assert template_of(folder).render(MESSAGES, {}) == f"<{MESSAGES[0]['content']}>"


def test_without_a_template_messages_get_a_clear_error(folder):
    tiny.edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(TartletError, match=r"no chat template.*raw text"):
        template_of(folder).render(MESSAGES, {})


def test_a_template_cannot_leave_its_sandbox(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    with pytest.raises(TartletError, match="unsafe"):
        template_of(folder).render(MESSAGES, {})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "novel"}, "'novel'.*never runs a model's own code"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized \(hqq\).*GGUF"),
        ({"rope_parameters": {"rope_type": "axial"}}, "'axial'.*linear, llama3, yarn"),
        ({"hidden_size": 32}, r"embed_tokens.weight has shape \(320, 64\)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, changes, words):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        load(Checkpoint.of(open_folder(str(folder)), OPTIONS), OPTIONS, None)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_missing_or_damaged_file_is_named(folder, name, damage):
    if damage == "missing":
        (folder / name).rename(folder / "pytorch_model.bin")
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ModelError, match=name) as error:
        load(Checkpoint.of(open_folder(str(folder)), OPTIONS), OPTIONS, None)
    assert "\n" not in str(error.value)


def open_in_child(name):
    """In a process of its own, since the hub's client reads its variables when it is imported."""
    code = (
        "import sys; from tartlet_backend.loading.folder import *\n"
        "try: print(open_folder(sys.argv[1]).config.layers)\n"
        "except ModelError as error: print(error)"
    )
    return subprocess.run([sys.executable, "-c", code, name], capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(403, "GatedRepo", "gated"), (404, "RepoNotFound", "no such model")],
)
def test_the_refusals_of_a_hub_become_one_line(status, code, words, monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(json.dumps({"error": code}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        (line,) = open_in_child("someone/model").splitlines()
        hub.shutdown()
    assert words in line


def test_offline_a_cached_model_works_and_another_says_why_not(monkeypatch):
    open_folder(reference.SMOL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert open_in_child(reference.SMOL) == "30\n"
    (line,) = open_in_child("someone/model").splitlines()
    assert "not in the cache" in line


def test_a_tokenizers_own_truncation_and_padding_are_off(folder):
    tokenizer, text = Tokenizer.from_file(str(folder / "tokenizer.json")), tiny.CORPUS[0]
    expected = tokenizer.encode(text).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=200, direction="left")
    tokenizer.save(str(folder / "tokenizer.json"))
    info = describe_text(open_folder(str(folder)))
    assert Codec(info.tokenizer_json, info.vocab_size).encode(text, True) == expected
    assert not info.HasField("bos_token")


def test_tokens_that_only_the_config_adds_are_those_of_transformers(folder):
    listed = {
        "311": {"content": "<b>", "special": True},
        "310": {"content": "<a>", "special": False},
    }
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    info, text = describe_text(open_folder(str(folder))), "the<b> dog<a>"
    codec = Codec(info.tokenizer_json, info.vocab_size)
    assert codec.encode(text, True) == transformers.AutoTokenizer.from_pretrained(folder).encode(
        text
    )
    assert "<b>" in codec.special and "<a>" not in codec.special


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Precompiled"}}, "tokenizer.json"),  # It panics.
        ("tokenizer_config.json", {"chat_template": [{}]}, "chat templates"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "end tokens"),
        ("model.safetensors.index.json", {"weight_map": []}, "weight_map"),
    ],
)
def test_a_wrong_value_in_a_file_gives_one_line(folder, name, changes, words):
    if not (folder / name).exists():
        (folder / name).write_text("{}")
        (folder / "model.safetensors").unlink()  # Beside it, no index would be read.
    tiny.edit_json(folder / name, **changes)
    with pytest.raises(ModelError, match=words) as error:
        describe_text(open_folder(str(folder)))
    assert "\n" not in str(error.value)
