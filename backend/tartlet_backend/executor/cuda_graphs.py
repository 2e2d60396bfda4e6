"""CUDA graphs for steps of one token per sequence, where launching kernels is most of the time.

Each size of batch has a graph of the layers for each kind of variants, and one of the head with the
sampler. The layers' inputs lie in one buffer, so a step costs two uploads, two replays and one
download.

For a step that pauses for hooks or embeddings, some sizes also have the layers in *pieces*: a graph
for the inputs, one for each layer, and one for the final norm.
"""

import gc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.executor import inputs
from tartlet_backend.executor.variants import VariantStore, Varied
from tartlet_backend.hooks.step import StepHooks
from tartlet_backend.kernels.gpu import Tiles
from tartlet_backend.kernels.gpu.recurrent import Runs
from tartlet_backend.kernels.gpu.sampler import sample
from tartlet_backend.kv.page import SCRAP_SLOT
from tartlet_backend.layers.forward import Forward
from tartlet_backend.models.native import NativeDecoder
from tartlet_backend.plan import (
    FEED,
    NO_FEED,
    OFFSET,
    ROW_FIELDS,
    RUN_FIELDS,
    SLOT,
    WINDOW_START,
    Numbers,
    StepPlan,
)
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.readouts import SAMPLER_FIELDS, Samplers
from tartlet_backend.sampling.arrays import RESULT_FIELDS
from tartlet_backend.scheduler.budget import Budget

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
MAX_PAGES = 1 << 19  # In the page tables of one step. A larger step runs without a graph.
# In the buffer, each row has the plan's numbers, two slots, and a tile. The page table follows.
# For a model with states the runs come before all that, with room for the largest size.
OWN_FIELDS = ROW_FIELDS + 2
FIELDS = OWN_FIELDS + 3


