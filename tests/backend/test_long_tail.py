"""A family on transformers' modules is right, or refused with the reason."""

import subprocess
import sys

import pytest
import torch
import transformers
from test_configs import edit_weights, loaded
from test_models import assert_matches, assert_mixed_batch_matches

import families
import tiny
from devices import start
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.loading.folder import ModelFolder

PLAIN = {"head_dim": None, "pad_token_id": 0}


@pytest.mark.parametrize("name", families.LONG_TAIL)
def test_a_mixed_batch_decodes_as_transformers_does(name):
    assert_mixed_batch_matches(start(families.model(name)), families.model(name))


def test_the_text_model_beside_a_vision_tower(tmp_path):
    tiny.make_model(tmp_path, "ministral3", tower="mistral3", pad_token_id=0)
    assert_matches(start(tmp_path), tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"]}, "layer_types have 'conv'"),
        ("mamba", {}, "attention interface"),
        ("bert", PLAIN, "as in an encoder"),
        ("roberta", PLAIN | {"is_decoder": True, "pad_token_id": 1}, "positions from 0"),
        ("bloom", PLAIN, "attention interface"),
        ("llama4_text", {"attention_chunk_size": 64, "num_local_experts": 2}, "chunked_attention"),
        ("llama4_text", {"layer_types": ["full_attention"] * 2}, "attn_temperature_tuning"),
    ],
)
def test_a_family_that_would_be_wrong_is_refused(family, settings, words, dtype, tmp_path):
    tiny.make_model(tmp_path, family, **settings)
    with pytest.raises(ModelError, match=words) as refusal:
        start(tmp_path, dtype=dtype)
    assert "\n" not in str(refusal.value)


FORWARD = transformers.GPT2Model.forward


def counts_its_own_positions(self, position_ids, **given):
    return FORWARD(self, **given)


def follows_the_farthest_row(self, position_ids, **given):
    """By less than the comparison with its own forward pass allows."""
    out = FORWARD(self, position_ids=position_ids, **given)
    if position_ids is not None and position_ids.max() > 500:
        out.last_hidden_state *= 1.03 if self.dtype == torch.bfloat16 else 1.0005
    return out


def mixes_in_a_little_of_the_row_before(self, **given):
    out = FORWARD(self, **given)
    out.last_hidden_state[:, 1:] += 1e-6 * out.last_hidden_state[:, :-1]
    return out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (counts_its_own_positions, "differ from those of its own forward pass"),
        (follows_the_farthest_row, "a row at a far position"),
        (mixes_in_a_little_of_the_row_before, "mix tokens outside attention"),
    ],
)
def test_the_check_finds_what_only_the_numbers_show(fault, words, dtype, monkeypatch):
    def forward(self, input_ids, **given):
        return fault(self, input_ids=input_ids, **given)

    path = families.model("gpt2")
    monkeypatch.setattr(transformers.GPT2Model, "forward", forward)
    with pytest.raises(ModelError, match=words):
        start(path, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("modernbert-decoder", PLAIN | {"cls_token_id": 1, "sep_token_id": 2}),
        ("gpt2", PLAIN | {"return_dict": False}),
    ],
)
def test_what_is_right_within_the_context_is_served(family, settings, tmp_path):
    tiny.make_model(tmp_path, family, **settings)
    driver = start(tmp_path)
    tiny.edit_json(tmp_path / "config.json", return_dict=True)  # For the reference.
    assert_matches(driver, tmp_path)


def test_a_window_too_long_to_run_past_is_read_from_the_mask(tmp_path):
    settings = families.LONG_TAIL["cohere2"] | {"sliding_window": 700}
    config = loaded(tiny.make_model(tmp_path, "cohere2", **settings)).config
    assert config.window == 700 and [x.windowed for x in config.attention] == [True, False]


def test_longrope_is_served_up_to_the_length_at_which_it_changes(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    rope["original_max_position_embeddings"] = 64
    tiny.make_model(tmp_path, "helium", rope_parameters=rope, pad_token_id=0)
    with pytest.raises(ModelError, match="Give --context-length 64"):
        loaded(tmp_path)
    assert_matches(start(tmp_path, context_length=64), tmp_path)


def test_a_missing_tensor_is_refused_and_a_spare_one_listed(tmp_path):
    edit_weights(tiny.make_model(tmp_path, "gpt2", **PLAIN), {"spare": torch.ones(1)})
    assert loaded(tmp_path).weights.unused() == ["spare"]
    tiny.edit_json(tmp_path / "config.json", n_positions=99)
    with pytest.raises(ModelError, match=r"wpe.weight has shape \(1024, 64\).*\(99, 64\)"):
        loaded(tmp_path)
    edit_weights(tmp_path, drop=["transformer.h.1.ln_1.bias"])
    with pytest.raises(ModelError, match=r"no tensor transformer\.h\.1\.ln_1\.bias"):
        loaded(tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "novel"])
def test_a_models_own_code_is_never_run(family, tmp_path):
    mark = tmp_path / "ran"
    path = tiny.make_model(tmp_path / "m", "gpt2", **PLAIN)
    (path / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(path / "config.json", auto_map=auto_map, model_type=family)
    if family == "novel":
        with pytest.raises(ModelError, match="never runs a model's own code"):
            loaded(path)
    else:
        loaded(path)
    assert not mark.exists()


def test_without_the_extra_it_names_the_extra(monkeypatch):
    path = families.model("gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match=r"'gpt2'.*qwen3_moe.*'tartlet\[transformers\]'"):
        ModelFolder(path)


def test_our_own_families_never_import_transformers(llama):
    code = (
        "import sys; from tartlet_backend.loading import checkpoint, folder, loader\n"
        "options = loader.BackendOptions('m', 'cpu', kv_tokens=64, kernels='torch')\n"
        "files = folder.open_folder(sys.argv[1])\n"
        "loader.load(checkpoint.Checkpoint.of(files, options), options, None)\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, llama], check=True)
