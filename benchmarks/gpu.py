"""The GPU table: inferlets on a daemon beside the hardware's limits, measured in the same run.

It uses random weights, and needs no network. A model's files go to the temporary folder. It is on
the GPU once at a time: in the daemon, then for the bare replay, then in transformers.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import host
import random_model
from harness import INFERLETS, alternate, daemon, prompts, report, seconds
from hooks import with_library
from on_transformers import check_greedy
from steady import Steady
from tartlet_backend.checkpoint.layouts import Q8_0, ROUNDINGS, RUN, Layout
from tartlet_backend.checkpoint.quantized import round_to
from tartlet_backend.kv.page import RESERVED_BLOCKS
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.device import release_memory
from tartlet_backend.loading.loader import load
from tartlet_backend.loading.sources import open_model
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol.layout import PAGE_SIZE

Row = dict[str, object]


def device_seconds(work: Callable[[], object], times: int) -> float:
    def repeat() -> None:
        for _ in range(times):
            work()
        torch.accelerator.is_available() and torch.accelerator.synchronize()

    repeat()
    return seconds(repeat) / times


class Table:
    """The rows of one model. Those within `serving` come first, then `replays`, then `check`."""

    def __init__(
        self, shape: dict, folder: Path, device: str, repeats: int, steps: int, quantize: str = ""
    ) -> None:
        self.folder = folder
        self.device = device
        self.repeats = repeats
        self.steps = steps
        self.quantize = quantize
        random_model.make(shape, folder, device)
        release_memory(torch.device(self.device))
        self.config = config = AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config)
        # How many numbers of each tensor a token reads. Of the embeddings that is next to none.
        self._read = {name: x.numel() for name, x in outline.named_parameters()}
        self._read["lm_head.weight"] = self._read.pop("model.embed_tokens.weight")
        for name in self._read:
            if ".experts." in name:
                self._read[name] *= config.num_experts_per_tok / config.num_experts
        self.weight_bytes = sum(n * self._itemsize(name) for name, n in self._read.items())

        self._attention_layers = sum(name.endswith("k_proj.weight") for name in self._read)
        self.token_bytes = 4 * self._attention_layers * config.num_key_value_heads * config.head_dim
        self.state_bytes = 0  # A step reads a recurrent layer's matrices, and writes them.
        if recurrent := config.num_hidden_layers - self._attention_layers:
            matrix = config.linear_key_head_dim * config.linear_value_head_dim
            self.state_bytes = 8 * recurrent * config.linear_num_value_heads * matrix
        self._data = torch.ones(int(min(self.weight_bytes, 2 << 30)) // 4, device=device)
        self._rates: dict[tuple[int, int], float] = {}  # Ours, by streams and context.
        self._outputs: list[tuple] = []  # For `check_greedy`.

    @cached_property
    def peer(self):
        """With the weights that the daemon has."""
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16)
        for name, weight in model.to(self.device).named_parameters():
            if layout := self._layout(name):
                weight.data.copy_(round_to(layout, weight.data).widen())
        return model.eval()

    @contextmanager
    def serving(self) -> Iterator[None]:
        settings = {"dtype": "bfloat16", "kernels": "fast", "prefix_cache_tokens": 0}
        settings |= {"kv_tokens": 65536, "quantize": self.quantize or None}
        settings |= {"states": 512} if self.state_bytes else {}
        with daemon(str(self.folder), device=self.device, **settings) as self.client:
            yield

    def decode(self, streams: int, context: int, **targets: float | None) -> Iterator[Row]:
        """A row for each peer among the targets. `context` is the mean over the steps."""
        batch, no_endings = prompts(streams, context - self.steps // 2), [[[]]] * streams
        peers = {
            "floor": partial(self._floor, streams, context),
            "transformers": partial(self._generate, batch),
        }
        with Steady(self.client, batch, no_endings) as ours:
            contenders = {"tartlet": partial(ours.rate, self.steps)}
            rates = alternate(contenders | {name: peers[name] for name in targets}, self.repeats)
        self._outputs.append((ours.first_prompt, ours.first_output, self.steps, "tartlet"))
        self._rates[streams, context] = rates["tartlet"]
        for name, target in targets.items():
            what = f"tokens/s, {streams} at {context}, to {name}"
            yield _row(what, rates["tartlet"], name, rates[name], target)

    def replays(self, all_streams: list[int], context: int, target: float) -> Iterator[Row]:
        """What `decode` has measured, beside the same graphs in this process."""
        tokens = max(all_streams) * context
        options = BackendOptions(str(self.folder), self.device, "bfloat16", tokens, kernels="fast")
        executor = load(
            Checkpoint.of(open_model(options.model), options), options, spool=None
        ).executor
        for group in executor.cache.groups:
            group.normal_()
        for streams in all_streams:
            rate = alternate({"": self._bare_replay(executor, streams, context)}, self.repeats)[""]
            what = f"tokens/s, {streams} at {context}, to replay"
            yield _row(what, self._rates[streams, context], "replay", rate, target)

    def check(self) -> None:
        """In float32 if that fits, since with random weights two sides that round drift apart."""
        release_memory(torch.device(self.device))
        size = self.peer.get_memory_footprint()
        if self.device == "cpu" or torch.cuda.mem_get_info()[0] > 1.5 * size + 8e9:
            self.peer.float()
        for output in self._outputs:
            check_greedy(self.peer, *output)
        print(f"{len(self._outputs)} outputs agree with transformers", file=sys.stderr)

    def picked(self, streams: int, context: int) -> Row:
        what = f"tokens/s, {streams} picked in the guest"
        return self._beside_plain(what, streams, context, {"way": "pass"}, target=0.7)

    def hooked(self, streams: int, context: int) -> Row:
        """Both sides sample."""
        what = f"tokens/s, {streams} with top-n-sigma"
        options = {"technique": "top_n_sigma"}
        inferlet = with_library(self.folder / "hooked")
        return self._beside_plain(what, streams, context, options, 0.97, inferlet, sigmas=1)

    def prefill(self, length: int, target: float | None = None) -> Row:
        config = self.config
        ref = self.client.upload(INFERLETS / "first_token.py")
        last = []
        matrices = sum(count for name, count in self._read.items() if ".layers." in name)
        attention = self._attention_layers * config.num_attention_heads * config.head_dim * length
        square = torch.randn(2 * length, 2 * length, dtype=torch.bfloat16, device=self.device)

        def ours() -> float:
            (prompt,) = prompts(1, length)
            time = seconds(lambda: last.append((prompt, [self.client.run(ref, prompt=prompt)])))
            return 2 * (matrices + attention) * length / time / 1e12

        def peak() -> float:
            return 2 * len(square) ** 3 / device_seconds(lambda: square @ square.T, 20) / 1e12

        rates = alternate({"ours": ours, "peak": peak}, self.repeats)
        self._outputs.append((*last[-1], 1, "the prefill"))
        return _row(f"TFLOP/s, prefill of {length}", rates["ours"], "peak", rates["peak"], target)

    def _beside_plain(
        self,
        what: str,
        streams: int,
        context: int,
        options: dict[str, str],
        target: float,
        inferlet: Path = INFERLETS / "steady.py",
        sigmas: float = 0,
    ) -> Row:
        """An inferlet with the options, beside itself without them."""
        batch, no_endings = prompts(streams, context - self.steps // 2), [[[]]] * streams
        begin = partial(Steady, self.client, batch, no_endings, inferlet=inferlet)
        with begin(**options) as ours, begin() as free:
            sides = {"ours": partial(ours.rate, self.steps), "free": partial(free.rate, self.steps)}
            rates = alternate(sides, self.repeats)
        self._outputs.append((ours.first_prompt, ours.first_output, self.steps, what, sigmas))
        return _row(what, rates["ours"], "generation", rates["free"], target)

    def _floor(self, streams: int, context: int) -> float:
        bandwidth = self._data.nbytes / device_seconds(self._data.sum, 20)
        stream_bytes = context * self.token_bytes + self.state_bytes
        return streams * bandwidth / (self.weight_bytes + streams * stream_bytes)

    def _layout(self, name: str) -> Layout | None:
        if not self.quantize or "norm" in name:
            return None
        return ROUNDINGS[self.quantize] if ".layers." in name else Q8_0

    def _itemsize(self, name: str) -> float:
        layout = self._layout(name)
        return layout.bits / 8 + 2 / RUN if layout else 2

    def _generate(self, batch: list[list[int]]) -> float:
        ids = torch.tensor(batch, device=self.device)

        def generate(count: int) -> None:
            lengths = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
            self.peer.generate(ids, attention_mask=torch.ones_like(ids), **lengths).cpu()

        decoding = seconds(partial(generate, self.steps + 1)) - seconds(partial(generate, 1))
        return len(batch) * self.steps / decoding

    def _bare_replay(self, executor, streams: int, context: int) -> Callable[[], float]:
        """Without new inputs, or anything read back."""
        pages = context // PAGE_SIZE
        last = context - 1
        builder = PlanBuilder()
        for row in range(streams):
            first = RESERVED_BLOCKS + row * pages
            builder.add_row(row, position=last, slot=(first + pages) * PAGE_SIZE - 1, offset=last)
            builder.add_readout(context)
            builder.end_chunk(list(range(first, first + pages)), [(1 << PAGE_SIZE) - 1] * pages)
        plan = builder.build()
        executor.run(plan)

        def step() -> None:
            if self.device == "cpu":
                return executor.run(plan)
            executor.replay.layers[streams, False]()
            executor.replay.heads[streams]()

        return lambda: streams / device_seconds(step, self.steps)


def _row(what: str, ours: float, peer: str, theirs: float, target: float | None) -> Row:
    row = {"what": what, "tartlet": ours, peer: theirs, "ratio": ours / theirs}
    return row | ({"target": target} if target else {})


def small_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=None, transformers=None)
        yield from table.decode(64, 256, floor=0.33, transformers=20)


def large_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=0.7)
        yield from table.decode(64, 256, floor=0.65)
        yield table.hooked(64, 256)
        yield table.picked(64, 256)
        yield table.prefill(4096, target=0.5)
        yield from table.decode(1, 16384, floor=0.6)
    yield from table.replays([1, 64], 256, target=0.95)


def quantized_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=0.45)
        yield from table.decode(64, 256, floor=None)
        yield table.prefill(4096)


def experts_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=0.45)
        yield table.prefill(4096)


def hybrid_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=None)
        yield from table.decode(64, 256, floor=None)
        yield table.prefill(4096)


class Model(NamedTuple):
    shape: dict
    rows: Callable[[Table], Iterator[Row]]
    gigabytes: int  # Of the GPU.
    quantize: str = ""


MODELS = {
    "0.6B": Model(random_model.QWEN3_06B, small_rows, 14),
    "8B": Model(random_model.LLAMA3_8B, large_rows, 32),
    "8B-int4": Model(random_model.LLAMA3_8B, quantized_rows, 32, "int4"),
    "hybrid": Model(random_model.QWEN3_5_08B, hybrid_rows, 20),
    "30B-A3B": Model(random_model.QWEN3_30B_A3B, experts_rows, 76),
}


def measure(names: list[str], repeats: int, steps: int) -> Iterator[Row]:
    for name in names:
        shape, rows, gigabytes, quantize = MODELS[name]
        if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
            print(f"{name} needs a GPU with {gigabytes} GB free, and is left out", file=sys.stderr)
            continue
        with TemporaryDirectory() as folder:
            table = Table(shape, Path(folder), "cuda", repeats, steps, quantize)
            yield from (row | {"model": name} for row in rows(table))
            table.check()
            del table
        release_memory(torch.device("cuda"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=list(MODELS))
    parser.add_argument("--quick", action="store_true", help="no 30B, and 64 steps in place of 256")
    options = parser.parse_args()
    names = options.only or [name for name in MODELS if not options.quick or name != "30B-A3B"]
    rows = measure(names, options.repeats, 64 if options.quick else 256)
    report(rows if options.only else chain(rows, host.rows(options.repeats)), options.json)
