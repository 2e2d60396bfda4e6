"""The `sampling` interface."""

import math
from asyncio import Future, ensure_future
from collections.abc import Callable

from tartlet.errors import invalid
from tartlet.files import json_size
from tartlet.host.run import INLINE_BYTES, Resource, Run, may_block
from tartlet_backend.protocol import backend_pb2 as pb


class Sampler(Resource):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._options = pb.Sampler(temperature=1.0, top_p=1.0)

    @staticmethod
    def create(run: Run) -> "Sampler":
        return Sampler(run)

    def set_temperature(self, temperature: float) -> None:
        if not 0 <= temperature < math.inf:
            raise invalid(f"temperature is {temperature}, but must be finite and 0 or more.")
        self._options.temperature = temperature

    def set_top_k(self, k: int) -> None:
        self._options.top_k = k

    def set_top_p(self, p: float) -> None:
        if not 0 < p <= 1:
            raise invalid(f"top_p is {p}, but must be above 0 and at most 1.")
        self._options.top_p = p

    def set_min_p(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise invalid(f"min_p is {p}, but must be from 0 to 1.")
        self._options.min_p = p

    def set_seed(self, seed: int) -> None:
        self._options.seed = seed

    def set_repetition_penalty(self, penalty: float) -> None:
        if not _bounded(penalty, "repetition_penalty") > 0:
            raise invalid(f"repetition_penalty is {penalty}, but must be above 0.")
        self._options.shaping.repetition_penalty = 0 if penalty == 1 else max(penalty, 1e-6)

    def set_frequency_penalty(self, penalty: float) -> None:
        self._options.shaping.frequency_penalty = _bounded(penalty, "frequency_penalty")

    def set_presence_penalty(self, penalty: float) -> None:
        self._options.shaping.presence_penalty = _bounded(penalty, "presence_penalty")

    def set_count_from(self, index: int) -> None:
        self._options.shaping.count_from = index

    def set_bias(self, tokens: list[int], biases: list[float]) -> None:
        if len(tokens) != len(biases):
            raise invalid(f"there are {len(biases):,} biases for {len(tokens):,} tokens.")
        summed: dict[int, float] = {}  # The backend goes through them at every step.
        for token, bias in zip(tokens, biases, strict=True):
            summed[token] = summed.get(token, 0) + _bounded(bias, "a bias")
        self._options.shaping.biases[:] = summed.values()
        self._options.shaping.bias_tokens[:] = summed

    def set_allowed(self, tokens: list[int]) -> None:
        if not tokens:
            raise invalid("allowed is empty, so no token could be drawn.")
        self._options.shaping.allowed[:] = set(tokens)

    def set_banned(self, tokens: list[int]) -> None:
        self._options.shaping.banned[:] = set(tokens)

    def set_min_tokens(self, count: int) -> None:
        self._options.shaping.min_tokens = count

    def snapshot(self) -> pb.Sampler:
        options = pb.Sampler()
        options.CopyFrom(self._options)
        return options


class Grammar(Resource):
    def __init__(self, run: Run, text: str) -> None:
        self._portion = run.allowance.take(len(text))
        super().__init__(run)
        self.text = text

    @staticmethod
    @may_block
    def json(run: Run, schema: str) -> "Grammar | Future[Grammar]":
        return _compile(run, "from_schema", schema, json_size(schema))

    @staticmethod
    @may_block
    def regex(run: Run, pattern: str) -> "Grammar | Future[Grammar]":
        return _compile(run, "from_regex", pattern, len(pattern))

    @staticmethod
    @may_block
    def choice(run: Run, options: list[str]) -> "Grammar | Future[Grammar]":
        return _compile(run, "from_choice", options, sum(map(len, options)) + len(options))

    @staticmethod
    @may_block
    def lark(run: Run, text: str) -> "Grammar | Future[Grammar]":
        return _compile(run, "from_lark", text, len(text))


def _compile(run: Run, how: str, source: object, size: int) -> Grammar | Future[Grammar]:
    def work() -> str:
        from tartlet.text import grammar  # Most workers never need its libraries.

        convert: Callable[[object], str] = getattr(grammar, how)
        return convert(source)

    async def when_done(text: Future[str]) -> Grammar:
        return Grammar(run, await text)  # Not in the thread: this changes the run's resources.

    # Always in a thread: even a short grammar can take long.
    text = run.offload(max(size, INLINE_BYTES + 1), work)
    return Grammar(run, text) if isinstance(text, str) else ensure_future(when_done(text))


def _bounded(value: float, name: str) -> float:
    if not abs(value) <= 1e20:
        raise invalid(f"{name} is {value}, but must be finite, and at most 1e20 in size.")
    return value
