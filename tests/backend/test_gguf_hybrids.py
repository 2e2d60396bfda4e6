"""GGUF files of the families with states, from llama.cpp's converter, against transformers."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from test_families import TOKENS, after, assert_close
from test_gguf import HYBRID_ARCHITECTURES, errors, exact_in_8_bits, loaded, refusal

import ggufs
import tiny
from devices import start
from families import HYBRID, YARN
from tartlet_backend.checkpoint.adapters import Misfit

WIDTHS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
# With two heads for each of two key heads, the converter's order would be its own inverse.
TILED = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
GRANITE = {"shared_intermediate_size": 64}
DENSE = HYBRID["granitemoehybrid, dense"] | GRANITE | {"num_experts_per_tok": 0}
NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
# The converter takes no dense layers in Qwen3-Next, and no bias in LFM2's convolutions.
MODELS = {
    "qwen3_5_text": HYBRID["qwen3_5_text"] | TILED | {"rope_parameters": YARN | ROPE},
    # A block of Q8_0 spans two heads here, as one of Q4_K does in the real models.
    "qwen3_5_text, tower": HYBRID["qwen3_5_text"]
    | TILED
    | {"linear_value_head_dim": 16, "tower": "qwen3_5", "mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": HYBRID["qwen3_5_moe_text"] | TILED | WIDTHS,
    "qwen3_next": HYBRID["qwen3_next"] | TILED | WIDTHS | {"mlp_only_layers": []},
    "lfm2": HYBRID["lfm2"] | {"conv_bias": False},
    "granitemoehybrid": HYBRID["granitemoehybrid"] | GRANITE,
    "granitemoehybrid, dense": DENSE,
    "granitemoehybrid, no mamba": DENSE | NO_MAMBA,
    "granitemoehybrid, experts and no mamba": HYBRID["granitemoehybrid"] | GRANITE | NO_MAMBA,
}
TYPES = {"Q8_0": "MOSTLY_Q8_0", "F32": "ALL_F32"}


def make_original(folder, name):
    tiny.make_model(folder, name.partition(",")[0], pad_token_id=0, **MODELS[name])
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: exact_in_8_bits(x, 16) if x.ndim > 1 else x for key, x in tensors.items()}
    if "mtp_num_hidden_layers" in MODELS[name]:
        attending = {key.partition(".layers.1.")[2]: x for key, x in tensors.items()}
        tensors |= {f"mtp.layers.0.{key}": x.clone() for key, x in attending.items() if key}
        tensors["mtp.fc.weight"] = torch.ones(64, 128)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if name.startswith("granite"):  # The converter knows only the published names of its layers.
        tiny.edit_json(folder / "config.json", layer_types=MODELS[name]["layer_types"])
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By name and type. Each original is the folder of the same name."""
    root = tmp_path_factory.mktemp("hybrids")
    folders = {}
    for name in MODELS:
        folders[name, "Q8_0"] = make_original(root / name, name)
        folders[name, "F32"] = shutil.copytree(root / name, root / f"{name}, F32")
    converted = ggufs.convert(list(folders.values()), [TYPES[kind] for _, kind in folders])
    found = dict(zip(folders, converted, strict=True))
    for kind in TYPES:  # The converter takes each model with a Mamba layer to have no rope.
        file = found["granitemoehybrid, dense", kind]
        rope = {"granitehybrid.rope.scaling.finetuned": True}
        ggufs.rewrite(file, root / "rotating.gguf", rope).replace(file)
    return found


def tensors_of(file):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}


def assert_gives(file, original, **options):
    assert errors(file, "torch", original.with_suffix(""), **options).max() < 1e-3


def test_every_family_and_architecture_with_states_is_among_these(files):
    assert MODELS.keys() >= HYBRID.keys()
    found = {gguf.GGUFReader(x).fields["general.architecture"].contents() for x in files.values()}
    assert found == HYBRID_ARCHITECTURES | {"granite", "granitemoe"}


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_what_its_original_gives(files, name):
    original = files[name, "Q8_0"]
    for kind in TYPES:
        assert_gives(files[name, kind], original)
    weights = loaded(original)[0].weights
    assert [layout.name for layout in weights.layouts] == ["Q8_0"] and not weights.widened
    assert errors(original, "recorded").median() < 0.4  # It rounds the inputs too.


