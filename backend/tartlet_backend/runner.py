"""Runs batches on the device. It knows pages only as block numbers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.batch import Batch, Readout
from tartlet_backend.kernels import Rows, upload
from tartlet_backend.kv.page import SCRAP_SLOT
from tartlet_backend.models.adapters import Adapter
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.models.taps import Taps
from tartlet_backend.sampling.distributions import TensorDistributions
from tartlet_backend.sampling.readings import Readings

if TYPE_CHECKING:
    from tartlet_backend.kernels.graphs import Graphs


class ModelRunner:
    def __init__(self, decoder: Decoder, blocks: Tensor, vocab_size: int) -> None:
        self.decoder, self.blocks, self.vocab_size = decoder, blocks, vocab_size
        self.device, self.cache = decoder.kernels.device, list(blocks.flatten(1, 2))
        self.adapters: dict[str, Adapter] = {}
        self.distributions = TensorDistributions(vocab_size)
        self.graphs: Graphs | None = None
        self._sampled = torch.empty(0)  # The last step's tokens, for those of this one to read.

    @torch.inference_mode()
    def capture_graphs(self, capture: Callable[..., Any] | None = None, **options: Any) -> None:
        from tartlet_backend.kernels.gpu import TritonKernels
        from tartlet_backend.kernels.graphs import CudaCapture, Graphs

        assert isinstance(self.decoder.kernels, TritonKernels)
        self.graphs = Graphs(
            self.decoder.kernels, self._forward, capture or CudaCapture(), **options
        )

    def warm_up(self) -> None:
        """Compiles or loads the kernels, so that no guest waits for that."""
        for rows in (1, 2):  # Decoding, and reading input.
            zeros, readout = [0] * rows, Readout(0, 0, None, 0, False, [])
            batch = Batch(zeros, zeros, [SCRAP_SLOT] * rows, zeros, zeros, readouts=[readout])
            batch.end_chunk(blocks=[0], visible=[1])
            self.launch(batch).finish()

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Readings:
        if batch.copies:
            sources, targets = self._upload(batch.copies).T
            self.blocks[:, targets] = self.blocks[:, sources]
        if not batch.tokens:
            return Readings()
        rows = self._upload([batch.tokens, batch.positions, batch.slots])
        if batch.feeds:
            targets, sources = self._upload(batch.feeds).T
            rows[0, targets] = self._sampled[sources]
        taps = Taps(batch, self.decoder.kernels, self.adapters)
        if self.graphs and self.graphs.fits(batch) and not taps:
            hidden = self.graphs.run(batch, rows)
        else:
            hidden = self.decoder.forward(
                Rows(*rows), self.decoder.kernels.plan(batch), self.cache, taps
            )
        if not batch.readouts:
            return Readings()
        if len(batch.readouts) < len(hidden):
            hidden = hidden[self._upload([readout.row for readout in batch.readouts])]
        readings = Readings(taps.found)
        self._sampled = readings.take(self.decoder.head(hidden), batch.readouts, self.vocab_size)
        return readings

    def _forward(self, rows: Rows, plan: Any) -> Tensor:
        return self.decoder.forward(rows, plan, self.cache, Taps(Batch(), self.decoder.kernels, {}))

    def _upload(self, values: Any) -> Tensor:
        return upload(values, np.int64, self.device)
