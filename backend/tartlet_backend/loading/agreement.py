"""Holds each operation of a set of kernels against plain torch, in float32 on the CPU.

The inputs are random, in the model's own shapes, and reach each variant that serving will launch.
So this also compiles them all.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tartlet_backend.checkpoint.config import AttentionConfig
from tartlet_backend.checkpoint.layouts import RUN, Layout
from tartlet_backend.checkpoint.stored import as_stored
from tartlet_backend.graph.graph import checked_graph
from tartlet_backend.graph.types import FLOAT, ModelSizes, Node
from tartlet_backend.hooks.program import Program, run
from tartlet_backend.kernels.experts import Stack
from tartlet_backend.kernels.reference import Kernels, LoraSlots
from tartlet_backend.kv.page import RESERVED_BLOCKS
from tartlet_backend.layers.rope import Rope
from tartlet_backend.loading.random_quantized import random_quantized
from tartlet_backend.loading.recurrent_cases import RecurrentCases
from tartlet_backend.plan import StepPlan
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.plan.readouts import SAMPLER, Sampling
from tartlet_backend.protocol.layout import PAGE_SIZE
from tartlet_backend.sampling.arrays import LOGPROB

# Of the largest error, as a share of the largest number. Rounding gives about a fifth of it.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Where inputs are rounded to bytes. A product gets some that lose nothing by it, but experts can't.
BYTES_TOLERANCE = {"product": 3e-3, "experts": 0.06}
CPU = torch.device("cpu")
SAMPLINGS = [
    Sampling(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=1),
    Sampling(temperature=0.7, top_k=40, top_p=1.0, min_p=0.0, seed=2),
    Sampling(temperature=1.5, top_k=0, top_p=0.9, min_p=0.0, seed=3),
    Sampling(temperature=2.0, top_k=50, top_p=0.8, min_p=0.05, seed=2**64 - 1),
]
Outputs = Callable[[Kernels], list[Tensor]]


class Comparison(NamedTuple):
    name: str
    tolerance: float
    difference: Callable[[], float]  # Does the work. It may give NaN, which is within no tolerance.


def compare_operations(
    kernels: Kernels, vocab_size: int, rows: int = 3, context: int = 150
) -> Iterator[Comparison]:
    config = kernels.config
    cases = _Cases(kernels, vocab_size, rows, context)
    work: dict[str, Callable[[], Outputs]] = {
        "add_and_norm": cases.add_and_norm,
        "norm_in_place": cases.norm_in_place,
        "scale": cases.scale,
        "linear": cases.linear,
        "activate_and_mul": cases.activate_and_mul,
        "add_lora": cases.add_lora,
        "steer": cases.steer,
    }
    for number, kind in enumerate(config.attention_kinds):
        which = f", kind {number + 1}" * (len(config.attention_kinds) > 1)
        work[f"apply_rope_and_store{which}"] = partial(cases.apply_rope_and_store, kind)
        for chunks, length in kernels.attention_shapes(kind):
            name = f"attend{which}, {chunks} x {length} rows{', windowed' * kind.windowed}"
            work[name] = partial(cases.attend, kind, chunks, length)
    if config.states:
        work |= RecurrentCases(kernels).all()
    for count in (rows, 100) if config.experts else ():
        work[f"experts, {count} rows"] = partial(cases.mixture, count)
    work["draw"] = cases.draw
    work["hook operations"] = cases.hook_operations
    for name, case in work.items():
        yield Comparison(name, TOLERANCE[kernels.dtype], partial(cases.difference, case))
    yield from compare_quantized(kernels)


def compare_quantized(kernels: Kernels) -> Iterator[Comparison]:
    """For each of the config's layouts."""
    config = kernels.config
    cases = _Cases(kernels, vocab_size=0, rows=0, context=0)
    for layout in sorted(config.layouts):
        work = {"product": partial(cases.quantized_linear, layout)}
        if config.experts:
            work["experts"] = partial(cases.mixture, 4, layout)
        rounds = kernels.rounds_inputs and layout.values != "fp8"
        for name, case in work.items():
            tolerance = BYTES_TOLERANCE[name] if rounds else TOLERANCE[kernels.dtype]
            yield Comparison(f"{layout.name} {name}", tolerance, partial(cases.difference, case))


