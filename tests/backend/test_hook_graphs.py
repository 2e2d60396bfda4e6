"""Random graphs give what NumPy gives, and random nodes are refused or run."""

import json
import operator
import random
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from devices import GPU, TRITON, needs_gpu
from hooking import random_data, random_graph, traced
from stack import FUZZ, ROOT
from tartlet_backend.graph import graph, history
from tartlet_backend.graph.hooks import Chain, HookList
from tartlet_backend.graph.hooks import Hook as Finished
from tartlet_backend.graph.types import ModelSizes, Record
from tartlet_backend.hooks.operations import Operations
from tartlet_backend.hooks.program import Program
from tartlet_backend.hooks.program import run as run_calls
from tartlet_backend.hooks.runner import HookRunner
from tartlet_backend.kernels.cpu.hook_operations import NumbaOperations
from tartlet_backend.kernels.hook_operations import TorchOperations
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.hooks import Draw, HookedRow, Windows
from tartlet_backend.protocol import TartletError
from tartlet_sdk import Hook, LimitExceeded, xp

VOCAB = 1200  # Long enough for the CPU's kernels, and no multiple of their block.
SIZES = ModelSizes(VOCAB, 6, 2)
KINDS = ["numpy", "numba", "torch", TRITON, pytest.param("cuda", marks=needs_gpu)]


@cache
def operations(kind):
    if kind in ("numpy", "numba"):
        return Operations() if kind == "numpy" else NumbaOperations(2)
    if kind == "triton":
        from tartlet_backend.kernels.gpu.hook_operations import TritonOperations

        return TritonOperations(torch.device("cuda" if GPU else "cpu"))
    return TorchOperations(torch.device("cpu" if kind == "torch" else kind))


def run(kind, hooks, logits):
    """One row for each hook, all in one group. Gives their records."""
    ops = operations(kind)
    give = (lambda x: x) if kind == "numpy" else lambda x: ops.release(ops.upload(x))
    rows = PlanBuilder()
    plan_hooks = []
    for row, hook in enumerate(hooks):
        rows.add_row()
        for array in hook.arrays:
            array.on_device = ops.upload(array.on_device)
        chain = Chain([hook])
        windows = Windows([3] * max(0, chain.recent - 1), [])
        plan_hooks.append(HookedRow(chain, row, row, 9, row, windows, Draw(True, 1, row, 10)))
    plan = rows.build()
    plan.hooks = plan_hooks
    assert len({row.chain.key for row in plan_hooks}) == 1
    runner = HookRunner(ops, None)
    tokens, zeros = give(np.arange(len(hooks))), give(np.zeros(len(hooks), np.float32))
    step = runner.begin(plan, lambda: tokens)
    step.before_draw(give(logits), list(range(len(hooks))), give(logits), zeros)
    step.after_draw(tokens, zeros)
    effects, *_ = runner.end(step)()
    return [
        {
            (record := Record.of_key(key)).name: np.frombuffer(data, record.type.dtype).reshape(
                record.type.shape
            )
            for key, data in (effects[row].records.items() if row in effects else ())
        }
        for row in range(len(hooks))
    ]


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=True)


def scatter(function, start):
    def brute_force(size, indices, values):
        out = [start] * size
        for index, value in zip(indices.flat, values.flat, strict=True):
            if 0 <= index < size:
                out[index] = function(out[index], value)
        return np.array(out)

    return brute_force


def top_values(x, k, axis):
    return np.flip(np.sort(x, axis), axis).take(range(k), axis), None


def quantile(x, q, weights=None):
    return np.quantile(x, q, axis=-1, method="inverted_cdf", weights=weights)


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in xp.__all__ if hasattr(np, name)}
    | {
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "softmax": lambda x, axis: np.exp(log_softmax(x, axis)),
        "log_softmax": log_softmax,
        "entropy": lambda x, axis: -(np.exp(p := log_softmax(x, axis)) * p).sum(axis),
        "take": lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
        "scatter_add": scatter(operator.add, 0),
        "scatter_max": scatter(max, -np.inf),
        "top_k": top_values,
        "quantile": quantile,
        "hash": np.vectorize(xp.hash),
    }
)


