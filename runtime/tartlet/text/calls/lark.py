"""Writes a Lark grammar, in which a form's tags are the tokenizer's tokens where it has them."""

import json
import re
from collections.abc import Mapping

from tartlet.errors import TartletError
from tartlet.text.calls.forms import SHORT_ID, fill

ANY = "/(?s:.*)/"
MAX_RULES = 10_000
_TYPES = ("", " json", " <|constrain|>json", " <|constrain|> json")
_TAG = re.compile(r"(\$ID|\$INDEX|\$TYPE|<[^<>$\s]*>|\[[A-Z_]+\]|｜DSML｜)")


class Lark:
    def __init__(self, added: Mapping[str, int]) -> None:
        """`added` has the tokenizer's added tokens."""
        self._added = added
        self._rules: dict[str, str] = {}

    def text(self, start: str) -> str:
        rules = {"start": start} | self._rules
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """Returns its name. A terminal's `kind` is in capitals."""
        if len(self._rules) >= MAX_RULES:
            raise TartletError("limit-exceeded", "the tools' schemas are too large. Simplify them.")
        name = f"{kind}_{len(self._rules)}"
        self._rules[name + attribute] = body
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def literal(self, text: str, **values: str) -> str:
        """A part of a form. The `values` of its placeholders never become tokens."""
        return " ".join(self.pieces(text, **values)) or '""'

    def pieces(self, text: str, **values: str) -> list[str]:
        """Each text between tokens is one quoted piece: the lexer doesn't go back."""
        pieces = []
        plain = ""
        for part in self._split(text):
            if symbol := self._symbol(part):
                pieces += [json.dumps(plain), symbol] if plain else [symbol]
                plain = ""
            else:
                plain += fill(part, **values)
        return [*pieces, json.dumps(plain)] if plain else pieces

    def text_before(self, regex: str, ending: str) -> str:
        """Text that a terminal's expression matches, and then a part of a form."""
        first, *rest = self.pieces(ending)
        if first.startswith('"'):  # In the same terminal, or the text would run on into it.
            return " ".join([self.rule(f"({regex}) {first}", "TEXT"), *rest])
        return " ".join([self.rule(regex, "TEXT"), first, *rest])

    def _split(self, text: str) -> list[str]:
        parts = []
        for part in _TAG.split(text):
            parts += [part] if part in self._added else re.split("(｜DSML｜)", part)
        return parts

    def _symbol(self, part: str) -> str:
        if part == "$TYPE":
            return f"({' | '.join(map(self.literal, _TYPES))})"
        if part in self._added and _TAG.fullmatch(part):
            return f"<[{self._added[part]}]>"
        return {"$ID": f"/{SHORT_ID}/", "$INDEX": "/[0-9]{1,4}/"}.get(part, "")
