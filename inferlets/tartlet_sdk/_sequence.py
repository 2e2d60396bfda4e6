"""Token histories and their pages."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from types import NoneType
from typing import Any, Protocol, Self

from tartlet_sdk import _check, _loop, _wit
from tartlet_sdk._errors import Busy, Closed, InvalidArgument, LimitExceeded
from tartlet_sdk._fixed import Fixed
from tartlet_sdk._generated import Generated, generated_before, rewritten_from
from tartlet_sdk._grammar import Grammar
from tartlet_sdk._graphs import graphs_of
from tartlet_sdk._hook import Hook
from tartlet_sdk._model import Model, resolve


class Work(Protocol):
    """A pass or a generation that runs on a sequence."""

    def _yield_to_change(self) -> bool:
        """Cancels the work if it was abandoned, and says whether it was."""


class _Hold:
    def _yield_to_change(self) -> bool:
        return False


def _vectors(steering: Any) -> dict[int, list[float]]:
    if steering is None:
        return {}
    _check.instance(steering, Mapping, "steering")
    return {
        _check.whole(layer, "a layer"): _check.floats(vector, "a steering vector")
        for layer, vector in steering.items()
    }


def steering_key(steering: Any) -> dict[int, int]:
    """Enough to know a steering again, without keeping its vectors."""
    return {layer: hash(tuple(vector)) for layer, vector in _vectors(steering).items()}


class Adapter(Fixed):
    """Reads as the exact version, unless the user has assigned a value."""

    def __init__(self) -> None:
        super().__init__(str, NoneType)

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None or self._name in vars(instance) or not hasattr(instance, "_made_with"):
            return super().__get__(instance, owner)
        return instance._exact_adapter

    def _is_in_effect(self, value: Any, instance: Any) -> bool:
        return value == instance._exact_adapter or super()._is_in_effect(value, instance)


class NoHooks(Fixed):
    """Refuses `context.hooks = [...]`, which would do nothing. Other values are the user's own."""

    def _is_option(self, value: Any) -> bool:
        if isinstance(value, list | tuple) and any(isinstance(each, Hook) for each in value):
            raise InvalidArgument("assigning `hooks` would change nothing. Call `set_hooks`.")
        return False


class Page(_wit.Immutable):
    """An immutable view of one page of a sequence. It keeps the page alive."""

    def __init__(self, model: Model, handle: Any) -> None:
        self._model = model
        self._handle = handle

    def __repr__(self) -> str:
        return f"<Page of {len(self.tokens)} tokens, {sum(self.visible)} visible>"

    @property
    def tokens(self) -> list[int]:
        return list(self._handle.tokens())

    @property
    def positions(self) -> list[int]:
        return list(self._handle.positions())

    @property
    def visible(self) -> list[bool]:
        return list(self._handle.visible())


