"""Generations: decode loops that stay in the backend."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from tartlet_sdk import _check, _loop, _wit
from tartlet_sdk._errors import Busy, Cancelled
from tartlet_sdk._generated import OPEN, Generated
from tartlet_sdk._grammar import Grammar
from tartlet_sdk._graphs import records_of
from tartlet_sdk._reply import Reply, Step
from tartlet_sdk._sampler import Sampler, configure, split_top
from tartlet_sdk._sequence import Sequence

Stop = str | int | Iterable[str | int] | None
LOOK_BACK = 16  # Enough tokens to hold a <think> that the template has written.


class Stream:
    """Iterate it with `async for`. The context holds exactly the steps that it has yielded."""

    def __init__(
        self,
        sequence: Sequence,
        max_tokens: int | None,
        sampler: Sampler | None,
        stop: Stop,
        ignore_eos: bool,
        top: int,
        entropy: bool,
        grammar: Grammar | None,
        tools: Any,
        batched: bool,
    ) -> None:
        self._handle: Any = None
        sequence._check_open()
        handle = _wit.call(_wit.forward.Generation.create, sequence._handle)
        configure(handle, sampler, top, entropy)
        if max_tokens is not None:
            handle.set_max_tokens(_check.whole(max_tokens, "max_tokens"))
        _set_stops(handle, sequence, stop, ignore_eos)
        if grammar is not None:
            _check.instance(grammar, Grammar, "grammar")
            handle.set_grammar(grammar._handle)
        if batched:
            handle.set_batched(True)
        sequence._claim()
        sequence._flush()
        self._ticket = _wit.call(handle.start)

        self._handle = handle
        self._sequence = sequence
        self._tools = tools
        self._top = top
        self._entropy = entropy
        sequence._work = weakref.ref(self)
        self._before = sequence._tokens[-LOOK_BACK:]
        # A list for each field of Step. Most replies never need the objects.
        fields = 7 if sequence._hooked else 6 if entropy else 5 if top else 4
        self._columns: list[list[Any]] = [[] for _ in range(fields)]
        self._versions: list[int] = []  # Of the weights, for each step.
        sequence._generated = Generated(sequence._generated, len(sequence), OPEN, self._columns[3])
        self._yielded = self._cached_tokens = 0
        self._ending: tuple[str, str | int | None] | None = None
        self._awaited = self._interrupted = False

    def __repr__(self) -> str:
        return f"<Stream at step {self._yielded:,} of {self._sequence!r}>"

    @property
    def reply(self) -> Reply:
        """The steps yielded so far. Before the end, its `finish_reason` is `cancelled`."""
        columns = [column[: self._yielded] for column in self._columns]
        tokens, texts, logprobs = columns[:3]
        whole = self._yielded == len(self._columns[0])
        reason, stopped_by = (whole and self._ending) or ("cancelled", None)
        return Reply(
            "".join(texts),
            tokens.copy(),
            sum(logprobs),
            reason,
            stopped_by,
            self._cached_tokens,
            columns,
            self._versions[: self._yielded] or [self._sequence.model.weights_version],
            partial(self._sequence.model._split_reply, self._before, self._tools),
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        if self._interrupted:
            raise Cancelled("the stream was cancelled, because its context was changed or closed.")
        while self._yielded == len(self._columns[0]):
            if self._handle is None:
                raise StopAsyncIteration
            await self._read()
            if self._ending and self._yielded == len(self._columns[0]):
                self._end()
        if self._handle is None:
            raise StopAsyncIteration
        step = Step(*[column[self._yielded] for column in self._columns])
        step.weights_version = self._versions[self._yielded]
        self._yielded += 1
        self._sequence._tokens.append(step.token)
        if self._ending and self._yielded == len(self._columns[0]):
            self._end()
        return step

    async def aclose(self) -> None:
        """Stops generating now. So does dropping the stream, or changing its context."""
        self._end()

    def __del__(self) -> None:
        self._end()

    async def _collect(self) -> Reply:
        """All steps at once, or none."""
        try:
            while not self._ending:
                await self._read()
            self._yielded = len(self._columns[0])
            self._sequence._tokens += self._columns[0]
        finally:
            self._end()
        return self.reply

    async def _read(self) -> None:
        if self._awaited:
            raise Busy("another task is reading this stream.")
        self._awaited = True
        try:
            await _loop.ready(self._ticket)
            if (handle := self._handle) is None:
                return
            versioned = _wit.call(handle.read_versioned)
        except BaseException:
            self._end()
            raise
        finally:
            self._awaited = False
        steps = versioned.steps
        samples = steps.samples
        count = len(steps.texts)
        self._versions += versioned.weights_versions or [0] * count
        new = [samples.tokens, steps.texts, samples.logprobs, samples.sampled_logprobs]
        if len(self._columns) > 4:
            new.append(
                split_top(handle.top(), self._top) if self._top else [[] for _ in steps.texts]
            )
        if len(self._columns) > 5:
            new.append(handle.entropies() if self._entropy else [None] * count)
        if len(self._columns) > 6:
            new.append(records_of(handle.records(), count))
        if not self._columns[0]:
            self._cached_tokens = handle.cached_tokens()
        for column, values in zip(self._columns, new, strict=True):
            column += values
        self._sequence._held += count
        if steps.finished:
            reason = handle.finish_reason()
            self._ending = reason, self._stopped_by(handle) if reason == "stop" else None

    def _stopped_by(self, handle: Any) -> str | int:
        hook = self._sequence._hooked and handle.stop_hook()
        cause: str | int = handle.stop_string() or (
            f"hook:{hook}" if hook else self._columns[0][-1]
        )
        return cause

    def _yield_to_change(self) -> bool:
        if not self._awaited:
            self._interrupted = True
            self._end()
        return not self._awaited

    def _end(self) -> None:
        """Cancels what still runs, and takes back the steps that were not yielded."""
        if self._handle is not None:
            handle = self._handle
            self._handle = None
            _wit.drop(handle)
            _loop.forget(self._ticket)
            self._sequence._work = None
            self._sequence._cut(len(self._sequence))


def _set_stops(handle: Any, sequence: Sequence, stop: Stop, ignore_eos: bool) -> None:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    strings = [_check.text(s, "a stop string") for s in stops if isinstance(s, str)]
    tokens = [_check.whole(s, "stop") for s in stops if s is not None and not isinstance(s, str)]
    if strings:
        _wit.call(handle.set_stop_strings, strings)
    if tokens or ignore_eos:
        ends = [] if ignore_eos else sequence.model.stop_tokens
        _wit.call(handle.set_stop_tokens, tokens + ends)
