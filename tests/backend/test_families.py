"""Each family against transformers, and all that a context can do on each."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_configs import edit_weights, loaded
from test_models import assert_matches, random_tokens

import families
import inner
import reference
import tiny
from devices import GPU, KERNELS, TRITON, start
from families import HYBRID, LONG_TAIL, NATIVE
from hooking import recorded, set_hooks
from stack import ROOT
from tartlet_backend.check.driver import Driver
from tartlet_backend.checkpoint.adapters import Misfit
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.loader import load
from tartlet_backend.models.families import FAMILIES, parse_config
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.snapshots.files import fingerprint
from tartlet_backend.snapshots.spool import Spool
from tartlet_sdk import Array, Hook

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
ALL = [*NATIVE, *LONG_TAIL]
TOKENS = [token % 310 for token in random_tokens(30)]  # The other ten rows are padding.
VOCABULARY = list(range(310))


def after(driver, sequence, index, **asked):
    request = driver.forward(sequence, readouts=[index], targets=VOCABULARY, **asked)
    (result,) = driver.finish(request)
    assert not result.HasField("error"), result.error.message
    return result


def assert_close(result, expected):
    assert list(result.target_logprobs) == pytest.approx(expected[:310].tolist(), abs=1e-3)


@pytest.mark.parametrize("kernels", [k for k in KERNELS if k != "numba"])
@pytest.mark.parametrize("name", ALL)
def test_it_agrees_with_transformers_in_chunks_and_token_by_token(name, kernels):
    path = families.model(name)
    driver = start(path, kernels, step_tokens=12)
    singles = 2 if kernels == "triton" and not GPU else 12  # The interpreter is slow.
    tokens = TOKENS[: 18 + singles]
    sequence = driver.create(tokens[:18])
    request = driver.forward(sequence, readouts=range(18), targets=VOCABULARY * 18)
    found = list(driver.finish(request)[0].target_logprobs)
    for index in range(18, len(tokens)):
        driver.append(sequence, [tokens[index]])
        found += after(driver, sequence, index).target_logprobs
    expected = reference.logprobs(path, tokens)[:, :310]
    assert (torch.tensor(found).view(-1, 310) - expected).abs().max() < 1e-3
    driver.close()


@pytest.mark.parametrize("kernels", ["torch", "numba", "recorded"])
@pytest.mark.parametrize("name", HYBRID)
def test_a_hybrid_agrees_for_any_chunking_beside_other_sequences(name, kernels):
    path, chance = families.model(name), random.Random(name)
    texts = [chance.choices(VOCABULARY, k=count) for count in (100, 45, 7)]
    wanted = [reference.logprobs(path, text)[:, :310] for text in texts]
    for step_tokens in 5, 37, 200:
        driver = start(path, kernels, step_tokens=step_tokens, readouts=200, interval=48)
        sequences, length = [driver.create() for _ in texts], 0
        while length < 100:
            indices = range(length, length := length + chance.choice([1, 2, 9, 70]))
            requests = []
            for sequence, text, expected in zip(sequences, texts, wanted, strict=True):
                if own := [index for index in indices if index < len(text)]:
                    driver.append(sequence, [text[index] for index in own])
                    own = sorted({chance.randrange(own[-1] + 1), *own})  # Also an old token.
                    request = driver.forward(sequence, readouts=own, targets=VOCABULARY * len(own))
                    requests.append((request, expected[own]))
            for request, expected in requests:
                found = torch.tensor(driver.finish(request)[0].target_logprobs).view(-1, 310)
                assert (found - expected).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text, small", "olmo3"])
@pytest.mark.parametrize("kernels", [TRITON])
def test_graphs_and_their_pieces_give_the_same_tokens(name, kernels):
    driver = start(path := families.model(name), kernels)
    driver.engine.executor.record(lambda work: work, sizes=(2,))
    for hooks in [], [Hook.residual(0, lambda at: at.hidden + 0)]:
        set_hooks(driver, sequence := driver.create(), hooks)
        driver.append(sequence, TOKENS[:3])
        (result,) = driver.finish(driver.generate(sequence, 2))
        expected = reference.logprobs(path, TOKENS[:3] + result.tokens[:1])[2:]
        assert list(result.logprobs) == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "gemma2",
        "gemma4_text, small",
        "olmo2",
        "gpt2",
        "qwen3_5_text",
        "lfm2",
        "granitemoehybrid, dense",
    ],
)
def test_bfloat16_is_no_worse_than_in_transformers(name):
    path = families.model(name)
    driver = start(path, "recorded", "bfloat16")
    request = driver.forward(driver.create(TOKENS), readouts=range(30), targets=VOCABULARY * 30)
    ours = torch.tensor(driver.finish(request)[0].target_logprobs).view(30, -1)
    exact, theirs = (
        reference.logprobs(path, TOKENS, dtype=d)[:, :310] for d in ("float32", "bfloat16")
    )
    assert (ours - exact).abs().median() < 1.2 * (theirs - exact).abs().median()


@pytest.mark.parametrize("name", ALL)
def test_forks_swapping_and_snapshots(name, tmp_path):
    path = families.model(name)
    options = BackendOptions("m", "cpu", "float32", kv_tokens=64, swap_dir=str(tmp_path))
    checkpoint = Checkpoint.of(ModelFolder(path), options)
    driver = Driver(load(checkpoint, options, Spool(tmp_path, shares_disk=False)).engine)
    assert checkpoint.weights.unused() == []
    expected = reference.logprobs(path, TOKENS)[-1]
    root = driver.create([*TOKENS[:27], 5, 6])
    driver.finish(driver.forward(root))
    driver.finish(driver.forward(other := driver.create([1] * 64)))
    assert driver.engine.status().pages.swapped == 2
    driver.send(drop=other)

    file = {"path": "tenant/snapshot"}
    order = file | {"state": {"tokens": TOKENS[:27], "positions": range(27)}, "space": 1 << 30}
    restored = driver.create()
    for sequence, then in (driver.fork(root, 27), {"save": order}), (restored, {"load": file}):
        assert not driver.finish(driver.forward(sequence, **then))[0].error.message
    for sequence in restored, driver.fork(root, 27):
        driver.append(sequence, TOKENS[27:])
        assert_close(after(driver, sequence, 29), expected)


def test_a_snapshot_that_was_sent_outlasts_a_wait_for_room(tmp_path):
    options = BackendOptions("m", "cpu", "float32", kv_tokens=64, swap_tokens=0, eager=True)
    checkpoint = Checkpoint.of(ModelFolder(families.model("olmo2")), options)
    driver = Driver(load(checkpoint, options, Spool(tmp_path, shares_disk=False)).engine)
    file = {"path": "tenant/snapshot"}
    order = file | {"state": {"tokens": TOKENS, "positions": range(30)}, "space": 1 << 30}
    driver.finish(driver.forward(saved := driver.create(TOKENS), save=order))
    driver.send(drop=saved)
    driver.finish(driver.forward(driver.create([7] * 64)))
    (result,) = driver.finish(driver.forward(driver.create(), load=file))
    assert result.state.tokens == TOKENS and not (tmp_path / file["path"]).exists()


@pytest.mark.parametrize("name", [name for name in ALL if name not in HYBRID])
def test_hiding_and_renumbering(name):
    """The kept tokens saw the others, and after a shift of all positions the next can't tell."""
    path = families.model(name)
    driver = start(path, "recorded")
    hidden = driver.create(TOKENS[:20])
    driver.finish(driver.forward(hidden))
    driver.send(hide={"sequence": hidden, "start": 0, "stop": 13})
    compacted = driver.fork(hidden, 20)
    positions = range(7) if name in NATIVE else range(13, 20)  # The long tail can't renumber.
    order = {"keep": range(13, 20), "state": {"tokens": TOKENS[13:20], "positions": positions}}
    driver.finish(driver.forward(compacted, compact=order))
    expected = reference.after_hiding(path, TOKENS[:21], 13)
    for sequence, index in (hidden, 20), (compacted, 7):
        driver.append(sequence, [TOKENS[20]])
        assert_close(after(driver, sequence, index), expected)


