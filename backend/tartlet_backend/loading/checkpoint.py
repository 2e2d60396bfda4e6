"""A model's config, tokenizer and weights, and the decoder that is made of them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from tqdm import tqdm

from tartlet_backend.checkpoint.config import ModelConfig, ModelError
from tartlet_backend.checkpoint.layouts import Q8_0, ROUNDINGS, RUN
from tartlet_backend.checkpoint.quantization_config import read_quantization
from tartlet_backend.checkpoint.quantized_weights import QuantizedWeights
from tartlet_backend.checkpoint.weights import Weights, safetensors_entries
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.loading.device import (
    choose_device,
    choose_dtype,
    dtype_name,
    explaining_memory,
)
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.gguf_model import GgufModel
from tartlet_backend.loading.text import describe_text
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.native import NativeDecoder
from tartlet_backend.process import memory
from tartlet_backend.protocol import WIDE_WEIGHTS, BackendOptions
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
    def of(model: ModelFolder | GgufModel, options: BackendOptions) -> "Checkpoint":
        """A model of the long tail is on its device from here on."""
        if isinstance(model, GgufModel):
            return _of_gguf(model, options)
        if options.tokenizer:
            raise ModelError("--tokenizer is for GGUF files, and it has its own. Leave it out.")
        text = describe_text(model)
        entries = safetensors_entries(model.weight_files)
        quantization = read_quantization(model.settings)
        weights = QuantizedWeights(entries, quantization) if quantization else Weights(entries)
        if not model.config:
            return _of_long_tail(model, text, weights, options)
        return Checkpoint.native(model.config, text, weights, options)

    @staticmethod
    def native(
        config: ModelConfig, text: pb.ModelInfo, weights: Weights, options: BackendOptions
    ) -> "Checkpoint":
        config = _with_layouts(config.serving(options.context_length), weights, options)

        def decoder(kernels: Kernels) -> Decoder:
            def itemsize(stored: torch.dtype) -> float:
                if config.rounding:
                    return (config.rounding.bits + 16 / RUN) / 8
                return kernels.weight_dtype(stored).itemsize

            _check_fits(weights.size(itemsize), kernels.device, kernels.dtype)
            with _showing_progress(weights, options.model):
                return NativeDecoder(config, weights, kernels)

        return Checkpoint(config, text, weights, decoder)


def _with_layouts(config: ModelConfig, weights: Weights, options: BackendOptions) -> ModelConfig:
    if not options.quantize:
        return replace(config, layouts=frozenset(weights.layouts))
    if weights.layouts:
        raise ModelError(f"--quantize is {options.quantize}, but it is quantized. Leave it out.")
    widths = [config.hidden, config.experts.intermediate if config.experts else config.intermediate]
    shapes = (entry.shape for name, entry in weights.entries.items() if name.endswith(".weight"))
    widths += [shape[1] for shape in shapes if len(shape) == 2]
    if odd := [width for width in widths if width % RUN]:
        message = f"--quantize takes runs of {RUN}, and so skips the matrices of {odd[0]:,} inputs."
        log.warning(WIDE_WEIGHTS, extra={"fields": {"model": options.model, "message": message}})
    rounding = ROUNDINGS[options.quantize]
    return replace(config, rounding=rounding, layouts=frozenset([rounding, Q8_0]))


def _of_gguf(model: GgufModel, options: BackendOptions) -> Checkpoint:
    weights = model.weights()
    if weights.widened:
        types = ", ".join(sorted({entry.dtype for entry in weights.widened}))
        if options.quantize:
            raise ModelError(
                f"--quantize is {options.quantize}, but it is in {types}. Leave it out."
            )
        message = (
            f"{len(weights.widened):,} tensors in {types} are widened to --dtype, and so take more "
            "memory and time. Q4_K_M, Q5_K_M, Q6_K and Q8_0 files stay quantized."
        )
        log.warning(WIDE_WEIGHTS, extra={"fields": {"model": options.model, "message": message}})
    text = model.describe_text(options.tokenizer)
    checkpoint = Checkpoint.native(model.config, text, weights, options)

    def decoder(kernels: Kernels) -> Decoder:
        built = checkpoint.decoder(kernels)
        weights.refuse_unused()
        return built

    return checkpoint._replace(decoder=decoder)


def _of_long_tail(
    folder: ModelFolder, text: pb.ModelInfo, weights: Weights, options: BackendOptions
) -> Checkpoint:
    if options.quantize:
        raise ModelError("--quantize is for Tartlet's own families, and not for its. Leave it out.")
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
    total = sum(entry.size for entry in weights.entries.values())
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