@pytest.mark.parametrize("name", ["qwen3_5_text, tower", "granitemoehybrid"])
def test_a_file_of_floats_can_be_quantized(files, name):
    """8 bits hold these weights exactly, and 4 don't."""
    file, original = files[name, "F32"], files[name, "Q8_0"]
    assert_gives(file, original, quantize="int8")
    assert 0.01 < errors(file, "torch", quantize="int4").median() < 2


def test_an_older_qwen3_5_with_four_projections_and_only_the_interval(files, tmp_path):
    file = files["qwen3_5_text", "Q8_0"]
    tensors = {}
    for name, data in tensors_of(file).items():
        for whole, parts, first in [
            ("attn_qkv_gate", ("attn_qkv", "attn_gate"), 256),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), 6),
        ]:
            if whole in name:
                tensors[name] = None
                for part, rows in zip(parts, np.split(data, [first]), strict=True):
                    tensors[name.replace(whole, part)] = rows, Type.Q8_0
    assert len(tensors) == 12
    settings = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    assert_gives(ggufs.rewrite(file, tmp_path / "a.gguf", settings, tensors), file)


def test_the_first_files_of_qwen3_next_with_the_originals_projection(files, tmp_path):
    file = files["qwen3_next", "F32"]
    original = load_file(file.with_suffix("") / "model.safetensors")
    tensors = {}
    for layer in 0, 2:
        weight = original[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = weight.numpy()
        tensors |= {f"blk.{layer}.attn_{part}.weight": None for part in ("qkv", "gate")}
    keys = "attention.recurrent_layers", "full_attention_interval"
    settings = {f"qwen3next.{key}": None for key in keys}
    assert_gives(ggufs.rewrite(file, tmp_path / "a.gguf", settings, tensors), file)


def test_layers_that_draft_tokens_are_left_out_and_are_no_model_by_themselves(files, tmp_path):
    file = files["qwen3_5_text, tower", "Q8_0"]
    names = [name for name in tensors_of(file) if name.startswith("blk.")]
    drafting = dict.fromkeys(name for name in names if name.startswith("blk.3."))
    assert "blk.3.nextn.eh_proj.weight" in drafting
    without = ggufs.rewrite(file, tmp_path / "a.gguf", tensors=drafting)
    assert loaded(without)[0].weights.digest() == loaded(file)[0].weights.digest()
    others = dict.fromkeys(set(names) - drafting.keys())
    assert "draft tokens" in refusal(ggufs.rewrite(file, tmp_path / "b.gguf", tensors=others))


def test_granites_shared_mlp_with_a_gate_and_an_up_of_different_types(files, tmp_path):
    file = files["granitemoehybrid", "Q8_0"]
    wide = gguf.dequantize(tensors_of(file)[name := "blk.0.ffn_up_shexp.weight"], Type.Q8_0)
    assert_gives(ggufs.rewrite(file, tmp_path / "a.gguf", tensors={name: wide}), file)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_granite_with_experts_and_no_shared_mlp(files, tmp_path):
    file = files["granitemoehybrid", "F32"]
    original = shutil.copytree(file.with_suffix(""), tmp_path / "a")
    tensors = load_file(original / "model.safetensors")
    keys = sorted(key for key in tensors if ".shared_mlp." in key)
    tiny.edit_json(original / "config.json", shared_intermediate_size=0)
    assert loaded(original)[0].weights.unused() == keys
    tensors |= {key: torch.zeros((0, 64) if "input" in key else (64, 0)) for key in keys}
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    assert_gives(original, original)
    assert loaded(original)[0].weights.unused() == []
    shared = dict.fromkeys(name for name in tensors_of(file) if "_shexp" in name)
    settings = {"granitehybrid.expert_shared_feed_forward_length": None}
    assert_gives(ggufs.rewrite(file, tmp_path / "a.gguf", settings, shared), original)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5_text", r".*linear_attn\.(in|out)_proj.*"),
        ("lfm2", r".*(_proj|\.w\d)"),
        ("granitemoehybrid, dense", r".*(_proj|_linear)"),
        ("granitemoehybrid, no mamba", r".*(_proj|_linear)"),
    ],
)
def test_an_adapter_for_the_original_acts_as_in_peft(files, name, targets, tmp_path):
    file = files[name, "Q8_0"]
    adapted = tiny.make_adapter(file.with_suffix(""), tmp_path, target_modules=targets)
    driver = start(file, "torch", adapters={"a": tmp_path})
    driver.send(configure={"sequence": (sequence := driver.create()), "variant": {"adapter": "a"}})
    driver.append(sequence, TOKENS)
    expected = adapted(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1)
    assert_close(after(driver, sequence, 29), expected)


