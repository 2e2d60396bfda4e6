"""A model's config, tokenizer and weights, and the decoder that is made of them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from tqdm import tqdm

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.weights import Weights
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.loading.device import (
    choose_device,
    choose_dtype,
    dtype_name,
    explaining_memory,
)
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.text import describe_text
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.native import NativeDecoder
from tartlet_backend.process import memory
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol import backend_pb2 as pb

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 3  # A shorter load shows no progress.
LOG_SECONDS = 30


class Tensors(Protocol):
    def digest(self) -> str: ...

    def unused(self) -> list[str]: ...


class Checkpoint(NamedTuple):
    config: ModelConfig
    text: pb.ModelInfo  # The fields about its tokenizer.
    weights: Tensors
    decoder: Callable[[Kernels], Decoder]

    @staticmethod
    def of(folder: ModelFolder, options: BackendOptions) -> "Checkpoint":
        """A model of the long tail is on its device from here on."""
        text = describe_text(folder)
        weights = Weights(folder.weight_files)
        if not folder.config:
            return _of_long_tail(folder, text, weights, options)
        config = folder.config.serving(options.context_length)
        return Checkpoint.native(config, text, weights, options.model)

    @staticmethod
    def native(
        config: ModelConfig, text: pb.ModelInfo, weights: Weights, name: str
    ) -> "Checkpoint":
        def decoder(kernels: Kernels) -> Decoder:
            size = weights.size(lambda stored: kernels.weight_dtype(stored).itemsize)
            _check_fits(size, kernels.device, kernels.dtype)
            with _showing_progress(weights, name):
                return NativeDecoder(config, weights, kernels)

        return Checkpoint(config, text, weights, decoder)


def _of_long_tail(
    folder: ModelFolder, text: pb.ModelInfo, weights: Weights, options: BackendOptions
) -> Checkpoint:
    # They need transformers.
    from tartlet_backend.loading.self_check import verify
    from tartlet_backend.long_tail.anatomy import study
    from tartlet_backend.long_tail.decoder import TransformersDecoder
    from tartlet_backend.long_tail.model import TransformersModel

    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, None)
    _check_fits(weights.size(lambda _: dtype.itemsize), device, dtype)
    with explaining_memory(device):
        model = TransformersModel(folder.path, device, dtype)
        anatomy = study(model, folder.settings, options.context_length)
        text.vocab_size = min(text.vocab_size, anatomy.config.vocab_rows)
        # On the torch kernels, so that a failure is the model's.
        plain = Kernels(anatomy.config, device, dtype)
        verify(TransformersDecoder(model, anatomy, plain), text.vocab_size)
    return Checkpoint(
        anatomy.config, text, model, lambda kernels: TransformersDecoder(model, anatomy, kernels)
    )


def _check_fits(size: int, device: torch.device, dtype: torch.dtype) -> None:
    free = memory.obtainable() if device.type == "cpu" else torch.cuda.mem_get_info()[0]
    if size > free:
        cure = "Give --dtype bfloat16, or choose" if dtype == torch.float32 else "Choose"
        raise ModelError(
            f"its weights take {_in_units(size)} in {dtype_name(dtype)}, and {device} has "
            f"{_in_units(free)} free. {cure} a smaller model."
        )


def _in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@contextmanager
def _showing_progress(weights: Weights, name: str) -> Iterator[None]:
    """A bar on a terminal, and elsewhere a line of the log now and then."""
    total = weights.size()
    done = 0
    logged = time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, logged
        done += size
        bar.update(size)
        if bar.disable and time.monotonic() > logged + LOG_SECONDS:
            logged = time.monotonic()
            log.warning(
                "loading", extra={"fields": {"model": name, "percent": 100 * done // total}}
            )

    style = {"unit": "B", "unit_scale": True, "leave": False, "delay": PATIENCE_SECONDS}
    with tqdm(total=total, desc="loading", disable=None, **style) as bar:  # type: ignore[call-overload]
        weights.on_read = advance
        yield
