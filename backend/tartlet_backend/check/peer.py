"""Scores transcripts with transformers' plain forward pass."""

from pathlib import Path

import torch

from tartlet_backend.check.steps import Transcript
from tartlet_backend.checkpoint.config import ModelConfig
from tartlet_backend.checkpoint.rotary import uses_long_factors
from tartlet_backend.long_tail.model import TransformersModel, explaining


def differences(
    path: Path,
    config: ModelConfig,
    transcripts: list[Transcript],
    device: torch.device,
    dtype: torch.dtype,
) -> torch.Tensor:
    """For each chosen token, how far its log-probability is from what transformers gives."""
    model = TransformersModel(path, device, dtype)
    # One more token, at the far end, has transformers take the rope's factors that we serve.
    is_long = any(uses_long_factors(each, config.context_length) for each in config.rotaries)
    found = []
    for tokens, indices, chosen, logprobs, _ in transcripts:
        positions = [*range(len(tokens)), config.context_length - 1] if is_long else None
        with explaining("transformers can't run it"):
            logits = model.own_logits(tokens + [0] * is_long, positions)
        theirs = logits.float().log_softmax(-1).cpu()[list(indices), chosen]
        found.append((theirs - torch.tensor(logprobs)).abs())
    return torch.cat(found)
