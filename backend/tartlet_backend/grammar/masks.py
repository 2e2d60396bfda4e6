"""Which tokens a grammar allows next, through llguidance."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Protocol

from llguidance import LLMatcher

from tartlet_backend.grammar.lexicon import Lexicon
from tartlet_backend.process.panics import panics_as_value_errors
from tartlet_backend.protocol import TartletError
from tartlet_backend.protocol import backend_pb2 as pb

# Masks are made on the engine's thread, while all others wait. In CPU seconds of a tenant's step:
SECONDS_PER_STEP = 0.1  # Past this, its other requests with a grammar wait for a later step.
MOST_SECONDS = 2.0  # Past this, its request fails.
KEPT = 64  # Compiled grammars.
MOST_WAITING = 2  # Of a tenant's, to be compiled.
Compiled = Future[LLMatcher | str]


class Payer(Protocol):
    @property
    def tenant(self) -> object: ...

    def charge(self, seconds: float) -> None: ...


class Grammars:
    def __init__(self, info: pb.ModelInfo) -> None:
        self._info = info
        self.end_tokens = frozenset(info.stop_tokens)
        self._compiled: dict[str, Compiled] = {}  # The least recently used first.
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[Compiled, object] = {}  # With their tenants.
        # With this, nobody waits for a compilation. It wakes the engine, which makes the call.
        self.post: Callable[[Callable[[], object]], None] | None = None

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self._info)

    def compiled(self, grammar: str, payer: Payer, patiently: bool) -> Compiled | None:
        """Begins to compile it. `patiently`: unless too many wait for that already."""
        if not (future := self._compiled.pop(grammar, None)):
            if patiently and [*self._waiting.values()].count(payer.tenant) >= MOST_WAITING:
                return None
            future = self._begin(grammar, payer)
        self._compiled[grammar] = future
        if len(self._compiled) > KEPT:
            del self._compiled[next(iter(self._compiled))]
        return future

    def _begin(self, grammar: str, payer: Payer) -> Compiled:
        seconds = 0.0

        def timed() -> LLMatcher | str:
            nonlocal seconds
            began = time.thread_time()
            compiled = self._compile(grammar)
            seconds = time.thread_time() - began
            return compiled

        def settle(future: Compiled) -> None:
            del self._waiting[future]
            payer.charge(seconds)

        future = self._thread.submit(timed)
        if post := self.post:
            self._waiting[future] = payer.tenant
            future.add_done_callback(lambda done: post(partial(settle, done)))
        else:
            future.result()
        return future

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A matcher to copy, or why there is none."""
        try:
            with panics_as_value_errors():
                matcher = LLMatcher(self.lexicon.tokenizer, grammar, log_level=0)
                matcher.compute_bitmask()  # The first takes longest, and all copies gain from it.
        except Exception as error:  # The tokenizers library raises nothing more specific.
            return f"grammars can't be used with the tokenizer of {self._info.name}: {error}"
        return _fault(matcher) or matcher


class GrammarState:
    """A grammar over a sequence's tokens from `start` on.

    Its state follows from those tokens alone, so it needs no care when the sequence is truncated or
    a step is rolled back: the matcher is moved to whatever it is asked about.
    """

    def __init__(self, grammars: Grammars, grammar: str, start: int, payer: Payer) -> None:
        self._grammars = grammars
        self._payer = payer
        self.start = start
        self._grammar = grammar
        self._compiled: Compiled | None = None
        self._matcher: LLMatcher | None = None
        self._consumed: list[int] = []

    @property
    def ready(self) -> bool:
        """Until then, `mask` would wait."""
        self._compile(patiently=True)
        return self._compiled is not None and self._compiled.done()

    def copy(self) -> "GrammarState":
        grammar_state = copy.copy(self)
        grammar_state._matcher = self._matcher.deep_copy() if self._matcher else None
        grammar_state._consumed = self._consumed.copy()
        return grammar_state

    def mask(self, tokens: list[int], spent: float = 0) -> bytes | None:
        """A bit for each token that may follow. None once an end token has closed the grammar.

        `spent` is what the tenant has used of MOST_SECONDS.
        """
        deadline = time.thread_time() + MOST_SECONDS - spent
        if not self._grammars.end_tokens.isdisjoint(tokens):
            return None
        if self._matcher is None or self._matcher.is_error():
            self._compile(patiently=False)
            assert self._compiled
            if isinstance(compiled := self._compiled.result(), str):
                raise TartletError("invalid-argument", compiled)
            self._matcher = compiled.deep_copy()
            self._consumed = []
        matcher = self._matcher
        common = len(self._consumed)
        lexicon = self._grammars.lexicon
        if tokens[:common] != self._consumed:
            pairs = enumerate(zip(tokens, self._consumed, strict=False))
            common = next((n for n, (a, b) in pairs if a != b), len(tokens))
            matcher.rollback(len(self._consumed) - common)
        self._consumed = tokens[:common]
        for number, token in enumerate(tokens[common:], self.start + common):
            _check_time(deadline)
            if not matcher.is_error() and not lexicon.consume(matcher, token):
                message = f"the grammar doesn't allow token {token:,} at index {number:,}."
                raise TartletError("invalid-argument", message)
            self._consumed.append(token)
        _check_time(deadline)
        mask = lexicon.mask(matcher)
        if fault := _fault(matcher):
            raise TartletError("invalid-argument", fault)
        return mask

    def _compile(self, patiently: bool) -> None:
        if not self._compiled:
            self._compiled = self._grammars.compiled(self._grammar, self._payer, patiently)


def _fault(matcher: LLMatcher) -> str:
    if not matcher.is_error():
        return ""
    cause = matcher.get_error().partition("\n")[0][:500]
    if cause.startswith("NoExtension"):
        cause = "no text satisfies it."
    return f"the grammar can't go on: {cause}"


def _check_time(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise TartletError(
            "limit-exceeded",
            f"a run's grammars may take {MOST_SECONDS:g} seconds of one step. "
            "Simplify the grammar, or read out fewer tokens in one pass.",
        )