def test_an_adapter_of_the_projection_that_the_converter_takes_apart_does_not_fit(files, tmp_path):
    file = files["qwen3_next", "Q8_0"]
    tiny.make_adapter(file.with_suffix(""), tmp_path, target_modules=["in_proj_qkvz"])
    with pytest.raises(Misfit, match="in_proj_qkvz"):
        start(file, "torch", adapters={"a": tmp_path})


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "words"),
    [
        ("qwen3_5_text", {"ssm.state_size": 2**31 - 1}, {}, "ssm.state_size"),
        ("qwen3_5_text", {"ssm.inner_size": 96}, {}, "ssm.inner_size"),
        ("qwen3_5_text", {"ssm.conv_kernel": 3}, {}, "ssm.conv_kernel"),
        ("qwen3_5_text", {"ssm.group_count": 4}, {}, "ssm.group_count"),
        ("qwen3_5_text", {"ssm.time_step_rank": 5}, {}, "ssm.time_step_rank"),
        ("qwen3_5_text", {"ssm.time_step_rank": 12}, {}, "ssm_beta_alpha.weight has shape"),
        ("qwen3_5_text", {"ssm.v_head_reordered": False}, {}, "v_head_reordered"),
        ("qwen3_5_text", {"attention.recurrent_layers": None}, {}, "full_attention_interval"),
        ("qwen3_5_text", {"attention.recurrent_layers": [True] * 3}, {}, "recurrent_layers"),
        ("qwen3_5_text", {"rope.dimension_sections": [1, 1, 1, 1]}, {}, "dimension_sections"),
        ("qwen3_5_text", {"rope.dimension_count": 32}, {}, "rotates 32"),
        ("qwen3_5_text", {"nextn_predict_layers": 3}, {}, "nextn_predict_layers"),
        ("qwen3_5_text", {}, {"blk.0.ssm_conv1d.bias": np.ones(256, "f4")}, "ssm_conv1d.bias"),
        ("qwen3_5_text", {}, {"blk.0.ssm_a": None}, "linear_attn.A"),
        ("qwen3_5_text", {}, {"blk.1.attn_sinks.weight": np.ones(4, "f4")}, "blk.1.attn_sinks"),
        ("qwen3_next", {"expert_weights_scale": 2.0}, {}, "expert_weights_scale"),
        ("lfm2", {"attention.sliding_window": 8}, {}, "sliding_window"),
        ("lfm2", {"attention.head_count_kv": [2, 0, 0]}, {}, "head_count_kv"),
        ("lfm2", {"shortconv.l_cache": 4}, {}, "l_cache"),
        ("lfm2", {}, {"dense_2.weight": np.ones((8, 64), "f4")}, "dense_2.weight"),
        ("lfm2", {}, {"blk.0.ffn_down.bias": np.ones(64, "f4")}, "blk.0.ffn_down.bias"),
        ("granitemoehybrid, dense", {}, {"blk.0.ffn_up.bias": np.ones(64, "f4")}, "ffn_up.bias"),
        ("granitemoehybrid", {"rope.dimension_count": 8}, {}, "dimension_count"),
        ("granitemoehybrid", {"ssm.state_size": None}, {}, "lacks the setting granitehybrid.ssm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused_by_name(
    files, tmp_path, name, settings, tensors, words
):
    file = files[name, "Q8_0"]
    architecture = gguf.GGUFReader(file).fields["general.architecture"].contents()
    settings = {f"{architecture}.{key}": value for key, value in settings.items()}
    assert words in refusal(ggufs.rewrite(file, tmp_path / "a.gguf", settings, tensors))
