"""Finds a device's fast kernels, and makes sure that they work on this machine."""

import math
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.executor.model_executor import ModelExecutor
from tartlet_backend.kernels.reference import Kernels
from tartlet_backend.loading.agreement import compare_operations
from tartlet_backend.loading.device import is_out_of_memory
from tartlet_backend.plan import StepPlan, Variant
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.readouts import GREEDY, Options, Sampling
from tartlet_backend.protocol.layout import PAGE_SIZE

# The most that rounding alone moves the log-probability of one token.
LOGPROB_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.15, torch.bfloat16: 1.0}
REPORT = "Please report this, with the output of `tartlet check --model` for your model."


class KernelFailure(Exception):
    """Both parts are one line, for the user."""

    def __init__(self, cause: str, cure: str = REPORT) -> None:
        super().__init__(f"{cause.rstrip('.')}. {cure}")


def fast_kernels(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Kernels | None:
    """None if there are none for this shape and precision."""
    with blaming_kernels("loading the kernels"):
        if device.type == "cuda":
            from tartlet_backend.kernels.gpu import TritonKernels  # CPU builds lack Triton.

            return TritonKernels(config, device, dtype)
        from tartlet_backend.kernels.cpu import NumbaKernels

        return NumbaKernels(config, device, dtype) if NumbaKernels.supports(config, dtype) else None


def logprob_tolerance(kernels: Kernels) -> float:
    """Inputs that are rounded to bytes are about as coarse as those in bfloat16."""
    has_integers = any(layout.values != "fp8" for layout in kernels.config.layouts)
    rounds = has_integers and kernels.device.type == "cpu"
    return LOGPROB_TOLERANCE[torch.bfloat16 if rounds else kernels.dtype]


def routes_by_rounding(config: ModelConfig, dtype: torch.dtype) -> bool:
    """Rounding may then give a token other experts, and so any result. Only a median tells."""
    if config.experts:
        chooses = config.experts.chosen < config.experts.total
    else:  # The long tail has its config.json there.
        settings = config.own.get("text_config") or config.own
        chooses = any("expert" in name and value for name, value in settings.items())
    return chooses and (dtype != torch.float32 or bool(config.layouts))


def verify_operations(kernels: Kernels, vocab_size: int) -> None:
    for name, tolerance, difference in compare_operations(kernels, vocab_size):
        with blaming_kernels(what := f"the {kernels.name} kernel `{name}`"):
            found = difference()
        if not found <= tolerance:
            raise KernelFailure(f"{what} differs from torch by {found:.2g}, over {tolerance:g}")


def verify_replay(executor: ModelExecutor) -> None:
    """Runs a step as it was recorded, and again a kernel at a time.

    It does so without variants, with them, and with an embedding, for which a GPU replays pieces.
    """
    vector = np.linspace(-1, 1, executor.decoder.config.hidden, dtype=np.float32)
    variant = Variant(min(executor.variants.slotted, default=""), ((0, vector.tobytes()),))
    tolerance = logprob_tolerance(executor.decoder.kernels)
    for variants, embeddings in ({}, {}), ({variant: [1, 2]}, {}), ({}, {1: vector.tobytes()}):
        step = partial(_three_rows, executor, variants, embeddings)
        samplings = [GREEDY, Sampling(temperature=1, top_p=0.9, top_k=5), GREEDY]
        recorded = executor.run(step(samplings, [None] * 3))
        tokens, logprobs, _ = zip(*recorded.samples, strict=True)
        asked: list[Options | None] = [Options(targets=[token]) for token in tokens]
        replay = executor.replay
        executor.replay = None
        eager = executor.run(step([GREEDY] * 3, asked))
        executor.replay = replay

        pairs = [(logprobs[n], eager.details[n].target_logprobs[0]) for n in range(3)]
        pairs += [(logprobs[n], eager.samples[n][1]) for n in (0, 2)]
        differences = [abs(ours - expected) for ours, expected in pairs if math.isfinite(expected)]
        kernels = executor.decoder.kernels
        found = torch.tensor(differences or [0.0])
        found = found.median() if routes_by_rounding(kernels.config, kernels.dtype) else found.max()
        if not found <= tolerance:
            raise KernelFailure(f"a recorded step differs by {found:.3g} nats from a plain one")


def _three_rows(
    executor: ModelExecutor,
    variants: dict[Variant, list[int]],
    embeddings: dict[int, bytes],
    samplings: list[Sampling],
    options: list[Options | None],
) -> StepPlan:
    """Each sees those before it. They lie in block 1, which is no page's."""
    plan = PlanBuilder()
    plan.variants = variants
    plan.embeddings = embeddings
    for row in range(3):
        token = (row + 1) * executor.vocab_size // 5
        plan.add_row(token, position=row, slot=PAGE_SIZE + row, offset=row)
        plan.add_readout(row + 1, samplings[row], options[row])
        plan.end_chunk(blocks=[1], visible=[(2 << row) - 1])
    return plan.build()


@contextmanager
def blaming_kernels(what: str) -> Iterator[None]:
    """Turns whatever a compiler or a launch raises into a KernelFailure."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KernelFailure) or is_out_of_memory(error):
            raise
        raise KernelFailure(f"{what} failed with {_summary(error)}", _cure(error)) from error


def _summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # Triton's compiler quotes the source first.
    line = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    return f"{type(error).__name__}: {line.strip()[:200]}"


def _cure(error: Exception) -> str:
    text = str(error)
    if "C compiler" in text:
        return "Install gcc, or name a C compiler in CC."
    if isinstance(error, subprocess.CalledProcessError):
        return "Triton can't build its launcher: install Python's headers (python3-dev) and gcc."
    if "libcuda" in text:
        return "Name the folder of the driver's libcuda.so.1 in TRITON_LIBCUDA_PATH."
    if isinstance(error, ImportError):
        return f"Install {(error.name or 'it').partition('.')[0]} with pip, in a version that fits."
    if isinstance(error, OSError):
        return "Check that the kernels' cache can be written: TRITON_CACHE_DIR or NUMBA_CACHE_DIR."
    if "shared memory" in text:
        return f"This GPU is too small for heads of this size in this dtype. {REPORT}"
    return REPORT
