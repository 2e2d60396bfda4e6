"""Runs all checks, and gives each result as it comes. docs/kernels.md has their form."""

import math
import platform
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tartlet_backend import long_tail
from tartlet_backend.check import steps
from tartlet_backend.check.random_model import random_checkpoint
from tartlet_backend.checkpoint.blocks import FORMATS
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.layouts import fp8, with_zero_points
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.loading import fast_path
from tartlet_backend.loading.agreement import Comparison, compare_operations, compare_quantized
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.device import (
    choose_device,
    choose_dtype,
    dtype_name,
    explaining_memory,
    raise_if_lost,
    release_memory,
)
from tartlet_backend.loading.folder import ModelFolder
from tartlet_backend.loading.gguf_model import GgufModel
from tartlet_backend.loading.loader import build
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.snapshots.spool import Spool

Line = dict[str, Any]
OPERATION_SIZES = (37, 600)  # Rows, and the context that they attend to.
EACH_KIND = frozenset([*FORMATS, fp8(128), with_zero_points(4, 128, is_half=True)])  # Of layout.
MEAN_SHARE = 0.25  # Of the tolerance for one token, what the mean over a scenario may have.


def compare(
    files: ModelFolder | GgufModel | None, options: BackendOptions, folder: Path
) -> Iterator[Line]:
    """Without `files` the weights are random. `folder` is for the swap file and the snapshot."""
    checkpoint = Checkpoint.of(files, options) if files else random_checkpoint(options)
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device, checkpoint.config)
    if options.threads:
        torch.set_num_threads(options.threads)
    yield {"type": "setup", "model": options.model, "dtype": dtype_name(dtype)} | _machine(device)

    reference = Kernels(checkpoint.config, device, dtype)
    try:
        kernels = fast_path.fast_kernels(checkpoint.config, device, dtype) or reference
    except fast_path.KernelFailure as failure:
        yield _failure("loading the fast kernels", failure)
        return
    sizes: Line = {"kv_tokens": steps.POOL_TOKENS, "step_tokens": steps.STEP_TOKENS}
    sizes |= {"swap_tokens": steps.POOL_TOKENS, "prefix_cache_tokens": 0, "swap_dir": str(folder)}
    options = replace(options, eager=True, **sizes)
    spool = Spool(folder, shares_disk=False)
    with explaining_memory(device):
        vocab_size = checkpoint.text.vocab_size
        yield from _operations(kernels, compare_operations(kernels, vocab_size, *OPERATION_SIZES))
        if not files:
            others = replace(checkpoint.config, layouts=EACH_KIND - checkpoint.config.layouts)
            yield from _operations(kernels, compare_quantized(type(kernels)(others, device, dtype)))
        played = yield from _play(
            steps.Scenarios(build(checkpoint, kernels, options, spool)), device
        )
        del kernels
        release_memory(device)  # The model may fit only once.
        yield from _score(
            steps.Scenarios(build(checkpoint, reference, options, spool)), played, reference
        )
        # For quantized weights, transformers needs other packages or much more memory.
        is_plain = isinstance(files, ModelFolder) and not checkpoint.config.layouts
        if is_plain and played and long_tail.is_installed():
            assert isinstance(files, ModelFolder)
            del checkpoint
            release_memory(device)
            transcripts = [each for scenario in played.values() for each in scenario]
            yield _beside_transformers(files, transcripts, reference)


def _operations(kernels: Kernels, comparisons: Iterator[Comparison]) -> Iterator[Line]:
    for name, tolerance, difference in comparisons:
        name = f"{kernels.name} kernel: {name}"
        try:
            with fast_path.blaming_kernels("it"):
                line = _result(name, difference(), tolerance)
        except fast_path.KernelFailure as failure:
            line = _failure(name, failure)
        yield line
        raise_if_lost(kernels.device)


def _play(
    scenarios: steps.Scenarios, device: torch.device
) -> Generator[Line, None, dict[str, list[steps.Transcript]]]:
    played = {}
    for name, scenario in scenarios.all().items():
        try:
            with fast_path.blaming_kernels("it"):
                played[name] = scenarios.play(scenario)
        except fast_path.KernelFailure as failure:
            yield _failure(f"steps: {name}", failure)
            raise_if_lost(device)
    return played


def _score(
    reference: steps.Scenarios, played: dict[str, list[steps.Transcript]], kernels: Kernels
) -> Iterator[Line]:
    for name, transcripts in played.items():
        try:
            found = reference.differences(transcripts)
        except steps.Failed as failure:
            yield _failure(f"steps: {name}", f"the torch kernels failed: {failure}")
        else:
            yield _of_logprobs(f"steps: {name}", found, kernels)


def _beside_transformers(
    files: ModelFolder, transcripts: list[steps.Transcript], kernels: Kernels
) -> Line:
    from tartlet_backend.check import peer  # It needs transformers.

    name = "all those steps, beside transformers"
    try:
        found = peer.differences(
            files.path, kernels.config, transcripts, kernels.device, kernels.dtype
        )
    except ModelError as error:
        return _failure(name, error)
    return _of_logprobs(name, found, kernels)


def _of_logprobs(name: str, differences: torch.Tensor, kernels: Kernels) -> Line:
    if fast_path.routes_by_rounding(kernels.config, kernels.dtype):
        difference = differences.median() / MEAN_SHARE
    else:
        difference = torch.maximum(differences.max(), differences.mean() / MEAN_SHARE)
    return _result(name, float(difference), fast_path.logprob_tolerance(kernels))


def _result(name: str, difference: float, tolerance: float) -> Line:
    if not math.isfinite(difference):
        return _failure(name, "it gave NaN or infinity.")
    figures = {"difference": difference, "tolerance": tolerance}
    return {"type": "result", "name": name, "ok": difference <= tolerance} | figures


def _failure(name: str, cause: object) -> Line:
    return {"type": "result", "name": name, "ok": False, "error": str(cause)}


def _machine(device: torch.device) -> Line:
    versions = {"python": platform.python_version()}
    for package in ("tartlet", "torch", "triton", "numba", "numpy", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        versions["cuda"] = str(torch.version.cuda)
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    described = {"device": str(device), "hardware": hardware, "system": platform.platform()}
    return described | {"versions": versions}
