"""What a traced run does with its sequences, as events of the type `trace`."""

import itertools
import json
import math
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from tartlet.errors import invalid
from tartlet.events import EVENT_OVERHEAD, OUTPUT_PER_TRACE
from tartlet.host.link import Link
from tartlet.host.token_details import Details, Reading
from tartlet.text.codec import StreamDecoder
from tartlet_backend.protocol import EMBEDDED

EXCERPT = 200  # Characters of what is emitted or printed.
MAX_CHOICES = 2048  # The newest are kept. No limit of the guest's counts their memory.
EMBEDDING_SIGN = "\N{WHITE SQUARE}"
_MARKS = {"output": "emit", "log": "print", "receiving": "receive"}


class Sequence(Protocol):
    """What a trace reads of a `kv.Sequence`."""

    link: Link
    history: "array[int]"

    def length(self) -> int: ...


@dataclass
class _Choice:
    """A reading from which the guest may pick the next token."""

    reading: Reading
    offers_any: bool  # The guest has all logits, the distribution, or a long `top`.


class Trace:
    """False once it is full, so that `if run.trace` then spares the run all its cost."""

    def __init__(self, report: Callable[[str, str], None], output_mib: int, tokens: bool) -> None:
        """With `tokens`, it has the details of each token too."""
        self.has_tokens = tokens
        self._report = report
        self._room = (output_mib << 20) // OUTPUT_PER_TRACE
        self._started = time.monotonic()
        # Numbered here, since the ids of a link also count other runs' sequences.
        self._sequence_count = 0
        self._work_numbers = itertools.count(1)
        self._sequences: dict[Sequence, int] = {}
        self._lengths: dict[Sequence, int] = {}  # With the steps that the guest has not read.
        self._works: dict[object, int] = {}
        # Of each one's last pass, by the index of the token to be picked.
        self._choices: dict[Sequence, Mapping[int, _Choice]] = {}
        self._newest_choices: deque[_Choice] = deque(maxlen=MAX_CHOICES)  # Keeps them alive.

    def __bool__(self) -> bool:
        return self._room > 0

    def report(self, type: str, value: str) -> None:
        """Passes on one of the run's ordinary events, and marks its time."""
        if type == "usage":
            self._send("exit")
        self._report(type, value)
        if self and type in _MARKS:
            text = json.loads(value) if value.startswith('"') else value
            self._send(_MARKS[type], **({} if type == "receiving" else {"text": text[:EXCERPT]}))

    def open(self, sequence: Sequence, origin: str) -> None:
        self._send("open", sequence=self._enter(sequence), origin=origin, model=sequence.link.name)
        self._add("append", sequence, 0, [], sequence.history, [])

    def fork(self, branch: Sequence, parent: Sequence) -> None:
        source = self.number(parent)
        self._send("fork", sequence=self._enter(branch), parent=source, length=branch.length())
        self._choices[branch] = self._choices.get(parent, {})

    def append(self, sequence: Sequence, tokens: list[int]) -> None:
        """Call it before the sequence has the tokens."""
        details = []
        choice = self._choices.pop(sequence, {}).get(sequence.length())
        if choice and (choice.offers_any or tokens[0] in choice.reading.offered):
            details = [choice.reading.of_token(tokens[0]) | {"picked": True}]
        self._add("append", sequence, sequence.length(), sequence.history[-4:], tokens, details)

    def generate(
        self, sequence: Sequence, unread: list[int], tokens: list[int], readings: list[Reading]
    ) -> None:
        self._choices.pop(sequence, None)
        before = [*sequence.history[-4:], *unread[-4:]]
        pairs = zip(tokens, readings, strict=False)
        details = [reading.of_token(token) | reading.records for token, reading in pairs]
        self._add("generate", sequence, sequence.length() + len(unread), before, tokens, details)

    def read(
        self, sequence: Sequence, readings: dict[int, Reading], offers_any: bool, first_new: int
    ) -> None:
        """For a pass's readouts, by index. Its own tokens start at `first_new`."""
        details: dict[int, Details] = {}
        unchecked = max(first_new, min(readings) + 1)  # The drafts before it were right.
        for index, reading in readings.items():
            if reading.records:
                details[index] = details.get(index, {}) | reading.records
            if index + 1 < sequence.length():
                token = sequence.history[index + 1]
                details[index + 1] = reading.of_token(token)
                if token == reading.sample and index + 1 == unchecked:
                    details[index + 1]["picked"] = True
                    unchecked += 1
        choices = {i + 1: _Choice(x, offers_any) for i, x in readings.items()}
        self._newest_choices.extend(choices.values())
        self._choices[sequence] = WeakValueDictionary(choices)
        if details:
            lists = {"indices": list(details), "details": list(details.values())}
            self._send("read", sequence=self.number(sequence), **lists)

    def annotate(
        self, number: int, label: str | None, score: float | None, chosen: bool | None
    ) -> None:
        if not 0 < number <= self._sequence_count:
            raise invalid(f"the trace has no sequence {number:,}.")
        fields = {
            "label": label and label[:EXCERPT],
            "score": score if score is None or math.isfinite(score) else str(score),
            "chosen": chosen,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        self._send("annotate", sequence=number, **given)

    def truncate(self, sequence: Sequence, length: int) -> None:
        if length < self._lengths.get(sequence, 0):
            self._lengths[sequence] = length
            self._send("truncate", sequence=self._sequences[sequence], length=length)

    def hide(self, sequence: Sequence, start: int, stop: int) -> None:
        self._send("hide", sequence=self.number(sequence), start=start, stop=stop)

    def close(self, sequence: Sequence) -> None:
        if number := self._sequences.pop(sequence, None):
            del self._lengths[sequence]
            self._choices.pop(sequence, None)
            self._send("close", sequence=number)

    def begin(self, work: object, name: str, sequence: Sequence | None = None) -> None:
        number = self._works[work] = next(self._work_numbers)
        on = self.number(sequence) if sequence else None
        self._send("begin", work=number, name=name, sequence=on)

    def end(self, work: object, outcome: str, cached_tokens: int = 0) -> None:
        """Of several calls for one beginning, the first counts."""
        if number := self._works.pop(work, None):
            self._send("end", work=number, outcome=outcome, cached_tokens=cached_tokens)

    def _enter(self, sequence: Sequence) -> int:
        self._lengths[sequence] = sequence.length()
        self._sequence_count += 1
        return self._sequences.setdefault(sequence, self._sequence_count)

    def number(self, sequence: Sequence) -> int:
        if sequence not in self._sequences:
            self.open(sequence, "other")
        return self._sequences[sequence]

    def _add(
        self,
        event: str,
        sequence: Sequence,
        start: int,
        before: Collection[int],
        tokens: Collection[int],
        details: list[Details],
    ) -> None:
        if tokens:
            number = self.number(sequence)
            self._lengths[sequence] = start + len(tokens)
            decoder = StreamDecoder(sequence.link.codec, [t for t in before if t != EMBEDDED])
            texts = [EMBEDDING_SIGN if t == EMBEDDED else decoder.push((t,)) for t in tokens]
            self._send(
                event, sequence=number, texts=texts, **{"details": details} if details else {}
            )

    def _send(self, event: str, **fields: Any) -> None:
        if self:
            now = {"time": round(time.monotonic() - self._started, 6)}
            value = json.dumps({"event": event} | now | fields, separators=(",", ":"))
            self._room -= len(value) + EVENT_OVERHEAD
            self._report("trace", value if self else json.dumps({"event": "full"} | now))
