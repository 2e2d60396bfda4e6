"""Reading replies, and the grammars and messages of each family's tool calls. No daemon runs."""

import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from calling import Family, in_pieces
from tartlet import TartletError
from tartlet.text.calls.forms import FORMS, GPT_OSS
from tartlet.text.replies import ReplyReader, parts_of, split_reply
from toolbox import CALLS, SCHEMAS, TOOLS, conversation, tool

F, G = ("f", {"a": 1}), ("g", {})
HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
XML = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (" plain <b> text\n", "", " plain <b> text\n", []),
        ("<think>\nhm\n</think>\n\nso", "hm", "so", []),
        ("<think>cut sho", "cut sho", "", []),
        ("say <think>x</think>", "", "say <think>x</think>", []),
        (f"<think>{HERMES}</think>no", HERMES, "no", []),
        (f"Let me see.\n{HERMES}\n{HERMES}", "", "Let me see.", [F, F]),
        (f"<think>a</think>\n\n{HERMES}", "a", "", [F]),
        ('<tool_call>{"name": "g"}', "", "", [G]),
        (HERMES.replace("1", '"</tool_call>"'), "", "", [("f", {"a": "</tool_call>"})]),
        (f'{HERMES}\n<tool_call>\n{{"name": "g', "", '<tool_call>\n{"name": "g', [F]),
        (f"a <tool_call>oops</tool_call>{HERMES}", "", "a <tool_call>oops</tool_call>", [F]),
        (HERMES.replace("1", "NaN"), "", HERMES.replace("1", "NaN"), []),
        ('{"name": "f", "parameters": {"a": 1}}', "", "", [F]),
        (
            '<|python_tag|>{"name":"f","parameters":{"a":1}}; {"name":"g","parameters":{}}',
            "",
            "",
            [F, G],
        ),
        ('{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
        (
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g"}]',
            "",
            "",
            [F, G],
        ),
        ('ok[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{}', "", "ok", [F, G]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", "", [F]),
        (HERMES.replace("1", "1e999"), "", HERMES.replace("1", "1e999"), []),
        (HERMES.replace("1", '"</think>"'), "", "", [("f", {"a": "</think>"})]),
        (f"so {XML.replace('1', '</think>')}", "", "so", [("f", {"a": "</think>"})]),
        ('{"a": "</think>"}', "", '{"a": "</think>"}', []),
        (
            json.dumps({"a": XML.replace("\n", "")}),
            "",
            json.dumps({"a": XML.replace("\n", "")}),
            [],
        ),
        ('{"name": "f", "parameters": {"a": 1}}\n{"name": "g", "parameters": {}}', "", "", [F, G]),
        (HERMES.replace("}}", '}}\n{"name": "g", "arguments": {}}'), "", "", [F, G]),
        ('<tool_call>f\n{"a": 1}\n</tool_call>', "", "", [F]),
        ('<|python_tag|>[{"name": "f", "parameters": {"a": 1}}]', "", "", [F]),
        ("say <function=h>{}</function>", "", "say <function=h>{}</function>", []),
        ("use <tool_call> tags.</b>", "", "use <tool_call> tags.</b>", []),
        (f'{ANALYSIS} to=functions.f<|channel|>analysis code<|message|>{{"a":1}}', "hm", "", [F]),
        (f"{ANALYSIS}<|channel|> final <|constrain|>json<|message|>{{}}", "hm", "{}", []),
        (XML[:-13], "", "", [F]),
        (HERMES[12:], "", "", [F]),
        ('{"thought": "so", "name": "f", "arguments": {"a": 1}}', "", "", [F]),
        (XML[:-30], "", XML[:-30], []),
        (XML.replace("1", "a</parameter>b"), "", "", [("f", {"a": "a</parameter>b"})]),
        ('<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]', "", "", [F]),
        ("<|channel>thought\nhm<channel|><|tool_call>call:f{a:1}<tool_call|>", "hm", "", [F]),
        (f"{ANALYSIS}<|channel|>final<|message|>so", "hm", "so", []),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>so<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.f <|constrain|>json<|message|>{"a":1}',
            "hm",
            "so",
            [F],
        ),
    ],
)
def test_a_reply_is_divided(text, reasoning, content, calls):
    assert split_reply("", text) == (reasoning, content, tuple(calls))
    assert in_pieces(text, 1, {"f": {}, "g": {}}) == (reasoning, content, tuple(calls))


