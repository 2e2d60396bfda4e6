"""Hidden states and attention weights for readouts that ask. Such a step is not replayed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import AttentionConfig
from tartlet_backend.kernels.arrays import upload
from tartlet_backend.kernels.padded_attention import weigh
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.plan.readouts import Probe, Readouts
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.reader import Probed


class StepProbes:
    def __init__(self, wanted: list[tuple[int, int, Probe]], decoder: Decoder) -> None:
        """`wanted` has a readout's number, its row and its probe."""
        self._wanted = wanted
        self._kernels = decoder.kernels
        self._layers = decoder.config.layers - len(decoder.config.state_layers)
        self.found: Probed = {}

    @staticmethod
    def of(readouts: Readouts, decoder: Decoder) -> "StepProbes | None":
        wanted = [
            (number, int(readouts.rows[number]), probe)
            for number, options in readouts.options.items()
            if (probe := options.probe) and (probe.hidden or probe.attention)
        ]
        return StepProbes(wanted, decoder) if wanted else None

    def see_hidden(self, layer: int, state: Tensor) -> None:
        for number, row, probe in self._wanted:
            self._fill((number, "hidden"), probe.hidden, layer, state[row])

    def see_attention(
        self, layer: int, queries: Tensor, kv: Tensor, config: AttentionConfig, sinks: Tensor | None
    ) -> None:
        """Keeps the layers that are asked for, or else adds up the mean of all their heads."""
        for number, row, probe in self._wanted:
            if not probe.attention or layer not in (probe.attention_layers or [layer]):
                continue
            indices, slots, oldest = probe.attention
            index, slot = upload([indices, slots], np.int64, kv.device)
            all_keys, _ = self._kernels.by_token(kv.unflatten(0, (-1, PAGE_SIZE)))
            keys = all_keys[slot // PAGE_SIZE, slot % PAGE_SIZE].float()
            query = queries[row].float().unflatten(0, (keys.shape[1], -1))
            products = torch.einsum("hgd,nhd->hgn", query, keys).flatten(0, 1)
            mask = torch.where(index < oldest * config.windowed, -torch.inf, 0.0)
            weights = weigh(products, mask, config, sinks)
            if probe.attention_layers:
                by_head = keys.new_zeros(len(weights), indices[-1] + 1).index_add_(
                    1, index, weights
                )
                self._fill((number, "attention"), probe.attention_layers, layer, by_head)
            else:
                total = self.found.setdefault(
                    (number, "attention"), keys.new_zeros(indices[-1] + 1)
                )
                total.index_add_(0, index, weights.mean(0) / self._layers)

    def _fill(self, key: tuple[int, str], layers: Sequence[int], layer: int, value: Tensor) -> None:
        """For a result that has a part for each of these layers."""
        for place in (place for place, wanted in enumerate(layers) if wanted == layer):
            if key not in self.found:
                self.found[key] = value.new_empty(len(layers), *value.shape, dtype=torch.float32)
            self.found[key][place] = value
