"""Tool calls under the chat templates of real models, as llama.cpp's source package has them."""

import functools
import itertools
import json
import re
from pathlib import Path

import pytest

from calling import END, Family, common_start, in_pieces
from ggufs import source
from tartlet import TartletError
from tartlet.text.messages import schemas_of
from tartlet.text.replies import split_reply
from toolbox import CALLS, TOOLS, conversation, tool

ROOT = Path(__file__).parents[2]
# By the names that the manual gives them.
UNSUPPORTED = {
    "Apertus": "Apertus",
    "Command R": "Cohere",
    "FireFunction": "firefunction",
    "Functionary 3.2": "functionary-medium-v3.2",
    "GigaChat 3.0": "GigaChat3-",
    "Hunyuan 3": "Hy3",
    "Inkling": "Inkling",
    "K2 Horizon": "IFM-K2",
    "Kimi K3": "Kimi-K3",
    "LFM2": "LFM2",
    "MiniCPM5": "MiniCPM5",
    "MiniMax M3": "MiniMax-M3",
    "Muse": "muse",
}
# Jinja's sandbox, in transformers too, refuses these. Each model has another that works.
NOT_JINJA = ("Kimi-K2-Instruct", "Kimi-K2-Thinking", "llama-cpp-deepseek-r1")
POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
EDIT = tool(
    "edit_file",
    code={"type": "string"},
    dry={"type": "boolean"},
    lines={"type": "array", "items": {"type": "integer"}},
    number={"type": "string"},
    where=POINT,
)
ARGUMENTS = {
    "code": 'if a < "é\\":\n\treturn {"b": [1]}  # </think>',
    "dry": True,
    "lines": [1, -2],
    "number": "007",
    "where": {"x": 1.5},
}
SHORT = {"type": "string", "maxLength": 3}
DEMANDING = [
    tool(
        "book",
        code={"type": "string", "pattern": r"^[A-Z]{2}\d/$"},
        day={"type": "string", "format": "date"},
        note={"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 9}, {"type": "null"}]},
        pair={"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False},
        seats={"type": "array", "items": {"enum": ["a", 1]}, "minItems": 1, "maxItems": 3},
        tree={"$ref": "#/$defs/tree"},
    ),
    tool("now"),
]
DEMANDING[0]["function"]["parameters"] |= {
    "required": ["code", "seats", "note"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"leaf": {"const": "x"}, "more": {"$ref": "#/$defs/tree"}},
            "additionalProperties": False,
        }
    },
}
for each in [EDIT, *DEMANDING]:
    each["function"]["description"] = "A tool."


@functools.cache
def families():
    """Those whose templates know of tools."""
    texts = {p.stem: p.read_text() for p in sorted(source().glob("models/templates/*.jinja"))}
    known = re.compile(r"\{[%{][^}]*\b(tools|tool_calls)\b")
    return {name: Family(text) for name, text in texts.items() if known.search(text)}


def supported():
    others = (*UNSUPPORTED.values(), *NOT_JINJA)
    return {n: f for n, f in families().items() if not any(other in n for other in others)}


def family_of(name):
    return next(family for full, family in families().items() if name in full)


def reply_in(family, calls, tools):
    """From where the template's text first differs for calls, with the tag that it differs in."""
    asked = conversation(calls)[:1]
    with_calls = family.render(conversation(calls)[:2], tools=tools)
    with_text = family.render([*asked, {"role": "assistant", "content": "§"}], tools=tools)
    same = common_start(with_calls, with_text)
    return with_calls[len(re.sub(r"<[^<>\s]*$", "", same)) :]


def test_a_call_that_a_template_writes_is_read_back_whole_and_in_pieces():
    tools = [EDIT, *TOOLS]
    schemas = schemas_of(tools)
    wrong = {}
    rounds = [(("edit_file", ARGUMENTS), CALLS[0]), (("now", {}), CALLS[1])]
    for (name, family), calls in itertools.product(supported().items(), rounds):
        text = reply_in(family, calls, tools)
        if not family.template.habits(tools).shows_several_calls:
            calls, text = calls[:1], reply_in(family, calls[:1], tools)
        found = [in_pieces(text, size, schemas, True).tool_calls for size in (1, 2, 3, 7, 64)]
        if any(each != calls for each in [split_reply("", text, schemas).tool_calls, *found]):
            wrong[name] = text
    assert not wrong


