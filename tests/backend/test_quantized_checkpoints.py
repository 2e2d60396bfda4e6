"""Safetensors checkpoints in FP8, AWQ, GPTQ and MXFP4, and --quantize."""

import random
import re
import shutil
from functools import partial
from itertools import cycle, product

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from test_gguf import errors, loaded, refusal
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ggufs
import tiny
from devices import ON_GPU
from families import HYBRID, LONG_TAIL, NATIVE
from tartlet_backend.protocol import WIDE_WEIGHTS

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}


def words(numbers, bits=4):
    """Along the last axis, lowest first."""
    fields = numbers.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return fields.sum(-1).to(torch.int32).contiguous()


def fp8(weight, block, key):
    """Gives the tensors, and the weights that they stand for. `block` may reach past the edges."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    rows, inputs = weight.shape
    grid = (torch.rand(-(-rows // height), -(-inputs // width)) + 1) / 400
    scales = grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :inputs]
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, key: grid}
    if not any(block):
        tensors |= {key: grid[0, 0], "input_scale": torch.tensor(0.5)}
    return tensors, codes.float() * scales


def integers(weight, method, bits=4, group=64, scattered=False):
    rows, inputs = weight.shape
    groups = inputs // (group or inputs)
    group_of = torch.arange(inputs) * groups // inputs
    group_of = group_of[torch.randperm(inputs)] if scattered else group_of
    scales = ((torch.rand(groups, rows) + 1) / 2**bits / 2).half()
    zeros = torch.randint(2**bits // 4, 2**bits * 3 // 4, (groups, rows))
    codes = (weight.T / scales[group_of] + zeros[group_of]).round().clamp(0, 2**bits - 1)
    if method == "awq":  # As AutoAWQ packs them.
        order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": words(codes[:, order]), "qzeros": words(zeros[:, order])}
    else:
        tensors = {"qweight": words(codes.T, bits).T.contiguous(), "g_idx": group_of.int()}
        tensors["qzeros"] = words(zeros - int(method == "gptq"), bits)
    return tensors | {"scales": scales}, ((codes - zeros[group_of]) * scales[group_of].float()).T


def compressed(strategy, **more):
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


GPTQ = {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}
FORMATS = {
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), key="weight_scale_inv"),
    ),
    "fp8 by tensor": ({"quant_method": "fp8"}, partial(fp8, block=(0, 0), key="weight_scale")),
    "compressed by channel": (
        compressed("channel"),
        partial(fp8, block=(1, 0), key="weight_scale"),
    ),
    "compressed by block": (
        compressed("block", block_structure=[48, 64]),
        partial(fp8, block=(48, 64), key="weight_scale"),
    ),
    "awq": (AWQ, partial(integers, method="awq")),
    "gptq": (GPTQ, partial(integers, method="gptq", group=32)),
    "gptq with desc_act": (GPTQ, partial(integers, method="gptq", scattered=True)),
    "gptq v2 of 8 bits by channel": (
        GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        partial(integers, method="gptq_v2", bits=8, group=0),
    ),
}


def quantize(original, name, modules=r".*_proj"):
    """Gives a quantized copy. The original gets the weights which that stands for."""
    config, encode = FORMATS[name]
    folder = shutil.copytree(original, original.with_name(f"{original.name} quantized"))
    tensors = load_file(original / "model.safetensors")
    stored = dict(tensors)
    torch.manual_seed(0)
    for key in [key for key in tensors if re.fullmatch(rf"({modules})\.weight", key)]:
        parts, wide = encode(stored.pop(key))
        tensors[key] = wide.contiguous()
        stored |= {key.replace("weight", part): x for part, x in parts.items()}
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    originals = {name: tiny.make_model(root / name, "qwen2", **SHAPE) for name in FORMATS}
    return {name: (quantize(original, name), original) for name, original in originals.items()}


def assert_gives(folder, original, kernels, **options):
    found = errors(folder, kernels, original, **options)
    assert found.median() < 0.15 if kernels in ("numba", "recorded") else found.max() < 2e-3


@pytest.mark.parametrize("kernels", ["torch", "recorded", *ON_GPU])
@pytest.mark.parametrize("name", FORMATS)
def test_it_gives_what_its_exact_weights_give(pairs, name, kernels):
    assert_gives(*pairs[name], kernels)


def test_the_weights_are_those_that_llama_cpps_converter_reads(pairs):
    """It has no reader for AWQ, nor for FP8's plain scale for a tensor."""
    folders = [pairs[name][0] for name in FORMATS.keys() - {"awq", "fp8 by tensor"}]
    for folder, file in zip(folders, ggufs.convert(folders, "ALL_F32"), strict=True):
        ours, _ = loaded(folder)
        assert ours.weights.unused() == [] and ours.config.layouts
        stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
        expected = torch.tensor(stored["blk.1.ffn_down.weight"])
        found = ours.weights.read("model.layers.1.mlp.down_proj.weight", *expected.shape)
        assert found.equal(expected), folder.name


