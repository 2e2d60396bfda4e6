"""Checks grammars and puts them in llguidance's form, before any pass depends on them."""

import json
from typing import Any

from llguidance import LLMatcher

from tartlet.errors import invalid
from tartlet.files import parse_json
from tartlet.text import checker
from tartlet.text.schemas.faults import mend
from tartlet.text.schemas.rewriting import Rewriter
from tartlet_backend.process.panics import panics_as_value_errors

# With free whitespace, a model can pad a document for ever.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def from_schema(text: str) -> str:
    return _json_grammar(checked_schema(parse_json(text, "the schema")))


def inline_schema(schema: Any) -> str:
    """Checks a schema, and gives it as a part of a Lark rule."""
    return inline_json(checked_schema(schema))


def inline_json(schema: dict[str, Any]) -> str:
    """A schema that is checked already, as a part of a Lark rule."""
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


def checked_schema(schema: Any) -> dict[str, Any]:
    """The schema as llguidance accepts it, with all that it refers to in its own `$defs`.

    What can't be enforced is refused, or dropped if the root has `"x-strict": false`.
    """
    if not isinstance(schema, dict):
        raise invalid("a JSON Schema must be an object.")
    try:
        # Parts are told apart by identity, and a caller may have used one object in two places.
        rewriter = Rewriter(json.loads(json.dumps(schema, allow_nan=False)))
        mend(rewriter, lambda rewritten: checker.fault_in(_json_grammar(rewritten)))
    except (RecursionError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise invalid(f"the schema can't be read: {error}") from None
    return rewriter.result


def from_regex(pattern: str) -> str:
    return _checked(LLMatcher.grammar_from_regex(pattern), "the regex")


def from_choice(options: list[str]) -> str:
    if not options:
        raise invalid("a choice needs at least one option.")
    literals = (json.dumps(option, ensure_ascii=False) for option in options)
    # As one terminal: a rule can have only 2,000 alternatives.
    return from_lark(f"start: OPTION\nOPTION: {' | '.join(literals)}")


def from_lark(text: str) -> str:
    return _checked(json.dumps({"grammars": [{"lark_grammar": text}]}), "the grammar")


def _checked(grammar: str, what: str) -> str:
    if cause := checker.fault_in(grammar):
        raise invalid(f"{what} is invalid: {cause}")
    return grammar


def _json_grammar(schema: dict[str, Any]) -> str:
    with panics_as_value_errors():
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), _STYLE)
