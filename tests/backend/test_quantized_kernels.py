"""Each layout's reader against the gguf package, and its kernels against products in float64."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from devices import GPU, TRITON
from tartlet_backend.check.random_model import CONFIG
from tartlet_backend.checkpoint import layouts
from tartlet_backend.checkpoint.blocks import FORMATS
from tartlet_backend.checkpoint.config import ExpertsConfig
from tartlet_backend.checkpoint.quantized import Blocks, pack_rows, round_to, widen
from tartlet_backend.checkpoint.stored import StoredTensor, as_stored
from tartlet_backend.kernels.cpu import NumbaKernels, instructions
from tartlet_backend.kernels.cpu.instructions import InstructionSet
from tartlet_backend.kernels.cpu.machine_code import Target, assembly
from tartlet_backend.kernels.cpu.quantized.scheme import Scheme
from tartlet_backend.kernels.cpu.quantized.weights import functions_of
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.loading.agreement import compare_quantized
from tartlet_backend.loading.random_quantized import random_quantized
from tartlet_backend.models.families import parse_config

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
ALL = [*FORMATS, layouts.fp8(128)]
ALL += [layouts.with_zero_points(4, 128, True), layouts.with_zero_points(8, 32, False)]
each_layout = pytest.mark.parametrize("layout", ALL, ids=lambda layout: layout.name)
HERE = Target.of_this_machine()
RUNNABLE = {
    "own": InstructionSet.best_for(HERE),
    "portable": instructions.PORTABLE,
    # All but a few instructions of that for AVX-512.
    "portable, wide": instructions.AVX512_VNNI._replace(kind="portable"),
} | ({"avx2": instructions.AVX2} if HERE.has("avx2") else {})
if HERE.has("avx512vnni") and HERE.has("avx512vl"):  # AVX-VNNI's instruction, in another encoding.
    RUNNABLE["vnni, narrow"] = instructions.AVX_VNNI


def kernels_for(layout, kind=NumbaKernels, device="cpu", dtype=torch.float32, **config):
    config = replace(parse_config(CONFIG), layouts=frozenset([layout]), **config)
    return kind(config, torch.device(device), dtype)


def matrix(layout, rows=37, inputs=512):
    return random_quantized(layout, rows, inputs, torch.Generator().manual_seed(rows))


def error(found, x, weight, bias=0):
    expected = x.double() @ weight.widen().double().T + bias
    return float((found.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("layout", FORMATS, ids=lambda layout: layout.name)
def test_any_bytes_are_read_as_the_gguf_package_reads_them(layout):
    kind = GGMLQuantizationType[layout.name]
    data = np.random.default_rng(0).integers(0, 255, (41, 3 * GGML_QUANT_SIZES[kind][1]), np.uint8)
    expected = quants.dequantize(data, kind)
    real = np.isfinite(expected)
    assert real.mean() > 0.9
    blocks = Blocks(layout, torch.from_numpy(data))
    stored = StoredTensor(expected.shape, torch.float32, lambda _: [blocks[:9], blocks[9:]], layout)
    _, look_up = kernels_for(layout).tied_head(stored)  # It has its own way to repack them.
    for found in widen(blocks), look_up(torch.arange(41)):
        # MXFP4's smallest scale, 2**-127, becomes zero.
        np.testing.assert_allclose(found.numpy()[real], expected[real], rtol=0, atol=1e-37)


@pytest.mark.parametrize("layout", layouts.ROUNDINGS.values(), ids=layouts.ROUNDINGS)
def test_rounding_gives_what_the_gguf_package_gives(layout):
    rows = torch.randn(50, 96, generator=torch.Generator().manual_seed(0))
    rows[3, 32:64] = 0
    kind = GGMLQuantizationType[layout.name]
    expected = quants.dequantize(quants.quantize(rows.numpy(), kind), kind)
    np.testing.assert_array_equal(round_to(layout, rows).widen().numpy(), expected)


@pytest.mark.parametrize("name", RUNNABLE)
@each_layout
def test_a_cpu_product_errs_only_by_the_rounding_of_its_inputs(layout, name):
    kernels = kernels_for(layout)
    kernels.instructions = RUNNABLE[name]
    torch.manual_seed(0)
    weight = matrix(layout)
    linear = kernels.linear(weight, bias := torch.randn(len(weight)))
    x = torch.randn(15, 512)  # For each height of tile.
    assert error(linear(x), x, weight, bias) < 0.009
    # These lose nothing as bytes. Only AVX2's shift of 8-bit products does, by a little.
    x = torch.randint(-63, 64, (15, 512)).float()
    x[:, ::32], x[:, 1::32] = 127, 0
    assert error(linear(x), x, weight, bias) < (
        1e-3 if Scheme(layout, RUNNABLE[name]).shift else 1e-6
    )
    x[2], x[5, 7] = 0, torch.nan
    found = linear(x)
    assert found[2].equal(bias) and found[5].isnan().all() and found.isnan().sum() == len(weight)


@pytest.mark.parametrize("instructions", RUNNABLE.values(), ids=RUNNABLE)
@each_layout
def test_the_largest_codes_and_inputs_overflow_no_sum(layout, instructions):
    weight = matrix(layout, 32)
    largest = {"integer": [0, 2**layout.bits - 1], "fp4": [7, 15], "fp8": [126, 254]}[layout.values]
    codes = torch.tensor(largest * 16, dtype=torch.uint8)[:, None].repeat(1, 512)
    codes[::3, ::2] = codes[1:2, ::2]
    weight.planes["codes"] = pack_rows(codes, layout.bits)
    for name in {"multipliers", "minimums"} & weight.planes.keys():
        weight.planes[name][:, :16], weight.planes[name][:, 16:] = 127, -128
    x = torch.ones(5, 512)
    x[1], x[2, 1::2], x[3, 2::4], x[4, 1::2] = -1, -0.5, 0, -1
    kernels = kernels_for(layout)
    kernels.instructions = instructions
    assert error(kernels.linear(weight, None)(x), x, weight) < 0.009


@pytest.mark.parametrize("kind", [Kernels, NumbaKernels])
@each_layout
def test_a_tied_head_gives_its_rows_back_exactly(layout, kind):
    weight = matrix(layout)
    _, look_up = kernels_for(layout, kind).tied_head(as_stored(weight))
    for tokens in torch.tensor([36]), torch.tensor([36, 0, 17, 17]):
        assert look_up(tokens).equal(weight.widen()[tokens])


def test_parts_of_any_layouts_and_sizes_lie_side_by_side():
    kernels = kernels_for(layouts.Q4_K)
    parts = [matrix(layouts.Q4_K, 21), torch.randn(3, 512), matrix(layouts.Q6_K, 5)]
    linears = [kernels.linear(part, None) for part in parts]
    x = torch.randn(5, 512)
    assert kernels.side_by_side(linears)(x).equal(torch.cat([each(x) for each in linears], 1))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (("x86_64-unknown-linux-gnu", "icelake-server", "+avx512bw,+avx512vnni"), r"vpdpbusd.*zmm"),
        (("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+avxvnni"), r"vpdpbusd.*ymm"),
        (("x86_64-unknown-linux-gnu", "haswell", "+avx2"), r"vpmaddubsw"),
        (("x86_64-unknown-linux-gnu", "nehalem", ""), r"pmaddwd|pmullw"),
        (("arm64-apple-darwin", "apple-m1", "+neon"), r"smull|smlal"),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
@each_layout
def test_it_compiles_for_other_processors_to_their_instructions(layout, target, instruction):
    target = Target(*target)
    rounding, tile, *_ = functions_of(Scheme(layout, InstructionSet.best_for(target)))
    text = assembly([rounding, tile], target)
    assert re.search("mul|fma|fmla" if layout.values == "fp8" else instruction, text)
    assert not re.search(r"^\s*(callq?|bl|blr)\s", text, re.MULTILINE), "it needs no library"


@pytest.mark.parametrize("kernels", ["numba", TRITON])
@each_layout
def test_products_and_experts_pass_the_check_at_the_start(layout, kernels):
    kind, device = NumbaKernels, "cpu"
    if kernels == "triton":
        from tartlet_backend.kernels.gpu import TritonKernels

        kind, device = TritonKernels, "cuda" if GPU else "cpu"
    own = kernels_for(layout, kind, device, experts=ExpertsConfig(6, 2, 256))
    checks = list(compare_quantized(own))
    assert len(checks) == 2
    # The interpreter is slow, and experts widen their weights with the same code.
    skips_experts = kernels == "triton" and not GPU and layout.name not in ("Q4_K", "MXFP4")
    for name, tolerance, difference in checks[: 1 if skips_experts else 2]:
        assert difference() <= tolerance, name


@pytest.mark.parametrize("kernels", [TRITON])
@pytest.mark.parametrize("rows", [1, 3, 40, 70, 130])
def test_triton_takes_ragged_tiles_splits_and_slices(rows, kernels, monkeypatch):
    from tartlet_backend.kernels.gpu import TritonKernels, quantized

    monkeypatch.setattr(quantized, "SLICE_NUMBERS", 30_000)
    own = kernels_for(layouts.Q5_0, TritonKernels, "cuda" if GPU else "cpu", torch.float16)
    own.programs = 100
    weight = matrix(layouts.Q5_0, 77, 9 * 32)
    x = torch.randn(rows, 9 * 32).half()
    found = own.linear(weight, bias := torch.randn(77))(x.to(own.device))
    assert error(found, x, weight, bias) < 1e-3