def test_reasoning_that_the_template_has_opened_is_found():
    assert split_reply("assistant\n<think>\n", "hm")[:2] == ("hm", "")
    assert split_reply("", "hm</think>so")[:2] == ("hm", "so")
    for thought in ('"Hello" is a greeting.', "I could use <tool_call> here."):
        assert split_reply("", f"{thought}</think>so")[:2] == (thought, "so")
    assert split_reply("<think></think>", "so")[:2] == ("", "so")


def test_json_without_a_mark_calls_only_an_offered_tool():
    text = '{"name": "f", "parameters": {"a": 1}}'
    assert in_pieces(text, 99, {"f": {}}).tool_calls == (F,)
    assert in_pieces('<|python_tag|>f{"a": 1}', 1, {"f": {}}).tool_calls == (F,)
    assert in_pieces(text, 99, {"g": {}}) == ("", text, ())
    assert in_pieces(HERMES, 99, {}) == ("", HERMES, ())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '\n "a" \n', '\n "a" \n'),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"oneOf": [{"const": str(n)} for n in range(200)]}, "150", "150"),
        ({"oneOf": [*({"const": str(n)} for n in range(200)), {"type": "null"}]}, "null", None),
        ({"type": "array"}, "['x', None]", ["x", None]),
    ],
)
def test_a_value_between_tags_has_the_type_of_its_schema(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["1", "2"]}}}}
    assert in_pieces(XML.replace("1", text), 1, schemas).tool_calls == (("f", {"a": value}),)


@pytest.mark.parametrize("form", [*FORMS, *GPT_OSS], ids=lambda form: form.family)
def test_arguments_are_given_while_they_are_written(form):
    call = {"id": "a", "function": {"name": "weather", "arguments": {"city": "Oslo, Norway"}}}
    start, rest = form.write([call]).split("Norway")
    reader = ReplyReader(SCHEMAS, streams=True)
    assert reader.push(start, False) == [("call", "weather"), ("arguments", '{"city": "Oslo, ')]
    assert reader.push("Norway" + rest, True) == [("arguments", 'Norway"}'), ("called", "")]


def test_a_call_that_breaks_in_a_stream_leaves_the_start_of_valid_json():
    assert ReplyReader({"f": {}}, streams=True).push(HERMES.replace("1", "one"), True) == [
        ("call", "f"),
        ("arguments", '{"a": '),
        ("broken", ""),
        ("content", "one}}\n</tool_call>"),
    ]


WORDS = ["<think>", "</think>", HERMES, XML, XML[:25], HERMES[:40], ANALYSIS, "<tool_call>"]
WORDS += ["[TOOL_CALLS]", "<|channel|>", "<|end|>", "<", "[", "{", "}", '"', " ", "\n", "a"]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(WORDS), max_size=8), st.integers(1, 5), st.booleans(), st.booleans()
)
def test_a_reply_in_pieces_is_divided_as_it_is_whole(words, size, with_tools, streams):
    text, schemas = "".join(words), {"f": {}} if with_tools else {}
    whole = parts_of(ReplyReader(schemas, streams).push(text, True))
    assert in_pieces(text, size, schemas, streams) == whole


@pytest.mark.parametrize("piece", [" ", "<tool_call>{", "[TOOL_CALLS][" * 3])
def test_degenerate_output_costs_linear_time_and_stays_content(piece):
    started = time.process_time()
    assert in_pieces(piece * 20_000, len(piece), {"f": {}}).content == piece * 20_000
    assert time.process_time() - started < 10


def test_neither_spaces_nor_a_schema_that_refers_to_itself_make_reading_slow():
    many = {"anyOf": [{"$ref": "#/$defs/u"}] * 16}
    schema = {"$ref": "#/$defs/u", "properties": {"a": many}, "$defs": {"u": many}}
    text, started = (
        (XML.partition("</function>")[0] + "<parameter=" + " " * 480) * 20,
        time.process_time(),
    )
    assert in_pieces(text, 4, {"f": schema}).content == text
    assert time.process_time() - started < 10


def test_under_a_grammar_only_the_form_that_it_guards_is_read():
    reader = ReplyReader({"f": {}}, streams=False, only=FORMS[0])
    assert parts_of(reader.push(XML + HERMES, True)) == ("", XML, (F,))
    channel = ' to=functions.f<|channel|>commentary<|message|>{"a":1}'
    assert not parts_of(ReplyReader({"f": {}}, False, only=FORMS[0]).push(channel, True))[2]
    text = json.dumps({"name": XML.replace("\n", "")})
    (xml,) = (form for form in FORMS if form.call.startswith("<tool_call>\n<function"))
    assert ReplyReader({"f": {}}, True, only=xml).push(text, False) == [("content", text)]


