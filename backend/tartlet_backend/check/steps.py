"""Whole steps through the engine, in each way that it can run them.

Each scenario leaves transcripts of what the model gave. Another engine then scores the same tokens,
so a near-tie that sends a generation another way is no difference.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tartlet_backend.check.driver import Driver
from tartlet_backend.graph.graph import checked_graph
from tartlet_backend.graph.history import to_json
from tartlet_backend.graph.hooks import Hook, HookList
from tartlet_backend.graph.types import ModelSizes, Node
from tartlet_backend.loading.loader import Loaded
from tartlet_backend.protocol import Feature
from tartlet_backend.protocol import backend_pb2 as pb

# Small, so that inputs come in chunks and the pool can fill.
POOL_TOKENS = 384
STEP_TOKENS = 48
DRAWN = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1}


class Failed(Exception):
    """A scenario could not be played to its end."""


class Transcript(NamedTuple):
    tokens: list[int]
    indices: range  # After each of them, a token was chosen.
    chosen: list[int]
    logprobs: list[float]
    greedy: bool


class Scenarios:
    def __init__(self, loaded: Loaded) -> None:
        self._engine, self._info, self._executor, _ = loaded
        self._driver = Driver(self._engine)
        self._random = random.Random(0)

    def all(self) -> dict[str, Callable[[], list[Transcript]]]:
        """In order: each keeps what those before it have turned on."""
        recorded = {"triton": "CUDA graphs", "numba": "recorded layers"}.get(self._info.kernels)
        return {
            "reading input in chunks": self._reading,
            "decoding forks, a kernel at a time": self._eager,
            **({f"decoding with {recorded}": self._recorded} if recorded else {}),
            "decoding with overlapped steps": self._overlapped,
            "decoding with hooks": self._hooked,
            "swapping out and in": self._swapping,
            "saving and loading a snapshot": self._snapshot,
        }

    def play(self, scenario: Callable[[], list[Transcript]]) -> list[Transcript]:
        driver = self._driver
        pool = self._engine.scheduler.pool
        driver.run = driver.open_run()
        epoch = pool.epoch
        try:
            transcripts = scenario()
        finally:
            driver.send(close_run=driver.run)
        if pool.epoch != epoch:
            raise Failed("a step failed, and worked only when it was tried again")
        return transcripts

    def differences(self, transcripts: list[Transcript]) -> torch.Tensor:
        """For each chosen token, how far its log-probability is from what this engine gives."""
        driver = self._driver
        found = list[float]()
        for tokens, indices, chosen, logprobs, greedy in transcripts:
            sequence = driver.create(tokens)
            (own,) = self._finish(
                driver.forward(sequence, readouts=indices, targets=chosen, sampler={})
            )
            driver.send(drop=sequence)
            for theirs, same, best in zip(logprobs, own.target_logprobs, own.logprobs, strict=True):
                found.append(max(abs(theirs - same), abs(theirs - best) * greedy))
        return torch.tensor(found)

    def _reading(self) -> list[Transcript]:
        tokens = self._tokens(100)
        indices = range(4, len(tokens), 5)
        sequence = self._driver.create(tokens)
        (result,) = self._finish(self._driver.forward(sequence, readouts=indices, sampler={}))
        return [Transcript(tokens, indices, result.tokens[:], result.logprobs[:], greedy=True)]

    def _eager(self) -> list[Transcript]:
        self._engine.overlap = False
        return self._decode_forks()

    def _recorded(self) -> list[Transcript]:
        self._executor.record()
        return self._decode_forks()

    def _overlapped(self) -> list[Transcript]:
        self._engine.overlap = True
        return self._decode_forks()

    def _hooked(self) -> list[Transcript]:
        """They undo their own work, so the model's results must come through them unchanged."""
        model = ModelSizes.of(self._info)
        hooks: list[Hook] = []
        layers = [] if Feature.RESIDUAL in self._info.unsupported else [0, model.layers - 1]
        for layer in *layers, None:
            nodes = [
                Node("logits" if layer is None else "hidden"),
                Node("add", (0, 0)),
                Node("subtract", (1, 0)),
                Node("result", (2,)),
            ]
            nodes += [Node("max", (1,)), Node("record", (4,), text=str(len(hooks)))]
            hooks.append(Hook("check", checked_graph(model, layer, tuple(nodes)), ()))
        transcripts = self._decode_forks(to_json([(0, HookList(hooks))]))
        effects = (each for result in self._driver.results.values() for each in result.effects)
        if {len(each.records) for each in effects} != {len(hooks)}:
            raise Failed("a hook has not run")
        return transcripts

    def _swapping(self) -> list[Transcript]:
        driver = self._driver
        tokens = self._tokens(60)
        self._finish(driver.forward(sequence := driver.create(tokens)))
        for _ in range(POOL_TOKENS // 96):  # They take every block.
            self._finish(driver.forward(driver.create(self._tokens(96))))
        if not self._engine.scheduler.pool.swapped:
            raise Failed("nothing was swapped out")
        return self._generate([(sequence, tokens, {})])

    def _snapshot(self) -> list[Transcript]:
        driver = self._driver
        tokens = self._tokens(60)
        file = {"path": "check/snapshot"}
        state = {"tokens": tokens, "positions": range(len(tokens))}
        order = file | {"state": state, "space": 1 << 40}
        self._finish(driver.forward(driver.create(tokens), save=order))
        self._finish(driver.forward(loaded := driver.create(), load=file))
        return self._generate([(loaded, tokens, {})])

    def _decode_forks(self, hooks: str = "") -> list[Transcript]:
        driver = self._driver
        long = self._tokens(45)
        short = self._tokens(3)
        root = driver.create(long)
        driver.send(configure={"sequence": root, "hooks": hooks})
        driver.append(branch := driver.fork(root, 37), short)
        streams = [(root, long, {}), (branch, long[:37] + short, DRAWN)]
        return self._generate([*streams, (driver.create(short), short, {})])

    def _generate(self, streams: list[tuple[int, list[int], dict[str, Any]]]) -> list[Transcript]:
        """Each stream is a sequence, its tokens and a sampler. They end one after another."""
        requests = [
            self._driver.generate(sequence, 10 - 2 * number, sampler)
            for number, (sequence, _, sampler) in enumerate(streams)
        ]
        transcripts = []
        for (_, prompt, sampler), result in zip(streams, self._finish(*requests), strict=True):
            tokens = prompt + result.tokens[:-1]
            indices = range(len(prompt) - 1, len(tokens))
            transcripts.append(
                Transcript(tokens, indices, result.tokens[:], result.logprobs[:], not sampler)
            )
        return transcripts

    def _finish(self, *requests: int) -> list[pb.Progress]:
        results = self._driver.finish(*requests)
        if errors := [result.error.message for result in results if result.HasField("error")]:
            raise Failed(errors[0])
        return results

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._info.vocab_size), k=count)
