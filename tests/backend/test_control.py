"""Masks, embeddings, probes, adapters and steering on every kernel, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import reference
import tiny
from devices import KERNELS, start
from tartlet_backend.protocol import EMBEDDED
from tartlet_backend.protocol import backend_pb2 as pb

on_every_kernel = pytest.mark.parametrize("kernels", KERNELS)
TOKENS = list(range(30, 51))


def floats(parts):
    return torch.tensor(np.frombuffer(b"".join(parts), np.float32).copy())


def read(driver, sequence, *indices):
    return driver.forward(sequence, readouts=indices, targets=[*range(320)] * len(indices))


def assert_close(result, expected):
    assert not result.error.message
    assert list(result.target_logprobs) == pytest.approx(expected.flatten().tolist(), abs=1e-3)


@on_every_kernel
def test_a_tree_mask_and_keeping_one_path(llama, kernels):
    driver, tree, positions = start(llama, kernels), [7, 8, 9, 10], [14, 15, 15, 16]
    sequence = driver.create(TOKENS[:14])
    # 7 has the children 8 and 9, and 9 has the child 10.
    unseen = [b"", b"", b"\1", b"\2"]
    driver.send(
        append={"sequence": sequence, "tokens": tree, "positions": positions, "unseen": unseen}
    )
    branch = driver.fork(sequence, 18)
    mask = torch.ones(18, 18).tril().bool()
    mask[16:, 15] = False
    expected = reference.logprobs(llama, TOKENS[:14] + tree, [*range(14), *positions], mask)
    for result in driver.finish(
        read(driver, sequence, 15, 16, 17), read(driver, branch, 15, 16, 17)
    ):
        assert_close(result, expected[15:])
    driver.send(keep={"sequence": sequence, "first": 15, "indices": [16, 17]})
    driver.append(sequence, [11])
    after, untouched = driver.finish(read(driver, sequence, 17), read(driver, branch, 17))
    assert_close(after, reference.logprobs(llama, [*TOKENS[:14], 7, 9, 10, 11])[-1])
    assert_close(untouched, expected[17])
    driver.close()


@on_every_kernel
def test_embeddings_hidden_states_attention_and_logits(kernels, tmp_path):
    path = tiny.make_model(
        tmp_path, "qwen3", use_sliding_window=True, sliding_window=9, max_window_layers=1
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    vectors = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        inputs = torch.cat([model.get_input_embeddings()(torch.tensor(TOKENS)), vectors])[None]
        expected = model(inputs_embeds=inputs, output_hidden_states=True, output_attentions=True)
    attention = torch.stack(expected.attentions).mean((0, 1, 2))

    driver = start(path, kernels)
    sequence, embeddings = driver.create(TOKENS), [v.numpy().tobytes() for v in vectors]
    driver.send(append={"sequence": sequence, "tokens": [EMBEDDED] * 2, "embeddings": embeddings})
    for layer in range(3):  # From the second on, the tokens are run again.
        probes = {"logits": True, "hidden": [layer], "attention": True}
        (result,) = driver.finish(driver.forward(sequence, readouts=[17, 22], probes=probes))
        for ours, theirs in [
            (result.logits, expected.logits[0, [17, 22]]),
            (result.hidden, expected.hidden_states[layer][0, [17, 22]]),
            (result.attention, torch.cat([attention[17, :18], attention[22]])),
        ]:
            torch.testing.assert_close(floats(ours), theirs.flatten(), atol=1e-3, rtol=1e-3)


@on_every_kernel
def test_different_adapters_and_steering_in_one_batch(llama, kernels, tmp_path):
    expected = {"": reference.logprobs(llama, TOKENS)[-1]}
    options = {
        "all": {"target_modules": "all-linear", "use_rslora": True},
        "some": {"target_modules": ["v_proj", "up_proj"], "alpha_pattern": {"up_proj": 3}},
    }
    for name, settings in options.items():
        adapted = tiny.make_adapter(llama, tmp_path / name, **settings)
        expected[name] = adapted(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1)
    driver = start(llama, kernels, step_tokens=100, adapters={n: tmp_path / n for n in options})
    variants = [{"adapter": name} for name in expected]

    vector = torch.linspace(-3, 3, 64)
    with (
        reference.model(llama)
        .model.layers[0]
        .register_forward_hook(lambda _, __, out: out + vector)
    ):
        expected["steered"] = reference.logprobs(llama, TOKENS)[-1]
    variants.append({"steering": {0: vector.numpy().tobytes()}})

    requests = []
    for variant in variants:
        driver.send(configure={"sequence": (sequence := driver.create()), "variant": variant})
        driver.append(sequence, TOKENS)
        requests.append(read(driver, sequence, 20))
    for result, logprobs in zip(driver.finish(*requests), expected.values(), strict=True):
        assert_close(result, logprobs)
        assert result.cached_tokens == 0
    assert driver.engine.status().steps == 1


@pytest.mark.parametrize("failing", ["mix", "residual", "read", "kv read", "kv write"])
def test_a_device_error_outside_a_step_fails_only_its_own_call(llama, failing, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("injected")

    def apply(**command):
        driver.engine.apply(driver.connection, pb.Commands(commands=[command]))

    driver = start(llama)
    sequence, engine = driver.create(TOKENS), driver.engine
    driver.finish(driver.forward(sequence, readouts=[20], probes={"distributions": [1]}))
    neighbour = driver.generate(driver.create([5], run=driver.open_run()), 3)
    owner = engine.scheduler.pool.store if "kv" in failing else engine.executor.distributions
    monkeypatch.setattr(owner, failing.removeprefix("kv "), fail)

    apply(derive={"run": driver.run, "id": 2, "parts": [1], "weights": [2]})
    apply(derive={"run": driver.run, "id": 3, "parts": [2], "tokens": [1], "probabilities": [0.5]})
    apply(forward={"id": 99, "query": {"run": driver.run, "distribution": 3}, "readouts": [0]})
    apply(keep={"sequence": sequence, "first": 17, "indices": [19]})
    query, later, other = driver.finish(99, read(driver, sequence, 17), neighbour)
    failed, fine = (later, query) if "kv" in failing else (query, later)
    assert failed.error.kind == "internal" and "injected" in failed.error.message
    assert not fine.HasField("error") and list(other.tokens) == reference.greedy(llama, [5], 3)
    driver.close()
