"""The GPU table: inferlets on a daemon beside the hardware's limits, measured in the same run.

It uses random weights, and needs no network. The 8B shape needs 32 GB on the GPU and 16 on disk.
It is on the GPU once at a time: in the daemon, then for the bare replay, then in transformers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import host
import random_model
from harness import INFERLETS, alternate, daemon, parse_options, prompts, report, seconds
from on_transformers import check_greedy
from steady import Steady
from tartlet_backend.kv.page import RESERVED_BLOCKS
from tartlet_backend.loading.checkpoint import Checkpoint
from tartlet_backend.loading.device import release_memory
from tartlet_backend.loading.loader import load
from tartlet_backend.loading.sources import open_model
from tartlet_backend.plan.builder import PlanBuilder
from tartlet_backend.protocol import BackendOptions
from tartlet_backend.protocol.layout import PAGE_SIZE

Row = dict[str, object]
LARGE_BYTES = 32e9


def device_seconds(work: Callable[[], object], times: int) -> float:
    def repeat() -> None:
        for _ in range(times):
            work()
        torch.accelerator.is_available() and torch.accelerator.synchronize()

    repeat()
    return seconds(repeat) / times


class Table:
    """The rows of one model. Those within `serving` come first, then `replays`, then `check`."""

    def __init__(self, shape: dict, folder: Path, device: str, repeats: int, steps: int) -> None:
        self.folder = folder
        self.device = device
        self.repeats = repeats
        self.steps = steps
        random_model.make(shape, folder, device)
        release_memory(torch.device(self.device))
        self.config = config = AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            self._outline = AutoModelForCausalLM.from_config(config)
        embeddings = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
        self.weight_bytes = 2 * (self._outline.num_parameters() - embeddings)
        self.token_bytes = (
            4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        )
        self._data = torch.ones(min(self.weight_bytes, 2 << 30) // 4, device=device)
        self._rates: dict[tuple[int, int], float] = {}  # Ours, by streams and context.
        self._outputs: list[tuple[list[int], list[int], int, str]] = []

    @cached_property
    def peer(self):
        model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16)
        return model.to(self.device).eval()

    @contextmanager
    def serving(self) -> Iterator[None]:
        settings = {"dtype": "bfloat16", "kv_tokens": 65536, "prefix_cache_tokens": 0}
        with daemon(
            str(self.folder), device=self.device, kernels="fast", **settings
        ) as self.client:
            yield

    def decode(self, streams: int, context: int, **targets: float) -> Iterator[Row]:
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
        release_memory(torch.device(self.device))
        for output in self._outputs:
            check_greedy(self.peer, *output)
        print(f"{len(self._outputs)} outputs agree with transformers", file=sys.stderr)

    def picked(self, streams: int, context: int) -> Row:
        batch, no_endings = prompts(streams, context - self.steps // 2), [[[]]] * streams
        with (
            Steady(self.client, batch, no_endings, way="pass") as ours,
            Steady(self.client, batch, no_endings) as free,
        ):
            sides = {"ours": partial(ours.rate, self.steps), "free": partial(free.rate, self.steps)}
            rates = alternate(sides, self.repeats)
        self._outputs.append((ours.first_prompt, ours.first_output, self.steps, "the guest's loop"))
        what = f"tokens/s, {streams} picked in the guest"
        return _row(what, rates["ours"], "generation", rates["free"], 0.7)

    def prefill(self, length: int) -> Row:
        config = self.config
        ref = self.client.upload(INFERLETS / "first_token.py")
        last = []
        matrices = sum(x.numel() for x in self._outline.model.layers.parameters() if x.dim() == 2)
        attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length
        square = torch.randn(2 * length, 2 * length, dtype=torch.bfloat16, device=self.device)

        def ours() -> float:
            (prompt,) = prompts(1, length)
            time = seconds(lambda: last.append((prompt, [self.client.run(ref, prompt=prompt)])))
            return 2 * (matrices + attention) * length / time / 1e12

        def peak() -> float:
            return 2 * len(square) ** 3 / device_seconds(lambda: square @ square.T, 20) / 1e12

        rates = alternate({"ours": ours, "peak": peak}, self.repeats)
        self._outputs.append((*last[-1], 1, "the prefill"))
        return _row(f"TFLOP/s, prefill of {length}", rates["ours"], "peak", rates["peak"], 0.5)

    def _floor(self, streams: int, context: int) -> float:
        bandwidth = self._data.nbytes / device_seconds(self._data.sum, 20)
        return streams * bandwidth / (self.weight_bytes + streams * context * self.token_bytes)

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


def _row(what: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    return {"what": what, "tartlet": ours, peer: theirs, "ratio": ours / theirs, "target": target}


def small_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(64, 256, floor=0.33, transformers=20)


def large_rows(table: Table) -> Iterator[Row]:
    with table.serving():
        yield from table.decode(1, 256, floor=0.7)
        yield from table.decode(64, 256, floor=0.65)
        yield table.picked(64, 256)
        yield table.prefill(4096)
        yield from table.decode(1, 16384, floor=0.6)
    yield from table.replays([1, 64], 256, target=0.95)


def measure(repeats: int, steps: int) -> Iterator[Row]:
    models = []
    if not torch.cuda.is_available():
        print("there is no GPU, so only the host's cost is measured", file=sys.stderr)
    else:
        models.append(("0.6B", random_model.QWEN3_06B, small_rows))
        if torch.cuda.mem_get_info()[0] >= LARGE_BYTES:
            models.append(("8B", random_model.LLAMA3_8B, large_rows))
        else:
            print("the 8B shape needs 32 GB on the GPU, and is left out", file=sys.stderr)
    for name, shape, rows in models:
        with TemporaryDirectory() as folder:
            table = Table(shape, Path(folder), "cuda", repeats, steps)
            yield from (row | {"model": name} for row in rows(table))
            table.check()
            del table
    yield from host.rows(repeats)


if __name__ == "__main__":
    options = parse_options(__doc__, quick="64 steps for each measurement, in place of 256")
    report(measure(options.repeats, 64 if options.quick else 256), options.json)
