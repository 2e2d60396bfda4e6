"""Holds a model of the long tail, on our pages, against its own plain forward pass.

A layer that mixes tokens outside attention, or that counts them itself, raises nothing in a flat
batch. It only gives wrong numbers.
"""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import ModelError
from tartlet_backend.executor import inputs
from tartlet_backend.executor.kv_cache import KvCache
from tartlet_backend.kv.page import RESERVED_BLOCKS
from tartlet_backend.layers.forward import Forward
from tartlet_backend.long_tail.decoder import TransformersDecoder
from tartlet_backend.long_tail.model import explaining
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol.layout import PAGE_SIZE

MASKED = -1e4  # Some families give the tokens that are not text a lower logit.
LONGEST_WINDOW = 512  # Of those that it runs past. All are also read from their masks' rules.
# Of the error of a token's logits, as a share of their spread: the largest, or in 16 bits the mean.
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}


class _Text(NamedTuple):
    what: str
    tokens: list[int]
    first_position: int
    first_block: int
    cuts: tuple[int, ...]  # Where each step's chunk begins, and where the last ends.


@torch.inference_mode()
def verify(decoder: TransformersDecoder, vocab_size: int) -> None:
    config = decoder.config
    dtype = decoder.kernels.dtype
    window = config.window if config.window and config.window <= LONGEST_WINDOW else 0
    length = min(config.context_length, 20 + window)
    pages = -(-length // PAGE_SIZE)
    short = min(length, 9)
    cases = {
        "a text that is read in parts": (0, (0, length // 2, length - 1, length)),
        "a text beside another": (0, (0, short, short, short)),
        "a text at the context's end": (config.context_length - short, (0, 0, short // 2, short)),
    }
    texts = []
    for number, (what, (position, cuts)) in enumerate(cases.items()):
        tokens = random.Random(number).choices(range(vocab_size), k=cuts[-1])
        texts.append(_Text(what, tokens, position, RESERVED_BLOCKS + 1 + number * pages, cuts))
    cache = KvCache(config, 1 + len(texts) * pages, decoder.kernels.device, dtype)

    with explaining("it fails in the check against its own forward pass"):
        beside_near_rows = _step(decoder, cache, texts, 0, nan_position=0)[0]
        steps = [_step(decoder, cache, texts, n, config.context_length - 1) for n in range(3)]
        decoder.model.use_pages(False)
        for text, parts in zip(texts, zip(*steps, strict=True), strict=True):
            positions = range(text.first_position, text.first_position + len(text.tokens))
            own = decoder.model.own_logits(text.tokens, list(positions))
            _compare(text.what, decoder.head(torch.cat(parts)), own, dtype)
        # In each of these two pairs the shapes are the same, and so is the rounding.
        nearly_none = TOLERANCE[dtype] / 20
        tokens = texts[1].tokens
        counted = (decoder.model.own_logits(tokens, each) for each in (None, [*range(len(tokens))]))
        if _errors(*(x.nan_to_num().clamp(min=MASKED) for x in counted)).mean() > nearly_none:
            raise ModelError("its own forward pass doesn't count the positions from 0.")
        if _errors(beside_near_rows, steps[0][0]).mean() > nearly_none:
            raise ModelError(
                "a row at a far position changes the results of the others in its batch, so guests "
                "would change each other's. A lower --context-length may help."
            )
        decoder.model.use_pages(True)


def _step(
    decoder: TransformersDecoder, cache: KvCache, texts: list[_Text], step: int, nan_position: int
) -> list[Tensor]:
    """Each text's inputs of the head. A row of NaN before each shows any leak, in any precision."""
    config = decoder.config
    plan = PlanBuilder()
    rows = []
    for text in texts:
        if Feature.RESIDUAL not in decoder.unsupported:
            plan.embeddings[plan.row_count] = np.full(config.hidden, np.nan, np.float32).tobytes()
        plan.add_row(position=nan_position, slot=RESERVED_BLOCKS * PAGE_SIZE)
        plan.end_chunk([RESERVED_BLOCKS], [1])
        first, end = text.cuts[step : step + 2]
        rows.append(slice(plan.row_count, plan.row_count + end - first))
        for index in range(first, end):
            plan.add_row(
                text.tokens[index],
                position=text.first_position + index,
                slot=text.first_block * PAGE_SIZE + index,
                offset=index,
                window_start=max(0, index + 1 - (config.window or end)),
            )
        if end > first:
            visible = [(1 << min(PAGE_SIZE, end - at)) - 1 for at in range(0, end, PAGE_SIZE)]
            plan.end_chunk([text.first_block + page for page in range(len(visible))], visible)
    built = plan.build()
    residual, slots, *by_row = inputs.of_plan(built, torch.empty(0), decoder)
    attention = decoder.kernels.prepare_attention(built)
    hidden = decoder.run_layers(Forward(residual, slots, by_row, attention, cache.by_layer))
    return [hidden[own] for own in rows]


def _compare(what: str, ours: Tensor, own: Tensor, dtype: torch.dtype) -> None:
    if not own.isfinite().any(-1).all():
        raise ModelError("its own forward pass gives NaN. Try --dtype float32.")
    if ours.isnan().any():
        raise ModelError(
            "some of its layers mix tokens outside attention, as recurrent ones and convolutions "
            "do, so guests would change each other's results."
        )
    usable = own.isfinite().all(0) & (own.amin(0) > MASKED)
    errors = _errors(ours[:, usable], own[:, usable])
    error = float(errors.max() if dtype == torch.float32 else errors.mean())
    if not error <= TOLERANCE[dtype]:
        cause = "It uses the tokens' order in a way that pages can't."
        cause = cause if dtype == torch.float32 else "That may be rounding: try --dtype float32."
        raise ModelError(
            f"on Tartlet's pages, for {what}, its logits differ from those of its own forward pass "
            f"by {error:.1%} of their spread. {cause}"
        )


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    return (found.float() - expected.float()).std(-1) / expected.float().std(-1)
