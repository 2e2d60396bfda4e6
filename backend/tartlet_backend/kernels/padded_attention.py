"""Paged attention in plain torch: chunks of about one shape are padded, and attend in one call."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import AttentionConfig, ModelConfig
from tartlet_backend.kernels.arrays import upload
from tartlet_backend.kv.page import ZERO_SLOT
from tartlet_backend.plan import OFFSET, WINDOW_START, Numbers, StepPlan
from tartlet_backend.protocol.layout import PAGE_SIZE

GROUP_PAGES = 2048  # Bounds the KV that one attention call gathers.


class Group(NamedTuple):
    """The query heads that share a KV head count as more queries of it, so its KV is read once."""

    queries: Tensor  # [chunks, kv_heads, rows * heads per KV head], indices into rows * heads.
    slots: Tensor  # [chunks * keys]
    masks: tuple[Tensor, Tensor]  # Without and with the window: [chunks, 1, queries, keys].


class Groups(NamedTuple):
    groups: list[Group]
    order: Tensor  # For each row and head, its index in the groups' outputs.


Prepared = dict[tuple[int, int], Groups]  # By the layer's heads and KV heads.


def attend(
    queries: Tensor, kv: Tensor, prepared: Prepared, config: AttentionConfig, sinks: Tensor | None
) -> Tensor:
    groups, order = prepared[config.heads, config.kv_heads]
    heads = queries.reshape(-1, config.head_dim)
    outputs = []
    for group in groups:
        gathered = kv.index_select(0, group.slots).view(len(group.queries), -1, *kv.shape[1:])
        keys, values = gathered.permute(2, 0, 3, 1, 4)
        own = functional.embedding(group.queries, heads)
        mask = group.masks[config.windowed]
        if config.softcap or sinks is not None:
            own_sinks = None if sinks is None else sinks[group.queries % config.heads]
            products = own.float() @ keys.float().mT
            output = weigh(products, mask, config, own_sinks).to(values.dtype) @ values
        else:
            attention = functional.scaled_dot_product_attention
            output = attention(own, keys, values, mask, scale=config.scale)
        outputs.append(output.reshape(-1, config.head_dim))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, order).view(len(queries), -1)


def weigh(products: Tensor, mask: Tensor, config: AttentionConfig, sinks: Tensor | None) -> Tensor:
    """From queries times keys to attention weights. There is a sink for each query."""
    scores = products * config.scale
    if config.softcap:
        scores = (scores / config.softcap).tanh() * config.softcap
    scores = scores + mask
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[..., None]], -1).softmax(-1)[..., :-1]


def group_chunks(
    plan: StepPlan, config: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Prepared:
    kinds = {(kind.heads, kind.kv_heads): kind for kind in config.attention_kinds}
    has_window = bool(config.window)
    return {key: _groups(plan, kind, has_window, device, dtype) for key, kind in kinds.items()}


def _groups(
    plan: StepPlan,
    config: AttentionConfig,
    has_window: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Groups:
    counts = zip(np.diff(plan.row_starts).tolist(), np.diff(plan.page_starts).tolist(), strict=True)
    alike = defaultdict(list)
    for chunk, (rows, pages) in enumerate(counts):
        alike[(rows - 1).bit_length(), ((pages - 1) | 7).bit_length()].append(chunk)
    groups = []
    all_queries = []
    for (_, bits), chunks in alike.items():
        size = max(1, GROUP_PAGES >> bits)
        for start in range(0, len(chunks), size):
            members = np.array(chunks[start : start + size])
            queries = _queries(plan, members, config)
            slots, masks = _keys(plan, members, config.group_size, has_window, device, dtype)
            groups.append(Group(upload(queries, np.int64, device), slots, masks))
            all_queries.append(queries.ravel())
    # Padding repeats a real row, so any of a query's outputs will do.
    outputs = np.concatenate(all_queries)
    order = np.empty(plan.row_count * config.heads, np.int64)
    order[outputs] = np.arange(len(outputs))
    return Groups(groups, upload(order, np.int64, device))


def _queries(plan: StepPlan, chunks: Numbers, config: AttentionConfig) -> Numbers:
    rows, _ = _padded_ranges(plan.row_starts, chunks)
    heads = np.arange(config.heads).reshape(1, config.kv_heads, 1, -1)
    queries = rows[:, None, :, None] * config.heads + heads
    return queries.reshape(len(chunks), config.kv_heads, -1)


def _keys(
    plan: StepPlan,
    chunks: Numbers,
    group_size: int,
    has_window: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A group's slots and masks."""
    within = np.arange(PAGE_SIZE)
    rows, _ = _padded_ranges(plan.row_starts, chunks)
    pages, real = _padded_ranges(plan.page_starts, chunks)
    entries = (plan.page_table[pages] * real)[..., None]
    visible = (entries >> within & 1).astype(bool).reshape(len(chunks), -1)
    slots = ((entries >> PAGE_SIZE) * PAGE_SIZE + within).reshape(visible.shape)
    # Attention multiplies a masked value by 0, and 0 * NaN is NaN: read zeros instead.
    slots[~visible] = ZERO_SLOT

    def additive(allowed: Tensor) -> Tensor:
        mask = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
        return mask.repeat_interleave(group_size, 1)[:, None]

    keys = torch.arange(visible.shape[1], device=device)
    newest = upload(plan.rows[OFFSET][rows][..., None], np.int64, device)
    allowed = upload(visible[:, None], np.bool_, device) & (keys <= newest)
    full = windowed = additive(allowed)
    if has_window:
        oldest = upload(plan.rows[WINDOW_START][rows][..., None], np.int64, device)
        windowed = additive(allowed & (keys >= oldest))
    return upload(slots.ravel(), np.int64, device), (full, windowed)


def _padded_ranges(starts: Numbers, chunks: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
    """Each chunk's range, filled up with its last member, and which members are real."""
    first = starts[chunks, None]
    end = starts[chunks + 1, None]
    members = first + np.arange((end - first).max())
    return np.minimum(members, end - 1), members < end
