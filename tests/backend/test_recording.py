"""The CPU's recording leaves out nothing that the layers do."""

import numba
import numpy as np
import pytest
import torch
from test_models import assert_mixed_batch_matches

from devices import start
from tartlet_backend.kernels.cpu import NumbaKernels, variants
from tartlet_backend.kernels.operation import NotRecorded, operation
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.layers.mlp import GatedMLP

ATTENTION = ["by_token", "prepare_attention", "apply_rope_and_store", "attend"]


def segments(driver):
    """Without those that only pause."""
    found = driver.engine.executor.replay.recordings[False].segments
    return sum(bool(getattr(segment, "instructions", True)) for segment in found)


def test_compiled_operations_are_one_segment_whose_buffers_serve_all_layers(llama):
    driver = start(llama, "recorded")
    instructions = driver.engine.executor.replay.recordings[False].segments[0].instructions
    tensors = (x for each in instructions for x in each if isinstance(x, torch.Tensor))
    buffers = {x.data_ptr() for x in tensors if len(x) == 512}
    assert segments(driver) == 1 and len(instructions) == 2 * 9 + 1 and len(buffers) < 12


@pytest.mark.parametrize(
    ("declined", "count"),
    [(["activate_and_mul"], 5), (["add_and_norm"], 9), (["dense_linear"], 17)],
)
def test_an_operation_that_is_left_to_torch_is_a_segment(llama, declined, count, monkeypatch):
    for name in declined:
        monkeypatch.setattr(NumbaKernels, name, getattr(Kernels, name))
    driver = start(llama, "recorded")
    assert segments(driver) == count
    assert_mixed_batch_matches(driver, llama)


def test_torch_attention_within_a_recording_gets_each_steps_pages(llama, monkeypatch):
    driver = start(llama, "numba")
    no_spans = driver.engine.executor.decoder.kernels._no_spans
    for name in ATTENTION:
        monkeypatch.setattr(NumbaKernels, name, getattr(Kernels, name))
    run = NumbaKernels.run
    monkeypatch.setattr(
        NumbaKernels, "run", lambda self, table, n, _: run(self, table, n, no_spans)
    )
    driver.engine.executor.record()
    assert segments(driver) == 7
    assert_mixed_batch_matches(driver, llama)


def test_results_of_one_kind_and_width_can_be_alive_together(llama, monkeypatch):
    @operation
    def undo_double(doubled, single):
        return doubled - single

    def mlp(self, x, forward, usual=GatedMLP.__call__):
        first, second, third = (usual(self, x, forward) for _ in range(3))
        return undo_double(operation(torch.add)(first, second), operation(torch.relu_)(third))

    def logprobs(kernels):
        driver = start(llama, kernels)
        return list(driver.finish(driver.generate(driver.create(range(9)), 4))[0].logprobs)

    usual = logprobs("recorded")
    monkeypatch.setattr(GatedMLP, "__call__", mlp)
    assert logprobs("recorded") == pytest.approx(logprobs("torch"), abs=1e-4) != usual


@pytest.mark.parametrize("change", [torch.tanh, lambda x: x.mul_(2), lambda x: torch.ones(64) * x])
def test_torch_outside_an_operation_is_an_error(llama, change, monkeypatch):
    usual = GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda *arguments: change(usual(*arguments)))
    with pytest.raises(TypeError, match=r"marked @operation|'Recorded'") as caught:
        start(llama, "recorded")
    assert change is not torch.tanh or caught.type is NotRecorded


def test_an_adapter_reads_the_bfloat16_inputs_of_processors_that_multiply_them():
    x, down = torch.randn(1, 70).bfloat16(), torch.randn(3, 70)
    shrunk = np.zeros((1, 3), np.float32)
    shrink = numba.njit(lambda *arguments: variants.shrink(0, 1, *arguments))
    shrink(x.view(torch.int16).numpy(), np.array([1]), np.array([[3]]), down.numpy(), shrunk)
    torch.testing.assert_close(torch.from_numpy(shrunk), x.float() @ down.T)
