"""Runs plans on the device. It knows pages only as block numbers."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.executor import inputs
from tartlet_backend.executor.kv_cache import KvCache
from tartlet_backend.executor.probes import StepProbes
from tartlet_backend.executor.variants import VariantStore
from tartlet_backend.hooks.outcome import Outcome
from tartlet_backend.hooks.runner import HookRunner
from tartlet_backend.hooks.step import StepHooks
from tartlet_backend.kernels.arrays import TorchArrays, upload
from tartlet_backend.layers.forward import Forward
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.native import NativeDecoder
from tartlet_backend.plan import Numbers, StepPlan
from tartlet_backend.plan.readouts import Masks, Readings, Samplers, Sampling
from tartlet_backend.sampling.distributions import RowDistributions
from tartlet_backend.sampling.reader import Pending, Reader


class Replay(Protocol):
    """The layers, recorded once: CUDA graphs, or a CPU's recording."""

    def fits(self, plan: StepPlan) -> bool: ...

    def run(self, plan: StepPlan, sampled: Tensor, hooks: StepHooks | None) -> Tensor:
        """The hidden states, until the next run. `sampled` are the last step's tokens."""

    def sample(self, samplers: Samplers) -> tuple[Tensor, Tensor] | None:
        """If it has recorded the head and the sampler too, their results for the last run."""


class Launch:
    def __init__(
        self,
        start_reading: Callable[[Masks], Pending] | None = None,
        end_hooks: Callable[[], Callable[[], Outcome]] | None = None,
    ) -> None:
        self._start_reading = start_reading
        self._end_hooks = end_hooks
        self._pending: Pending | None = None
        self._outcome: Callable[[], Outcome] | None = None

    @torch.inference_mode()
    def read_out(self, late_masks: Masks) -> None:
        if self._start_reading:
            self._pending = self._start_reading(late_masks)
            self._start_reading = None  # It holds the logits.
        if self._end_hooks:
            self._outcome = self._end_hooks()
            self._end_hooks = None

    def finish(self) -> Readings:
        readings = self._pending.finish() if self._pending else Readings()
        if self._outcome:
            return Readings(readings.samples, readings.details, *self._outcome())
        return readings


class ModelExecutor:
    def __init__(
        self, decoder: Decoder, cache: KvCache, vocab_size: int, variants: VariantStore
    ) -> None:
        self.decoder = decoder
        self.cache = cache
        self.vocab_size = vocab_size
        self.variants = variants
        self.device = decoder.kernels.device
        self.replay: Replay | None = None
        self._reader = Reader(TorchArrays(self.device), decoder.kernels.sample, vocab_size)
        self.distributions = RowDistributions(self._reader)
        self.arrays = decoder.kernels.hook_operations()
        self._hooks = HookRunner(self.arrays, decoder)
        self._sampled = self._upload([])  # The last step's tokens, for this one's feeds.

    @torch.inference_mode()
    def record(self, capture: Callable[..., Any] | None = None, **options: Any) -> None:
        """`capture` and `options` are for `Graphs`."""
        if not isinstance(self.decoder, NativeDecoder):
            return
        parts = self.decoder, self.cache.by_layer, self.variants
        if self.decoder.kernels.name == "triton":
            from tartlet_backend.executor.cuda_graphs import CudaCapture, Graphs

            self.replay = Graphs(*parts, self.vocab_size, capture or CudaCapture(), **options)
        elif self.decoder.kernels.name == "numba":
            from tartlet_backend.executor.cpu_replay import CpuReplay

            self.replay = CpuReplay(*parts)

    def warm_up(self) -> None:
        """Has torch load and prepare what a step needs, so that no guest waits for that."""
        for rows in self.decoder.kernels.warm_up_rows():
            plan = inputs.scrap_rows(rows)
            for row in range(rows):
                plan.add_readout(row + 1, Sampling(temperature=1))
            self.run(plan.build())

    def run(self, plan: StepPlan) -> Readings:
        """A whole step, with no other in flight."""
        launch = self.launch(plan)
        launch.read_out({})
        return launch.finish()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launch:
        if plan.copies:
            self._copy_blocks(plan.copies)
        if not plan.row_count:
            return Launch()
        readouts = plan.readouts
        probes = StepProbes.of(readouts, self.decoder)
        hooks = self._hooks.begin(plan, lambda: self._tokens(plan.rows))
        end_hooks = partial(self._hooks.end, hooks) if hooks else None
        replay = self.replay
        if replay and not probes and replay.fits(plan) and self.variants.fit_slots(plan):
            hidden = replay.run(plan, self._sampled, hooks)
            asks_more = readouts.options or (hooks and hooks.readouts)
            only_draws = len(readouts.rows) == plan.row_count and not asks_more
            if only_draws and (answer := replay.sample(readouts.samplers)):
                self._sampled, samples = answer
                pending = Pending(self._reader.arrays, {"samples": samples})
                return Launch(lambda _: pending, end_hooks)
        else:
            hidden = self._run_eagerly(plan, probes, hooks)
        if not len(readouts.rows):
            return Launch(None, end_hooks)
        if len(readouts.rows) < plan.row_count:
            hidden = hidden[self._upload(readouts.rows)]
        logits = self.decoder.head(hidden)

        def own_tokens() -> Tensor:
            return self._tokens(plan.rows[:, readouts.rows])

        def start_reading(late_masks: Masks) -> Pending:
            probed = probes.found if probes else None
            self._sampled, pending = self._reader.start(
                logits, readouts, own_tokens, late_masks, probed, hooks
            )
            return pending

        return Launch(start_reading, end_hooks)

    def _tokens(self, rows: Numbers) -> Tensor:
        return inputs.tokens(self._upload(rows), self._sampled)

    def _run_eagerly(
        self, plan: StepPlan, probes: StepProbes | None, hooks: StepHooks | None
    ) -> Tensor:
        residual, slots, *by_row = inputs.of_plan(plan, self._sampled, self.decoder)
        attention = self.decoder.kernels.prepare_attention(plan)
        variants = self.variants.by_rows(plan) if plan.variants else None
        forward = Forward(
            residual, slots, by_row, attention, self.cache.by_layer, variants, probes, hooks
        )
        if self.decoder.config.states:
            forward.runs = self.decoder.kernels.prepare_runs(plan)
        return self.decoder.run_layers(forward)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        if self.device.type == "cpu":  # Much faster there than indexing.
            for group, (source, target) in product(self.cache.groups, copies):
                group[:, target] = group[:, source]
        else:
            sources, targets = self._upload(copies).T
            for group in self.cache.groups:
                group[:, targets] = group[:, sources]

    def _upload(self, values: Any) -> Tensor:
        return upload(values, np.int64, self.device)
