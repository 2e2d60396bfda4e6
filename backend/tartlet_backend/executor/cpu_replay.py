"""The CPU's counterpart of CUDA graphs: the layers, recorded for each kind of variants."""

from typing import cast

import torch
from torch import Tensor

from tartlet_backend.executor import inputs
from tartlet_backend.executor.variants import VariantStore, Varied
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
        self.recordings = [self._record(varied) for varied in variants.kinds]

    def fits(self, plan: StepPlan) -> bool:
        return plan.row_count <= ROWS

    def run(self, plan: StepPlan, sampled: Tensor, hooks: StepHooks | None) -> Tensor:
        varied = Varied.of(plan)
        given = self._inputs(plan, sampled, varied)
        prepared = self._kernels.prepare_attention(plan)
        return self.recordings[varied].run(given, prepared, hooks)

    def sample(self, samplers: Samplers) -> None:
        """On a CPU there is no launch to save."""

    def _inputs(self, plan: StepPlan, sampled: Tensor, varied: Varied) -> list[Tensor]:
        given = inputs.of_plan(plan, sampled, self._decoder)
        if varied:
            given.extend(torch.from_numpy(self._variants.fill_slots(plan)))
        if self._decoder.config.states:
            given.append(self._kernels.prepare_runs(plan))
        return given

    def _record(self, varied: Varied) -> Replay:
        example = inputs.scrap_rows(EXAMPLE_ROWS).build()
        given = self._inputs(example, torch.empty(0), varied)
        recorder = Recorder(self._kernels, given, self._kernels.prepare_attention(example))
        residual, slots, *by_row = recorder.inputs
        forward = Forward(residual, slots, by_row, recorder.prepared, self._cache, pauses=recorder)
        if self._decoder.config.states:
            forward.runs = by_row.pop()
        if varied:
            *forward.by_row, adapter_slots, steering_slots = by_row
            forward.variants = self._variants.by_slots(varied, adapter_slots, steering_slots)
        return recorder.finish(self._decoder.run_layers(forward), ROWS)
