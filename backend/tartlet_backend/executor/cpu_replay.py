"""The CPU's counterpart of CUDA graphs: the layers, recorded with variants and without."""

from typing import cast

import torch
from torch import Tensor

from tartlet_backend.executor import inputs
from tartlet_backend.executor.variants import VariantStore
from tartlet_backend.hooks.step import StepHooks
from tartlet_backend.kernels.cpu import NumbaKernels
from tartlet_backend.kernels.cpu.recording import EXAMPLE_ROWS, Recorder, Replay
from tartlet_backend.layers.forward import Forward
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.readouts import Samplers

ROWS = 512  # With more, Python's share of the time no longer shows.


class CpuReplay:
    def __init__(self, decoder: Decoder, cache: list[Tensor], variants: VariantStore) -> None:
        self._decoder = decoder
        self._kernels = cast(NumbaKernels, decoder.kernels)
        self._cache = cache
        self._variants = variants
        self.recordings = [self._record(with_variants) for with_variants in (False, True)]

    def fits(self, plan: StepPlan) -> bool:
        return plan.row_count <= ROWS

    def run(self, plan: StepPlan, sampled: Tensor, hooks: StepHooks | None) -> Tensor:
        with_variants = bool(plan.variants)
        given = self._inputs(plan, sampled, with_variants)
        prepared = self._kernels.prepare_attention(plan)
        return self.recordings[with_variants].run(given, prepared, hooks)

    def sample(self, samplers: Samplers) -> None:
        """On a CPU there is no launch to save."""

    def _inputs(self, plan: StepPlan, sampled: Tensor, with_variants: bool) -> list[Tensor]:
        given = inputs.of_plan(plan, sampled, self._decoder)
        if with_variants:
            given.extend(torch.from_numpy(self._variants.fill_slots(plan)))
        return given

    def _record(self, with_variants: bool) -> Replay:
        example = inputs.scrap_rows(EXAMPLE_ROWS).build()
        given = self._inputs(example, torch.empty(0), with_variants)
        recorder = Recorder(self._kernels, given, self._kernels.prepare_attention(example))
        residual, slots, *by_row = recorder.inputs
        forward = Forward(residual, slots, by_row, recorder.prepared, self._cache, pauses=recorder)
        if with_variants:
            *forward.by_row, adapter_slots, steering_slots = by_row
            forward.variants = self._variants.by_slots(adapter_slots, steering_slots)
        return recorder.finish(self._decoder.run_layers(forward), ROWS)
