import anthropic
import openai
import pytest
import safetensors.torch

import reference
import tartlet
import tiny
from agents_kit import AGENT, HELLO, THINK
from stack import assert_nothing_in_use


@pytest.fixture(scope="session")
def connect():
    """Gives OpenAI's client for the daemon of one of ours."""
    return lambda ours: openai.OpenAI(
        base_url=f"{ours.url}/v1", api_key=ours.api_key or "none", max_retries=0
    )


@pytest.fixture(scope="session")
def shared_api(connect, daemon):
    with connect(daemon) as api:
        yield api


@pytest.fixture
def api(shared_api, client):
    return shared_api


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """Has tokens for tags, and answers `hello` with <think>."""
    path = tiny.make_model(tmp_path_factory.mktemp("caller"), "qwen3", tiny.calling_tokenizer)
    (first,) = reference.greedy(path, reference.chat_tokens(path, HELLO), 1)
    reference.model.cache_clear()
    weights = safetensors.torch.load((path / "model.safetensors").read_bytes())
    weights["lm_head.weight"][[first, THINK]] = weights["lm_head.weight"][[THINK, first]]
    safetensors.torch.save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path


@pytest.fixture(scope="session")
def callers_daemon(own_settings, caller, tmp_path_factory):
    """It has a key, and the technique `agent`."""
    folder = tmp_path_factory.mktemp("agent")
    (folder / "agent.py").write_text(AGENT)
    with tartlet.local(caller, dtype="float32", data_dir=folder / "data") as ours:
        ours.upload(folder / "agent.py")
        yield ours
        assert_nothing_in_use(ours)


@pytest.fixture(scope="session")
def calling(callers_daemon, connect):
    with connect(callers_daemon) as api:
        yield api


@pytest.fixture(scope="session")
def claude(callers_daemon):
    where = {"base_url": callers_daemon.url, "api_key": callers_daemon.api_key}
    with anthropic.Anthropic(**where, max_retries=0) as api:
        yield api
