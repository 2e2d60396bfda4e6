"""GGUF files from llama.cpp's converter, against transformers on their originals."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from test_families import TOKENS, VOCABULARY

import ggufs
import reference
import tiny
from devices import GPU, ON_GPU, TRITON, start
from families import HYBRID, NATIVE, YARN
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.gguf.settings import ARCHITECTURES
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.loader import load
from tartlet_backend.loading.sources import open_model
from tartlet_backend.models.families import FAMILIES
from tartlet_backend.protocol import WIDE_WEIGHTS, BackendOptions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
FUZZ = int(os.environ.get("FUZZ", 1))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"moe_intermediate_size": 32}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
# GGUF has no place for the settings that are changed here.
MODELS = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True},
    "llama, wide": {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64},
    "mistral": {"sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
} | {name: settings for name, settings in NATIVE.items() if name not in HYBRID}
MODELS |= {
    "qwen3_moe": NATIVE["qwen3_moe"] | EXPERTS | {"mlp_only_layers": []},
    "qwen2_moe": NATIVE["qwen2_moe"] | NO_WINDOW,
    "mixtral": NATIVE["mixtral"] | {"sliding_window": None},
    "gpt_oss": NATIVE["gpt_oss"] | {"swiglu_limit": 7.0},
    "gemma2": NATIVE["gemma2"] | {"query_pre_attn_scalar": 16},
    "gemma3_text": {"sliding_window": 9, "query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    "gemma4_text, experts": NATIVE["gemma4_text, experts"] | EXPERTS,
    "smollm3": NATIVE["smollm3"] | NO_WINDOW,
}
for name in MODELS:  # The converter cuts off the padding of Gemma's embeddings.
    if name.startswith(("gemma3", "gemma4")):
        MODELS[name] = MODELS[name] | {"vocab_size": 310, "vocab_size_per_layer_input": 310}


# These and their families are in test_gguf_hybrids.py.
HYBRID_ARCHITECTURES = {"granitehybrid", "lfm2", "qwen35", "qwen35moe", "qwen3next"}


def exact_in_8_bits(weight, run=32):
    """Q8_0 holds it as it is, along either axis, with its runs in any order."""
    steps = (weight * 256).round().clamp(-127, 127)
    steps[..., ::run, :] = 127 * weight[..., ::run, :].sign()
    steps[..., ::run] = 127 * weight[..., ::run].sign()
    return steps / 256


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each original is the folder of the same name."""
    root = tmp_path_factory.mktemp("gguf")
    for name, settings in MODELS.items():
        file = tiny.make_model(root / name, name.partition(",")[0], pad_token_id=0, **settings)
        tensors = load_file(file := file / "model.safetensors")
        rounded = {name: exact_in_8_bits(x) if x.ndim > 1 else x for name, x in tensors.items()}
        save_file(rounded, file, {"format": "pt"})
    return dict(zip(MODELS, ggufs.convert([root / name for name in MODELS]), strict=True))


def errors(file, kernels, original=None, count=30, **options):
    """In chunks, and the last two tokens one by one."""
    driver = start(file, kernels, step_tokens=20, **options)
    sequence = driver.create()
    found = []
    for first, end in (0, count - 2), (count - 2, count - 1), (count - 1, count):
        driver.append(sequence, TOKENS[first:end])
        asked = {"readouts": range(first, end), "targets": VOCABULARY * (end - first)}
        found += driver.finish(driver.forward(sequence, **asked))[0].target_logprobs
    expected = reference.logprobs(original or file.with_suffix(""), TOKENS[:count])[:, :310]
    return (torch.tensor(found).view(-1, 310) - expected).abs()


def loaded(file, **settings):
    options = BackendOptions("m", "cpu", "float32", 64, kernels="torch", **settings)
    checkpoint = Checkpoint.of(open_model(str(file)), options)
    return checkpoint, load(checkpoint, options, None).info


def refusal(file, **settings):
    with pytest.raises(ModelError) as caught:
        loaded(file, **settings)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    return str(caught.value)


def test_every_family_and_architecture_is_among_these(files):
    assert {name.partition(",")[0] for name in MODELS | HYBRID} == FAMILIES.keys()
    found = {gguf.GGUFReader(x).fields["general.architecture"].contents() for x in files.values()}
    found |= HYBRID_ARCHITECTURES
    assert found == ARCHITECTURES.keys() - {"mistral3"}  # That is llama, by another name.


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_what_its_original_gives(files, name):
    checkpoint, info = loaded(files[name])
    assert [layout.name for layout in checkpoint.config.layouts] == ["Q8_0"]
    assert (info.vocab_size, info.chat_templates["default"]) == (310, tiny.CHATML)
    assert errors(files[name], "torch").max() < 1e-3
    assert errors(files[name], "recorded").median() < 0.4  # It rounds the inputs too.