class _Cases:
    """Each case makes its inputs, and gives a function that runs any kernels on them."""

    def __init__(self, kernels: Kernels, vocab_size: int, rows: int, context: int) -> None:
        self._kernels = kernels
        self._config = kernels.config
        self._reference = Kernels(kernels.config, CPU, torch.float32)
        self._vocab_size = vocab_size
        self._rows = rows
        self._context = context
        self._generator = torch.Generator().manual_seed(0)

    @torch.inference_mode()
    def difference(self, case: Callable[[], Outputs]) -> float:
        outputs = case()
        pairs = zip(outputs(self._kernels), outputs(self._reference), strict=True)
        errors = [(a.cpu().float() - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs]
        return float(torch.stack(errors).max())

    def add_and_norm(self) -> Outputs:
        residual, update = self._random(2, self._rows, self._config.hidden)
        weight = self._random(self._config.hidden)

        def outputs(kernels: Kernels) -> list[Tensor]:
            stream = residual.to(kernels.device, copy=True)
            scale = weight.to(kernels.device)
            first = kernels.add_and_norm(stream, None, scale)
            second = kernels.add_and_norm(stream, self._give(kernels, update), scale)
            return [first, second, kernels.add_and_norm(stream, None, None), stream]

        return outputs

    def hook_operations(self) -> Outputs:
        """Those that pass over a whole vocabulary, as one graph."""
        width = max(2000, self._vocab_size)
        logits = (self._random(self._rows, width) * 3).numpy()
        nodes = [Node("logits"), Node("softmax", (0,)), Node("data", text=FLOAT), Node("log", (1,))]
        nodes += [Node("entropy", (0,)), Node("std", (3,), (0,)), Node("quantile", (0, 2))]
        nodes += [Node("maximum", (0, 5)), Node("logprobs"), Node("max", (0,))]
        nodes += [Node("record", (number,), (), str(number)) for number in range(3, len(nodes))]
        nodes += [Node("result", (3,))]
        graph = checked_graph(ModelSizes(width, 0, 0), None, tuple(nodes))

        def outputs(kernels: Kernels) -> list[Tensor]:
            operations = kernels.hook_operations()
            found: dict[str, Tensor] = {}
            at = SimpleNamespace(
                stream=lambda: operations.upload(logits),
                model_logits=lambda: operations.upload(logits),
                normaliser=lambda: operations.upload(logits[:, 0].copy()),
                record=lambda value, name: found.update({name: value}),
                result=lambda value, is_sound: found.update(result=value, is_sound=is_sound),
            )
            program = Program(graph, operations)
            run(program.before_draw, program.start(at, [operations.upload(np.array([0.3], FLOAT))]))
            return [operations.release(found[name]).float() for name in sorted(found)]

        return outputs

    def linear(self) -> Outputs:
        hidden = self._config.hidden
        x = self._random(self._rows, hidden)
        weight = self._random(77, hidden)
        bias = self._random(77)
        return lambda kernels: [
            kernels.linear(weight, bias)(x.to(kernels.device, kernels.input_dtype))
        ]

    def quantized_linear(self, layout: Layout) -> Outputs:
        x = torch.randint(-63, 64, (131, 512), generator=self._generator) / 32
        x[:, 0::RUN] = 127 / 32
        x[:, 1::RUN] = -x[:, 1::RUN].abs()  # So that no pair's sum is larger.
        weight = random_quantized(layout, 80, 512, self._generator)
        bias = 8 * self._random(80)

        def outputs(kernels: Kernels) -> list[Tensor]:
            linear = kernels.linear(weight, bias)
            given = x.to(kernels.device, kernels.input_dtype)
            # With a GPU's tensor cores: row by row, in a short tile, in two tall ones, and widened.
            return [linear(given[:rows]) for rows in (2, 3, 79, 131)]

        return outputs

    def norm_in_place(self) -> Outputs:
        x = self._random(self._rows, self._config.hidden + 24)
        weight = self._random(self._config.hidden)

        def outputs(kernels: Kernels) -> list[Tensor]:
            kernels.norm_in_place(given := self._give(kernels, x), weight.to(kernels.device), 16)
            return [given]

        return outputs

    def scale(self) -> Outputs:
        x = self._random(self._rows, self._config.hidden)

        def outputs(kernels: Kernels) -> list[Tensor]:
            kernels.scale(given := self._give(kernels, x), 0.22)
            return [given]

        return outputs

    def apply_rope_and_store(self, config: AttentionConfig) -> Outputs:
        rows = self._rows
        qkv = self._random(rows, config.count_heads(config.projections) * config.head_dim)
        norms = self._random(config.count_heads(config.head_norms), config.head_dim)
        slots = torch.arange(rows) * 7 + 2
        cos, sin = Rope(config.rotary, self._config.context_length, CPU)(slots * 11)

        def outputs(kernels: Kernels) -> list[Tensor]:
            device = kernels.device
            blocks = self._blocks(kernels, config, int(slots[-1]) // PAGE_SIZE + 1)
            head_norms = norms.to(device) if config.head_norms else None
            where = cos.to(device), sin.to(device), slots.to(device), blocks.flatten(0, 1)
            queries = kernels.apply_rope_and_store(
                self._give(kernels, qkv), head_norms, *where, config
            )
            return [queries, *kernels.by_token(blocks)]

        return outputs

    def activate_and_mul(self) -> Outputs:
        gate_up = 4 * self._random(self._rows, 2 * (self._config.intermediate or 64))
        return lambda kernels: [kernels.activate_and_mul(self._give(kernels, gate_up))]

    def mixture(self, rows: int, layout: Layout | None = None) -> Outputs:
        """With few and narrow experts. A backend's warm-up compiles for the model's own."""
        assert self._config.experts
        hidden, width = (256, 256) if layout else (200, 72)
        config = self._config.experts._replace(total=6, chosen=2, intermediate=width)
        x = self._random(rows, hidden)
        # Distinct, so that there is no tie.
        logits = torch.rand(rows, config.total, generator=self._generator).argsort() / 2
        x[1] = logits[1] = torch.nan  # It must reach no other row.
        shapes = (2 * config.intermediate, hidden), (hidden, config.intermediate)
        gate_up, down = (self._stack(layout, config.total, *shape) for shape in shapes)
        scales = self._random(config.total)

        def outputs(kernels: Kernels) -> list[Tensor]:
            mixture = kernels.mixture(config, (gate_up, down), scales.to(kernels.device))
            given = x.to(kernels.device, kernels.input_dtype), self._give(kernels, logits)
            out = mixture(*given)
            few = [mixture(*(each[:3] for each in given))[::2]] if layout else []
            return [out[:1], out[2:], *few]

        return outputs

    def add_lora(self) -> Outputs:
        hidden = self._config.hidden
        columns = 0, 40, 600, 617
        x = self._random(self._rows, hidden)
        product = self._random(self._rows, columns[-1])
        down = self._random(2, 3, 6, hidden) / 16
        up = self._random(2, 6, columns[-1])
        ranks = torch.tensor([[6, 0, 5], [1, 6, 3]])
        down[0, 1] = torch.nan  # It is past its rank, and so must reach no row.
        up[0, :, 40:600] = torch.nan
        slots = torch.arange(self._rows) % 3
        starts = torch.tensor(columns)

        def outputs(kernels: Kernels) -> list[Tensor]:
            device = kernels.device
            downs, ups = (each.to(device, kernels.lora_dtype) for each in (down, up))
            lora = LoraSlots(downs, ups, ranks.to(device), starts.to(device), columns)
            out = self._give(kernels, product)
            kernels.add_lora(out, x.to(device, kernels.input_dtype), slots.to(device), lora)
            return [out]

        return outputs

    def steer(self) -> Outputs:
        residual = self._random(self._rows, self._config.hidden)
        vectors = self._random(3, self._config.hidden)
        vectors[0] = 0
        slots = torch.arange(self._rows) % 3

        def outputs(kernels: Kernels) -> list[Tensor]:
            stream = residual.to(kernels.device, copy=True)
            kernels.steer(stream, slots.to(kernels.device), vectors.to(kernels.device))
            return [stream]

        return outputs

    def attend(self, config: AttentionConfig, chunks: int, length: int) -> Outputs:
        plan = _attention_plan(chunks, length, self._context)
        # The scores have about the same spread whatever the scale.
        spread = 2.0 ** round(math.log2(2 * config.head_dim**-0.5 / config.scale))
        queries = spread * self._random(plan.row_count, config.heads, config.head_dim)
        sinks = 4 + self._random(config.heads)
        count = int(plan.page_table.max() >> PAGE_SIZE) + 1
        cached = self._random(2, count, PAGE_SIZE, config.kv_heads, config.head_dim)
        cached[:, 0] = 0
        cached[:, RESERVED_BLOCKS, 1] = torch.nan  # It is hidden, and so must reach no row.

        def outputs(kernels: Kernels) -> list[Tensor]:
            blocks = self._blocks(kernels, config, count)
            for view, numbers in zip(kernels.by_token(blocks), cached, strict=True):
                view.copy_(numbers)
            given = self._give(kernels, queries)
            prepared = kernels.prepare_attention(plan)
            own_sinks = sinks.to(kernels.device) if config.has_sinks else None
            return [kernels.attend(given, blocks.flatten(0, 1), prepared, config, own_sinks)]

        return outputs

    def draw(self) -> Outputs:
        scores = 4 * torch.randn(len(SAMPLINGS), self._vocab_size, generator=self._generator)

        def outputs(kernels: Kernels) -> list[Tensor]:
            samplers = np.array([(*each, n) for n, each in enumerate(SAMPLINGS)], SAMPLER)
            tokens, results = kernels.sample(scores.to(kernels.device), samplers, self._vocab_size)
            # Bit by bit, since a token that is off by one is no small error.
            bits = (tokens.cpu()[:, None] >> torch.arange(32) & 1).float()
            return [bits, *results.T[LOGPROB:]]

        return outputs

    def _stack(self, layout: Layout | None, count: int, outputs: int, inputs: int) -> Stack:
        if layout:
            rows = random_quantized(layout, count * outputs, inputs, self._generator)
            weights = as_stored(rows.map(lambda x: x / 8 if x.is_floating_point() else x))
        else:
            weights = as_stored(self._random(count * outputs, inputs) / 8)
        return Stack(weights._replace(shape=(count, outputs, inputs)), self._random(count, outputs))

    def _random(self, *shape: int) -> Tensor:
        """Float32 numbers that the kernels' own precision holds exactly."""
        return torch.randn(shape, generator=self._generator).to(self._kernels.dtype).float()

    def _give(self, kernels: Kernels, product: Tensor) -> Tensor:
        """A copy, in the type in which those kernels' products give their results."""
        return product.to(kernels.device, kernels.product_dtype, copy=True)

    def _blocks(self, kernels: Kernels, config: AttentionConfig, count: int) -> Tensor:
        shape = count, PAGE_SIZE, 2, config.kv_heads, config.head_dim
        return torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)


def _attention_plan(chunks: int, length: int, context: int) -> StepPlan:
    """Forks of one context, whose pages are out of order and whose second token is hidden."""
    plan = PlanBuilder()
    pages = -(-(context + length) // PAGE_SIZE)
    blocks = [RESERVED_BLOCKS, *range(RESERVED_BLOCKS + pages - 1, RESERVED_BLOCKS, -1)]
    for chunk in range(chunks):
        end = context + length - chunk % (context // 2)
        for offset in range(end - length, end):
            plan.add_row(offset=offset, window_start=max(0, offset - 70))
        visible = [(1 << min(PAGE_SIZE, end - at)) - 1 for at in range(0, end, PAGE_SIZE)]
        visible[0] &= ~0b10
        plan.end_chunk(blocks[: len(visible)], visible)
    return plan.build()