@pytest.mark.parametrize("name", ALL)
def test_hidden_states_and_attention_are_those_of_transformers(name):
    path = families.model(name)
    with torch.inference_mode():
        asked = {"output_hidden_states": True, "output_attentions": True}
        theirs = reference.model(path, eager=True)(torch.tensor([TOKENS]), **asked)
    count = len(theirs.hidden_states) - 1
    layers = [1] if name in HYBRID else range(count)
    probes = {"hidden": range(count + 1), "attention": True, "attention_layers": layers}
    driver = start(path, "recorded")
    result = after(driver, driver.create(TOKENS), 29, probes=probes)
    hidden, attention = (np.frombuffer(x[0], np.float32) for x in (result.hidden, result.attention))
    states = torch.stack(theirs.hidden_states)[:, 0, -1].flatten()
    np.testing.assert_allclose(hidden, states, atol=1e-3, rtol=1e-3)
    weights = torch.stack([x for x in theirs.attentions if x is not None])[:, 0, :, -1].flatten()
    np.testing.assert_allclose(attention, weights, atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_hooks_and_steering_act_on_a_layers_output(name):
    path = families.model(name)
    model = reference.model(path)
    vector = torch.linspace(-1, 1, model.config.hidden_size)
    last = model.config.num_hidden_layers - 1

    def lens(at):
        at.record(lens=at.unembed(at.layer(last)))

    def halve(at):
        at.record(row=at.embed(7))
        return at.hidden / 2 + Array(vector.flip(0).tolist())

    driver = start(path, "recorded")
    sequence = driver.create()
    steering = {"steering": {0: vector.numpy().tobytes()}}
    driver.send(configure={"sequence": sequence, "variant": steering})
    set_hooks(driver, sequence, [Hook.residual(0, halve), Hook.logits(lens)])
    driver.append(sequence, TOKENS)
    result = after(driver, sequence, 29)
    with inner.changing(path, {0: lambda x: (x + vector) / 2 + vector.flip(0)}):
        expected = reference.logprobs(path, TOKENS)[-1]
    assert_close(result, expected)
    lens_logits = torch.from_numpy(recorded(result, "lens")[0])
    np.testing.assert_allclose(lens_logits.log_softmax(-1), expected, atol=1e-3)
    row = torch.no_grad()(model.get_input_embeddings())(torch.tensor([7]))[0]
    scale = getattr(model.config, "embedding_multiplier", 1)
    np.testing.assert_allclose(recorded(result, "row")[0], row * scale, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ALL)
def test_an_adapter_of_every_projection_acts_as_in_peft(name, tmp_path):
    path = families.model(name)
    modules = reference.model(path).named_modules()
    linear = [n for n, x in modules if type(x).__name__ in ("Linear", "Conv1D")]
    # PEFT would take the name of a dense MLP's projection for the experts' too.
    left_out = "router|_head|embed_out|model_projection" + "|mlp" * bool(
        re.search("_moe|v3|next", name)
    )
    targets = "|".join(n for n in linear if not re.search(left_out, n))
    adapted = tiny.make_adapter(path, tmp_path, target_modules=targets)
    driver = start(path, "recorded", adapters={"a": tmp_path})
    driver.send(configure={"sequence": (sequence := driver.create()), "variant": {"adapter": "a"}})
    driver.append(sequence, TOKENS)
    expected = adapted(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1)
    assert_close(after(driver, sequence, 29), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_of_experts_says_why_it_does_not_fit(tmp_path):
    path = families.model("qwen3_moe")
    tiny.make_adapter(path, tmp_path, target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(Misfit, match="experts and their routers can't be adapted"):
        start(path).engine.executor.decoder.load_adapter(tmp_path)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe"])
def test_experts_that_are_saved_as_transformers_holds_them(name, tmp_path):
    path = shutil.copytree(families.model(name), tmp_path / "m")
    before = load_file(path / "model.safetensors").keys()
    reference.model(families.model(name)).save_pretrained(path, save_original_format=False)
    assert load_file(path / "model.safetensors").keys() != before
    assert_matches(start(path), path)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("gemma4_unified", "gemma4_unified_text"),
        ("mistral3", "mistral"),
        ("idefics3", "llama"),
        ("smolvlm", "llama"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_the_text_model_beside_a_vision_tower(family, text, tmp_path):
    tiny.make_model(tmp_path, text, tower=family, pad_token_id=0, **NATIVE.get(text, {}))
    assert_matches(start(tmp_path), tmp_path)
    checkpoint = loaded(tmp_path)
    assert checkpoint.config.family == text and checkpoint.weights.unused() == []
    assert any(
        re.search("vis(ion|ual)", name) for name in load_file(tmp_path / "model.safetensors")
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_beside_a_vision_tower_acts_on_the_text_model_alone(tmp_path):
    import peft  # It imports Triton, which must first have been told whether to interpret.

    path = tiny.make_model(tmp_path / "m", "llama", tower="idefics3", pad_token_id=0)
    for name, targets in ("images", ".*connector.*proj"), ("all", "all-linear"):
        model = transformers.AutoModelForImageTextToText.from_pretrained(path)
        settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=targets)
        (adapted := peft.get_peft_model(model, settings)).save_pretrained(tmp_path / name)
    driver = start(path, adapters={"a": tmp_path / "all"})
    driver.send(configure={"sequence": (sequence := driver.create()), "variant": {"adapter": "a"}})
    driver.append(sequence, TOKENS)
    expected = adapted(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1)
    assert_close(after(driver, sequence, 29), expected)
    with pytest.raises(Misfit, match="only the parts for images"):
        driver.engine.executor.decoder.load_adapter(tmp_path / "images")


def test_keys_of_a_layer_that_shares_its_kv_are_passed_over_without_a_warning(tmp_path):
    path = shutil.copytree(families.model("gemma4_text, small"), tmp_path / "m")
    edit_weights(path, {"model.layers.2.self_attn.k_proj.weight": torch.ones(32, 64)})
    assert loaded(path).weights.unused() == []


def test_a_checkpoint_without_the_prefix_is_the_same_model(tmp_path):
    file = tiny.make_model(tmp_path, "qwen3", tie_word_embeddings=True) / "model.safetensors"
    digest = loaded(tmp_path).weights.digest()
    bare = {name.removeprefix("model."): x for name, x in load_file(file).items()}
    save_file(bare, file, {"format": "pt"})
    assert_matches(start(tmp_path), tmp_path)
    assert loaded(tmp_path).weights.digest() == digest


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "given",
    [
        {"use_sliding_window": True},
        {"rope_theta": 777.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"sliding_window": 9, "sliding_window_pattern": 3, "rope_local_base_freq": 55.0},
        {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    ],
)
def test_what_a_config_leaves_out_is_as_transformers_fills_it_in(family, given):
    sizes = {"hidden_size": 256, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 31}
    given = given | sizes | {"num_attention_heads": 8, "num_key_value_heads": 8}
    given["vocab_size_per_layer_input"] = 8
    if family == "granitemoehybrid":  # By default it would have no attention.
        given["layer_types"] = ["attention", *["mamba"] * 30]
    if "rope_scaling" in given and family.startswith(("phi3", "gemma4")):
        del given["rope_scaling"]  # transformers takes none that is linear.
    theirs = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(given)))
    in_full = json.loads(theirs.to_json_string(False))
    ours, expected = parse_config(given | {"model_type": family}), parse_config(in_full)
    assert fingerprint(ours, "", torch.float32) == fingerprint(expected, "", torch.float32)
    assert vars(ours) | {"attention": ()} == vars(expected) | {"attention": ()}


def test_the_context_length_chooses_the_factors_of_longrope(caplog):
    path = families.model("phi3")
    short, long = loaded(path, context_length=16), loaded(path)
    (warning,) = [r.fields["message"] for r in caplog.records if r.message == "setting ignored"]
    assert "--context-length 16" in warning
    assert len({fingerprint(x.config, "", torch.float32)["config"] for x in (short, long)}) == 2
    driver = start(path, context_length=16)
    expected = reference.logprobs(path, TOKENS[:16])[-1]
    assert_close(after(driver, driver.create(TOKENS[:16]), 15), expected)
    with pytest.raises(ModelError, match=r"--context-length is 2,000.*1,024"):
        loaded(path, context_length=2000)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "'relu'"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4_text, small", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 1]}, "time_step_limit"),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 3}, "none of its layers has attention"),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "3 key heads"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "'sliding_attention'"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("mixtral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "one guest"),
        ("phi3", {"rope_parameters": families.LONGROPE | {"long_factor": [1]}}, "long_factor"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, changes, words):
    with pytest.raises(ModelError, match=words):
        parse_config(families.settings_of(families.model(name)) | changes)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granite", {"residual_multiplier": 0.5}),
        ("granite", {"attention_multiplier": 0.5}),
        ("granite", {"embedding_multiplier": 0.5}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma2", {"attn_logit_softcapping": 9.0}),
        ("gpt_oss", {"swiglu_limit": 9.0}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("olmo2", {"model_type": "llama"}),
        ("qwen3_5_text", {"linear_num_key_heads": 4}),
    ],
)
def test_a_setting_that_changes_the_kv_changes_the_fingerprint(name, change):
    settings = families.settings_of(families.model(name))
    before, after = (parse_config(settings | each) for each in ({}, change))
    assert fingerprint(before, "", torch.float32) != fingerprint(after, "", torch.float32)


def test_each_family_is_one_short_file_with_a_tiny_case_and_a_row_in_the_manual():
    manual = (ROOT / "docs/models.md").read_text()
    for name, module in FAMILIES.items():
        with open(module.__file__) as source:
            assert len(source.readlines()) < 100, name
        assert f"`{name}`" in manual
    assert FAMILIES.keys() - NATIVE.keys() == {"llama", "mistral", "qwen2", "qwen3"}
