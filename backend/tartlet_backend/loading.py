"""Builds an engine for a model: picks the device, the precision and the size of the pool."""

import psutil
import torch

from tartlet_backend.engine import Engine
from tartlet_backend.kernels import Kernels
from tartlet_backend.kernels.reference import TorchKernels
from tartlet_backend.kv.pool import PAGE_SIZE, Pool
from tartlet_backend.models.config import ModelConfig
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.folder import ModelError, ModelFolder
from tartlet_backend.models.text import describe_text
from tartlet_backend.models.weights import Weights
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol import backend_pb2 as pb
from tartlet_backend.runner import ModelRunner
from tartlet_backend.scheduler import Budget, Scheduler

GPU_WORKSPACE = 3 << 30  # Left free for activations, logits and graphs.


def load(folder: ModelFolder, options: BackendOptions) -> tuple[Engine, pb.ModelInfo]:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    gpu = device.type == "cuda"
    if options.threads:
        torch.set_num_threads(options.threads)
    config, info = folder.config, describe_text(folder)
    try:
        decoder = Decoder(config, Weights(folder.weight_files), _kernels(config, device, dtype))
        tokens = options.kv_tokens or _affordable_tokens(config, device, dtype)
        pages = -(-tokens // PAGE_SIZE)
        runner = ModelRunner(decoder, pages, info.vocab_size)
        if gpu:
            runner.capture_graphs()
        runner.warm_up()
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        raise ModelError(
            f"it does not fit in the memory of {device} with its KV pool. "
            "Lower --kv-tokens, or choose a smaller model."
        ) from error

    info.name, info.context_length = options.model, config.context_length
    info.page_size, info.pool_pages = PAGE_SIZE, pages
    info.device, info.dtype = str(device), str(dtype).removeprefix("torch.")
    budget = Budget(options.step_tokens or (4096 if gpu else 512))
    # On a CPU, `launch` does all the work: finishing a step late would only delay its tokens.
    return Engine(Scheduler(Pool(pages), budget, config.window), runner, overlap=gpu), info


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise ModelError(f"--device is {name}, but torch finds {count} GPUs. Use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[
            name
        ]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    # Without instructions for it, bfloat16 is emulated, and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _kernels(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu":
        from tartlet_backend.kernels.cpu import NumbaKernels

        kind = NumbaKernels if NumbaKernels.supports(config, dtype) else TorchKernels
        return kind(config, device, dtype)
    from tartlet_backend.kernels.gpu import TritonKernels  # Only GPU builds of torch bring Triton.

    return TritonKernels(config, device, dtype)


def _affordable_tokens(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        size = max(int(0.9 * free) - GPU_WORKSPACE, free // 4)
    else:
        size = psutil.virtual_memory().available // 4  # Untouched until it is used.
    per_token = config.layers * 2 * config.kv_heads * config.head_dim * dtype.itemsize
    return max(PAGE_SIZE, min(size // per_token, 1 << 22))