def test_awq_is_read_as_autoawq_reads_it(pairs, tmp_path):
    """The expected numbers are from its `dequantize_gemm`, in version 0.2.9."""
    folder = shutil.copytree(pairs["awq"][0], tmp_path / "a")
    tensors = load_file(folder / "model.safetensors")
    module = "model.layers.0.mlp.up_proj"
    for part, value in ("qweight", 0x7A5C3E10), ("qzeros", 0x11223344), ("scales", 0.5):
        tensors[f"{module}.{part}"].fill_(value)
    save_file(tensors, folder / "model.safetensors")
    found = loaded(folder)[0].weights.read(f"{module}.weight", 192, 128)
    assert found[:8, 0].tolist() == [-2.0, 5.0, -1.5, 1.5, 5.5, 4.5, 0.0, 3.0]


@pytest.mark.parametrize("name", ["awq", "compressed by block", "gptq with desc_act"])
def test_a_tensor_that_has_an_odd_shape_or_type_gets_one_line(pairs, name, tmp_path):
    folder = shutil.copytree(pairs[name][0], tmp_path / "a")
    tensors = load_file(folder / "model.safetensors")
    changes = [
        lambda x: x[1:],
        lambda x: x[:0],
        lambda x: x[..., :1],
        lambda x: x.flatten()[:2],
        lambda x: x[None, None].repeat(2, *[1] * (x.ndim + 1)),
        lambda x: x.float().long(),
    ]
    keys = [key for key in tensors if ".0.mlp.down_proj" in key]
    for key, change in random.Random(0).sample(list(product(keys, changes)), 12):
        save_file(tensors | {key: change(tensors[key]).clone()}, folder / "model.safetensors")
        assert key.split(".")[-2] in refusal(folder)


@pytest.mark.parametrize("name", ["awq", "fp8 by block", "gptq with desc_act"])
def test_experts(name, tmp_path):
    settings = NATIVE["qwen3_moe"] | SHAPE | {"moe_intermediate_size": 128}
    folder = quantize(original := tiny.make_model(tmp_path / "a", "qwen3_moe", **settings), name)
    if "desc_act" in name:
        assert "desc_act" in refusal(folder)
    else:
        assert_gives(folder, original, "torch")
        assert_gives(folder, original, "recorded")


@pytest.mark.parametrize(
    ("family", "name", "modules"),
    [
        ("qwen3_5_moe_text", "fp8 by block", r".*_proj(_qkv|_z)?"),
        ("qwen3_5_moe_text", "gptq", r".*\.experts\..*"),
        ("qwen3_5_text", "awq", r".*layers\.[12]\..*_proj(_qkv|_z)?"),
        ("qwen3_next", "fp8 by block", r".*_proj(_qkvz)?"),
    ],
)
def test_a_hybrid_with_the_modules_that_qwen_leaves_out(family, name, modules, tmp_path):
    widths = {"hidden_size": 128, "intermediate_size": 64}
    if "num_experts" in HYBRID[family]:
        widths |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    tower = family.removesuffix("_text") if family.endswith("_text") else None
    original = tiny.make_model(tmp_path / "a", family, tower=tower, **HYBRID[family] | widths)
    folder = quantize(original, name, rf"(?!.*visual){modules}")
    tensors = load_file(folder / "model.safetensors")
    assert any(key.startswith("model.language_model.") for key in tensors) == bool(tower)
    drafting = {"mtp.fc.weight": torch.ones(128, 256).to(torch.float8_e4m3fn)}
    save_file(tensors | drafting, folder / "model.safetensors")
    checkpoint, _ = loaded(folder)
    assert checkpoint.config.layouts and checkpoint.weights.unused() == []
    assert_gives(folder, original, "torch")
    assert_gives(folder, original, "recorded")


