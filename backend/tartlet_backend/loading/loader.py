"""Builds an engine for a model: on the fast kernels if they work, with a pool that fits."""

import logging
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tartlet_backend import long_tail
from tartlet_backend.checkpoint.adapters import Adapter, Misfit
from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.rotary import longrope_caveats
from tartlet_backend.engine.loop import Engine
from tartlet_backend.executor.kv_store import TensorStore
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.executor.variants import VariantStore
from tartlet_backend.grammar.masks import Grammars
from tartlet_backend.graph.types import Cost, ModelSizes
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.kv.pool import Pool
from tartlet_backend.kv.states import SLOTS_TO_RUN, States
from tartlet_backend.loading import fast_path
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.device import (
    choose_device,
    choose_dtype,
    dtype_name,
    explaining_memory,
    raise_if_lost,
    release_memory,
)
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.process import memory
from tartlet_backend.protocol import SLOW_KERNELS, BackendOptions, TartletError
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.protocol.endpoint import PROTOCOL
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.scheduler.budget import HOOK_LIMIT, Budget, Rates
from tartlet_backend.scheduler.scheduler import Scheduler
from tartlet_backend.snapshots.files import SnapshotFiles
from tartlet_backend.snapshots.spool import Spool
from tartlet_backend.updates.service import Updates
from tartlet_backend.updates.weights import Original

log = logging.getLogger(__name__)
GPU_WORKSPACE = 3 << 30  # Left free for activations, logits and graphs.
ADAPTER_RANKS = {"cpu": 64, "cuda": 16}  # By default. On a CPU, unused slots take no memory.
USUAL_STATES = 48, 1 << 14  # The bounds of the default, if there is the memory.
MOST_FOR_ARRAYS = 2 << 30  # By default.
# Each smaller figure still multiplies at nearly the device's full speed. The masks of torch's
# attention grow with a step's tokens times their context, so it takes the small steps everywhere.
LARGE_STEPS = Budget(
    4096,
    beside_streams=1024,
    short=512,
    checkpoint_interval=1024,
    hooks=Cost(HOOK_LIMIT.nodes, 1 << 28, 1 << 39),
    rates=Rates(element=1e-11, product=1e-13),  # From an H100's data sheet, and not measured.
)
SMALL_STEPS = Budget(512, beside_streams=64)


class Loaded(NamedTuple):
    engine: Engine
    info: pb.ModelInfo
    executor: ModelExecutor
    updates: Updates