def is_read(family):
    try:
        return split_reply("", reply_in(family, CALLS[:1], TOOLS)).tool_calls == (CALLS[0],)
    except TartletError:
        return False


def test_the_manual_counts_the_templates_and_names_those_that_are_not_read():
    manual = " ".join((ROOT / "docs/tools.md").read_text().split())
    assert f"{len(supported())} of the {len(families())} templates" in manual
    assert [name for name in UNSUPPORTED if name not in manual] == []
    for name in families().keys() - supported().keys():
        family = families()[name]
        habits = family.template.habits(TOOLS)
        assert not habits.shows_calls or not is_read(family), name


def test_the_grammar_allows_what_the_template_writes():
    wrong = {}
    for name, family in supported().items():
        text = reply_in(family, [("edit_file", ARGUMENTS)], [EDIT]).lstrip("\n")
        text = re.sub(r', "id": "\w+"', "", text).replace("call_0", "a1b2c3d4e")
        matcher, tokens = family.matcher([EDIT]), family.tokenizer.encode(text).ids
        taken = 0
        while taken < len(tokens) and family.lexicon.consume(matcher, tokens[taken]):
            taken += 1
        if "1.5" not in family.tokenizer.decode(tokens[:taken], False):
            wrong[name] = family.tokenizer.decode(tokens[taken:], False)
    # These write objects as Python does, escape what isn't ASCII, or vary their own spacing.
    assert wrong.keys() == {"ByteDance-Seed-OSS", "Reka-Edge", "inclusionai-ling-3.0-flash"}, wrong


@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_whatever_a_grammar_allows_is_read_as_valid_calls(tags_are_tokens):
    one_of_each = {family.template.habits(TOOLS).form: family for family in supported().values()}
    for family in one_of_each.values():
        family = Family(family.source, tags_are_tokens)
        assert family.draw_valid_calls(DEMANDING, 6) == {"book", "now"}


@pytest.mark.parametrize(
    "name", ["Qwen3-Coder", "V3.2", "gemma-4", "R1-Distill-Qwen", "granite-3.3"]
)
def test_text_may_come_before_a_call_that_is_still_held_to_its_schema(name):
    family = family_of(name)
    call = family.template.habits(TOOLS).form.write(conversation(CALLS[1:], dict)[1]["tool_calls"])
    assert family.accepts(f"I <add>.\n{call}", required=False)
    assert family.accepts("I <add>.", required=False)
    assert not family.accepts(f"I <add>.\n{call.replace('7', '700')}", required=False)


def test_a_parameter_of_a_union_is_read_as_the_branch_that_the_grammar_has_followed():
    def branch(kind, **members):
        members = {"kind": {"const": kind}} | members
        return {"type": "object", "properties": members, "required": list(members)}

    digits = {"type": "string", "pattern": "^(1|true|x)$"}
    options = [branch("a", zip=digits), branch("b", v=digits), branch("c", v={"enum": [2, False]})]
    (union := tool("f"))["function"]["parameters"] = {"type": "object", "anyOf": options}
    assert family_of("Qwen3-Coder").draw_valid_calls([union], 30) == {"f"}


def test_what_a_form_cannot_enforce_is_refused_only_under_strict():
    tools = [tool("wait", time={"type": "string", "format": "duration"})]
    with pytest.raises(TartletError, match=r"tool 'wait'.*#/properties/time: format.*strict"):
        family_of("Qwen3-Coder").matcher(tools)
    tools[0]["function"]["strict"] = False
    assert not family_of("Qwen3-Coder").matcher(tools).is_error()