def random_program(m, seed, inputs):
    """The same operations on traced values and on NumPy's, since it looks at types alone.

    Inputs are small multiples of a quarter. What may have been rounded goes to no comparison.
    """
    rng = random.Random(seed)
    exact, results = list(inputs), []

    def kind(x):
        return str(x.dtype).rstrip("0123456789")

    def pick(kinds="bool int float", like=None, ranked=False):
        fits = [x for x in exact if kind(x) in kinds and (x.ndim or not ranked)]
        if like is not None:
            fits = [x for x in fits if x.shape in (like.shape, (), like.shape[-1:])]
        return rng.choice(fits)

    def elementwise():
        a = pick("int float")
        b = pick("int float", a)
        name = rng.choice(["add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"])
        forms = [
            lambda: getattr(operator, name)(a, b),
            lambda: m.where(a > b, a - b, m.abs(-a) * 2),
            lambda: ~(a >= 1) ^ (b < a) & (a != 0) | (b == 2),
            lambda: m.maximum(a, b) + m.minimum(a, 1) * m.astype(pick("bool", a), m.float32),
            lambda: a // (m.abs(b) + 1) + a % 3,
            lambda: m.isfinite(a / b),
            lambda: m.astype(m.astype(a, m.int64), m.bool),
            lambda: (pick("int") << 2 >> 1) ** 3 & 29,
        ]
        value = rng.choice(forms)()
        return value if kind(value) == "bool" else m.clip(value, -40, 40)

    def rearranged():
        x = pick(ranked=True)
        axis = rng.randrange(-x.ndim, x.ndim)
        part = slice(rng.choice([None, 0, -1]), None, rng.choice([1, 2, -1, -3]))
        numbers = x * 1
        forms = [
            lambda: x[..., part],
            lambda: x[-1],
            lambda: x[None, part].T if x.ndim < 3 else x.T,
            lambda: m.reshape(x, (-1,)),
            lambda: m.concat([x, x[::-1]], axis=axis) if x.size < 5000 else x,
            lambda: m.stack([x, x], axis=axis) if x.ndim < 3 and x.size < 5000 else x,
            lambda: m.take(x, inputs[4], axis=axis) if x.size < 5000 else x,
            lambda: m.top_k(numbers, min(3, x.shape[axis]), axis)[0],
            lambda: getattr(m, rng.choice(["max", "min", "all", "any"]))(x, axis=axis),
            lambda: getattr(m, rng.choice(["argmax", "argmin"]))(x, axis=axis, keepdims=True) % 16,
            lambda: m.clip(m.sum(x, axis=rng.choice([None, axis, (0,)])), -40, 40),
            lambda: m.clip(m.cumulative_sum(numbers, axis=axis, include_initial=True), -40, 40),
            lambda: m.quantile(numbers, rng.choice([0, 0.25, 0.5, 1])),
            lambda: m.quantile(numbers, rng.choice([0.125, 0.75, 1]), weights=m.abs(numbers) + 1),
            lambda: m.clip(m.scatter_add(7, m.astype(numbers, m.int64), numbers), -40, 40),
            lambda: m.maximum(m.scatter_max(7, m.astype(numbers, m.int64), numbers), -9),
            lambda: m.clip(numbers @ m.full((x.shape[-1], 2), pick("int float", inputs[1])), -9, 9),
            lambda: m.clip(
                inputs[3] @ inputs[0][:5] + inputs[0][5:8] @ inputs[3] @ inputs[4], -9, 9
            ),
            lambda: m.arange(2, 9, 3) + m.full(3, 0.5),
        ]
        return rng.choice(forms)()

    def rounded():
        x = m.astype(pick("int float", ranked=True), m.float32)
        axis = rng.randrange(x.ndim)
        forms = [
            lambda: m.exp(x / 4) + m.sqrt(m.abs(x)) * m.sigmoid(x),
            lambda: m.tanh(x) - m.log(m.abs(x) + 1) + 1.5 ** (x / 8),
            lambda: m.mean(x, axis=axis) + m.std(x, axis=axis),
            lambda: getattr(m, rng.choice(["softmax", "log_softmax", "entropy"]))(x, axis),
            lambda: m.hash(inputs[2], m.astype(x, m.int64)),
        ]
        return rng.choice(forms)()

    for _ in range(9):
        exact.append(rng.choice([elementwise, rearranged])())
        results.append(exact[-1] if rng.random() < 0.7 else rounded())
    return results