@pytest.mark.parametrize("kernels", ["torch", "recorded", *ON_GPU])
def test_gpt_oss_in_mxfp4_gives_what_transformers_makes_of_it(kernels, tmp_path):
    original = tiny.make_model(tmp_path / "a", "gpt_oss", **NATIVE["gpt_oss"])
    folder = shutil.copytree(original, tmp_path / "b")
    tensors = load_file(original / "model.safetensors")
    stored = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, inputs, outputs = stored.pop(key).shape
        blocks = torch.randint(0, 256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        tensors[key] = convert_moe_packed_tensors(blocks, scales).float().cpu().contiguous()
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_gives(folder, original, kernels)
    assert loaded(folder)[0].weights.unused() == []


@pytest.mark.parametrize(
    ("family", "flag"),
    [*product(["qwen3", "granitemoe"], ["int8", "int4"]), *zip(HYBRID, cycle(["int4", "int8"]))],
)
def test_quantize_rounds_as_the_gguf_package_does(family, flag, tmp_path):
    folder = tiny.make_model(tmp_path / "a", family.partition(",")[0], **NATIVE.get(family, {}))
    original = shutil.copytree(folder, tmp_path / "b")
    tensors = load_file(folder / "model.safetensors")
    for key, weight in tensors.items():
        is_router = "router" in key or key.endswith("gate.weight")
        if weight.ndim > 1 and not is_router and not weight.shape[-1] % 32:
            is_small = flag == "int4" and ".layers." in key
            kind = gguf.GGMLQuantizationType["Q4_0" if is_small else "Q8_0"]
            tensors[key] = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    assert_gives(folder, original, "torch", quantize=flag)
    assert_gives(folder, original, "recorded", quantize=flag)


def test_quantize_says_what_it_skips_or_cannot_do(pairs, tmp_path, caplog):
    loaded(tiny.make_model(tmp_path / "a", intermediate_size=40), quantize="int8")
    odd_heads = HYBRID["qwen3_5_text"] | {"linear_value_head_dim": 12}
    loaded(tiny.make_model(tmp_path / "c", "qwen3_5_text", **odd_heads), quantize="int8")
    lines = [record.fields["message"] for record in caplog.records if record.msg == WIDE_WEIGHTS]
    assert len(lines) == 2 and "of 40 inputs" in lines[0] and "of 48 inputs" in lines[1]
    assert "it is quantized" in refusal(pairs["awq"][0], quantize="int8")
    long_tail = tiny.make_model(tmp_path / "b", "gpt2", **LONG_TAIL["gpt2"])
    assert "own families" in refusal(long_tail, quantize="int8")
    tiny.edit_json(long_tail / "config.json", quantization_config=AWQ)
    assert "'gpt2'" in refusal(long_tail)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "(bitsandbytes)"),
        ("awq", AWQ | {"version": "gemv"}, "version 'gemv'"),
        ("awq", GPTQ, "qweight"),
        ("awq", "awq", "quantization_config can't be read"),
        ("gptq", GPTQ | {"bits": 3}, "bits 3"),
        ("gptq", GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        ("fp8 by block", None, "F8_E4M3"),
        ("fp8 by block", {"quant_method": "fp8", "weight_block_size": [32, 32]}, "fits no blocks"),
        ("compressed by channel", compressed("channel") | {"format": "pack-quantized"}, "pack-q"),
        ("compressed by channel", compressed("channel") | {"transform_config": {"a": 1}}, "transf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(pairs, name, config, words, tmp_path):
    folder = shutil.copytree(pairs[name][0], tmp_path / "a")
    tiny.edit_json(folder / "config.json", quantization_config=config)
    assert words in refusal(folder)