@pytest.mark.parametrize(
    ("outer", "inner"), [({"type": "string"}, False), ({"description": "x"}, {"type": "string"})]
)
def test_a_parameter_keeps_its_type_beside_a_branch_that_is_silent_on_it(outer, inner):
    schema = {"properties": {"a": outer}, "oneOf": [{"properties": {"a": inner}}, {}]}
    assert in_pieces(XML, 1, {"f": schema}).tool_calls == (("f", {"a": "1"}),)


def test_tags_without_their_outer_pair_leave_nothing_in_the_content():
    assert in_pieces(f"{XML[12:-13]}\nDone.", 1, {"f": {}}) == ("", "Done.", (F,))


def homemade(name, tags_are_tokens=True):
    return Family(tiny.CALLING.get(name, tiny.CHATML), tags_are_tokens)


@pytest.fixture(
    scope="module",
    params=[(name, True) for name in tiny.CALLING] + [("no tools", False), ("mistral", False)],
    ids=str,
)
def family(request):
    return homemade(*request.param)


def test_what_a_template_writes_is_read_back_and_fits_the_grammar(family):
    calls = CALLS[:1] if family.source in (tiny.CALLING["llama"], tiny.CHATML) else CALLS
    text, one = (family.written(c).partition("<|im_end|>")[0] for c in (calls, CALLS[:1]))
    assert split_reply("", text) == ("", "", tuple(calls))
    assert family.accepts(text) and family.accepts(text, required=False)
    assert not family.accepts(f"{one}\n{one}") or text != one
    assert family.accepts(text, parallel=False) == (text == one)
    assert family.accepts("It is sunny.", required=False) and not family.accepts("It is sunny.")
    assert family.accepts(f"Let me see.\n{one}", required=False)
    for wrong in (one.replace('"C"', '"K"'), one.replace("weather", "whether")):
        assert not family.accepts(wrong) and not family.accepts(wrong, required=False)
    either = {"required": False, "schema": {"type": "integer"}}
    assert family.accepts(one, **either) and family.accepts("42", **either)
    assert not family.accepts("It is sunny.", **either)


def test_whatever_the_grammar_allows_is_read_as_valid_calls(family):
    assert family.draw_valid_calls(TOOLS, 20) == set(SCHEMAS)


def test_a_tool_whose_schema_is_wrong_is_named():
    with pytest.raises(TartletError, match=r"tool 'f'.*#/properties/a"):
        homemade("hermes").matcher([tool("f", a={"type": "whole"})])


def test_mistral_gets_ids_that_pair_calls_with_results():
    family, messages = homemade("mistral"), conversation()
    as_generated = [
        messages[0],
        {"role": "assistant", "content": family.written(CALLS).partition("<|im_end|>")[0]},
        *[{"role": "tool", "content": "sun"}] * 2,
    ]
    for given_messages in (messages, as_generated):
        ids = re.findall(r"\((\w{9})\)", family.render(given_messages))
        assert len(ids) == 4 and ids[:2] == ids[2:] and ids[0] != ids[1]


def test_a_template_that_knows_no_tools_gets_them_in_the_system_message():
    messages = [{"role": "developer", "content": "Be brief."}, *conversation()]
    system, rest = homemade("no tools").render(messages, tools=TOOLS).split("<|im_end|>", 1)
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and "system" not in rest
    assert all(json.dumps(each) in system for each in TOOLS)


@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"type": "whole"}])
def test_a_tool_that_is_not_strict_does_not_spoil_one_that_is(schema):
    family, loose = homemade("hermes"), tool("f", a=schema)
    with pytest.raises(TartletError, match=r"tool 'f'.*#/properties/a"):
        family.matcher([*TOOLS, loose], required=False)
    loose["function"]["strict"] = False
    options = {"tools": [*TOOLS, loose], "required": False}
    assert family.accepts(HERMES.replace("1", "[1, 1]"), **options)
    assert family.accepts(HERMES.replace('"f"', '"add"'), **options)
    assert not family.accepts(HERMES.replace('"f"', '"add"').replace("1", "100"), **options)
