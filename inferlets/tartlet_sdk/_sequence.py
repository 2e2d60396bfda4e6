"""Token histories and their pages."""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol, Self

from tartlet_sdk import _check, _wit
from tartlet_sdk._errors import Busy, Closed
from tartlet_sdk._model import Model, resolve


class Work(Protocol):
    """A pass or a generation that runs on a sequence."""

    def _yield_to_change(self) -> bool:
        """Cancels the work if it was abandoned, and says whether it was."""


class Page:
    """An immutable view of one page of a sequence."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @property
    def tokens(self) -> list[int]:
        return list(self._handle.tokens())

    @property
    def positions(self) -> list[int]:
        return list(self._handle.positions())


class Sequence:
    """Tokens and their KV, with no notion of text or turns. A `Pass` computes them."""

    def __init__(self, model: Model | str | None = None) -> None:
        model = resolve(model)
        self._adopt(model, _wit.call(_wit.kv.Sequence.create, model._handle), [])

    def _adopt(self, model: Model, handle: Any, tokens: list[int]) -> None:
        self.model, self._handle, self._tokens = model, handle, tokens
        # How many tokens the host has. Fewer while appended ones wait to travel with the next
        # pass, which saves a host call; more while a stream has steps that it has not yet yielded.
        self._held = len(tokens)
        self._work: weakref.ref[Work] | None = None

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def __len__(self) -> int:
        return len(self._tokens)

    def append(self, tokens: Iterable[int]) -> Self:
        ids, model = _check.tokens(tokens, self.model.vocab_size), self.model
        self._claim()
        if (length := len(self._tokens) + len(ids)) > model._known_to_fit:
            _wit.call(self._handle.append, self._tokens[self._held :] + ids)
            self._held = model._known_to_fit = length
        self._tokens += ids
        return self

    def fork(self) -> "Sequence":
        """A branch that shares all pages, and copies one only when it writes to it."""
        self._flush()
        branch = Sequence.__new__(Sequence)
        branch._adopt(self.model, _wit.call(self._handle.fork), self._tokens.copy())
        if self._held > len(self._tokens):
            branch._handle.truncate(len(self._tokens))
        return branch

    def truncate(self, length: int) -> Self:
        """Keeps the first `length` tokens."""
        _check.whole(length, "length", len(self._tokens))
        self._claim()
        self._cut(length)
        return self

    def pages(self) -> list[Page]:
        with self.fork() as branch:
            return [Page(handle) for handle in _wit.call(branch._handle.pages)]

    def close(self) -> None:
        """Returns the pages now. Closing again is harmless, and so is never closing."""
        if self._handle is not None:
            if self._work and (work := self._work()):
                work._yield_to_change()
            handle, self._handle = self._handle, None
            _wit.drop(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def _cut(self, length: int) -> None:
        if length < self._held and self._handle is not None:
            _wit.call(self._handle.truncate, length)
        self._held = min(self._held, length)
        del self._tokens[length:]
