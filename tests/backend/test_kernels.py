"""The fast kernels against plain torch, on shapes that the tiny models don't have."""

import random
import subprocess
import sys

import pytest
import torch

import reference
import tiny
from devices import GPU, TRITON, needs_gpu, start
from tartlet_backend.kernels.cpu import NumbaKernels, spans
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.models.families import parse_config
from tartlet_backend.plan import OFFSET
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.protocol.layout import PAGE_SIZE

CPU = torch.device("cpu")


def config(heads=6, kv_heads=2, dim=64):
    shape = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 8, "num_hidden_layers": 1}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    return parse_config(shape | attention | {"model_type": "mistral", "sliding_window": 300})


@pytest.mark.parametrize("rows", [1, 3, 7, 16, 131])
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_products_equal_those_of_torch(rows, stored, dtype):
    kernels = NumbaKernels(config(), CPU, getattr(torch, dtype))
    weight, bias = (torch.randn(shape).to(getattr(torch, stored)) for shape in ((77, 1030), (77,)))
    x = kernels.add_and_norm(torch.randn(rows, 1030), None, torch.ones(1030))
    rounded = weight.to(kernels.dtype).double()
    expected = torch.nn.functional.linear(x.double(), rounded, bias.double()).float()
    tolerance = 1e-4 if kernels.has_own_products else 1e-2  # oneDNN rounds its results.
    torch.testing.assert_close(
        kernels.linear(weight, bias)(x), expected, rtol=tolerance, atol=10 * tolerance
    )


def forest(seed, chunks, longest):
    """Chunks that part from each other's tables at random places, with some tokens hidden."""
    chance, batch, tables, blocks = random.Random(seed), PlanBuilder(), [[]], iter(range(5, 999))
    for _ in range(chunks):
        parent = chance.choice(tables)
        table = parent[: chance.choice([len(parent), chance.randint(0, len(parent))])]
        for _ in range(chance.randint(0, longest)):
            table.append((next(blocks), chance.choice([0xFFFF] * 5 + [chance.getrandbits(16)])))
        tables.append(table)
        table = [*table, (next(blocks), 0xFFFF), (next(blocks), 0x01FF)]
        end = len(table) * PAGE_SIZE - 7
        for offset in range(end - chance.choice([1, 1, 1, 2, 21]), end):
            batch.add_row(offset=offset, window_start=max(0, offset - 299))
        batch.end_chunk([block for block, _ in table], [bits for _, bits in table])
    return batch.build()


def attend(kernels, batch, queries, keys, values, windowed):
    shape, device = kernels.config.attention[0], kernels.device
    kv = torch.empty(len(keys), PAGE_SIZE, 2, shape.kv_heads, shape.head_dim, dtype=kernels.dtype)
    for view, numbers in zip(kernels.by_token(kv), (keys, values), strict=True):
        view.copy_(numbers)
    kv, plan = kv.flatten(0, 1).to(device), kernels.prepare_attention(batch)
    return (
        kernels.attend(queries.to(device), kv, plan, shape._replace(windowed=windowed), None)
        .float()
        .cpu()
    )


def assert_attention_matches(kernels, batch, windowed):
    shape, torch_kernels = kernels.config.attention[0], Kernels(kernels.config, CPU, torch.float32)
    torch.manual_seed(0)
    queries = torch.randn(batch.row_count, shape.heads, shape.head_dim) * 2
    blocks, visible = (x.tolist() for x in divmod(batch.page_table, 1 << PAGE_SIZE))
    size = 2, max(blocks) + 1, PAGE_SIZE, shape.kv_heads, shape.head_dim
    numbers, seen = torch.randn(size).to(kernels.dtype).float(), torch.zeros(size[1:3]).bool()
    for block, bits in zip(blocks, visible, strict=True):
        seen[block] |= (bits >> torch.arange(PAGE_SIZE) & 1).bool()
    numbers[:, ~seen], numbers[:, 0] = torch.nan, 0
    ours, theirs = (attend(k, batch, queries, *numbers, windowed) for k in (kernels, torch_kernels))
    tolerance = 1e-4 if kernels.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("heads", [(6, 2, 64), (7, 1, 72), (2, 2, 8), (16, 2, 128)])
@pytest.mark.parametrize("chunks", [1, 24])
def test_attention_over_shared_and_long_tables_equals_that_of_torch(chunks, heads, dtype, windowed):
    batch = forest(sum(heads), chunks, longest=400 // chunks)
    assert_attention_matches(NumbaKernels(config(*heads), CPU, dtype), batch, windowed)


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("kernels", [TRITON])
def test_attention_that_is_split_among_programs_equals_that_of_torch(kernels, windowed):
    from tartlet_backend.kernels.gpu import TritonKernels

    kernels = TritonKernels(config(3, 1, 24), torch.device("cuda" if GPU else "cpu"), torch.float32)
    batch, kernels.programs = forest(0, chunks=2, longest=50), 12
    (tiles,) = kernels.prepare_attention(batch).by_height.values()
    assert len(tiles) // 3 <= 4 and max(batch.rows[OFFSET]) > 400
    assert_attention_matches(kernels, batch, windowed)


def test_the_pages_that_forks_share_are_planned_once():
    batch = PlanBuilder()
    for fork in range(16):
        batch.add_row(offset=100 * PAGE_SIZE)
        batch.end_chunk([*range(100), 100 + fork], [0xFFFF] * 100 + [1])
    *_, first, end = spans.divide(batch.build(), config(), threads=2).spans.T
    assert (end - first).sum() == 100 + 16


OTHER = """
import torch
wide = torch.cpu._is_avx512_supported()
torch.cpu._is_avx512_supported = lambda: not wide
from test_kernels import *
for stored in "float32", "bfloat16":
    test_products_equal_those_of_torch(31, stored, "float32")
kernels = NumbaKernels(config(7, 1, 72), CPU, torch.float32)
assert_attention_matches(kernels, forest(0, 24, 16), windowed=True)
"""


def test_the_tiles_of_the_other_kind_of_processor():
    """LLVM maps vectors of any width onto this machine's registers."""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{OTHER}"], check=True)


def test_float32_is_exact_with_a_bfloat16_checkpoint(tmp_path):
    from safetensors.torch import load_file, save_file

    file = tiny.make_model(tmp_path) / "model.safetensors"
    save_file({name: x.bfloat16() for name, x in load_file(file).items()}, file, {"format": "pt"})
    driver, tokens = start(tmp_path, "recorded"), list(range(30))
    (result,) = driver.finish(
        driver.forward(driver.create(tokens), readouts=[29], targets=range(320))
    )
    expected = reference.logprobs(tmp_path, tokens)[29].tolist()
    assert list(result.target_logprobs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fast", ["recorded", TRITON, pytest.param("cuda-graphs", marks=needs_gpu)])
def test_overlap_and_replays_change_no_token(llama, fast):
    def generate(driver):
        samplers = [
            {},
            {"temperature": 0.9, "top_p": 0.9, "seed": 1},
            {"temperature": 1.5, "top_k": 20, "top_p": 1, "seed": 2},
        ]
        requests = [
            driver.generate(driver.create(range(n, 14 + n)), 3 + n, sampler)
            for n, sampler in enumerate(samplers)
        ]
        return [list(result.tokens) for result in driver.finish(*requests)]

    driver = start(llama, fast, overlap=True)
    if fast == "triton":
        driver.engine.executor.record(lambda work: work, sizes=(1, 4))
    assert generate(driver) == generate(start(llama, "torch", overlap=False))
