"""JSON Schemas as Pydantic and Zod write them. The jsonschema package is the judge."""

import datetime
import decimal
import enum
import json
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher
from pydantic import BaseModel, Field, TypeAdapter

from tartlet import TartletError
from tartlet.text import checker, grammar
from tartlet.text.schemas import document as schemas_document

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from schemas import BYTES, judge, measure, random_answers

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
OBJECT = {"type": "object"}
LIST = {"type": "array"}


def record(**properties):
    return OBJECT | {"properties": properties, "required": list(properties)}


def closed(**properties):
    return record(**properties) | {"additionalProperties": False}


def keyed(names):
    return OBJECT | {"propertyNames": names, "additionalProperties": WHOLE}


def schema_of(annotation):
    return TypeAdapter(annotation).json_schema()


def compiled(schema, strict=True):
    return grammar.from_schema(json.dumps(schema | {"x-strict": strict}))


def accepts(source, instance, separators=None):
    text = json.dumps(instance, ensure_ascii=False, separators=separators)
    matcher = LLMatcher(BYTES, source, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def refusal(schema, strict=True):
    with pytest.raises(TartletError) as caught:
        compiled(schema, strict)
    return caught.value.message


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Old(BaseModel):
    version: Literal[1]
    size: int


class New(BaseModel):
    version: Literal[2, 3]
    size: int


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Branch(BaseModel):
    kind: Literal["branch"]
    child: Annotated["Leaf | Branch", Field(discriminator="kind", description="What it holds.")]


class Upload(BaseModel):
    path: Path
    id: pydantic.UUID4
    content: bytes
    secret: pydantic.SecretStr
    day: datetime.date


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
)
UPLOAD = {"path": "a", "id": "b", "content": "c", "secret": "d", "day": "2024-05-06"}
# A schema, and instances of which some are valid and some are not.
ENFORCED = {
    "keys of an enum": (keyed({"enum": ["a", "b"]}), [{}, {"a": 1, "b": 2}, {"c": 1}, {"a": "x"}]),
    "keys of a const": (keyed({"const": "a"}), [{"a": 1}, {"b": 1}]),
    "keys of a union": (keyed({"anyOf": [{"const": "a"}, {"const": "b"}]}), [{"b": 1}, {"c": 1}]),
    "keys of a pattern": (keyed(TEXT | {"pattern": "^x[0-9]$"}), [{"x1": 1}, {"y": 1}, {"x1": ""}]),
    "keys of any string": (keyed(TEXT), [{"any": 1}, {"any": "x"}]),
    "keys of a length": (keyed({"minLength": 1, "maxLength": 2}), [{"ab": 1}, {"": 1}, {"abc": 1}]),
    "no keys": (keyed(False), [{}, {"a": 1}]),
    "keys beside properties": (
        OBJECT | {"properties": {"a": WHOLE, "z": WHOLE}, "propertyNames": {"enum": ["a", "b"]}},
        [{"a": 1, "b": "x"}, {"z": 1}, {"a": "x"}],
    ),
    "Zod's record of an enum": (
        keyed(TEXT | {"enum": ["a", "b"]}) | {"required": ["a", "b"]},
        [{"a": 1, "b": 2}, {"a": 1}],
    ),
    "dict of an Enum": (schema_of(dict[Colour, int]), [{"red": 1}, {"green": 1}]),
    "dict of a Literal": (schema_of(dict[Literal["a", "b"], int]), [{"b": 1}, {"c": 1}]),
    "Zod's optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, [True, False, None, 1]),
    "Zod's never": (OBJECT | {"properties": {"a": {"not": {}}}}, [{}, {"a": 1}]),
    "an optional use of an empty definition": (
        {"anyOf": [{"$ref": "#/$defs/never"}, WHOLE], "$defs": {"never": {"not": {}}}},
        [1, "a"],
    ),
    "not a type": ({"not": {"type": ["null", "number"]}}, ["a", [], None, 1, 1.5]),
    "not both": (OBJECT | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"a": 1, "b": 2}]),
    "unknown formats": (schema_of(Upload), [UPLOAD, UPLOAD | {"path": 1}]),
    "a url": (TEXT | {"format": "url"}, ["anything", 1]),
    "oneOf by type": ({"oneOf": [TEXT, WHOLE, LIST]}, ["a", 1, [], None]),
    "oneOf by value": ({"oneOf": [{"const": 1}, {"const": True}, {"enum": [2]}]}, [1, True, 2, 3]),
    "oneOf by an integer": (
        schema_of(Annotated[Old | New, Field(discriminator="version")]),
        [{"version": 1, "size": 2}, {"version": 3, "size": 2}, {"version": 4, "size": 2}],
    ),
    "a recursive oneOf": (
        schema_of(Branch),
        [{"kind": "branch", "child": {"kind": "leaf"}}, {"kind": "branch", "child": {}}],
    ),
    "Zod's discriminated union": (
        DRAFT_7 | {"oneOf": [closed(on={"const": True}, n=WHOLE), closed(on={"const": False})]},
        [{"on": True, "n": 1}, {"on": False}, {"on": True}],
    ),
    "oneOf by a key that the parent requires": (
        record(k=WHOLE) | {"oneOf": [{"properties": {"k": {"const": n}}} for n in (1, 2)]},
        [{"k": 1}, {"k": 2}, {"k": 3}],
    ),
    "oneOf of closed objects": (
        {"oneOf": [closed(a=WHOLE), closed(b=WHOLE)]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}],
    ),
    "oneOf beside anyOf": (
        {"anyOf": [WHOLE, LIST], "oneOf": [WHOLE, TEXT]},
        [1, "a", []],
    ),
    "keywords that say nothing": (
        LIST | {"uniqueItems": False, "if": TEXT, "maxContains": 1, "unevaluatedItems": True},
        [[1, 1], 1],
    ),
    "keywords for another type": (TEXT | {"uniqueItems": True, "contains": TEXT}, ["a", 1]),
    "keywords as names": (
        closed(**{"not": WHOLE, "uniqueItems": TEXT, "format": TEXT, "$ref": WHOLE}),
        [{"not": 1, "uniqueItems": "a", "format": "b", "$ref": 2}, {}],
    ),
    "keywords as values": (
        {"enum": [{"not": {}, "format": "path"}], "default": {"oneOf": 1}, "examples": [{"if": 1}]},
        [{"not": {}, "format": "path"}, {}],
    ),
    "unused definitions": (
        WHOLE | {"$defs": {"a": {"type": "whole"}, "b": {"$ref": "other.json"}, "c": 5}},
        [1, "a"],
    ),
    "an anchor": ({"$ref": "#n", "$defs": {"a": WHOLE | {"$anchor": "n"}}}, [1, "a"]),
    "a reference to a property": (
        closed(a=WHOLE, b={"$ref": "#/properties/a"}),
        [{"a": 1, "b": 2}, {"a": 1, "b": "x"}],
    ),
    "a sibling of a reference": (
        {"$ref": "#/$defs/a", "maximum": 3, "$defs": {"a": WHOLE}},
        [3, 4],
    ),
    "dependent keys": (
        OBJECT | {"properties": {"a": WHOLE, "b": WHOLE}, "dependentRequired": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 2}, {"a": 1}],
    ),
    "a dependent schema": (
        DRAFT_7 | OBJECT | {"dependencies": {"a": record(b=TEXT)}},
        [{"b": 1}, {"a": 1, "b": "x"}, {"a": 1, "b": 1}],
    ),
    "unevaluated keys": (record(a=WHOLE) | {"unevaluatedProperties": False}, [{"a": 1}, {"b": 1}]),
    "draft 4's bounds": (DRAFT_4 | WHOLE | {"minimum": 0, "exclusiveMinimum": True}, [0, 1]),
    "draft 7's tuple": (DRAFT_7 | {"items": [WHOLE], "additionalItems": False}, [[1], [1, 2]]),
    "int64": (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 10**18, 2**63]),
    "a double": ({"type": "number", "minimum": 0, "maximum": 1.797e308}, [0.5, -1]),
    "a bound that no double holds": (WHOLE | {"minimum": 2**53 + 1}, [2**53, 2**54]),
    "Zod's email": (TEXT | {"pattern": ZOD_EMAIL}, ["a.b@c.de", ".a@c.de", "a..b@c.de"]),
    "a Decimal": (schema_of(decimal.Decimal), ["-1.5", 2, "-", None]),
    "look-aheads": (TEXT | {"pattern": "^(?=.*[0-9])(?=.*a)[a-c0-9]+$"}, ["a1", "ab", "b1"]),
    "a class without quotes": (TEXT | {"pattern": r'^[^-,"\\]+$'}, ["a b", 'a"', "a\\", "-"]),
}


