"""Reads a tenant's adapter, which is trusted in nothing."""

from pathlib import Path

import torch
from safetensors import safe_open

from tartlet_backend.checkpoint.adapters import Adapter, Misfit, read_adapter
from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.checkpoint.peft_config import scales_in_time
from tartlet_backend.checkpoint.weights import FLOATS
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.updates.receiving import settings_in


def read_upload(file: Path, decoder: Decoder, most_rank: int) -> Adapter:
    """Its tensors stay in the file, so that only those in a slot take memory."""
    if (settings := settings_in(file, "adapter_config")) is None:
        raise ModelError("its metadata has no adapter_config, with PEFT's settings as JSON.")
    with safe_open(file, "pt") as reader:
        names = reader.keys()
        for name in names:
            if (dtype := reader.get_slice(name).get_dtype()) not in FLOATS:
                raise ModelError(f"its {name} is {dtype}, and not one of {', '.join(FLOATS)}.")
        tensors = {name: reader.get_tensor(name) for name in names}
    if not tensors:
        raise ModelError("it has no tensors.")
    adapter = Adapter(read_adapter(settings, tensors, decoder.projections, scales_in_time), "")
    if adapter.rank > most_rank:
        raise Misfit(f"its rank is {adapter.rank}, and the limit is {most_rank} (--adapter-rank)")
    largest = torch.finfo(decoder.kernels.lora_dtype).max
    for name, (down, up, scale) in adapter.deltas.items():
        for half, factor in (down, 1), (up.T, abs(scale)):
            if not all(abs(float(bound)) * factor <= largest for bound in half.aminmax()):
                raise ModelError(f"its {name} holds NaN or infinity. Has the training diverged?")
    return adapter
