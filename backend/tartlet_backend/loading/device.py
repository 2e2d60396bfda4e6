"""The device: choosing it and its precision, and telling its kinds of failure apart."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tartlet_backend import long_tail
from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.plan import DeviceLost


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise ModelError(f"--device is {name}, but torch finds {count} GPUs. Use --device cpu.")
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("highest")  # Some images turn TF32 on.
    # cuDNN plans each new shape for many milliseconds, and the torch kernels' shapes keep changing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device, config: ModelConfig | None) -> torch.dtype:
    """It doesn't depend on --kernels, since snapshots depend on it. None is for the long tail."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        if torch.cuda.get_device_capability()[0] >= 8:
            return torch.bfloat16
        overflows = config and config.family.startswith("gemma")  # Its activations are that large.
        return torch.float32 if overflows else torch.float16
    if torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    # Without instructions for it, bfloat16 is fast only in our own kernels.
    if not config or config.family == long_tail.FAMILY:
        return torch.float32
    try:
        from tartlet_backend.kernels.cpu import NumbaKernels
    except Exception:  # Choosing the kernels will report it.
        return torch.float32
    return torch.bfloat16 if NumbaKernels.supports(config, torch.bfloat16) else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_out_of_memory(error: BaseException) -> bool:
    says_so = re.search("out of memory|allocate memory|ALLOC_FAILED", str(error))
    return isinstance(error, MemoryError) or bool(isinstance(error, RuntimeError) and says_so)


@contextmanager
def explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            f"it does not fit in the memory of {device} with its KV pool. "
            "Lower --kv-tokens or any --states, or choose a smaller model."
        ) from error


def release_memory(device: torch.device) -> None:
    """Gives back what is no longer used. A new tensor could otherwise pin a whole old pool."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def raise_if_lost(device: torch.device) -> None:
    """After some errors, such as an illegal address, CUDA fails every later call of the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise DeviceLost(str(error).partition("\n")[0]) from error