@pytest.mark.parametrize(("schema", "instances"), ENFORCED.values(), ids=ENFORCED)
def test_a_strict_grammar_agrees_with_jsonschema(schema, instances):
    source = compiled(schema)
    validator = judge(schema)
    verdicts = [validator.is_valid(instance) for instance in instances]
    assert [accepts(source, instance) for instance in instances] == verdicts
    assert True in verdicts and compiled(schema, strict=False) == source
    answers = list(random_answers(source, 6))
    assert answers
    for answer in answers:
        validator.validate(json.loads(answer))


# A schema, the keyword to blame, a valid instance, and one that the rest of the schema forbids.
UNENFORCEABLE = [
    (schema_of(set[int]), "uniqueItems", [1, 2], ["a"]),
    ({"oneOf": [record(a=WHOLE), record(b=WHOLE)]}, "oneOf", {"b": 1}, {"c": 1}),
    ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf", 1.5, "a"),
    ({"oneOf": [{"const": 1}, {"enum": [1.0, 2]}]}, "oneOf", 2, 3),
    (
        {"oneOf": [OBJECT | {"properties": {"k": {"const": n}}} for n in (1, 2)]},
        "oneOf",
        {"k": 1},
        {"k": 3},
    ),
    (TEXT | {"not": {"const": "a"}}, "not", "b", 1),
    (LIST | {"contains": WHOLE}, "contains", [1], 1),
    (WHOLE | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, "if", 6, "a"),
    (TEXT | {"pattern": r"\bword", "maxLength": 5}, "pattern", "word", "wordiest"),
    (TEXT | {"pattern": "^(?!a)[a-c]$"}, "pattern", "b", "d"),
    (TEXT | {"pattern": "^a{$"}, "pattern", "a{", 1),
    (keyed({"not": {"const": "a"}}), "propertyNames", {"b": 1}, {"b": "x"}),
    (keyed({"pattern": "^a", "maxLength": 2}), "propertyNames", {"ab": 1}, {"b": 1}),
    (
        closed() | {"patternProperties": {"^a": WHOLE, "b$": WHOLE}},
        "patternProperties",
        {"ab": 1},
        1,
    ),
    (
        closed() | {"patternProperties": {"^a": WHOLE, r"\bb": TEXT}},
        "patternProperties",
        {"b": "x"},
        {"a": "x"},
    ),
    (
        OBJECT | {"properties": {"a": WHOLE, "b": WHOLE}, "minProperties": 1},
        "minProperties",
        {"a": 1},
        {"a": "x"},
    ),
    (WHOLE | {"multipleOf": 10**10}, "multipleOf", 0, "a"),
    (WHOLE | {"const": 2**53 + 1}, "const", 2**53 + 1, "a"),
    (TEXT | {"$ref": "other.json"}, "$ref", "a", 1),
    (
        {"allOf": [record(a=WHOLE)], "unevaluatedProperties": False},
        "unevaluatedProperties",
        {"a": 1},
        {},
    ),
]


