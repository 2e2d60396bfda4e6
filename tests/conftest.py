import inspect
import os
import signal

import pytest
import torch

import tartlet
import tiny
from reference import SMOL
from stack import SIDES, TESTS, assert_nothing_in_use, guests

# A shell ignores SIGINT in what it runs in the background, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if os.environ.get("CI") and report.skipped and "GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip: {report.longrepr}"
    return report


def pytest_addoption(parser):
    help = "where daemons run if there is a GPU; some tests expect a CPU's defaults"
    parser.addoption("--daemon-device", choices=["cpu", "cuda"], default="cpu", help=help)


def pytest_configure(config):
    config.addinivalue_line("markers", "sandbox_only(why): an SDK test that doesn't run natively")
    config.addinivalue_line("markers", "gpu: uses the GPU if there is one, and needs no model")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")


def pytest_generate_tests(metafunc):
    """An SDK test that brings a guest of its own runs it in the sandbox, and natively."""
    if (
        "side" in metafunc.fixturenames
        and metafunc.definition.path.parent == TESTS / "sdk"
        and "async def" in inspect.getsource(metafunc.function)
        and not metafunc.definition.get_closest_marker("sandbox_only")
    ):
        metafunc.parametrize("side", SIDES)


@pytest.fixture
def side():
    return "sandbox"


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory, pytestconfig):
    """The tests never touch the user's uploads, and never see the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            n for n in os.environ if n.startswith("TARTLET_") and n != "TARTLET_CACHE_DIR"
        ]:
            patch.delenv(name)
        patch.setenv("TARTLET_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("TARTLET_KV_TOKENS", "32768")
        if torch.cuda.is_available():
            patch.setenv("TARTLET_DEVICE", pytestconfig.getoption("daemon_device"))
        patch.setenv("TARTLET_THREADS", "1")  # Threads that wait for each other dislike neighbours.
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def kernels_have_two_threads(request):
    torch.set_num_threads(2 if request.path.stem in ("test_kernels", "test_models") else 1)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Ten more rows of logits than it has tokens."""
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A SentencePiece-style tokenizer with a BOS token, and a second end token."""
    path = tmp_path_factory.mktemp("thinker")
    tiny.make_model(path, "qwen3", tiny.sentencepiece_tokenizer, max_position_embeddings=256)
    tiny.edit_json(path / "generation_config.json", eos_token_id=[2, *range(100, 130)])
    return path


@pytest.fixture(scope="session")
def daemon(own_settings, llama, thinker):
    with tartlet.local([llama, thinker], dtype="float32", step_tokens=48, keyless=True) as client:
        yield client


@pytest.fixture(scope="session")
def smol_daemon(own_settings):
    with tartlet.local(SMOL, dtype="float32", step_tokens=64, keyless=True) as client:
        yield client


@pytest.fixture
def client(daemon):
    yield daemon
    assert_nothing_in_use(daemon)


@pytest.fixture
def guest(side, client, tmp_path):
    return guests(side, client, tmp_path)


@pytest.fixture
def smol(side, smol_daemon, tmp_path):
    yield guests(side, smol_daemon, tmp_path)
    assert_nothing_in_use(smol_daemon)
