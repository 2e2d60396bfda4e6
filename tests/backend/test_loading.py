"""Loading takes little more memory than the weights, and says what it is doing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_configs import loaded

import families
import tiny
from driver import Driver
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.loader import load
from tartlet_backend.protocol import BackendOptions

PEAK = """
import re, sys, torch
from pathlib import Path
from tartlet_backend.kernels.cpu import NumbaKernels
from tartlet_backend.loading.checkpoint import BackendOptions, Checkpoint, ModelFolder

def kibibytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

checkpoint = Checkpoint.of(ModelFolder(Path(sys.argv[1])), BackendOptions("m"))
kernels = NumbaKernels(checkpoint.config, torch.device("cpu"), torch.bfloat16)
Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
before = kibibytes("VmRSS")
checkpoint.decoder(kernels)
print(1024 * (kibibytes("VmHWM") - before))
"""


def test_the_peak_is_below_1_2_times_the_weights(tmp_path):
    """Its tied table and each layer's experts are each over a fifth of it."""
    sizes = {"vocab_size": 80_000, "hidden_size": 512, "intermediate_size": 1024}
    tiny.make_model(tmp_path, "granitemoe", num_local_experts=24, tie_word_embeddings=True, **sizes)
    file = tmp_path / "model.safetensors"
    save_file({name: x.to(torch.bfloat16) for name, x in load_file(file).items()}, file)
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path]))
    assert 0.9 < peak / file.stat().st_size < 1.2


@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
def test_a_model_that_cannot_fit_says_so_before_a_tensor_is_read(name, monkeypatch):
    path = families.model(name)
    monkeypatch.setattr("tartlet_backend.process.memory.obtainable", lambda: 200_000)
    monkeypatch.setattr("tartlet_backend.checkpoint.weights.Weights.open", None)
    monkeypatch.setattr("tartlet_backend.long_tail.model.TransformersModel", None)
    size = sum(x.nbytes for x in load_file(path / "model.safetensors").values())
    with pytest.raises(ModelError, match=rf"take {size / 1e6:.1f} MB in float32.* 0\.2 MB free"):
        loaded(path)


def test_pages_get_the_memory_that_the_states_leave(monkeypatch):
    def counts(states):
        options = BackendOptions("m", "cpu", "float32", kernels="torch", states=states)
        info = load(checkpoint, options, None).info
        return info.pool_pages, info.pool_states

    checkpoint = loaded(families.model("qwen3_5_text"))
    monkeypatch.setattr("tartlet_backend.process.memory.available", lambda: 200 << 20)
    pages, states = counts(None)
    for given, share in (states, 1), (states // 10, 1.9), (3 * states, 0.25):
        assert counts(given) == (pytest.approx(share * pages, rel=0.01), given)


def test_a_long_load_logs_its_progress(llama, monkeypatch, caplog):
    monkeypatch.setattr("tartlet_backend.loading.checkpoint.LOG_SECONDS", -1)
    loaded(llama)
    percents = [
        record.fields["percent"] for record in caplog.records if record.message == "loading"
    ]
    assert percents == sorted(percents) and percents[0] < 50 and percents[-1] == 100


def test_the_swap_files_are_empty_when_nothing_is_swapped(tmp_path):
    def sizes():
        files = Path("/proc/self/fd").iterdir()
        return [file.stat().st_size for file in files if file.resolve().parent == tmp_path]

    options = BackendOptions("m", "cpu", kv_tokens=64, states=3, swap_dir=str(tmp_path))
    driver = Driver(load(loaded(families.model("qwen3_5_text")), options, None).engine)
    sequences = [driver.create([token] * 20) for token in range(5)]
    for sequence in sequences:
        driver.finish(driver.forward(sequence))
    assert len(sizes()) == 2 and all(sizes())
    for sequence in sequences:
        driver.send(drop=sequence)
    assert sizes() == [0, 0]
