"""From the rows of a plan to the tensors that the first layer takes."""

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.kernels.arrays import upload
from tartlet_backend.kv.page import SCRAP_SLOT
from tartlet_backend.models.decoder import Decoder
from tartlet_backend.plan import FEED, NO_FEED, POSITION, SLOT, TOKEN, StepPlan
from tartlet_backend.plan.builder import PlanBuilder


def tokens(rows: Tensor, sampled: Tensor) -> Tensor:
    """`sampled` are the last step's tokens, which may not have reached the host yet."""
    if not len(sampled):
        return rows[TOKEN]
    return torch.where(rows[FEED] == NO_FEED, rows[TOKEN], sampled[rows[FEED].clamp(min=0)])


def of_rows(rows: Tensor, sampled: Tensor, decoder: Decoder) -> list[Tensor]:
    """The embeddings, the slots, and then the decoder's `inputs_by_row`."""
    own = tokens(rows, sampled)
    embeddings = decoder.embed(own)
    return [embeddings, rows[SLOT], *decoder.inputs_by_row(own, rows[POSITION], embeddings)]


def of_plan(plan: StepPlan, sampled: Tensor, decoder: Decoder) -> list[Tensor]:
    """The same, with the embeddings that guests have given."""
    device = decoder.kernels.device
    if not plan.has_feeds:
        sampled = sampled[:0]
    inputs = of_rows(upload(plan.rows, np.int64, device), sampled, decoder)
    replace_embeddings(inputs[0], plan)
    return inputs


def replace_embeddings(residual: Tensor, plan: StepPlan) -> None:
    if plan.embeddings:
        rows = upload(list(plan.embeddings), np.int64, residual.device)
        residual[rows] = vectors(list(plan.embeddings.values()), residual.device)


def vectors(given: list[bytes], device: torch.device) -> Tensor:
    """A row for each of the protocol's vectors."""
    numbers = np.frombuffer(bytearray().join(given), np.float32)
    return upload(numbers.reshape(len(given), -1), np.float32, device)


def scrap_rows(count: int) -> PlanBuilder:
    """Rows that touch no page, for warming up and recording."""
    builder = PlanBuilder()
    for _ in range(count):
        builder.add_row(slot=SCRAP_SLOT)
    builder.end_chunk(blocks=[0], visible=[1])
    return builder
