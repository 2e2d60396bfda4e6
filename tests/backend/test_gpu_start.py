"""Starting and serving with --device cuda: on the GPU, or else on a stand-in that computes."""

import logging
import re
import subprocess
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from test_models import assert_mixed_batch_matches

import families
import tiny
from devices import GPU, needs_triton
from driver import Driver
from hooking import set_hooks
from stand_in import work
from tartlet.client.tensor_files import adapter_file, weights_file
from tartlet_backend.check.comparison import compare
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.kv.page import NOWHERE
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.loader import load
from tartlet_backend.plan import DeviceLost
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.updates.adapters import read_upload
from tartlet_backend.updates.weights import Original, prepare
from tartlet_sdk import Hook
from training import trained

# The warnings are NumPy's, in Triton's interpreter.
pytestmark = [needs_triton, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
only_stand_in = pytest.mark.skipif(GPU, reason="it would break a real GPU")


@pytest.fixture
def cuda(llama, adapter, monkeypatch):
    """The stand-in, or None. The models come first, so that they are not made on it."""
    from stand_in.cuda import StandInCuda

    monkeypatch.setattr("tartlet_backend.executor.cuda_graphs.SIZES", (1, 4))
    with nullcontext() if GPU else StandInCuda().installed() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    tiny.make_adapter(llama, path := tmp_path_factory.mktemp("adapter"))
    return f"a={path}"


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("one layer"), num_hidden_layers=1)


def start(path, device="cuda", **options):
    options = BackendOptions("m", device, "float32", kv_tokens=128, **options)
    engine, info, *_ = load(Checkpoint.of(ModelFolder(path), options), options, spool=None)
    return Driver(engine), info


def warnings(caplog):
    return [
        r.fields["message"] for r in caplog.records if r.name == "tartlet_backend.loading.loader"
    ]


def trust_the_kernels(monkeypatch):
    """For a test of what comes after their check, which takes the interpreter seconds."""
    monkeypatch.setattr("tartlet_backend.loading.fast_path.verify_operations", lambda *_: None)


def fail_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize("kernels", ["fast", "torch"])
def test_all_work_gives_what_it_gives_on_a_cpu_and_never_waits(cuda, llama, adapter, kernels):
    driver, info = start(llama, kernels=kernels, adapter=(adapter,))
    assert (info.device, info.kernels) == ("cuda:0", "triton" if kernels == "fast" else "torch")
    if cuda:
        cuda.waits.clear()
        ours = work.everything(driver, info)
        assert cuda.waits == [] and bool(cuda.replays) == (kernels == "fast")
    else:
        torch.cuda.set_sync_debug_mode("error")
        try:
            ours = work.everything(driver, info)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert driver.engine.overlap and driver.engine.scheduler.pool.epoch == 0
    expected = work.everything(*start(llama, "cpu", kernels="torch", adapter=(adapter,)))
    for found, wanted in zip(ours, expected, strict=True):
        assert (found.tokens, found.top_tokens) == (wanted.tokens, wanted.top_tokens)
        for field in ("logprobs", "sampled_logprobs", "target_logprobs", "entropies"):
            assert list(getattr(found, field)) == pytest.approx(getattr(wanted, field), abs=1e-3)


