"""Answers a step's readouts on the device, and brings only the answers to the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.batch import Reading, Readout
from tartlet_backend.kernels import upload
from tartlet_backend.sampling.draw import draw, is_greedy


class Readings:
    """The second half of a step. Nothing before `finish` waits for the device."""

    def __init__(self) -> None:
        self._readouts: list[Readout] = []
        self._results: dict[str, Tensor] = {}
        self._done: torch.cuda.Event | None = None

    def take(self, logits: Tensor, readouts: list[Readout], vocab_size: int) -> Tensor:
        """Starts the work. Returns the sampled tokens, still on the device."""
        device, self._readouts = logits.device, readouts
        # Rows past the vocabulary are padding: part of the model's distribution, but never chosen.
        logprobs = logits.log_softmax(-1, dtype=torch.float32)[:, :vocab_size]
        # NumPy's argmax is vectorised, and ten times as fast as torch's on a CPU.
        tokens = (
            logprobs.argmax(-1) if logits.is_cuda else torch.from_numpy(logprobs.numpy().argmax(-1))
        )
        sampled = logprobs.new_zeros(len(tokens))
        drawn = {
            number: readout.sampling
            for number, readout in enumerate(readouts)
            if readout.sampling and not is_greedy(readout.sampling)
        }
        if drawn:
            rows = upload(list(drawn), np.int64, device)
            indices = [readouts[number].index + 1 for number in drawn]
            tokens[rows], sampled[rows] = draw(logprobs[rows], list(drawn.values()), indices)
            tokens.clamp_(max=vocab_size - 1)  # A row of NaN may have drawn anything.
        results = {"tokens": tokens, "sampled": sampled}
        results["logprobs"] = logprobs.gather(1, tokens[:, None])[:, 0]
        if top := max(readout.top for readout in readouts):
            results["top_logprobs"], results["top_tokens"] = logprobs.topk(top)
        if any(readout.entropy for readout in readouts):
            results["entropies"] = torch.special.entr(logprobs.exp()).sum(-1)
        if pairs := [(n, token) for n, readout in enumerate(readouts) for token in readout.targets]:
            rows, targets = upload(pairs, np.int64, device).T
            results["targets"] = logprobs[rows, targets]

        self._results = {name: x.to("cpu", non_blocking=True) for name, x in results.items()}
        if logits.is_cuda:
            self._done = torch.cuda.Event()
            self._done.record()
        return tokens

    def finish(self) -> list[Reading]:
        if not self._readouts:
            return []
        if self._done:
            self._done.synchronize()
        results = self._results
        lists: dict[str, Any] = {name: x.tolist() for name, x in results.items() if x.dim() == 1}
        readings, taken = [], 0
        for n, readout in enumerate(self._readouts):
            top, targets = readout.top, len(readout.targets)
            readings.append(
                Reading(
                    lists["tokens"][n],
                    lists["logprobs"][n],
                    lists["sampled"][n],
                    lists["entropies"][n] if readout.entropy else 0.0,
                    results["top_tokens"][n, :top].tolist() if top else [],
                    results["top_logprobs"][n, :top].tolist() if top else [],
                    lists["targets"][taken : taken + targets] if targets else [],
                )
            )
            taken += targets
        return readings