@pytest.fixture(scope="module")
def mixed(files, tmp_path_factory):
    """Random blocks of each type, unlike even within one product, and an original of them."""
    folder = tmp_path_factory.mktemp("mixed") / "model"
    shutil.copytree(files["llama, wide"].with_suffix(""), folder)
    original = load_file(folder / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    types = ["Q4_K", "Q6_K", "Q5_K", "Q4_0", "Q4_K", "MXFP4", "Q5_0", "Q3_K", "Q4_K", "IQ4_NL"] * 2
    generator = np.random.default_rng(0)
    tensors = {}
    for name, weight in [(name, x) for name, x in original.items() if x.ndim == 2]:
        kind = Type[types.pop()]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        candidates = generator.integers(0, 256, (40 * weight.numel() // block, size), np.uint8)
        if kind == Type.MXFP4:
            candidates[:, 0] = 121
        spread = gguf.dequantize(candidates[: len(candidates) // 4], kind).std(1)
        good = candidates[: len(spread)][(spread > 0.01) & (spread < 0.1)]
        data = good[generator.integers(0, len(good), weight.numel() // block)]
        data = data.reshape(len(weight), -1)
        tensors[names.get_name(name, [".weight"])] = data, kind
        rows = torch.from_numpy(gguf.dequantize(data, kind))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = rows.view(-1, 32, 2, 256).transpose(1, 2)
        original[name] = rows.reshape(weight.shape).contiguous()
    save_file(original, folder / "model.safetensors", {"format": "pt"})
    return ggufs.rewrite(files["llama, wide"], folder.with_suffix(".gguf"), tensors=tensors)


@pytest.mark.parametrize("kernels", ["torch", "numba", "recorded", TRITON, *ON_GPU])
def test_a_mix_of_types(mixed, kernels):
    found = errors(mixed, kernels, count=4 if kernels == "triton" and not GPU else 30)
    assert found.mean() < 0.05 if kernels in ("numba", "recorded") else found.max() < 1e-3


def test_a_mix_of_types_is_one_compiled_segment(mixed):
    recordings = start(mixed, "recorded").engine.executor.replay.recordings
    assert [len(recording.segments) for recording in recordings] == [1, 1]


def test_types_without_kernels_are_widened_with_a_line_that_says_so(mixed, caplog):
    checkpoint, _ = loaded(mixed)
    (line,) = [record.fields["message"] for record in caplog.records if record.msg == WIDE_WEIGHTS]
    assert "4 tensors in IQ4_NL, Q3_K are widened" in line
    assert len(checkpoint.config.layouts) == 6


def test_experts_whose_gates_and_ups_differ_in_type(files, tmp_path):
    file = files["granitemoe"]
    stored = {x.name: x for x in gguf.GGUFReader(file).tensors}
    wide = gguf.dequantize(stored[name := "blk.1.ffn_up_exps.weight"].data, Type.Q8_0)
    changed = ggufs.rewrite(file, tmp_path / "a.gguf", tensors={name: wide})
    assert errors(changed, "torch", file.with_suffix("")).max() < 1e-3


def test_a_model_in_parts_opens_by_any_of_them_and_is_the_same_model(files, tmp_path):
    ggufs.rewrite(files["llama"], tmp_path / "m.gguf", split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    digest = loaded(files["llama"])[0].weights.digest()
    assert [loaded(part)[0].weights.digest() for part in (first, third)] == [digest] * 2
    assert "m-00001-of-00003.gguf" in refusal(tmp_path)
    second.rename(alone := tmp_path / "alone.gguf")
    assert second.name in refusal(first) and "of 3 parts" in refusal(alone)


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'"),
        ({"general.type": "adapter"}, {}, "'adapter'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard"),
        ({"llama.attention.causal": False}, {}, "attend to later"),
        ({"llama.rope.scaling.type": "new"}, {}, "rope.scaling.type"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base"),
        ({"llama.block_count": 2**31 - 1}, {}, "2,147,483,647 layers"),
        ({"llama.rope.freq_base": 1.0}, {}, "freq_base"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 1e8}, {}, "impossible"),
        ({}, {"output.weight": (np.full((320, 40), 255, "u1"), Type.Q4_1)}, "not finite"),
        ({"llama.block_count": 1}, {}, "1 layers"),
        ({"llama.attention.head_count": "many"}, {}, "head_count"),
        ({"llama.attention.head_count_kv": 4}, {}, "attn_k.weight has shape"),
        ({"llama.context_length": None}, {}, "lacks the setting llama.context_length"),
        ({"tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer, 'new'. Give --tokenizer"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "'rwkv'"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "tokenizer can't be read"),
        ({}, {"blk.1.ffn_up.weight": None}, "no tensor model.layers.1.mlp.up_proj"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, "f4")}, "blk.0.attn_q.scale"),
        ({}, {"output_norm.weight": np.ones(64, "i4")}, "is I32"),
        ({}, {"output.weight": (np.full((320, 68), 255, "u1"), Type.Q8_0)}, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused_by_name(files, tmp_path, settings, tensors, words):
    assert words in refusal(ggufs.rewrite(files["llama"], tmp_path / "a.gguf", settings, tensors))


def test_the_original_tokenizer_stands_in_for_an_unknown_one(files, tmp_path, thinker):
    file = ggufs.rewrite(files["llama"], tmp_path / "a.gguf", {"tokenizer.ggml.pre": "new"})
    original = files["llama"].with_suffix("")
    assert (
        loaded(file, tokenizer=str(original))[1].tokenizer_json
        == loaded(original)[1].tokenizer_json
    )
    assert "that this file was made from" in refusal(file, tokenizer=str(thinker))
    assert "no tokenizer.json" in refusal(file, tokenizer=str(tmp_path))
    assert "is for GGUF files" in refusal(original, tokenizer=str(original))
    assert "it is quantized" in refusal(files["llama"], quantize="int4")


def test_a_yarn_factor_of_two_meanings_is_ignored_as_in_llama_cpp_and_says_so(files, tmp_path):
    setting = {"qwen2.rope.scaling.yarn_attn_factor": 0.878}
    file = ggufs.rewrite(files["qwen2"], tmp_path / "a.gguf", setting)
    assert "0.878" in loaded(file)[0].config.caveats[0]
    assert errors(file, "torch", files["qwen2"].with_suffix("")).max() < 1e-3


def test_files_as_they_arrive(files, tmp_path):
    whole = files["llama"].read_bytes()
    (blob := tmp_path / "sha256-0a1b").write_bytes(whole)
    assert loaded(blob)[1].layers == 2
    file = tmp_path / "a.GGUF"
    for content, words in [
        (b"", "not a GGUF file"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (whole[:-100], "cut short"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "big-endian"),
    ]:
        file.write_bytes(content)
        assert words in refusal(file)
    assert "no such file" in refusal(tmp_path / "b.gguf")


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gemma4_text, experts"])
def test_a_damaged_header_loads_or_gets_one_line_in_little_memory(files, name, tmp_path):
    whole = files[name].read_bytes()
    reader = gguf.GGUFReader(files[name])
    places = [8, 16]  # Each count, length, type, size, offset and value starts at one of these.
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        places += (field.offset + np.cumsum([0] + [x.nbytes for x in field.parts[:6]])).tolist()
    lies = [struct.pack("<Q", n) for n in (0, 1, 2**31, 2**40, 2**63, 2**64 - 1)]
    lies += [struct.pack("<I", n) for n in (0, 1, 3, 8, 9, 12, 77, 2**20, 2**31 - 1, 2**32 - 1)]
    generator = random.Random(0)
    file = tmp_path / "a.gguf"
    refused = 0
    for trial in range(trials := 100 * FUZZ):
        at = generator.choice(places)
        lie = generator.choice([*lies, generator.randbytes(1)])
        file.write_bytes(whole[:at] + (lie + whole[at + len(lie) :] if trial % 10 else b""))
        if is_traced := trial % 5 == 1:
            tracemalloc.start()
        try:
            loaded(file)
        except ModelError as error:
            assert "\n" not in str(error) and len(str(error)) < 500
            refused += 1
        finally:
            assert not is_traced or tracemalloc.get_traced_memory()[1] < 50e6
            tracemalloc.stop()
    assert trials / 2 < refused < trials


def test_a_tag_fetches_just_its_parts_from_a_hub_and_then_needs_no_network(files, tmp_path):
    ggufs.rewrite(files["llama"], tmp_path / "m-Q8_0.gguf", split_max_tensors=20)
    served = {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.iterdir()}
    served["m-imatrix_Q2_K.gguf"] = b"a model, whose name is like that of statistics"
    others = ["m-Q4_0.gguf", "m-UD-Q4_0.gguf", "m-BF16.gguf", "mmproj-Q8_0.gguf"]
    others += ["MTP/mtp-m-Q8_0.gguf", "m-Q4_0-00001-of-00001.gguf"]
    listed = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in [*served, *others]]
    commit = "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0].replace("%2F", "/")
            if "/resolve/" in path:
                body = served[path.partition(f"{commit}/")[2]]
            elif "/tree/" in path:
                sized = [x | {"size": len(served.get(x["path"], "x"))} for x in listed]
                body = json.dumps([x | {"oid": f"{n:040}"} for n, x in enumerate(sized)]).encode()
            else:
                siblings = [{"rfilename": each["path"]} for each in listed]
                body = json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{len(body):040}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    code = """if True:
        import sys
        from tartlet_backend.loading.hub import ModelError, fetch_gguf
        for tag in sys.argv[1:]:
            try: print(fetch_gguf("a/b", tag))
            except ModelError as error: print(error)
    """
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}

        def fetch(*tags):
            command = [sys.executable, "-c", code, *tags]
            return subprocess.check_output(command, env=env, text=True).splitlines()

        threading.Thread(target=hub.serve_forever, daemon=True).start()
        path, twice, none, named = fetch("q8_0", "Q4_0", "F16", "m-imatrix_Q2_K")
        hub.shutdown()
    assert loaded(path)[1].layers == 2 and fetch("Q8_0") == [path]
    assert named.endswith("/m-imatrix_Q2_K.gguf")
    assert twice.endswith("There are: m-Q4_0, m-UD-Q4_0.") and "Q8_0/m-Q8_0, m-BF16" in none
