"""The Triton kernels for states, against a loop over tokens in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from devices import GPU, needs_triton
from tartlet_backend.checkpoint.config import Recurrence

# The warnings are NumPy's, in Triton's interpreter.
pytestmark = [needs_triton, pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DEVICE = torch.device("cuda" if GPU else "cpu")
# For each run: its source, and the target of each row. Slots from 3 on hold NaN until written.
RUNS = [
    (1, [3]),
    (2, [0, 4]),  # Its inputs are NaN.
    (1, [0] * 34 + [5, 6, 0, 0]),
    (0, [0]),
    (0, [0, 0, 7]),
    (2, [8]),
]
NAN_ROWS = slice(1, 3)
SLOTS = 10


@pytest.fixture
def kernels():
    from tartlet_backend.kernels.gpu import TritonKernels

    torch.manual_seed(0)
    return TritonKernels(None, DEVICE, torch.float32)


def rows_of(runs):
    return [(depth, source, target) for source, own in runs for depth, target in enumerate(own)]


def random_inputs(width):
    inputs = torch.randn(len(rows_of(RUNS)), width)
    inputs[NAN_ROWS] = torch.nan
    return inputs


def assert_matches_loop(kernels, runs, size, launch, step):
    """`step` takes a row's number and a state, and gives its output and the next state."""
    states = torch.full((SLOTS, 2, size + 3), torch.nan)
    states[0] = 0
    states[1:3, 1, :size] = torch.randn(2, size)
    found = states.to(DEVICE, copy=True)
    plan = SimpleNamespace(runs=np.array(rows_of(runs)).T)
    out = launch(found[:, 1, :size], kernels.prepare_runs(plan))

    expected = []
    for row, (depth, source, target) in enumerate(rows_of(runs)):
        if not depth:
            state = states[source, 1, :size].double()
        read, state = step(row, state)
        expected.append(read.float())
        if target:
            states[target, 1, :size] = state
    for ours, theirs in (out, torch.stack(expected)), (found, states):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


def assert_recurs(kernels, runs, rule, mixed, product, by_head):
    rates, biases, skips = by_head.double()

    def step(row, state):
        gates = product[row, -rule.gates :].double()
        widths = rule.key_width, rule.key_width, rule.width
        if rule.delta:
            query, key, value = mixed[row].double().split(widths)
        else:
            value, key, query = mixed[row].double().split(widths[::-1])
        query, key = (
            x.repeat_interleave(rule.group_size, 0)
            for x in (query.view(rule.key_heads, -1), key.view(rule.key_heads, -1))
        )
        value = update = value.view(rule.heads, -1)
        strength = functional.softplus(gates[-rule.heads :] + biases)
        state = state.view(rule.heads, rule.key_dim, -1) * (strength * rates).exp()[:, None, None]
        if rule.delta:
            strength = gates[: rule.heads].sigmoid()
            query = functional.normalize(query) / rule.key_dim**0.5
            key = functional.normalize(key)
            update = value - torch.einsum("hk,hkv->hv", key, state)
        state = state + torch.einsum("h,hk,hv->hkv", strength, key, update)
        read = torch.einsum("hk,hkv->hv", query, state) + skips[:, None] * value
        return read.flatten(), state.flatten()

    def launch(matrices, prepared):
        given = (x.to(DEVICE) for x in (mixed, product, by_head))
        return kernels.recur(*given, matrices, prepared, rule)

    assert_matches_loop(kernels, runs, rule.size, launch, step)


@pytest.mark.parametrize(
    "rule",
    [
        Recurrence(heads=4, key_heads=2, key_dim=40, value_dim=12, delta=True),
        Recurrence(heads=2, key_heads=1, key_dim=136, value_dim=20, delta=False),
    ],
    ids=["delta", "mamba"],
)
def test_each_run_recurs_by_itself_and_writes_only_its_targets(kernels, rule):
    by_head = torch.randn(3, rule.heads)
    by_head[0] = -torch.linspace(-5, 3, rule.heads).exp()
    product = 2 * random_inputs(5 + rule.gates)
    assert_recurs(kernels, RUNS, rule, random_inputs(rule.channels), product, by_head)


def test_a_token_that_repeats_with_no_decay_loses_no_precision(kernels):
    rule = Recurrence(heads=1, key_heads=1, key_dim=16, value_dim=16, delta=True)
    mixed = torch.randn(rule.channels).repeat(64, 1)
    product = torch.tensor([5.0, -20.0]).repeat(64, 1)
    by_head = torch.tensor([[-1.0], [0.0], [0.0]])
    assert_recurs(kernels, [(1, [0] * 63 + [3])], rule, mixed, product, by_head)


@pytest.mark.parametrize(("taps", "gated"), [(4, False), (2, True)])
def test_each_run_is_convolved_by_itself_and_writes_only_its_targets(kernels, taps, gated):
    first = 5
    channels = 21
    product = random_inputs(first + 3 * channels)
    weights = torch.randn(taps, channels)
    bias = torch.randn(channels)

    def step(row, state):
        b, c, x = product[row, first:].double().view(3, channels)
        seen = torch.cat([state, b * x if gated else b])
        total = (seen.view(taps, channels) * weights).sum(0) + bias
        return c * total if gated else functional.silu(total), seen[channels:]

    def launch(windows, prepared):
        given = product.to(DEVICE), first, weights.to(DEVICE), bias.to(DEVICE)
        return kernels.convolve(*given, windows, prepared, gated)

    assert_matches_loop(kernels, RUNS, (taps - 1) * channels, launch, step)
