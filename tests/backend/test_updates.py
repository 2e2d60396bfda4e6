"""New weights and uploaded adapters in an engine, on each set of kernels, against transformers."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_control import TOKENS, assert_close, read

import families
import tiny
from devices import KERNELS, TRITON, start
from tartlet.client.tensor_files import adapter_file, weights_file
from tartlet_backend.checkpoint import peft_config
from tartlet_backend.checkpoint.adapters import Misfit
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.weights import Weights, safetensors_entries
from tartlet_backend.updates.adapters import read_upload
from tartlet_backend.updates.weights import Original, prepare
from training import trained

PLAIN = Original(True, frozenset(), frozenset())


def written(file, path):
    path.write_bytes(b"".join(file))
    return path


def expected(model):
    return model(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1)


def context(driver, adapter, tokens, run=None):
    sequence = driver.create(run=run)
    driver.send(configure={"sequence": sequence, "variant": {"adapter": adapter}})
    driver.append(sequence, tokens)
    return sequence


def last_reading(driver, adapter=""):
    """The last token is a step by itself, as those of a generation are."""
    driver.finish(driver.forward(new := context(driver, adapter, TOKENS[:-1])))
    driver.append(new, TOKENS[-1:])
    return driver.finish(read(driver, new, 20))[0]


def update(driver, source, tmp_path, original=PLAIN):
    file = written(weights_file(source), tmp_path / "new")
    prepare(file, driver.engine.executor, original).apply()
    driver.engine.resume(1)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_new_weights_give_what_transformers_gives(kernels, is_tied, tmp_path):
    path = tiny.make_model(tmp_path / "m", "qwen2", tie_word_embeddings=is_tied)
    driver, model = start(path, kernels), trained(path)
    last_reading(driver)
    update(driver, model.state_dict(), tmp_path)
    assert_close(last_reading(driver), expected(model))


@pytest.mark.parametrize("family", families.NATIVE)
@pytest.mark.parametrize("in_place", [False, True])
def test_each_family_takes_its_tensors_as_transformers_has_them(family, in_place, tmp_path):
    path = families.model(family)
    driver, model = start(path, "torch" if in_place else "recorded"), trained(path)
    decoder = driver.engine.executor.decoder
    if in_place:  # As for CUDA graphs, at a speed that all families can afford.
        decoder.kernels.name = "triton"
    blocks = decoder.blocks[:]
    update(driver, model.state_dict(), tmp_path)
    assert all(map(lambda a, b: (a is b) == in_place, blocks, decoder.blocks))
    assert_close(last_reading(driver), expected(model))


@pytest.mark.parametrize("kernels", ["recorded", TRITON])
def test_a_quantizing_model_rounds_them_as_it_would_at_a_start(kernels, llama, tmp_path):
    shutil.copytree(llama, tmp_path / "m")
    trained(llama).save_pretrained(tmp_path / "m")
    driver = start(llama, kernels, quantize="int8")
    update(driver, tmp_path / "m", tmp_path)
    fresh = start(tmp_path / "m", kernels, quantize="int8")
    assert last_reading(driver).top_logprobs == last_reading(fresh).top_logprobs


def test_float32_weights_are_not_rounded_to_those_of_a_bfloat16_checkpoint(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "m")
    trained(llama).bfloat16().save_pretrained(tmp_path / "m")
    driver, model = start(tmp_path / "m", "recorded"), trained(tmp_path / "m")
    update(driver, model.named_parameters(), tmp_path)
    assert_close(last_reading(driver), expected(model))


def test_the_old_weights_go_without_the_collector(llama, tmp_path):
    gc.disable()
    try:
        driver = start(llama, "recorded")
        old = weakref.ref(driver.engine.executor.decoder.blocks[0].mlp_norm._weight)
        last_reading(driver)
        update(driver, llama, tmp_path)
        assert old() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_long_tail_takes_them_too(as_folder, tmp_path):
    path = families.model("gpt2")
    driver, model = start(path, "torch"), trained(path)
    model.save_pretrained(tmp_path / "saved")
    update(driver, tmp_path / "saved" if as_folder else model.state_dict(), tmp_path)
    assert_close(last_reading(driver), expected(model))


LAST = "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{LAST}.weight": None}, f"lack {LAST}.weight"),
        ({f"{LAST}.bias": None}, f"lack {LAST}.bias"),
        ({f"{LAST}.weight": torch.zeros(3, 3)}, r"has shape \(3, 3\)"),
        ({"model.norm.weight": torch.full([64], torch.nan)}, "model.norm.weight holds NaN"),
        ({f"{LAST}.weight": torch.full([64, 64], -torch.inf)}, "holds NaN or infinity"),
        ({f"{LAST}.lora_A.weight": torch.zeros(1)}, "no place for.*Merge the adapter"),
        ({"lm_head.weight": torch.zeros(320, 64)}, "has them tied"),
    ],
)
def test_bad_weights_change_nothing(changes, cause, tmp_path):
    path = tiny.make_model(tmp_path / "m", "qwen2", tie_word_embeddings=True)
    driver = start(path, "recorded")
    loaded = Weights(safetensors_entries([path / "model.safetensors"]))
    loaded.unused = list
    before = last_reading(driver).top_logprobs
    given = {n: x for n, x in (trained(path).state_dict() | changes).items() if x is not None}
    with pytest.raises(ModelError, match=cause):
        update(driver, given, tmp_path, Original.of(loaded))
    assert last_reading(driver).top_logprobs == pytest.approx(before, abs=1e-5)


def test_a_folder_with_another_config_is_refused(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "m")
    tiny.edit_json(tmp_path / "m/config.json", rms_norm_eps=0.5)
    with pytest.raises(ModelError, match="differs in norm_eps"):
        update(start(llama), tmp_path / "m", tmp_path)


def upload(driver, ref, source, tmp_path, config=None, rank=8):
    file = written(adapter_file(source, config), tmp_path / ref)
    driver.engine.adapters.add(ref, read_upload(file, driver.engine.executor.decoder, rank))


@pytest.mark.parametrize("kernels", KERNELS)
def test_uploads_act_as_in_peft_also_after_others_have_had_their_slots(kernels, llama, tmp_path):
    driver = start(llama, kernels, upload_rank=8)
    options = {"target_modules": "all-linear", "rank_pattern": {"down_proj": 8}}
    first = tiny.make_adapter(llama, tmp_path / "first", **options)
    second = tiny.make_adapter(llama, tmp_path / "second", r=2)
    upload(driver, "a@0", first, tmp_path)
    assert_close(last_reading(driver, "a@0"), expected(first))
    for number in range(1, 9):
        upload(driver, f"a@{number}", tmp_path / "second", tmp_path)
        driver.finish(driver.forward(context(driver, f"a@{number}", [1])))
    assert_close(last_reading(driver, "a@8"), expected(second))
    assert_close(last_reading(driver, "a@0"), expected(first))


def test_work_waits_for_its_adapter_and_only_its_own_tenant_can_call_it_off(llama, tmp_path):
    driver = start(llama, upload_rank=8)
    adapted = tiny.make_adapter(llama, tmp_path / "a")
    runs = [driver.open_run(tenant=name) for name in "xy"]
    requests = [read(driver, context(driver, "a@0", TOKENS, run), 20) for run in runs]
    driver.send(refuse_adapter={"run": runs[0], "adapter": "a@0", "error": {"kind": "not-found"}})
    assert driver.finish(requests[0])[0].error.kind == "not-found"
    assert driver.engine.status().adapters_in_use == ["a@0"]
    upload(driver, "a@0", tmp_path / "a", tmp_path)
    assert_close(driver.finish(requests[1])[0], expected(adapted))


@pytest.mark.parametrize(
    ("settings", "value", "cause"),
    [
        ({}, torch.nan, "q_proj holds NaN"),
        ({"lora_alpha": 1e300}, 1, "q_proj holds NaN or infinity"),
        ({"use_dora": True}, 1, "use_dora"),
        ({"r": 5}, 1, "has rank 4"),
        ({"alpha_pattern": {"(": 1}}, 1, "can't be used"),
        ({"target_modules": "(.*)*(.*)*x"}, 1, "take over 2 seconds"),
    ],
)
def test_a_bad_upload_is_refused_by_its_cause(settings, value, cause, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(peft_config, "MATCHING_SECONDS", 2 if "take over" in cause else 60)
    tiny.make_adapter(llama, tmp_path / "a")
    tensors = load_file(file := tmp_path / "a/adapter_model.safetensors")
    tensors[max(tensors)][3, 1] = value
    save_file(tensors, file)
    config = json.loads((tmp_path / "a/adapter_config.json").read_text()) | settings
    with pytest.raises(ModelError, match=cause):
        upload(start(llama), "a@0", tmp_path / "a", tmp_path, config)


def test_a_rank_above_the_slots_is_refused(llama, tmp_path):
    with pytest.raises(Misfit, match=r"rank is 4, and the limit is 2 \(--adapter-rank\)"):
        upload(start(llama), "a@0", tiny.make_adapter(llama, tmp_path / "a"), tmp_path, rank=2)


def test_a_page_that_is_computed_on_top_of_old_kv_is_not_cached(tmp_path):
    path, tokens = tiny.make_model(tmp_path / "m"), list(range(1, 50))
    driver, model = start(path, step_tokens=32), trained(path)
    driver.finish(driver.forward(old := driver.create(tokens[:10])))
    fresh = driver.generate(driver.create(tokens), 1)
    driver.append(old, tokens[10:])
    mixed = driver.generate(old, 1)  # It shares all pages but its first with the fresh one.
    update(driver, model.state_dict(), tmp_path)
    driver.finish(fresh, mixed)
    (later,) = driver.finish(driver.generate(driver.create(tokens), 1))
    likeliest = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max().item()
    assert later.logprobs[0] == pytest.approx(likeliest, abs=1e-4)
