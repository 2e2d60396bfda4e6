"""Text that arrives in pieces, for parsers that are generators: they yield to wait for more."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]
# These two keep the work linear in the length of the text, whatever it holds.
MAX_HELD_SPACE = 64
LOOK_AHEAD = 512
_SPACE = re.compile(r"\s*")


class Marks:
    def __init__(self, marks: Iterable[str]) -> None:
        self.all = sorted(set(marks), key=len, reverse=True)
        self.longest = max(map(len, self.all), default=0)
        self.pattern = re.compile("|".join(map(re.escape, self.all)) or "(?!)")
        self.beginnings = {mark[:length] for mark in self.all for length in range(len(mark))}
        self._initial = re.compile("|".join(re.escape(mark[0]) for mark in self.all) or "(?!)")

    def unfinished_at(self, text: str, start: int) -> int:
        """Where the text's end begins like a mark, or else its length."""
        for found in self._initial.finditer(text, max(start, len(text) - self.longest)):
            if text[found.start() :] in self.beginnings:
                return found.start()
        return len(text)


@cache
def marks(*texts: str) -> Marks:
    return Marks(texts)


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.finished = False
        self.taken: list[str] | None = None  # While it is a list, what is taken is added to it.

    @property
    def left(self) -> int:
        return len(self.text) - self.at

    def feed(self, text: str, last: bool) -> None:
        self.text = self.text[self.at :] + text
        self.at = 0
        self.finished = last

    def take_to(self, end: int) -> str:
        text = self.text[self.at : end]
        self.at = end
        if self.taken is not None:
            self.taken.append(text)
        return text

    def peek(self, expected: Marks) -> Waits[str]:
        """The mark that comes next, after a little white space, or nothing."""
        while (start := self._after_space()) - self.at <= MAX_HELD_SPACE:
            if found := expected.pattern.match(self.text, start):
                return found[0]
            rest = self.text[start : start + expected.longest]
            if self.finished or rest not in expected.beginnings:
                break
            yield
        return ""

    def skip(self, mark: str) -> None:
        """One that `peek` or `up_to` has found."""
        self.take_to(self._after_space() + len(mark))

    def skip_space(self) -> Waits[None]:
        while True:
            self.take_to(self._after_space())
            if self.left or self.finished:
                return
            yield

    def skip_if(self, character: str) -> Waits[None]:
        while not self.left and not self.finished:
            yield
        if self.text.startswith(character, self.at):
            self.take_to(self.at + 1)

    def look(self, *patterns: re.Pattern[str]) -> Waits[re.Match[str] | None]:
        """The first pattern that matches here. More text must not change what one matches."""
        while True:
            for pattern in patterns:
                if found := pattern.match(self.text, self.at, self.at + LOOK_AHEAD):
                    return found
            if self.finished or self.left >= LOOK_AHEAD:
                return None
            yield

    def match(self, *patterns: re.Pattern[str]) -> Waits[re.Match[str] | None]:
        if found := (yield from self.look(*patterns)):
            self.take_to(found.end())
        return found

    def up_to(self, expected: Marks, sink: Sink, trims: bool) -> Waits[str]:
        """Hands over the text before the next mark, and returns that mark, or nothing at the end.

        With `trims`, the white space before the mark is left with it.
        """
        while True:
            found = expected.pattern.search(self.text, self.at)
            end = len(self.text)
            if found or not self.finished:
                end = found.start() if found else expected.unfinished_at(self.text, self.at)
                if trims:
                    last = self.text[max(self.at, end - MAX_HELD_SPACE) : end]
                    end -= len(last) - len(last.rstrip())
            if text := self.take_to(end):
                sink(text)
            if found or self.finished:
                return found[0] if found else ""
            yield

    def _after_space(self) -> int:
        found = _SPACE.match(self.text, self.at)
        assert found
        return found.end()
