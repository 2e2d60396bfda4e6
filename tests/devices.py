"""One set of tests runs on every kind of kernel."""

import importlib.util

import pytest
import torch

from driver import Driver
from fake import CheckedEngine
from tartlet_backend.executor.kv_store import TensorStore
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.executor.variants import VariantStore
from tartlet_backend.graph.types import ModelSizes
from tartlet_backend.kernels.cpu import NumbaKernels
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.states import States
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.sources import open_model
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.scheduler.budget import Budget
from tartlet_backend.scheduler.scheduler import Scheduler

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
# On a GPU if there is one, else interpreted.
TRITON = pytest.param("triton", marks=[needs_triton, pytest.mark.gpu])
ON_GPU = [pytest.param(name, marks=needs_gpu) for name in ("cuda-graphs", "cuda-torch")]
KERNELS = ["torch", "numba", "recorded", TRITON, *ON_GPU]


def start(
    path,
    kernels="numba",
    dtype="float32",
    pages=64,
    step_tokens=40,
    overlap=True,
    swap=100,
    readouts=16,
    adapters=None,
    array_bytes=1 << 20,
    upload_rank=0,
    states=24,
    interval=256,
    **settings,
):
    if kernels in ("triton", "cuda-graphs"):
        from tartlet_backend.kernels.gpu import TritonKernels

        kind, device = TritonKernels, "cuda" if GPU else "cpu"
    else:
        kind = Kernels if kernels.endswith("torch") else NumbaKernels
        device = "cuda" if kernels == "cuda-torch" else "cpu"
    options = BackendOptions("m", device, dtype, **settings)
    checkpoint = Checkpoint.of(open_model(str(path)), options)
    config = checkpoint.config
    operations = kind(config, torch.device(device), getattr(torch, dtype))
    decoder = checkpoint.decoder(operations)
    store = TensorStore(decoder, pages, states=states if config.states else 0)
    loaded = {name: decoder.load_adapter(each) for name, each in (adapters or {}).items()}
    variants = VariantStore(decoder, loaded, upload_rank)
    executor = ModelExecutor(decoder, store.cache, config.vocab_rows, variants)
    for group in store.cache.groups:
        group[:, 1:] = torch.nan  # As a page's last owner may have left it.
    store.cache.states[1:] = torch.nan
    if kernels == "cuda-graphs":
        executor.record(sizes=(1, 4, 8))
    elif kernels == "recorded":
        executor.record()
    pool = Pool(store, pages, swap, 100, store.states and States(store.states, states, swap, 1))
    budget = Budget(step_tokens, readouts, checkpoint_interval=interval)
    scheduler = Scheduler(pool, budget, config.window)
    sizes = ModelSizes(config.vocab_rows, config.hidden, config.layers)
    more = {"sizes": sizes, "array_bytes": array_bytes, "uploads": variants.uploads}
    return Driver(CheckedEngine(scheduler, executor, None, None, overlap, **more))