@pytest.mark.parametrize("kind", KINDS)
def test_random_graphs_give_what_numpy_gives_for_each_row(kind):
    def hook(at, seed, data):
        results = random_program(xp, seed, [at.logits, *map(xp.asarray, data)])
        at.record(**{str(number): value for number, value in enumerate(results)})

    for seed in range(120 * FUZZ):
        rng = np.random.default_rng(seed)

        def quarters(*shape, rng=rng):
            return (rng.integers(-20, 20, shape) / 4).astype(np.float32)

        def data(rng=rng):
            small = rng.integers(-2, 9), quarters(3, 5), rng.integers(-2, 9, 5), rng.random() < 0.5
            return [quarters()[()], *small, quarters(2, VOCAB), quarters(VOCAB) > 0]

        # Some data is the same for all rows.
        shared, logits = data(), quarters(3, VOCAB)
        is_shared = rng.random(len(shared)) < 0.5
        rows = [
            [
                ours if same else own
                for ours, own, same in zip(shared, data(), is_shared, strict=True)
            ]
            for _ in logits
        ]
        hooks = [traced(Hook.logits(hook, seed=seed, data=row), SIZES) for row in rows]
        for found, own, row in zip(run(kind, hooks, logits), logits, rows, strict=True):
            with np.errstate(all="ignore"):
                expected = random_program(NUMPY, seed, [own, *map(np.asarray, row)])
            for number, wanted in enumerate(map(np.asarray, expected)):
                ours, where = found[str(number)], f"seed {seed}, result {number}"
                assert ours.shape == wanted.shape, where
                assert (ours.dtype == bool) == (wanted.dtype == bool), where
                np.testing.assert_allclose(ours * 1, wanted * 1, 2e-5, 2e-5, err_msg=where)


