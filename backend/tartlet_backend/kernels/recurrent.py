"""The operations that read and write states, in torch.

Rows come in *runs*: consecutive tokens of one sequence, which start from a state. See `StepPlan`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tartlet_backend.checkpoint.config import Recurrence
from tartlet_backend.kernels.arrays import upload
from tartlet_backend.plan import DEPTH, SOURCE, TARGET, Numbers

PIECE_ROWS = 32
NORM_EPS = 1e-6  # For the lengths of the delta rule's queries and keys.


class Round(NamedTuple):
    """The next piece of each of some runs. A piece ends where a state is written, at the latest."""

    runs: Tensor
    rows: Tensor  # [pieces, height]. A short piece is padded with its last row.
    is_real: Tensor  # The same shape.
    real: Tensor  # Where that is true, in the flat form.
    writing: Tensor  # The pieces after which a state is written,
    targets: Tensor  # and where.


class Runs(NamedTuple):
    by_row: Tensor  # The plan's.
    writing: Tensor  # The rows with a target.
    sources: Tensor  # Of each run.
    rounds: list[Round]


def divide(runs: Numbers, device: torch.device) -> Runs:
    def send(values: np.ndarray) -> Tensor:
        return upload(values, np.int64, device)

    begins_run = runs[DEPTH] == 0
    follows_write = np.roll(runs[TARGET] != 0, 1)
    firsts = np.flatnonzero((runs[DEPTH] % PIECE_ROWS == 0) | follows_write)
    heights = np.diff(firsts, append=runs.shape[1])
    owners = begins_run[firsts].cumsum() - 1
    places = np.arange(len(firsts)) - np.flatnonzero(begins_run[firsts])[owners]
    # Single rows go by themselves, so that streams aren't padded to the height of an input.
    keys = 2 * places + (heights > 1)
    rounds = []
    for key in np.unique(keys):
        own = np.flatnonzero(keys == key)
        within = np.arange(heights[own].max())
        is_real = within < heights[own, None]
        rows = firsts[own, None] + np.minimum(within, heights[own, None] - 1)
        targets = runs[TARGET, rows[:, -1]]
        writing = np.flatnonzero(targets)
        parts = owners[own], rows, is_real, np.flatnonzero(is_real), writing, targets[writing]
        rounds.append(Round(*map(send, parts)))
    writing = np.flatnonzero(runs[TARGET])
    return Runs(send(runs), send(writing), send(runs[SOURCE, begins_run]), rounds)


def convolve(x: Tensor, weights: Tensor, bias: Tensor, windows: Tensor, runs: Runs) -> Tensor:
    taps, channels = weights.shape
    depths, sources, targets = runs.by_row
    stored = windows.unflatten(1, (taps - 1, channels))
    rows = torch.arange(len(x), device=x.device)
    inputs = []
    for back in range(taps - 1, 0, -1):
        before_run = stored[sources, (taps - 1 - back + depths).clamp(max=taps - 2)]
        inputs.append(x[(rows - back).clamp(min=0)].where((depths >= back)[:, None], before_run))
    seen = torch.stack([*inputs, x], 1)
    stored[targets[runs.writing]] = seen[runs.writing, 1:]
    return (seen * weights).sum(1) + bias


def recur(
    mixed: Tensor, gates: Tensor, by_head: Tensor, matrices: Tensor, runs: Runs, rule: Recurrence
) -> Tensor:
    rates, biases, skips = by_head
    heads = torch.arange(rule.heads, device=mixed.device)
    key_heads = heads // rule.group_size
    first_query, first_key, first_value = rule.columns
    queries, keys = (
        mixed[:, first : first + rule.key_width].unflatten(1, (rule.key_heads, -1))[:, key_heads]
        for first in (first_query, first_key)
    )
    values = mixed[:, first_value : first_value + rule.width].unflatten(1, (rule.heads, -1))
    strengths = steps = functional.softplus(gates[:, -rule.heads :] + biases)
    if rule.delta:
        strengths = gates[:, : rule.heads].sigmoid()
        queries = _unit(queries) * rule.key_dim**-0.5
        keys = _unit(keys)
    log_decays = steps * rates

    stored = matrices.unflatten(1, (rule.heads, rule.key_dim, rule.value_dim))
    states = stored[runs.sources]
    out = values * skips[:, None]
    for each in runs.rounds:
        vectors = (x[each.rows].transpose(1, 2) for x in (queries, keys, values))
        numbers = ((x[each.rows] * each.is_real[..., None]).mT for x in (strengths, log_decays))
        read, after = _piece(states[each.runs], rule.delta, *vectors, *numbers)
        states[each.runs] = after
        stored[each.targets] = after[each.writing]
        out[each.rows.flatten()[each.real]] += read.transpose(1, 2).flatten(0, 1)[each.real]
    return torch.flatten(out, 1)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _piece(states: Tensor, delta: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the new states, as products over all its rows (Yang et al., 2025).

    The inputs are [pieces, heads, height, ...]. Padding has a strength and a log-decay of 0.
    """
    queries, keys, values, strengths, log_decays = inputs
    height = log_decays.shape[-1]
    # Summed from each row on, since the difference of two long sums would lose the small ones.
    between = log_decays[..., None].expand(-1, -1, -1, height).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decays.cumsum(-1).exp()[..., None]
    updates = strengths[..., None] * (values - since_start * (keys @ states) if delta else values)
    if delta and height > 1:
        overlaps = strengths[..., None] * (keys @ keys.mT) * between
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    read = since_start * (queries @ states) + (queries @ keys.mT * between) @ updates
    added = (keys * between[..., -1, :, None]).mT @ updates
    return read, added.addcmul_(states, since_start[..., -1:, :])