class CudaCapture:
    """Turns a function into the replay of its kernels. All graphs share their working memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # Compiling a kernel is not allowed during a capture.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Freeing an old graph, an event or pinned memory would end the capture.
        try:
            with torch.cuda.graph(graph, self._pool):
                work()
        finally:
            gc.enable()
        return graph.replay


class Graphs:
    """A graph uses fixed addresses, so a step's inputs are padded and copied there.

    What outlasts a replay lies outside the shared working memory, which any other may overwrite.
    """

    def __init__(
        self,
        decoder: NativeDecoder,
        cache: list[Tensor],
        variants: VariantStore,
        vocab_size: int,
        capture: Callable[[Callable[[], None]], Callable[[], None]],
        sizes: tuple[int, ...] | None = None,
    ) -> None:
        sizes = sizes or SIZES
        self._decoder = decoder
        self._cache = cache
        self._variants = variants
        self._vocab_size = vocab_size
        self._kernels = decoder.kernels
        self._sizes = sizes
        zeros = partial(torch.zeros, device=self._kernels.device)
        most = sizes[-1]
        run_numbers = RUN_FIELDS * most if decoder.config.states else 0
        self._buffer = zeros(run_numbers + FIELDS * most + MAX_PAGES, dtype=torch.int64)
        self._runs = self._buffer[:run_numbers]
        self._inputs = self._buffer[run_numbers:]
        self._row_numbers = torch.arange(most, device=self._kernels.device)
        self._settings = zeros(SAMPLER_FIELDS * most, dtype=torch.int64)
        self._sampled = zeros(max(most, Budget.readouts), dtype=torch.int64)
        self._hidden = zeros(most, decoder.config.hidden, dtype=self._kernels.dtype)
        self._results = zeros(most, RESULT_FIELDS)
        # What one piece leaves for the next.
        self._residual = zeros(most, decoder.config.hidden)
        self._update = zeros(most, decoder.config.hidden, dtype=self._kernels.product_dtype)
        _, _, *self._by_row = inputs.of_rows(self._rows(most), self._sampled, decoder)
        self.layers = {}  # By size, and by their kind of variants.
        self.heads = {}
        self.pieces = {}  # Likewise. Those with steering also serve steps without.
        for size in reversed(sizes):  # Largest first: the others then fit in its memory.
            _copy(pack(PlanBuilder().build(), size), self._inputs)
            for varied in reversed(variants.kinds):
                self.layers[size, varied] = capture(partial(self._run_layers, size, varied))
            self.heads[size] = capture(partial(self._run_head, size))
            for varied in variants.kinds[1:] if size == most or size.bit_count() == 1 else ():
                piece = partial(self._run_piece, size, varied)
                numbers = range(-1, len(decoder.blocks) + 1)
                self.pieces[size, varied] = [capture(partial(piece, n)) for n in numbers]

    def fits(self, plan: StepPlan) -> bool:
        small = plan.row_count <= self._sizes[-1] and len(plan.page_table) < MAX_PAGES
        return small and plan.is_decoding

    def run(self, plan: StepPlan, sampled: Tensor, hooks: StepHooks | None) -> Tensor:
        count = plan.row_count
        pauses = plan.embeddings or (hooks and hooks.layers)
        size = min(n for n, _ in self.pieces if n >= count) if pauses else self._size(count)
        varied = Varied.of(plan)
        if sampled is not self._sampled and plan.has_feeds:
            self._sampled[: len(sampled)] = sampled
        variant_slots = self._variants.fill_slots(plan) if plan.variants else None
        packed = pack(plan, size, variant_slots)
        if self._decoder.config.states:
            packed = np.concatenate([pack_runs(plan, self._sizes[-1]), packed])
        _copy(packed, self._buffer)
        if not pauses:
            self.layers[size, varied]()
            return self._hidden[:count]
        residual = self._residual[:count]
        update = self._update[:count]
        for layer, piece in enumerate(self.pieces[size, varied or Varied.STEERED], -1):
            piece()
            if layer < 0:
                inputs.replace_embeddings(residual, plan)
            if hooks:
                hooks.after_layer(layer, residual, None if layer < 0 else update)
        return self._hidden[:count]

    def sample(self, samplers: Samplers) -> tuple[Tensor, Tensor]:
        _copy(samplers.view(np.int64), self._settings)
        self.heads[self._size(len(samplers))]()
        return self._sampled, self._results[: len(samplers)]

    def _size(self, rows: int) -> int:
        return next(size for size in self._sizes if size >= rows)

    def _run_layers(self, size: int, varied: Varied) -> None:
        residual, _, *by_row = inputs.of_rows(self._rows(size), self._sampled, self._decoder)
        forward = self._forward(residual, by_row, varied)
        self._hidden[:size] = self._decoder.run_layers(forward)

    def _run_piece(self, size: int, varied: Varied, number: int) -> None:
        decoder = self._decoder
        residual = self._residual[:size]
        update = self._update[:size]
        by_row = [buffer[:size] for buffer in self._by_row]
        if number < 0:
            residual[:], _, *found = inputs.of_rows(self._rows(size), self._sampled, decoder)
            for buffer, values in zip(by_row, found, strict=True):
                buffer[:] = values
        elif number < len(decoder.blocks):
            forward = self._forward(residual, by_row, varied)
            update[:] = decoder.blocks[number](update if number else None, forward)
        else:
            self._hidden[:size] = decoder.norm(residual, update)

    def _rows(self, size: int) -> Tensor:
        return self._inputs[: OWN_FIELDS * size].view(OWN_FIELDS, size)

    def _forward(self, residual: Tensor, by_row: list[Tensor], varied: Varied) -> Forward:
        size = len(residual)
        rows = self._rows(size)
        tiles = Tiles(
            {1: self._inputs[OWN_FIELDS * size : FIELDS * size]},
            rows[OFFSET],
            rows[WINDOW_START],
            self._inputs[FIELDS * size :],
        )
        variants = self._variants.by_slots(varied, *rows[ROW_FIELDS:]) if varied else None
        forward = Forward(residual, rows[SLOT], by_row, tiles, self._cache, variants)
        if self._decoder.config.states:
            depths, sources, targets = self._runs.view(RUN_FIELDS, -1)
            forward.runs = Runs(depths, sources, targets, singles=self._row_numbers[:size])
        return forward

    def _run_head(self, size: int) -> None:
        logits = self._decoder.head(self._hidden[:size])
        self._sampled[:size], self._results[:size] = sample(
            logits, self._settings, self._vocab_size
        )


def pack(plan: StepPlan, size: int, variant_slots: Numbers | None = None) -> Numbers:
    """Padding rows attend to one more page, in which nothing is visible."""
    count = plan.row_count
    pages = len(plan.page_table)
    packed = np.zeros(FIELDS * size + pages + 1, np.int64)
    rows = packed[: OWN_FIELDS * size].reshape(OWN_FIELDS, size)
    rows[:ROW_FIELDS, :count] = plan.rows
    rows[FEED, count:] = NO_FEED
    rows[SLOT, count:] = SCRAP_SLOT
    if variant_slots is not None:
        rows[ROW_FIELDS:, :count] = variant_slots
    first_rows, heights, first_pages = packed[OWN_FIELDS * size : FIELDS * size].reshape(size, 3).T
    first_rows[:] = np.arange(size)
    heights[:] = 1
    first_pages[:count] = plan.page_starts[:count]
    first_pages[count:] = pages
    packed[FIELDS * size : -1] = plan.page_table
    return packed


def pack_runs(plan: StepPlan, size: int) -> Numbers:
    """Padding rows start from the empty state, and write none."""
    packed = np.zeros((RUN_FIELDS, size), np.int64)
    packed[:, : plan.row_count] = plan.runs
    return packed.ravel()


def _copy(values: Numbers, buffer: Tensor) -> None:
    source = torch.from_numpy(values)
    # Torch keeps pinned memory until the device has read it, and the copy waits for nothing.
    buffer[: len(values)].copy_(
        source.pin_memory() if buffer.is_cuda else source, non_blocking=True
    )