@pytest.mark.parametrize("kind", KINDS)
def test_the_edges_of_arithmetic_are_as_in_numpy(kind):
    edges = [np.nan, np.inf, -np.inf, 0, -1, 1e-30, 3e38, 88.6, 89, -87, -110]
    logits = np.resize(np.float32(edges), (1, VOCAB))
    with_gaps = np.where(np.arange(VOCAB) % 3, np.linspace(-9, 9, VOCAB), -np.inf).astype("f")
    lowest = -(1 << 63)

    def both(m, x, gaps, integers):
        return [
            *(m.exp(x), m.sigmoid(x), m.sqrt(x), m.log(x), m.isfinite(x), x != x, x / (x * 0)),
            *(m.maximum(x, 1), m.minimum(1, x), m.max(x), m.std(x), m.quantile(x, 0.5)),
            *(m.softmax(gaps, -1), m.log_softmax(gaps, -1), m.quantile(gaps, 0.2)),
            *(integers // 0, integers % 0, integers // -1, integers % -1, integers // -2),
        ]

    def hook(at):
        results = both(xp, at.logits, xp.asarray(with_gaps), xp.asarray([lowest, 7, -7]))
        at.record(**{str(number): value for number, value in enumerate(results)})
        at.record(entropy=xp.entropy(with_gaps), tenth=xp.quantile(xp.arange(2000.0), 0.1))

    (found,) = run(kind, [traced(Hook.logits(hook), SIZES)], logits)
    with np.errstate(all="ignore"):
        for number, wanted in enumerate(
            both(NUMPY, logits[0], with_gaps, np.array([lowest, 7, -7]))
        ):
            np.testing.assert_allclose(
                found[str(number)] * 1, wanted * 1, 1e-5, 1e-37, err_msg=number
            )
    finite = with_gaps[np.isfinite(with_gaps)]
    assert found["entropy"] == pytest.approx(NUMPY.entropy(finite, -1), rel=1e-5)
    assert found["tenth"] == 199


@pytest.mark.parametrize("kind", KINDS)
def test_the_sums_of_a_square_matrix_broadcast_along_its_rows(kind):
    def both(m, x):
        square = x[:600, None] * x[600:]
        return m.max(square - m.sum(square, axis=1), axis=1)

    logits = np.random.default_rng(0).integers(-9, 9, (1, VOCAB)).astype(np.float32)
    hook = Hook.logits(lambda at: at.record(found=both(xp, at.logits)))
    (records,) = run(kind, [traced(hook, SIZES)], logits)
    assert records["found"].tolist() == both(np, logits[0]).tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
def test_logprobs_have_a_floor_and_a_result_keeps_the_mask_and_is_checked(kind):
    def hook(at):
        at.record(logprobs=at.logprobs)
        return xp.sum(at.layer(0)) + (at.logprobs - at.logprobs)

    old = np.random.default_rng(0).normal(size=(5, VOCAB + 1)).astype("f")
    old[:, 8] = -np.inf
    old[4, -1] = np.nan
    fills = np.float32([[2], [np.inf], [np.nan], [-np.inf], [2]])
    normalisers = np.arange(5, dtype="f")
    ops, found = operations(kind), {}
    at = SimpleNamespace(
        stream=lambda: ops.upload(old)[:, 1:],
        model_logits=lambda: ops.upload(old)[:, 1:],
        normaliser=lambda: ops.upload(normalisers),
        layer=lambda _: ops.upload(np.pad(fills, [(0, 0), (0, 5)])),
        record=lambda value, name: found.update({name: value}),
        result=lambda value, is_sound: found.update(result=value, is_sound=is_sound),
    )
    program = Program(traced(Hook.logits(hook), SIZES).graph, ops)
    run_calls(program.before_draw, program.start(at, []))
    found = ops.download(found)()

    logprobs = np.maximum(old[:, 1:] - normalisers[:, None], -1e4)
    np.testing.assert_array_equal(found["logprobs"], logprobs)
    wanted = np.where(old[:, 1:] == -np.inf, -np.inf, fills + logprobs * 0)
    np.testing.assert_array_equal(found["result"], wanted)
    assert found["is_sound"].tolist() == [True, False, False, True, False]


def test_the_hash_is_that_of_the_contract():
    assert (xp.hash(0, 0), xp.hash(42, -1)) == (10946269 / 2**24, 15945705 / 2**24)
    assert xp._split_mix(0) == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_checker_lets_through_runs_on_long_vectors_and_has_the_type_that_it_said(kind):
    """`run` reads each record by that type."""
    for seed in range(40 * FUZZ):
        rng = random.Random(seed)
        built = random_graph(rng, ModelSizes(VOCAB, 0, 0))
        hooks = [Finished("random", built, random_data(random.Random(seed), built)) for _ in "ab"]
        found = run(kind, hooks, np.ones((2, VOCAB), np.float32))
        assert found[1].keys() == built.records.keys(), seed


def test_a_later_feed_wins_also_where_the_work_is_reordered():
    def hook(at):
        at.feed(xp.softmax(at.logits * 2)[:6] / xp.max(at.logits))
        at.feed(xp.full(6, 7.0))

    ops = operations("numba")
    program, fed = Program(traced(Hook.logits(hook), SIZES).graph, ops), []
    at = SimpleNamespace(stream=lambda: np.ones((1, VOCAB), "f"), feed=lambda x, *_: fed.append(x))
    data = [np.array([x]) if x is True else np.float32([x]) for x in (2, True, 7, True)]
    run_calls(program.before_draw, program.start(at, data))
    assert fed[-1].tolist() == [[7.0] * 6]


@pytest.mark.parametrize(
    "costly",
    [
        lambda m: [m[:, ::2] @ xp.full(1000, 1.0) for _ in range(40)],
        lambda m: [xp.entropy(xp.reshape(m, (-1, 2))) for _ in range(3)],
        lambda m: m % 3,
        lambda m: xp.quantile(xp.astype(m, xp.int64), 0.5),
    ],
)
def test_slow_work_counts_for_more_than_its_elements(costly):
    hook = Hook.logits(lambda at: at.record(x=len(costly(at.logits[:, None] * at.logits))))
    with pytest.raises(LimitExceeded, match="elements"):
        traced(hook, ModelSizes(2000, 0, 0))


def test_damaged_json_is_refused_by_name_or_is_sound():
    def hook(at):
        at.record(a=at.past("a", 2, 0.5)[0] + xp.sum(at.logits[2:9] * at.recent(7)))

    text = history.to_json([(3, HookList([traced(Hook.logits(hook), SIZES)]))])
    odd = [None, True, -1, 0, 2, 1 << 70, 1.5, "", "add", "x" * 999, [], [[]], [1, 1], {}, "\ud800"]
    rng, outcomes = random.Random(0), set()
    for _ in range(2000 * FUZZ):
        root = part = json.loads(text)
        while True:
            key = rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not (isinstance(part[key], list | dict) and part[key]) or rng.random() < 0.1:
                break
            part = part[key]
        part[key] = rng.choice(odd)
        try:
            parsed = history.History.of(history.parse(json.dumps(root), SIZES, {}.__getitem__))
            again = history.parse(parsed.to_json(), SIZES, {}.__getitem__)
            assert history.History.of(again).to_json() == parsed.to_json()
            outcomes.add("sound")
        except TartletError as refusal:
            assert len(str(refusal).encode()) < 400
            outcomes.add(refusal.kind)
    assert {"sound", "invalid-argument"} <= outcomes


def test_the_wit_names_every_operation():
    words = set(
        re.findall(r"\w+", (ROOT / "wit/hooks.wit").read_text().partition("Adds a node")[2])
    )
    assert graph._COUNTS.keys() - words == {"data"}
