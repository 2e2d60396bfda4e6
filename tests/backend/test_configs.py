"""What transformers acts on in a model's folder is followed, or refused by name."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_models import LLAMA3, MODELS, YARN, assert_matches

import tiny
from devices import start
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.loader import load
from tartlet_backend.models.families import parse_config
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.snapshots.files import fingerprint

ALTERNATING = ["sliding_attention", "full_attention"]
FOLLOWED = {
    "mistral with layer_types": ("mistral", {"sliding_window": 9, "layer_types": ALTERNATING}),
    "mistral with null layer_types": ("mistral", {"sliding_window": 9, "layer_types": None}),
    "layer_types over max_window_layers": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ALTERNATING},
    ),
    "an outer trained length, yarn": (
        "llama",
        {"rope_parameters": YARN, "original_max_position_embeddings": 32},
    ),
    "an outer trained length, llama3": (
        "llama",
        {"rope_parameters": LLAMA3, "original_max_position_embeddings": 16},
    ),
    "yarn's null and zero": (
        "llama",
        {"rope_parameters": YARN | {"truncate": None, "beta_fast": 0}},
    ),
    "what llama ignores": (
        "llama",
        {"sliding_window": 9, "layer_types": ALTERNATING, "qk_norm": True, "pretraining_tp": 2},
    ),
    "what qwen2 ignores": (
        "qwen2",
        {"sliding_window": 9, "attention_bias": False, "mlp_bias": True},
    ),
    "what mistral ignores": ("mistral", {"sliding_window": 9, "use_sliding_window": False}),
    "what all ignore": ("llama", {"is_causal": True, "attention_dropout": 0.5, "logit_scale": 3}),
    "biases that the checkpoint lacks": ("llama", {"attention_bias": True}),
    "a partial default rope": ("qwen2", {"partial_rotary_factor": 0.5}),
    "another activation": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "silu's other name": ("llama", {"hidden_act": "swish"}),
}


def loaded(path, **settings):
    options = BackendOptions("m", "cpu", "float32", 64, kernels="torch", **settings)
    load(checkpoint := Checkpoint.of(ModelFolder(path), options), options, None)
    return checkpoint


def edit_weights(path, add=None, drop=()):
    tensors = load_file(file := path / "model.safetensors") | (add or {})
    save_file({n: x for n, x in tensors.items() if n not in drop}, file, {"format": "pt"})


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_setting_acts_as_it_does_in_transformers(name, tmp_path):
    family, changes = FOLLOWED[name]
    tiny.edit_json(tiny.make_model(tmp_path, family) / "config.json", **changes)
    assert_matches(start(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "1 of its 2 layers"),
        ("qwen2", {"layer_types": ALTERNATING}, "use_sliding_window"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.*full_att"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "'factor'"),
        ("llama", {"rope_parameters": YARN, "partial_rotary_factor": 0.5}, "partial_rotary"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ("llama", {"transformers_weights": "../x.safetensors"}, "transformers_weights"),
        ("llama", {"num_hidden_layers": "two"}, "config.json"),
        ("llama", {"model_type": "qwen3"}, "no tensor model.layers.0.self_attn.q_norm"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, changes, words, tmp_path):
    tiny.edit_json(tiny.make_model(tmp_path, family) / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        loaded(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_what_a_config_leaves_out_has_the_defaults_of_transformers(family):
    sizes = {"hidden_size": 256, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 30}
    given = sizes | {"num_attention_heads": 8, "num_key_value_heads": 8, "use_sliding_window": True}
    in_full = json.loads(transformers.AutoConfig.for_model(family, **given).to_json_string(False))
    assert parse_config(given | {"model_type": family}) == parse_config(in_full)


def test_a_yarn_factor_lengthens_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    config = tiny.make_model(tmp_path, "qwen2", max_position_embeddings=16) / "config.json"
    tiny.edit_json(config, drop=["rope_parameters"], rope_scaling=scaling)
    assert ModelFolder(tmp_path).config.context_length == 64
    assert_matches(start(tmp_path), tmp_path)  # With 53 tokens.
    tiny.edit_json(config, max_position_embeddings=100)
    assert ModelFolder(tmp_path).config.context_length == 100
    tiny.edit_json(config, rope_scaling=LLAMA3)
    assert ModelFolder(tmp_path).config.context_length == 100


@pytest.mark.parametrize("name", [*MODELS, "qwen3 with biases"])
def test_every_tensor_that_transformers_loads_is_used(name, tmp_path):
    tiny.make_model(tmp_path, **MODELS.get(name, {"family": "qwen3", "attention_bias": True}))
    theirs = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    weights = loaded(tmp_path).weights
    assert all(name in weights for name in theirs) and weights.unused() == []


def test_tensors_that_transformers_leaves_out_are_left_out_with_a_warning(tmp_path, caplog):
    attention = "model.layers.0.self_attn"
    stray = {f"{attention}.{x}_norm.weight": torch.rand(16) for x in "qk"}
    stray |= {f"{attention}.o_proj.bias": torch.randn(64), "lm_head.bias": torch.randn(320)}
    harmless = {f"{attention}.rotary_emb.inv_freq": torch.rand(8)}
    edit_weights(tiny.make_model(tmp_path), stray | harmless)
    assert_matches(start(tmp_path), tmp_path)
    with caplog.at_level(logging.WARNING, "tartlet_backend"):
        assert loaded(tmp_path).weights.unused() == sorted(stray)
    (fields,) = [r.fields for r in caplog.records if r.message == "tensors ignored"]
    assert fields["count"] == 4 and "lm_head.bias" in fields["message"]


def test_a_window_that_only_the_cache_of_transformers_follows_gets_a_warning(tmp_path, caplog):
    tiny.edit_json(tiny.make_model(tmp_path) / "config.json", sliding_window=9)
    loaded(tmp_path)
    (fields,) = [r.fields for r in caplog.records if r.message == "setting ignored"]
    assert "sliding_window" in fields["message"]


def test_one_missing_bias_among_fused_projections_is_zero(tmp_path):
    edit_weights(tiny.make_model(tmp_path, "qwen2"), drop=["model.layers.1.self_attn.k_proj.bias"])
    assert_matches(start(tmp_path), tmp_path)


@pytest.mark.parametrize("named", [False, True])
def test_the_weights_come_from_the_file_that_transformers_reads(named, tmp_path):
    path, other = tiny.make_model(tmp_path / "a", shard="50KB"), tiny.make_model(tmp_path, seed=1)
    shutil.copy(other / "model.safetensors", path / f"{'best' if named else 'model'}.safetensors")
    if named:
        tiny.edit_json(path / "config.json", transformers_weights="best.safetensors")
    assert_matches(start(path), path)


def test_an_adapter_in_the_models_own_folder_is_refused(tmp_path):
    tiny.make_adapter(tiny.make_model(tmp_path), tmp_path)
    with pytest.raises(ModelError, match=r"adapter_config\.json.*--adapter"):
        ModelFolder(tmp_path)


@pytest.mark.parametrize(
    ("changes", "digest"),
    [
        ({"rope_scaling": LLAMA3}, "c34fc72af846"),
        (
            {
                "rope_scaling": {"type": "linear", "factor": 2},
                "original_max_position_embeddings": 9,
            },
            "1087b41803ab",
        ),
        ({"rope_scaling": YARN, "max_position_embeddings": 256}, "7c4c70632566"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "96a777f44559"),
        ({"model_type": "mistral"}, "9fa9cd84365d"),
        ({"model_type": "mistral", "layer_types": ["sliding_attention"] * 2}, "9fa9cd84365d"),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}, "5942d5a1ca1e"),
        (
            {
                "model_type": "qwen3",
                "use_sliding_window": True,
                "max_window_layers": 1,
                "sliding_window": 9,
            },
            "c67c02125c47",
        ),
    ],
)
def test_a_model_keeps_the_fingerprint_of_the_first_release(changes, digest):
    sizes = {"hidden_size": 64, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 2}
    config = parse_config(sizes | {"num_attention_heads": 4, "model_type": "llama"} | changes)
    assert fingerprint(config, "", torch.float32)["config"][:12] == digest