def load(checkpoint: Checkpoint, options: BackendOptions, spool: Spool) -> Loaded:
    """Raises DeviceLost if a fast kernel has left the device unusable for this process."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, checkpoint.config)
    if options.threads:
        torch.set_num_threads(options.threads)
    with explaining_memory(device):
        loaded = None
        if options.kernels != "torch":
            loaded = _try_fast(checkpoint, options, spool, device, dtype)
        if not loaded:
            loaded = build(checkpoint, Kernels(checkpoint.config, device, dtype), options, spool)
            loaded.executor.warm_up()
    for message in (*checkpoint.config.caveats, *longrope_caveats(checkpoint.config)):
        log.warning(
            "setting ignored", extra={"fields": {"model": options.model, "message": message}}
        )
    if unused := checkpoint.weights.unused():
        message = (
            f"its config has no place for {', '.join(unused[:3])}{', ...' * (len(unused) > 3)}"
        )
        fields = {"model": options.model, "count": len(unused), "message": message[:500]}
        log.warning("tensors ignored", extra={"fields": fields})
    return loaded


def build(
    checkpoint: Checkpoint, kernels: Kernels, options: BackendOptions, spool: Spool
) -> Loaded:
    """Nothing is checked or recorded yet."""
    config, text, weights, _ = checkpoint
    device = kernels.device
    dtype = kernels.dtype
    gpu = device.type == "cuda"
    info = pb.ModelInfo(
        name=options.model,
        context_length=config.context_length,
        hidden_size=config.hidden,
        layers=config.layers,
        heads=config.attention[0].heads,
        page_size=PAGE_SIZE,
        device=str(device),
        dtype=dtype_name(dtype),
        kernels=long_tail.FAMILY if config.family == long_tail.FAMILY else kernels.name,
        protocol=PROTOCOL,
        threads=0 if gpu else torch.get_num_threads(),
    )
    info.MergeFrom(text)
    decoder = checkpoint.decoder(kernels)
    info.unsupported.update(decoder.unsupported)
    adapters = _load_adapters(options.adapter, decoder, info)
    rank = options.adapter_rank
    info.adapter_rank = ADAPTER_RANKS[device.type] if rank is None else rank
    info.weights = weights.digest()
    variants = VariantStore(decoder, adapters, info.adapter_rank)

    page_bytes = PAGE_SIZE * config.kv_numbers * dtype.itemsize
    pool_bytes, distributions, array_bytes = _divide_memory(
        device, info.vocab_size, options.array_memory
    )
    swap_space = memory.available() if gpu else _free_disk(options.swap_dir)
    for_states = 0
    if config.states:
        for_states = options.states * _state_bytes(config) if options.states else pool_bytes // 2
        swap_space //= 2
    for_pages = max(pool_bytes - for_states, pool_bytes // 8)
    info.pool_pages = pages = _pages(options.kv_tokens, for_pages // page_bytes)
    info.swap_pages = _pages(options.swap_tokens, swap_space // 2 // page_bytes)
    _count_states(config, options, info, page_bytes, for_states)
    store = TensorStore(decoder, pages, options.swap_dir, info.pool_states)
    counts = info.pool_states, info.swap_states, info.state_pages
    states = States(store.states, *counts) if store.states else None
    pool = Pool(store, pages, info.swap_pages, _pages(options.prefix_cache_tokens, pages), states)

    executor = ModelExecutor(decoder, store.cache, info.vocab_size, variants)
    budget = LARGE_STEPS if kernels.name == "triton" else SMALL_STEPS
    # A layer's products take about 12 h² multiplications, and its attention 2 h for each token.
    budget = replace(budget, input_context=6 * config.hidden)
    if options.step_tokens:
        budget = replace(budget, tokens=options.step_tokens, beside_streams=Budget.beside_streams)
    digests = {name: adapter.digest for name, adapter in adapters.items()}
    snapshots = SnapshotFiles(info, config, info.weights, dtype, digests, spool)
    engine = Engine(
        Scheduler(pool, budget, config.window),
        executor,
        snapshots,
        Grammars(info),
        # On a CPU, `launch` does all the work: finishing a step late would only delay its tokens.
        overlap=gpu and not options.eager,
        max_distributions=distributions,
        raise_if_lost=partial(raise_if_lost, device),
        sizes=ModelSizes.of(info),
        array_bytes=array_bytes,
        uploads=variants.uploads,
    )
    updates = Updates(engine, info, executor, snapshots, Original.of(weights))
    return Loaded(engine, info, executor, updates)


def _try_fast(
    checkpoint: Checkpoint,
    options: BackendOptions,
    spool: Spool,
    device: torch.device,
    dtype: torch.dtype,
) -> Loaded | None:
    try:
        if kernels := fast_path.fast_kernels(checkpoint.config, device, dtype):
            return _build_verified(checkpoint, kernels, options, spool)
        if options.kernels == "fast":
            raise ModelError(
                f"--kernels is fast, but there are none for it in {dtype_name(dtype)} on this "
                "CPU. They take float32 or bfloat16, heads of a multiple of 8, recurrent ones of "
                "16, and torch's OpenMP."
            )
    except fast_path.KernelFailure as failure:
        if options.kernels == "fast":
            raise ModelError(f"--kernels is fast, but {failure}") from None
        fields = {"model": options.model, "message": str(failure)}
        log.warning(SLOW_KERNELS, extra={"fields": fields})
        raise_if_lost(device)
    kernels = None
    release_memory(device)  # The first copy of the model makes way for the second.
    return None


def _build_verified(
    checkpoint: Checkpoint, kernels: Kernels, options: BackendOptions, spool: Spool
) -> Loaded:
    fast_path.verify_operations(kernels, checkpoint.text.vocab_size)
    loaded = build(checkpoint, kernels, options, spool)
    with fast_path.blaming_kernels(f"a step on the {kernels.name} kernels"):
        loaded.executor.warm_up()
        if not options.eager:
            loaded.executor.record()
        if loaded.executor.replay:
            fast_path.verify_replay(loaded.executor)
    return loaded


def _load_adapters(
    given: Iterable[str], decoder: Decoder, info: pb.ModelInfo
) -> dict[str, Adapter]:
    """Each backend is offered all of the daemon's adapters, and takes those that fit its model."""
    adapters = {}
    for name, _, folder in (entry.partition("=") for entry in given):
        try:
            adapters[name] = decoder.load_adapter(Path(folder).expanduser())
            info.adapters[name] = ""
        except Misfit as misfit:
            info.adapters[name] = str(misfit)
        except ModelError as error:
            raise ModelError(f"the adapter {name} in {folder} can't be used: {error}") from None
    return adapters


def _pages(tokens: int | None, default: int) -> int:
    return max(1, min(default, 1 << 18)) if tokens is None else -(-tokens // PAGE_SIZE)


def _state_bytes(config: ModelConfig) -> int:
    return 4 * config.states.size * len(config.state_layers) if config.states else 0


def _count_states(
    config: ModelConfig, options: BackendOptions, info: pb.ModelInfo, page_bytes: int, free: int
) -> None:
    """By default they take as much memory as the pages, there and in the swap space."""
    if not config.states:
        return
    state_bytes = _state_bytes(config)
    info.state_layers[:] = config.state_layers
    info.state_pages = -(-state_bytes // page_bytes)
    usual = free // state_bytes
    if options.kv_tokens:
        usual = max(info.pool_pages // info.state_pages, min(usual, USUAL_STATES[0]))
    info.pool_states = options.states or max(SLOTS_TO_RUN, min(usual, USUAL_STATES[1]))
    info.swap_states = info.swap_pages // info.state_pages


def _divide_memory(
    device: torch.device, vocab_size: int, array_mib: int | None
) -> tuple[int, int, int]:
    """Of what the weights leave: the pool's bytes, a count of distributions, and arrays' bytes."""
    distribution_bytes = 4 * vocab_size
    if device.type == "cpu":
        free = memory.available()  # All three stay untouched until they are used.
    else:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    arrays = min(free // 16, MOST_FOR_ARRAYS) if array_mib is None else array_mib << 20
    if arrays >= free:
        raise ModelError(f"--array-memory is {array_mib:,} MiB, and only {free >> 20:,} are free.")
    free -= arrays
    if device.type == "cpu":
        return free // 4, max(2048, free // 8 // distribution_bytes), arrays
    pool = max(int(0.9 * free) - GPU_WORKSPACE, free // 4)
    return pool, free // 12 // distribution_bytes, arrays


def _free_disk(folder: str | None) -> int:
    """Where the swap file will be."""
    path = Path(folder or tempfile.gettempdir())
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path):
            return shutil.disk_usage(path).free
    except OSError as error:
        place, cure = ("data", "--data-dir") if folder else ("temporary", "TMPDIR")
        message = f"cannot make the swap file in the {place} folder, {path}: {error.strerror}."
        raise TartletError("invalid-argument", f"{message} Check it, or set {cure}.") from None