@pytest.mark.parametrize(("part", "keyword", "good", "bad"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_or_else_dropped_alone(part, keyword, good, bad):
    schema = record(before=TEXT, a=part)
    message = refusal(schema)
    assert f"at #/properties/a: {keyword} can't" in message and '"x-strict": false' in message
    assert "coerce_one_of" not in message and "lenient" not in message
    assert keyword != "oneOf" or "Write anyOf" in message
    source = compiled(schema, strict=False)
    assert accepts(source, {"before": "", "a": good})
    assert not accepts(source, {"before": "", "a": bad})


def test_a_refusal_names_the_place_in_a_definition():
    class Post(BaseModel):
        tags: set[str]

    assert "at #/$defs/Post/properties/tags: uniqueItems" in refusal(schema_of(list[Post]))


def test_a_discriminator_that_the_draft_ignores_proves_nothing():
    assert "oneOf" in refusal(DRAFT_4 | {"oneOf": [WHOLE | {"const": 1}, WHOLE | {"const": 2}]})


def test_a_recursive_reference_loses_only_its_sibling():
    schema = OBJECT | {"properties": {"next": {"$ref": "#", "required": ["n"]}, "n": WHOLE}}
    assert "at #/properties/next: required" in refusal(schema)
    assert not accepts(compiled(schema, strict=False), {"next": {"n": "x"}})


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "whole"}, "invalid at #/properties/a/type"),
        ({"items": [{"type": "whole"}]}, "invalid at #/properties/a/items/0/type"),
        ({"properties": {"b": 5}}, "invalid at #/properties/a/properties/b"),
        ({"$ref": "#/nowhere"}, "invalid at #/properties/a"),
        (WHOLE | {"minimum": 5, "maximum": 1}, "#/properties/a: with maximum, nothing satisfies"),
        ({"not": {}}, "nothing satisfies"),
    ],
)
def test_an_invalid_or_empty_schema_is_refused_in_both_modes(part, words, strict):
    assert words in refusal(record(a=part), strict)