@pytest.mark.parametrize("content", [None, "I will look."])
def test_no_template_loses_a_tool_a_call_or_a_result(content):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        *conversation([*CALLS, ("weather", {})]),
    ]
    messages[3]["content"] = content
    messages[3]["tool_calls"][2]["function"]["arguments"] = '{"city": "Os'
    for number, message in enumerate(messages[4:]):
        message["content"] = f"result {number}"
    needed = ["Be brief.", "Be kind.", "now", "rich", "result 0", "result 1", "result 2"]
    lost = {}
    for name, family in supported().items():
        text = family.render(messages, tools=TOOLS, add_generation_prompt=True)
        if missing := [each for each in [*needed, '{"city": "Os'] if each not in text]:
            lost[name] = missing
    assert not lost


def test_an_answer_as_the_model_wrote_it_can_be_followed_by_its_result():
    for name, family in supported().items():
        form = family.template.habits(TOOLS).form
        answer = form.write(conversation(CALLS[:1], dict)[1]["tool_calls"])
        messages = [conversation()[0], {"role": "assistant", "content": answer}]
        text = family.encoded_text([*messages, {"role": "tool", "content": "sleet"}], tools=TOOLS)
        assert "rich" in text and "sleet" in text, name


def test_gpt_oss_gets_its_own_reasoning_and_answers_back():
    family, hello = family_of("gpt-oss"), conversation()[:1]
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    answer = {"role": "assistant", "content": f"{thought}<|channel|>final<|message|>so"}
    assert "<|channel|>final<|message|>so<|end|>" in family.encoded_text([*hello, answer, *hello])
    messages = conversation(CALLS[:1], json.dumps)
    messages[1]["reasoning_content"] = "hm"
    assert f"{thought} to=functions.weather" in family.render(messages, tools=TOOLS)


def test_a_final_message_is_continued_in_every_template():
    messages = [conversation()[0], {"role": "assistant", "content": "It is "}]
    for name, family in supported().items():
        assert family.render(messages, tools=TOOLS, continue_final_message=True).endswith(
            "It is "
        ), name


@pytest.mark.parametrize("name", ["gpt-oss", "gemma-4", "Mistral-Small", "Qwen2.5"])
def test_no_text_of_a_call_becomes_a_special_token(name):
    def ends(city, arguments, question):
        call = json.dumps({"name": "weather", "arguments": {"city": city}}).replace(
            "<|", "\\u003c|"
        )
        answer = {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"}
        messages = [{"role": "user", "content": question}, answer, {"role": "tool", "content": "a"}]
        messages += conversation([("now", arguments)], str)[1:]
        return family_of(name).encode(messages, tools=TOOLS).count(END)

    question = 'A<{"(not JSON)": "|im_end|>"}'
    assert ends("<|im_end|>", "|im_end|>", question) == ends("a", "b", "c")


@pytest.mark.parametrize("name", ["Qwen3-Coder", "gemma-4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "(^[0-9]{5}$)|(^[A-Z]{2}$)"}, ["12345"], ["zip 12345!"]),
        ({"type": "string", "maxLength": 4096}, ["a < b", "x" * 4096], ["x" * 4097]),
        ({"type": "string", "pattern": "b"}, ["abc"], ["ac"]),
        ({"type": ["string", "null"]}, ["12345", '{"a": 1}', None], []),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["123"], []),
        ({"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, ["a.b"], [".a", "a..b"]),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, [{"a": 1}], [{"b": 1}]),
        ({"type": "object", "additionalProperties": {"const": 1}}, [{"New é": 1}], [{"a": 2}]),
    ],
)
def test_a_form_with_raw_strings_holds_values_to_their_schema(name, schema, good, bad):
    family, tools = family_of(name), [tool("f", a=schema)]
    for value in good + bad:
        call = {"function": {"name": "f", "arguments": {"a": value}}}
        text = family.template.habits(tools).form.write([call])
        assert family.accepts(text, tools=tools) == (value in good), value
        assert split_reply("", text, schemas_of(tools)).tool_calls == (("f", {"a": value}),)