@pytest.fixture(scope="module")
def updates(llama, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    (folder / "adapter").write_bytes(b"".join(adapter_file(adapter.partition("=")[2], None)))
    (folder / "weights").write_bytes(b"".join(weights_file(trained(llama).state_dict())))
    return folder


def test_an_upload_and_new_weights_keep_the_graphs(updates, cuda, llama, monkeypatch):
    trust_the_kernels(monkeypatch)
    found = []
    for device, kernels in ("cuda", "fast"), ("cpu", "torch"):
        driver, info = start(llama, device, kernels=kernels)
        executor = driver.engine.executor
        replay = executor.replay
        prepare(updates / "weights", executor, Original(True, frozenset(), frozenset())).apply()
        upload = read_upload(updates / "adapter", executor.decoder, info.adapter_rank)
        driver.engine.adapters.add("a@0", upload)
        driver.send(configure={"sequence": (new := driver.create()), "variant": {"adapter": "a@0"}})
        driver.append(new, [5, 6, 7])
        found += driver.finish(driver.generate(new, 3))
        assert executor.replay is replay
    assert len(found[0].tokens) == 3 and found[0].tokens == found[1].tokens
    assert list(found[0].logprobs) == pytest.approx(found[1].logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """As small as can be, for the interpreter."""
    settings = families.DELTA | {"num_hidden_layers": 2, "linear_value_head_dim": 16}
    settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    settings["layer_types"] = settings["layer_types"][:2]
    return tiny.make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **settings)


def streams_with_states(driver, info):
    """Three in a graph of four, in pieces while the hooked one lasts, and then fewer."""
    plain, steered, hooked = sequences = [driver.create() for _ in range(3)]
    vector = np.ones(info.hidden_size, np.float32).tobytes()
    driver.send(configure={"sequence": steered, "variant": {"steering": {0: vector}}})
    set_hooks(driver, hooked, [Hook.residual(0, lambda at: at.hidden * 2)])
    for sequence in sequences:
        driver.append(sequence, [5, 6 + sequence])
    counts = {hooked: 2, steered: 3, plain: 4}
    return driver.finish(*(driver.generate(*each) for each in counts.items()))


def test_states_go_through_graphs_and_the_swap_space_with_no_wait(hybrid, cuda, monkeypatch):
    trust_the_kernels(monkeypatch)
    driver, info = start(hybrid, kernels="fast", states=9)
    driver.engine.executor.cache.states[1:] = torch.tensor(torch.nan, device="cuda")
    if cuda:
        cuda.waits.clear()
        cuda.replays = 0
    ours = streams_with_states(driver, info)
    assert not cuda or cuda.replays >= 4 + 2 + 2, "pieces, and then the layers and the head twice"
    driver.finish(driver.forward(idle := driver.create([7, 8])))
    driver.append(idle, [9])
    ours += work.swap_states(driver, info, idle)
    store = driver.engine.scheduler.pool.states.store
    store.write(torch.zeros(store.read(NOWHERE, swap_slot=0).shape), slot=1)  # As snapshots do.
    assert driver.engine.overlap and driver.engine.scheduler.pool.epoch == 0
    assert not cuda or cuda.waits == []

    driver, info = start(hybrid, "cpu", kernels="torch")
    expected = streams_with_states(driver, info)
    expected += driver.finish(driver.generate(driver.create([7, 8, 9]), 2))
    for found, wanted in zip(ours, expected, strict=True):
        assert found.tokens and found.tokens == wanted.tokens
        assert list(found.logprobs) == pytest.approx(wanted.logprobs, abs=1e-3)


def test_a_large_copy_of_kv_goes_through_the_host(cuda, llama, monkeypatch):
    expected = work.everything(*start(llama, kernels="torch"))
    monkeypatch.setattr("tartlet_backend.executor.kv_store.ON_DEVICE_BYTES", 0)
    assert work.everything(*start(llama, kernels="torch")) == expected


def test_the_whole_check_passes(one_layer, cuda, tmp_path, monkeypatch):
    monkeypatch.setattr("tartlet_backend.check.steps.POOL_TOKENS", 112)
    if cuda:  # Triton's interpreter is slow, and the stand-in can't hold transformers' modules.
        monkeypatch.setattr("tartlet_backend.check.comparison.OPERATION_SIZES", (3, 100))
        monkeypatch.setattr("tartlet_backend.long_tail.is_installed", lambda: False)
    options = BackendOptions("m", "cuda", "float16")
    setup, *results = compare(ModelFolder(one_layer), options, tmp_path)
    assert setup["device"] == "cuda:0" and [line for line in results if not line["ok"]] == []
    names = {line["name"] for line in results}
    assert {"triton kernel: draw", "steps: decoding with CUDA graphs"} < names


@pytest.mark.parametrize(
    ("target", "error", "words"),
    [
        (
            "kernels.gpu.TritonKernels.activate_and_mul",
            RuntimeError("Failed to find C compiler."),
            "`activate_and_mul`.*Install gcc",
        ),
        (
            "kernels.gpu.TritonKernels.activate_and_mul",
            subprocess.CalledProcessError(1, "gcc"),
            "python3-dev",
        ),
        (
            "kernels.gpu.TritonKernels.__init__",
            ModuleNotFoundError("no", name="triton"),
            "Install triton",
        ),
        (
            "executor.cuda_graphs.CudaCapture.__call__",
            TypeError("a new torch"),
            "a new torch.*tartlet check",
        ),
    ],
)
def test_after_a_failure_torch_serves_on_the_gpu(
    cuda, llama, target, error, words, monkeypatch, caplog
):
    if "cuda_graphs" in target:
        trust_the_kernels(monkeypatch)
    monkeypatch.setattr(f"tartlet_backend.{target}", fail_with(error))
    with caplog.at_level(logging.WARNING):
        driver, info = start(llama)
    (message,) = warnings(caplog)
    assert (info.device, info.kernels) == ("cuda:0", "torch") and re.search(words, message)
    assert_mixed_batch_matches(driver, llama)
    with pytest.raises(ModelError, match=f"--kernels is fast.*{words}"):
        start(llama, kernels="fast")


def test_too_little_shared_memory_for_any_tiling_is_named(cuda, llama, monkeypatch, caplog):
    from triton.runtime.errors import OutOfResources

    launch = fail_with(OutOfResources(99999, 49152, "shared memory"))
    monkeypatch.setattr("tartlet_backend.kernels.gpu.attention.attend", defaultdict(lambda: launch))
    assert start(llama)[1].kernels == "torch"
    assert "shared memory, Required: 99999" in warnings(caplog)[0]


def test_a_graph_that_disagrees_is_not_used(cuda, llama, monkeypatch, caplog):
    from tartlet_backend.executor import cuda_graphs

    def wrong(plan, *others, pack=cuda_graphs.pack):
        return pack(replace(plan, rows=np.vstack([plan.rows[0, ::-1], plan.rows[1:]])), *others)

    trust_the_kernels(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "pack", wrong)
    assert start(llama)[1].kernels == "torch" and "a recorded step" in warnings(caplog)[0]


def test_a_lack_of_memory_is_no_fault_of_the_kernels(cuda, llama, monkeypatch, caplog):
    trust_the_kernels(monkeypatch)
    full = fail_with(torch.OutOfMemoryError("CUDA out of memory."))
    monkeypatch.setattr("tartlet_backend.executor.model_executor.ModelExecutor.warm_up", full)
    with pytest.raises(ModelError, match="--kv-tokens"):
        start(llama)
    assert warnings(caplog) == []


@only_stand_in
def test_a_kernel_that_breaks_the_device_at_the_start_asks_for_a_new_process(
    cuda, llama, monkeypatch
):
    def gate(kernels, gate_up):
        cuda.broken = True
        return gate_up + 1

    monkeypatch.setattr("tartlet_backend.kernels.gpu.TritonKernels.activate_and_mul", gate)
    with pytest.raises(DeviceLost):
        start(llama)


@only_stand_in
@pytest.mark.parametrize("during", ["step", "transfer", "command"])
def test_a_sticky_error_ends_the_engine_and_fails_no_request(cuda, llama, during):
    driver, _ = start(llama, kernels="torch")
    sequence = driver.create([5, 6, 7])
    driver.finish(driver.forward(sequence, readouts=[2], probes={"distributions": [1]}))
    cuda.broken = True
    with pytest.raises(DeviceLost, match="illegal memory access"):
        if during == "command":
            derive = {"run": driver.run, "id": 2, "parts": [1], "weights": [1]}
            driver.engine.apply(driver.connection, pb.Commands(commands=[{"derive": derive}]))
        elif during == "transfer":
            driver.finish(
                driver.forward(
                    sequence, compact={"keep": [1], "state": {"tokens": [6], "positions": [0]}}
                )
            )
        else:
            driver.finish(driver.generate(sequence, 2))
    assert not driver.connection.closed
    assert not any(request.failure for request in driver.connection.requests.values())


@only_stand_in
def test_the_stand_in_notices_waits_mixed_devices_and_early_reads(cuda):
    there = torch.ones(3, device="cuda")
    for wait in there.cpu, there.tolist, lambda: there[torch.tensor([0])], torch.ones(1).cuda:
        count = len(cuda.waits)
        wait()
        assert len(cuda.waits) == count + 1
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(AssertionError, match="before its event"):
        there.to("cpu", non_blocking=True).tolist()
