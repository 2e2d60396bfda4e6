"""Loads and serves a real model's shape on a stand-in GPU, and prints what Triton did as JSON.

    python -m stand_in.launch ARCHITECTURE MODEL DTYPE [eager] [quantized]

It needs a process of its own, since Triton either interprets or compiles from its import on.
"""

import json
import math
import re
import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import triton

from driver import Driver
from hooking import set_hooks
from stand_in import work
from stand_in.cuda import StandInCuda
from stand_in.driver import StandInDriver
from tartlet_backend.checkpoint.adapters import Adapter, Delta
from tartlet_backend.checkpoint.layouts import MXFP4, Q4_K, Q6_K, Q8_0, fp8, with_zero_points
from tartlet_backend.checkpoint.quantized import Quantized
from tartlet_backend.checkpoint.stored import StoredTensor
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.loading import agreement
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.loader import load
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.families import parse_config
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_sdk import Hook

# The shared memory of a block, the processors and the GiB of a T4, an A100, an RTX 3090, an H100.
GPUS = {75: (65536, 40, 15), 80: (166912, 108, 40), 86: (101376, 82, 24), 90: (232448, 132, 80)}
FIELDS = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
# The family, those fields, and the tokens of the tokenizer.
MODELS = {
    "SmolLM2-360M": ("llama", 960, 2560, 15, 5, 64, 49152, 49152),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 16, 8, 128, 151936, 151669),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 4, 128, 152064, 151665),
    "Mistral-7B": ("mistral", 4096, 14336, 32, 8, 128, 32000, 32000),
    "Llama-3-8B": ("llama", 4096, 14336, 32, 8, 128, 128256, 128256),
    "Falcon3-7B": ("llama", 3072, 23040, 12, 4, 256, 131072, 131072),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 32, 4, 128, 151936, 151669),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 64, 8, 64, 201088, 200019),
    "Gemma-4-31B": ("gemma4_text", 5376, 21504, 32, 16, 256, 262144, 262144),
    "Qwen3.5-0.8B": ("qwen3_5_text", 1024, 3584, 8, 2, 256, 248320, 248077),
    "Granite-4.0-H-1B": ("granitemoehybrid", 1536, 4096, 12, 4, 128, 100352, 100352),
    "LFM2-350M": ("lfm2", 1024, 6656, 16, 8, 64, 65536, 64400),
}
# Where they differ from the family's defaults. Of two layers, the first has any window or state.
MORE = {
    "Qwen3-30B-A3B": {"norm_topk_prob": True},
    "gpt-oss-20b": {"num_local_experts": 32},
    "Gemma-4-31B": {"attention_k_eq_v": True, "num_global_key_value_heads": 4}
    | {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    "Qwen3.5-0.8B": {"full_attention_interval": 2, "linear_num_value_heads": 16}
    | {"tie_word_embeddings": True},
    "Granite-4.0-H-1B": {"layer_types": ["mamba", "attention"], "num_local_experts": 0}
    | {"shared_intermediate_size": 4096, "mamba_n_heads": 48, "mamba_d_state": 128},
    "LFM2-350M": {"full_attn_idxs": [1]},
}
QUANTIZED = {
    "Llama-3-8B": {"(v_proj|down_proj|lm_head).weight": Q6_K, "(proj|tokens).weight": Q4_K},
    "Qwen3-30B-A3B": {"_proj.weight": fp8(128)},
    "SmolLM2-360M": {"_proj.weight": with_zero_points(4, 64, True), "lm_head": Q8_0},
    "gpt-oss-20b": {"experts.*_proj$": MXFP4, "(proj|head|tokens).weight": Q8_0},
    "Qwen3.5-0.8B": {"(qkv|down_proj|tokens).weight": Q6_K, r"proj(_\w)?.weight": Q4_K},
}


class Shapes(Weights):
    """`layouts` has the layout of each tensor whose name matches a pattern."""

    def __init__(self, patterns):
        super().__init__()
        self._patterns = patterns
        self.layouts = set(patterns.values())

    def __contains__(self, name):
        return name.endswith("_blocks") and MXFP4 in self.layouts

    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta" if shape != (1,) else "cpu")

    def open(self, name, *shape):
        layout = next(
            (x for pattern, x in self._patterns.items() if re.search(pattern, name)), None
        )
        *_, rows, inputs = 1, *shape
        if layout:
            blocks = inputs // layout.block
            planes = {
                name: torch.empty(blocks * count, rows, dtype=getattr(torch, dtype), device="meta")
                for name, (count, dtype) in layout.planes.items()
            }
            part = Quantized(layout, planes)
        else:
            device = "meta" if shape != (1,) else "cpu"
            part = torch.empty(rows, inputs, dtype=torch.bfloat16, device=device)
        parts = [part] * math.prod(shape[:-2])
        return StoredTensor(shape, torch.bfloat16, lambda _: iter(parts), layout)


def adapter_of_all_projections(decoder, path, rank=16):
    empty = partial(torch.empty, rank, dtype=decoder.kernels.dtype, device="cuda")
    deltas = {
        part: Delta(empty(product.inputs), empty(outputs))
        for product in decoder.products.values()
        for part, outputs in product.outputs.items()
    }
    return Adapter(deltas, "digest")


def mixed_steps(driver, info, cuda, pauses):
    """For plain streams beside one of each special kind: replays of layers, and steps in flight."""
    vector = bytes(4 * info.hidden_size)
    sequences = [driver.create() for _ in range(8)]
    driver.send(configure={"sequence": sequences[0], "variant": {"adapter": "a"}})
    driver.send(configure={"sequence": sequences[1], "variant": {"steering": {1: vector}}})
    set_hooks(driver, sequences[4], [Hook.logits(lambda at: at.logits * 2)])
    if pauses:
        set_hooks(driver, sequences[5], work.hooks(np.ones(info.hidden_size), 1))
    for sequence in sequences:
        driver.append(sequence, [5, 6])
    asked = [{}, {}, {"sampler": work.SAMPLERS[2]}, {"top": 20}, {}, {}, {}, {}]
    requests = [driver.generate(each, 6, **own) for each, own in zip(sequences, asked, strict=True)]
    driver.step()
    found = []
    for _ in range(4):
        before = cuda.replays
        driver.step()
        found.append([cuda.replays - before, len(driver.engine._in_flight)])
    driver.finish(*requests)
    return found


def serve(architecture, model, dtype, eager=False, quantized=False):
    shared_memory, processors, gibibytes = GPUS[architecture]
    family, *sizes, vocab_size = MODELS[model]
    shape = dict(zip(FIELDS.split(), sizes, strict=True)) | MORE.get(model, {})
    if quantized and eager:
        shape["vocab_size"] += 3  # As in Granite. The head then needs variants of its own.
    config = parse_config(shape | {"model_type": family, "num_hidden_layers": 2})
    options = BackendOptions(
        model, "cuda", dtype, kv_tokens=16384, eager=eager, kernels="fast", adapter=("a=",)
    )
    weights = Shapes(QUANTIZED[model] if quantized else {})
    checkpoint = Checkpoint.native(config, pb.ModelInfo(vocab_size=vocab_size), weights, options)
    triton.runtime.driver.set_active(gpu := StandInDriver(architecture, shared_memory))
    cuda = StandInCuda(divmod(architecture, 10), processors, gibibytes << 30, computes=False)
    # No kernel runs, so the check at the start can only launch them.
    lenient = dict.fromkeys(agreement.TOLERANCE, math.inf)
    with (
        cuda.installed(),
        patch.dict(agreement.TOLERANCE, lenient),
        patch.object(Decoder, "load_adapter", adapter_of_all_projections),
    ):
        engine, info, *_ = load(checkpoint, options, spool=None)
        at_start, driver = len(gpu.loaded), Driver(engine)
        gpu.launched.clear()
        cuda.waits.clear()
        cuda.replays = 0
        work.everything(driver, info)
        for streams, length in (1, 1), (1, 5000), (3, 33), (70, 2), (256, 1):
            prompts = ([100 + stream] * length for stream in range(streams))
            requests = [driver.generate(driver.create(p), 3, work.SAMPLERS[1]) for p in prompts]
            assert all(len(result.tokens) == 3 for result in driver.finish(*requests))
        mixed = [mixed_steps(driver, info, cuda, pauses) for pauses in (False, True)]
        assert engine.scheduler.pool.epoch == 0, "a step was rolled back"
    report = {"kernels": info.kernels, "dtype": info.dtype}
    report |= {"served_with": list(gpu.launched.values()), "compiled_late": gpu.loaded[at_start:]}
    return report | {"waits": cuda.waits, "replays": cuda.replays, "mixed": mixed}


if __name__ == "__main__":
    switches = dict.fromkeys(sys.argv[4:], True)
    print(json.dumps(serve(int(sys.argv[1]), *sys.argv[2:4], **switches)))
