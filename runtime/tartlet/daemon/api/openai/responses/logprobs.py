"""Tells which tokens spell a response's text, apart from those of its reasoning and its calls."""

import codecs
import re
from collections import deque

from tartlet.daemon.api.responses import Json
from tartlet.text.calls.forms import CHANNELS, REASONINGS

_REASONING_ENDS = (
    r"\s*+(?:{})?\s*+{}(?:{})?(?:{})?".format(*map(re.escape, marks)) for marks in REASONINGS
)
_BEFORE_TEXT = re.compile("|".join([*_REASONING_ENDS, re.escape(CHANNELS.answer)]))


class Logprobs:
    """Each part of a reply is looked for in its tokens' text, after the part before it."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._passed = 0  # Characters.
        self._rest = ""
        self._entries = deque[tuple[int, int, Json]]()  # Not yet given, with their start and end.
        self._is_in_text = False

    def add(self, entries: list[Json]) -> None:
        end = self._passed + len(self._rest)
        texts = [self._decoder.decode(bytes(entry["bytes"])) for entry in entries]
        for entry, text in zip(entries, texts, strict=True):
            # A token that only begins a character belongs to that.
            self._entries.append((end, end + (len(text) or 1), entry))
            end += len(text)
        self._rest += "".join(texts)

    def skip(self, text: str) -> None:
        """A part that is no text of the answer."""
        self._is_in_text = False
        if (start := self._rest.find(text)) >= 0:
            self._pass(start + len(text))

    def take(self, text: str) -> list[Json]:
        """The entries of the answer's next text. If that isn't found, all that have come."""
        if not self._is_in_text and (marks := _BEFORE_TEXT.match(self._rest)):
            self._pass(marks.end())
        start = self._rest.find(text)
        first = 0 if self._is_in_text else self._passed + max(start, 0)
        self._pass(start + len(text) if start >= 0 else len(self._rest))
        self._is_in_text = True
        taken = []
        while self._entries and (self._entries[0][0] < self._passed or start < 0):
            _, end, entry = self._entries.popleft()
            if end > first:
                taken.append(entry)
        return taken

    def _pass(self, count: int) -> None:
        self._passed += count
        self._rest = self._rest[count:]