class Sequence:
    """Tokens and their KV, with no notion of text or turns. A `Pass` computes them."""

    adapter = Adapter()
    steering = Fixed(Mapping, list, tuple, NoneType, key=steering_key)
    hooks = NoHooks()
    _hooked = False  # It may have hooks. Without, no call asks the host for their records.
    _exact_adapter: str | None = None
    _generated: Generated | None = None
    _trace_number = 0  # Known once it is closed or annotated.

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        priority: int | None = None,
        prefix_cache: bool = True,
        adapter: str | None = None,
        steering: Mapping[int, Iterable[float]] | None = None,
        hooks: Iterable[Hook] | None = None,
    ) -> None:
        model = resolve(model)
        self._adopt(model, _wit.call(_wit.kv.Sequence.create, model._handle), [], packed=True)
        if priority is not None:
            self.set_priority(priority)
        if not prefix_cache:
            self._handle.set_prefix_cache(False)
        if adapter is not None:
            _wit.call(self._handle.set_adapter, _check.text(adapter, "adapter"))
            self._exact_adapter = self._handle.adapter()
        for layer, vector in (vectors := _vectors(steering)).items():
            _wit.call(self._handle.set_steering, layer, vector)
        if hooks is not None:
            self._set_hooks(hooks)
        self._made_with: dict[str, Any] = {"adapter": adapter, "steering": steering_key(vectors)}

    @classmethod
    def join(cls, pages: Iterable[Page]) -> Self:
        """A sequence of these pages, without a copy. They keep their positions and visibility."""
        pages = list(pages)
        for page in pages:
            _check.instance(page, Page, "each page")
        handle = _wit.call(_wit.kv.Sequence.join, [page._handle for page in pages])
        return cls._around(pages[0]._model, handle)

    @classmethod
    async def load(
        cls, name: str, model: Model | str | None = None, expect: Iterable[int] | None = None
    ) -> Self:
        """Restores a snapshot. With `expect`, its tokens must be a prefix of those."""
        return (await cls._load(name, model, expect))[0]

    @classmethod
    async def take(cls, name: str, model: Model | str | None = None) -> Self:
        """A fork of what is shared under a name."""
        return (await cls._take(name, model))[0]

    @staticmethod
    def unshare(name: str, model: Model | str | None = None) -> None:
        """Ends a share before its time, if there is one."""
        _wit.call(_wit.kv.unshare, resolve(model)._handle, _check.text(name, "name"))

    @classmethod
    async def _load(
        cls, name: str, model: Model | str | None, expect: Iterable[int] | None
    ) -> tuple[Self, str]:
        tokens = None if expect is None else _check.wholes(expect, "expect")
        return await cls._fetch(_wit.kv.Sequence.load, name, resolve(model), tokens)

    @classmethod
    async def _take(cls, name: str, model: Model | str | None) -> tuple[Self, str]:
        return await cls._fetch(_wit.kv.Sequence.take, name, resolve(model))

    @classmethod
    async def _fetch(cls, start: Any, name: str, model: Model, *more: Any) -> tuple[Self, str]:
        with _wit.call(start, model._handle, _check.text(name, "name"), *more) as pending:
            return cls._around(model, await _loop.answer(pending)), pending.note()

    @classmethod
    def _around(cls, model: Model, handle: Any) -> Self:
        sequence = cls.__new__(cls)
        sequence._adopt(model, handle, handle.tokens(), packed=False)
        sequence._hooked = handle.has_hooks()
        sequence._exact_adapter = handle.adapter()
        sequence._made_with = {}  # Only the host knows.
        return sequence

    def _adopt(self, model: Model, handle: Any, tokens: list[int], packed: bool) -> None:
        self.model = model
        self._handle = handle
        self._tokens = tokens
        # Its pages are full and its positions count from 0, so its length says whether it fits.
        self._packed = packed
        # How many tokens the host has. Fewer while appended ones wait to travel with the next
        # pass, which saves a host call; more while a stream has steps that it has not yet yielded.
        self._held = len(tokens)
        self._work: weakref.ref[Work] | None = None

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._summary()}>"

    def append(self, tokens: Iterable[int]) -> Self:
        ids = _check.tokens(tokens, self.model.vocab_size)
        model = self.model
        self._claim()
        if (length := len(self._tokens) + len(ids)) > model._known_to_fit or not self._packed:
            _wit.call(self._handle.append, self._tokens[self._held :] + ids)
            self._held = length
            if self._packed:
                filled = length + -length % model.page_size  # Memory is limited in pages.
                model._known_to_fit = min(filled, model.context_length)
        self._tokens += ids
        return self

    def fork(self) -> "Sequence":
        """A branch that shares all pages, and copies one only when it writes to it."""
        self._flush()
        branch = Sequence.__new__(Sequence)
        branch._adopt(self.model, _wit.call(self._handle.fork), self._tokens.copy(), self._packed)
        branch._made_with = self._made_with
        branch._hooked = self._hooked
        branch._exact_adapter = self._exact_adapter
        branch._generated = generated_before(self._generated, len(self._tokens))
        if self._held > len(self._tokens):
            branch._handle.truncate(len(self._tokens))
        return branch

    def truncate(self, length: int) -> Self:
        """Keeps the first `length` tokens."""
        _check.whole(length, "length", len(self._tokens))
        self._claim()
        self._cut(length)
        return self

    def set_priority(self, priority: int) -> Self:
        """From 0 to 255, higher first. Later forks inherit it."""
        self._check_open()
        self._handle.set_priority(_check.whole(priority, "priority", 255))
        return self

    def annotate(
        self, *, label: str | None = None, score: float | None = None, chosen: bool | None = None
    ) -> Self:
        """Marks its present end for those who watch the run. It may be closed already."""
        fields = (
            None if label is None else _check.text(label, "label"),
            None if score is None else _check.number(score, "score"),
            None if chosen is None else _check.switch(chosen, "chosen"),
        )
        if self._handle is not None:
            self._trace_number = self._handle.trace_number()
            if self._trace_number:
                with suppress(LimitExceeded):  # Without a trace, these tokens would need no room.
                    self._flush()
        if self._trace_number:
            _wit.call(_wit.kv.annotate, self._trace_number, *fields)
        return self

    def constrain(self, grammar: Grammar | None) -> Self:
        """From here on, up to an end token, samples follow the grammar. None ends that."""
        if grammar is not None:
            _check.instance(grammar, Grammar, "grammar")
        self._claim()
        self._flush()
        _wit.call(self._handle.set_grammar, grammar._handle if grammar else None)
        return self

    def set_hooks(self, hooks: Iterable[Hook]) -> Self:
        """Replaces its hooks. Residual hooks belong to the tokens appended from now on."""
        self._set_hooks(hooks)
        return self

    def _set_hooks(self, hooks: Iterable[Hook]) -> None:
        graphs = graphs_of(hooks, self.model)
        self._claim()
        self._flush()
        _wit.call(self._handle.set_hooks, graphs)
        self._hooked = self._hooked or bool(graphs)

    def hide(self, start: int, stop: int) -> Self:
        """Later tokens don't see that range. Indices stay, and pages hidden whole go back."""
        _check.whole(start, "start", _check.whole(stop, "stop", len(self)))
        self._claim()
        if start < stop:
            self._flush()
            _wit.call(self._handle.hide, start, stop)
            self._packed = False
        return self

    def pages(self) -> list[Page]:
        """The pages that have a visible token."""
        with self.fork() as branch:
            return [Page(self.model, handle) for handle in _wit.call(branch._handle.pages)]

    async def compact(self, keep: Iterable[int], renumber: bool = False) -> Self:
        """Keeps only the tokens at these ascending indices, in as few pages as they need.

        With `renumber`, their keys are rotated to the positions 0, 1, 2 and so on.
        """
        indices = _check.wholes(keep, "keep")
        renumber = _check.switch(renumber, "renumber")
        if any(a >= b for a, b in pairwise([*indices, len(self)])):
            raise InvalidArgument(f"the indices to keep must ascend, and be below {len(self):,}.")
        self._claim()
        self._flush()
        hold = _Hold()
        self._work = weakref.ref(hold)
        try:
            with _wit.call(self._handle.compact, indices, renumber) as pending:
                handle = await _loop.answer(pending)
        finally:
            self._work = None
        self._check_open()
        _wit.drop(self._handle)
        self._adopt(self.model, handle, [self._tokens[index] for index in indices], renumber)
        self._generated = None
        return self

    async def save(self, name: str) -> None:
        """Writes a durable snapshot, in place of any of that name."""
        await self._export("save", name, "")

    async def share(self, name: str, ttl: float = 600) -> None:
        """Lets other runs `take` these pages, without a copy, for `ttl` seconds."""
        await self._export("share", name, "", _check.number(ttl, "ttl"))

    async def _export(self, method: str, name: str, note: str, *more: Any) -> None:
        with self.fork() as branch:
            pending = _wit.call(
                getattr(branch._handle, method), _check.text(name, "name"), note, *more
            )
        with pending:
            await _loop.answer(pending)

    def close(self) -> None:
        """Returns the pages now. Closing again is harmless, and so is never closing."""
        if self._handle is not None:
            if self._work and (work := self._work()):
                work._yield_to_change()
            handle = self._handle
            self._handle = None
            self._trace_number = handle.trace_number()
            _wit.drop(handle)

    def __copy__(self) -> "Sequence":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Sequence":
        return self.fork()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _summary(self) -> str:
        state = ", closed" if self._handle is None else ", busy" if self._work else ""
        return f"of {len(self):,} tokens on {self.model.name}{state}"

    def _check_open(self) -> None:
        if self._handle is None:
            raise Closed("the context is closed.")

    def _claim(self) -> None:
        """Makes way for a change."""
        self._check_open()
        if self._work and (work := self._work()) and not work._yield_to_change():
            raise Busy("other work is running on this context. Await it first, or use a fork.")

    def _flush(self) -> None:
        self._check_open()
        if self._held < len(self._tokens):
            _wit.call(self._handle.append, self._tokens[self._held :])
            self._held = len(self._tokens)

    def _rewrite_from(self, length: int) -> Callable[[], None]:
        """Truncates, and keeps the current hooks. Returns how to put all back as it was."""
        self._claim()
        old = self._tokens[length:]
        before = self.fork() if self._hooked and old else None
        if before:
            _wit.call(self._handle.truncate_keeping_hooks, length)
            self._held = length
        generated = self._generated
        self._cut(length)
        self._generated = rewritten_from(generated, length)

        def undo() -> None:
            if before:  # The old tokens may have had other hooks.
                _wit.drop(self._handle)
                self._adopt(self.model, before._handle, before._tokens, before._packed)
            else:
                self.truncate(length).append(old)
            self._generated = generated

        return undo

    def _cut(self, length: int) -> None:
        if length < self._held and self._handle is not None:
            with suppress(Closed):  # Natively, a stream may be collected after its run.
                _wit.call(self._handle.truncate, length)
        self._held = min(self._held, length)
        del self._tokens[length:]
        self._generated = generated_before(self._generated, length)