def test_a_schema_that_names_no_draft_may_use_older_forms():
    source = compiled(LIST | {"items": [WHOLE | {"minimum": 0, "exclusiveMinimum": True}]})
    assert accepts(source, [1]) and not accepts(source, [0])


def test_patterns_are_read_as_javascript_writes_them():
    assert accepts(compiled(TEXT | {"pattern": "^a[^]$"}), "a\n")


def test_keys_that_are_uuids_are_enforced():
    source = compiled(schema_of(dict[uuid.UUID, int]))
    assert accepts(source, {str(uuid.UUID(int=5)): 1}) and not accepts(source, {"a": 1})


def test_a_users_own_options_hold():
    options = {"x-guidance": {"item_separator": ",", "coerce_one_of": True}}
    source = compiled(options | {"oneOf": [LIST, LIST | {"minItems": 1}]})
    assert accepts(source, [1, 2], (",", ":")) and not accepts(source, [1, 2])
    assert "#/x-guidance" in refusal({"x-guidance": {"colour": 1}}, strict=False)
    assert "#/x-strict" in refusal({}, strict="no")


def test_a_checked_schema_stands_alone_and_costs_one_check(monkeypatch):
    checks = []
    fault_in = checker.fault_in
    monkeypatch.setattr(checker, "fault_in", lambda text: checks.append(text) or fault_in(text))
    schema = schema_of(dict[Colour, Branch]) | {"x-strict": False}
    before = json.dumps(schema)
    checked = grammar.checked_schema(schema)
    rule = f"start: {grammar.inline_json(checked)}"
    assert len(checks) == 1 and json.dumps(schema) == before and "x-strict" not in checked
    instance = {"red": {"kind": "branch", "child": {"kind": "leaf"}}}
    assert judge(checked).is_valid(instance) and accepts(grammar.from_lark(rule), instance)


def test_references_that_branch_and_circle_take_little_work():
    definitions = {
        f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{(n + 1) % 60}"}] * 2} for n in range(60)
    }
    started = checker.thread_time()
    refusal({"oneOf": [{"$ref": "#/$defs/d0"}, TEXT], "$defs": definitions})
    assert checker.thread_time() - started < 3


def test_a_deep_or_slow_schema_is_refused(monkeypatch):
    schema = TEXT
    for _ in range(400):
        schema = {"items": schema}
    assert "can't be read" in refusal(schema, strict=False)
    monkeypatch.setattr(schemas_document, "SECONDS", 0.05)
    many = record(**{f"p{n}": {"pattern": f"a{{{n}"} for n in range(500)})
    assert "over 0.05 seconds" in refusal(many, strict=False)


def test_the_benchmark_counts_both_modes():
    cases = [{"source": "test", "schema": schema_of(kind)} for kind in (set[int], list[Colour])]
    assert measure(cases, False, 0)["accepted"] == 2
    row = measure(cases, True, 3)
    assert (row["accepted"], row["finished"], row["valid"]) == (1, 3, 3)
