"""A conversation as tokens: users' text stays text, and what is already computed stays too."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tartlet.text.codec import Codec
from tartlet.text.template import ChatTemplate
from tartlet_backend.protocol import EMBEDDED


class ChatEncoder:
    def __init__(self, codec: Codec, template: ChatTemplate, bos: int | None) -> None:
        self._codec = codec
        self._template = template
        self._bos = bos
        spellings = sorted(codec.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._special_tokens = frozenset(codec.special.values())

    def encode(self, messages: list[Any], variables: dict[str, Any]) -> list[int]:
        messages = self._template.divide(messages, variables)
        text = self._template.render_divided(messages, variables)
        # Rendered again with each spelling of a special token broken by a mark, the special tokens
        # that remain are the template's own. Breaking them one character in also catches a spelling
        # that is split over two strings which the template joins.
        mark = secrets.token_hex(8)
        marked_messages, marked_variables = self._mark([messages, variables], mark)
        if marked_messages == messages and marked_variables == variables:
            tokens = self._codec.encode(text, special=True)
        else:
            tokens = self._encode_marked(
                self._template.render_divided(marked_messages, marked_variables), mark
            )
        if self._bos is not None and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens

    def continue_from(self, old: list[int], new: list[int]) -> tuple[int, list[int]]:
        """How many of `old` to keep and what to add, so that they spell the text of `new`.

        Input embeddings among `old` have no text. They stay as far as the text before them does.
        """
        indices = [index for index, token in enumerate(old) if token != EMBEDDED]
        text = [old[index] for index in indices]
        kept, covered = self.splice(text, new)
        added = new[covered:]
        if len(text) < len(old):
            before_last_embedding = len(text) - old[::-1].index(EMBEDDED)
            between = text[kept:before_last_embedding]
            if between and (rest := self._after(between, added)) is not None:
                kept = before_last_embedding
                added = rest
        return (indices[kept] if kept < len(text) else len(old)), added

    def splice(self, old: Sequence[int], new: Sequence[int]) -> tuple[int, int]:
        """The largest i and j for which old[:i] and new[:j] spell the same text.

        The two may cut that text differently, as a model's reply and its tokenization often do.
        But where `new` has a special token, `old` must have that token and not just its spelling.
        """
        pieces = self._codec.pieces
        best = (0, 0)
        i = j = 0
        ours = theirs = b""  # Since the last common boundary.
        while ours.startswith(theirs) or theirs.startswith(ours):
            if ours == theirs:
                while i < len(old) and j < len(new) and old[i] == new[j]:
                    i = i + 1
                    j = j + 1
                best = (i, j)
                ours = b""
                theirs = b""
            if len(ours) < len(theirs):
                if i == len(old):
                    break
                ours = ours + pieces[old[i]]
                i = i + 1
            else:
                if j == len(new) or new[j] in self._special_tokens or not pieces[new[j]]:
                    break
                theirs = theirs + pieces[new[j]]
                j = j + 1
        return best

    def _after(self, start: list[int], tokens: list[int]) -> list[int] | None:
        """What is left of `tokens` after the text of `start`, which ends inside one of them."""
        pieces = self._codec.pieces
        wanted = b"".join(pieces[token] for token in start)
        spelled = b""
        for count, token in enumerate(tokens, 1):
            spelled += pieces[token]
            if token in self._special_tokens or spelled[: len(wanted)] != wanted[: len(spelled)]:
                break
            if len(spelled) >= len(wanted):
                with suppress(UnicodeDecodeError):  # The character may end in the next token.
                    rest = spelled[len(wanted) :].decode()
                    return self._codec.encode(rest, False, continuation=True) + tokens[count:]
        return None

    def _mark(self, value: Any, mark: str) -> Any:
        if isinstance(value, list):
            return [self._mark(member, mark) for member in value]
        if isinstance(value, dict):
            return {self._mark(k, mark): self._mark(v, mark) for k, v in value.items()}
        if not isinstance(value, str):
            return value
        # Spellings can overlap, so look for one at every place.
        cuts = [0]
        at = 0
        while found := self._special.search(value, at):
            cuts.append(at := found.start() + 1)
        if (tail := self._unfinished_spelling(value)) is not None:
            cuts = sorted({*cuts, tail + 1})
        return mark.join(value[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))

    def _unfinished_spelling(self, text: str) -> int | None:
        """Where the text's end starts to spell a special token."""
        for spelling in self._codec.special:
            at = text.rfind(spelling[0], -len(spelling))
            if at >= 0 and spelling.startswith(text[at:]):
                return at
        return None

    def _encode_marked(self, text: str, mark: str) -> list[int]:
        tokens: list[int] = []
        for number, part in enumerate(self._special.split(text)):
            if number % 2:
                tokens.append(self._codec.special[part])
            else:
                tokens += self._codec.encode(part.replace(mark, ""), False, bool(tokens))
        return tokens
