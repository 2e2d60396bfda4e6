"""`tartlet check`, the short check at each start, and a backend that loses its device."""

import json
import os
import re
from contextlib import contextmanager

import pytest
import torch

import families
import reference
import tartlet
from stack import Guests, cli, serve, wait_until
from tartlet_sdk import Context

# Each is run as a backend or a check starts.
WRONG_GATE = """
gate = NumbaKernels.activate_and_mul
NumbaKernels.activate_and_mul = lambda self, gate_up: gate(self, gate_up.flip(-1).contiguous())
"""
WRONG_SWAP = "TensorStore.swap_in = lambda self, slot, block: None"
WRONG_FAMILY = """
from tartlet_backend.layers.norm import Scaled
Scaled.__call__ = lambda self, *given: self._sublayer(*given)
"""
CRASH = "NumbaKernels.activate_and_mul = lambda self, gate_up: os.abort()"
# As CUDA does after an illegal address, in the fast kernels or once a file exists.
STICKY = """
def raise_if_lost(device):
    if broken:
        raise DeviceLost("an illegal memory access")

def fail(*args):
    broken.append(True)
    raise RuntimeError("CUDA error: an illegal memory access")

def launch(self, batch, usual=ModelExecutor.launch):
    if os.path.exists(trigger := os.path.join(os.path.dirname(__file__), "trigger")):
        os.remove(trigger)
        fail()
    return usual(self, batch)

broken, loader.raise_if_lost, ModelExecutor.launch = [], raise_if_lost, launch
if os.path.exists(os.path.join(os.path.dirname(__file__), "bad-kernel")):
    NumbaKernels.activate_and_mul = fail
"""
HEADER = """
import os
from tartlet_backend.loading import loader
from tartlet_backend.plan import DeviceLost
from tartlet_backend.kernels.cpu import NumbaKernels
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.executor.kv_store import TensorStore
"""


@pytest.fixture
def corrupt(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "fault.py").write_text(HEADER + code)
        (tmp_path / "sitecustomize.py").write_text(
            "import sys\nif sys.orig_argv[-1].startswith('tartlet_backend'):\n    import fault"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    monkeypatch.setenv("TARTLET_DEVICE", "cpu")
    return install


def check(*words):
    done = cli("check", "--json", *words)
    setup, *results, summary = map(json.loads, done.stdout.splitlines())
    failed = {line["name"]: line for line in results if not line["ok"]}
    assert done.returncode == bool(failed) == (not summary["ok"])
    assert (summary["passed"], summary["total"]) == (len(results) - len(failed), len(results))
    return setup, [line["name"] for line in results], failed


def assert_right_tokens(client, llama, tmp_path):
    async def main():
        return (await Context().append([5, 6, 7]).generate(12, ignore_eos=True)).tokens

    assert Guests(client, tmp_path)(main) == reference.greedy(llama, [5, 6, 7], 12)


@contextmanager
def logged(model, log):
    with (
        log.open("w") as file,
        serve("--model", model, "--dtype", "float32", stderr=file) as (url, _),
        tartlet.Client(url) as client,
    ):
        yield client


def events(log, name):
    lines = (json.loads(line) for line in log.read_text().splitlines() if line.startswith("{"))
    return [line for line in lines if line["event"] == name]


def test_it_passes_with_random_weights_and_no_network(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TARTLET_MODEL": "not/there"}
    done = cli("check", env=offline)
    assert done.returncode == 0 and "FAILED" not in done.stdout, done.stdout + done.stderr
    for word in (f"torch {torch.__version__.split('+')[0]}", "random weights", "kernel: attend"):
        assert word in done.stdout
    assert re.search(r"\n(\d\d) of \1 checks passed\n$", done.stdout)


def test_it_passes_with_a_real_model():
    setup, names, failed = check("--model", reference.SMOL, "--device", "cpu")
    assert (setup["model"], setup["device"], setup["dtype"]) == (reference.SMOL, "cpu", "bfloat16")
    assert not failed
    for word in ("numba kernel", "recorded", "overlapped", "swapping", "snapshot", "transformers"):
        assert any(word in name for name in names)


def test_it_names_a_corrupt_kernel(corrupt):
    corrupt(WRONG_GATE)
    _, _, failed = check()
    assert [name for name in failed if "kernel:" in name] == ["numba kernel: activate_and_mul"]
    assert "steps: reading input in chunks" in failed


def test_it_finds_a_fault_that_only_whole_steps_show(corrupt):
    corrupt(WRONG_SWAP)
    assert list(check()[2]) == ["steps: swapping out and in"]


def test_transformers_shows_a_fault_that_all_our_kernels_share(corrupt):
    corrupt(WRONG_FAMILY)
    failed = check("--model", families.model("granite"), "--dtype", "float32")[2]
    assert list(failed) == ["all those steps, beside transformers"]


def test_it_reports_a_crash_after_the_results_before_it(corrupt):
    corrupt(CRASH)
    _, names, failed = check()
    assert names[0] == "numba kernel: add_and_norm" and "signal 6" in failed["the rest"]["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--model", "./none"], "not a folder"), (["--dtype", "int8"], "float32, float16")],
)
def test_wrong_usage_is_one_line(words, message):
    done = cli("check", *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(WRONG_GATE, "`activate_and_mul` differs"), (CRASH, "signal 6")],
    ids=["wrong", "crash"],
)
def test_with_a_corrupt_kernel_the_daemon_serves_on_torch(corrupt, llama, tmp_path, fault, cause):
    corrupt(fault)
    with logged(llama, log := tmp_path / "log") as client:
        assert_right_tokens(client, llama, tmp_path)
        assert client.status()["models"][0]["kernels"] == "torch"
        assert "torch" in cli("status", "--server", client.url).stdout.split()
    (warning,) = events(log, "serving on the slower torch kernels")
    assert cause in warning["message"] and "tartlet check" in warning["message"]
    with pytest.raises(tartlet.TartletError, match=cause):
        tartlet.local(llama, kernels="fast").__enter__()


def test_the_kernels_are_the_fast_ones_unless_the_user_insists(client, llama, tmp_path):
    assert client.status()["models"][0]["kernels"] in ("numba", "triton")
    with tartlet.local(llama, dtype="float32", kernels="torch") as slow:
        assert slow.status()["models"][0]["kernels"] == "torch"
        assert_right_tokens(slow, llama, tmp_path)
    with pytest.raises(tartlet.TartletError, match="--kernels is fast, but there are none"):
        tartlet.local(llama, device="cpu", dtype="float16", kernels="fast").__enter__()


def test_after_the_inferlets_name_the_flag_is_the_inferlets(client, tmp_path):
    (path := tmp_path / "own.py").write_text("async def main(kernels: int): return kernels + 1")
    assert cli("run", "--server", client.url, path, "--kernels", 2).stdout == "3\n"


def test_a_lost_device_restarts_the_backend_and_the_run_goes_on(corrupt, llama, tmp_path):
    """The second life has a kernel that breaks the device at once, so a third takes torch's."""
    corrupt(STICKY)
    with logged(llama, log := tmp_path / "log") as client:
        assert client.status()["models"][0]["kernels"] == "numba"
        (tmp_path / "bad-kernel").touch()
        (tmp_path / "trigger").touch()
        assert_right_tokens(client, llama, tmp_path)
        wait_until(lambda: client.status()["models"][0]["state"] == "ready")
        model = client.status()["models"][0]
        assert (model["restarts"], model["kernels"]) == (1, "torch")
    assert "illegal memory access" in events(log, "device lost")[0]["message"]
    assert len(events(log, "serving on the slower torch kernels")) == 1
