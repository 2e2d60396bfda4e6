"""/v1/messages, through the anthropic package."""

import json

import anthropic
import httpx
import jsonschema
import openai
import pydantic
import pytest

import reference
from agents_kit import HELLO, THINK, Verdict
from toolbox import SCHEMAS

TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
MISSPELT_RESULT = {
    "type": "tool_result",
    "tool_use_id": "a",
    "content": [{"type": "txt", "text": "a"}],
}
GREEDY = {"temperature": 0}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def both_ways(claude, **request):
    """The whole message, once the anthropic package has put the same together from a stream."""

    def essence(message):
        blocks = [
            {k: v for k, v in b.to_dict().items() if v and k != "id"} for b in message.content
        ]
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, counts

    request = {"max_tokens": 200, "messages": HELLO} | request
    whole = claude.messages.create(**request)
    anthropic.types.Message.model_validate(whole.to_dict())
    with claude.messages.stream(**request) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    events = [
        EVENT.validate_python(e.to_dict()) for e in claude.messages.create(**request, stream=True)
    ]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_prefilled_answer_goes_on_as_in_transformers_until_a_stop_sequence(claude, caller):
    messages = [*HELLO, {"role": "assistant", "content": "the dog"}]
    system = [{"type": "text", "text": "so", "cache_control": {"type": "ephemeral"}}]
    asked = {"model": caller.name, "system": system, "messages": messages}
    variables = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = reference.chat_tokens(
        caller, [{"role": "system", "content": "so"}, *messages], **variables
    )
    text = reference.tokenizer(caller).decode(reference.greedy(caller, prompt, 20))
    message = both_ways(claude, **asked, max_tokens=20, extra_body=GREEDY)
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    assert (
        prompt_tokens(message) == claude.messages.count_tokens(**asked).input_tokens == len(prompt)
    )
    stop = next(character for character in text[2:] if character.isascii())
    message = both_ways(claude, **asked, stop_sequences=["never", stop], extra_body=GREEDY)
    assert message.content[0].text == text.partition(stop)[0]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_thinking_comes_only_when_asked_and_keeps_to_its_budget(claude, caller):
    request = {"model": caller.name, "max_tokens": 9, "extra_body": GREEDY}
    assert [block.type for block in both_ways(claude, **request).content] == ["text"]
    thinking = {"type": "enabled", "budget_tokens": 5}
    thought, text = both_ways(claude, **request, thinking=thinking).content
    tokens = reference.greedy(caller, [*reference.chat_tokens(caller, HELLO), THINK], 5)
    assert thought.thinking == reference.tokenizer(caller).decode(tokens).strip()
    assert thought.signature and text.text
    hidden, same = both_ways(claude, **request, thinking=thinking | {"display": "omitted"}).content
    assert (hidden.thinking, same) == ("", text)


def test_a_typed_answer(claude, caller):
    message = claude.messages.parse(
        model=caller.name, max_tokens=200, messages=HELLO, output_format=Verdict
    )
    assert isinstance(message.parsed_output, Verdict)


def test_a_forced_call_is_valid(claude, caller):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    for tool_choice in (choice, {"type": "tool", "name": "weather"}):
        message = both_ways(
            claude, model=caller.name, tools=TOOLS, tool_choice=tool_choice, extra_body={"seed": 1}
        )
        (block,) = message.content
        jsonschema.validate(block.input, SCHEMAS[tool_choice.get("name", block.name)])
        assert message.stop_reason == "tool_use"


def test_a_tool_loop_of_two_turns(claude, caller):
    request = {"model": f"agent@{caller.name}", "tools": TOOLS}
    first = both_ways(claude, **request)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    id = first.content[2].id
    result = {
        "type": "tool_result",
        "tool_use_id": id,
        "content": [{"type": "text", "text": "wet"}],
    }
    request["messages"] = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    second = both_ways(claude, **request)
    assert (second.content[0].text, second.stop_reason) == ("It is wet.", "end_turn")
    body = {"inferlet_args": {"say": "the messages"}}
    shown = claude.messages.create(**request, max_tokens=999, extra_body=body)
    function = {"name": "weather", "arguments": {"city": "Zürich"}}
    answer = {"role": "assistant", "content": "One moment.", "reasoning_content": "I must look."}
    assert json.loads(shown.content[0].text) == [
        *HELLO,
        answer | {"tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": "wet"},
        {"role": "user", "content": "Go on."},
    ]


def test_a_stop_sequence_within_a_call_ends_a_stream_as_it_does_a_message(claude, caller):
    request = {"model": f"agent@{caller.name}", "tools": TOOLS, "stop_sequences": ["rich"]}
    request |= {"max_tokens": 99, "messages": [HELLO[0] | {"name": None}]}
    events = list(claude.messages.create(**request, stream=True))
    assert events[-2].delta.stop_reason == claude.messages.create(**request).stop_reason


def test_what_an_agent_cannot_take_back_does_not_end_its_conversation(claude, caller):
    call = {"type": "tool_use", "id": "a", "name": "now", "input": {"a": "\ud83d"}}
    parts = [{"type": "image", "source": {}}, {"type": "text", "text": "cut \ud83d"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
    body = {"model": f"agent@{caller.name}", "max_tokens": 999, "system": system}
    body |= {"messages": HELLO + turns, "inferlet_args": {"say": "the messages"}}
    headers = {"x-api-key": claude.api_key, "content-type": "application/json"}
    answer = httpx.post(f"{claude.base_url}/v1/messages", content=json.dumps(body), headers=headers)
    asked, called, told = json.loads(answer.json()["content"][0]["text"])
    assert [asked] == HELLO and called["tool_calls"][0]["function"]["arguments"] == {"a": "\ufffd"}
    assert told["content"] == "[image omitted: this model reads only text]\ncut \ufffd"


def test_a_call_that_breaks_in_a_stream_is_not_offered_for_use(claude, caller):
    say = '<tool_call>{"name": "add", "arguments": {"a": one}}</tool_call>'
    request = {"model": f"agent@{caller.name}", "tools": TOOLS, "messages": HELLO, "max_tokens": 99}
    with (
        claude.messages.stream(**request, extra_body={"inferlet_args": {"say": say}}) as stream,
        pytest.raises(anthropic.APIStatusError, match="invalid tool call"),
    ):
        stream.get_final_message()
    whole = claude.messages.create(**request, extra_body={"inferlet_args": {"say": say}})
    assert [block.text for block in whole.content] == [say]


def test_a_technique_that_takes_no_max_tokens_is_cut_to_it(claude, caller):
    message = both_ways(claude, model=f"agent@{caller.name}", max_tokens=7)
    tokenizer = reference.tokenizer(caller)
    assert message.content[0].text == tokenizer.decode(tokenizer.encode("Hello, and welcome.")[:7])
    assert message.stop_reason == "max_tokens"


def test_what_is_too_long_is_counted_but_not_answered(claude, caller):
    request = {"model": caller.name, "messages": [{"role": "user", "content": "0" * 2000}]}
    assert claude.messages.count_tokens(**request).input_tokens > 2000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**request, max_tokens=1)
    body = {"ignore_eos": True}
    request["messages"][0]["content"] = "0" * 1000
    full = claude.messages.create(**request, max_tokens=99, extra_body=body)
    assert full.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "no built-in"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "one of them"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "Shorten it"),
        ({"messages": [{"role": "user", "content": [MISSPELT_RESULT]}]}, "'txt'"),
        ({"stop": ["a"]}, "stop_sequences"),
    ],
)
def test_a_bad_request_names_its_cause(claude, caller, body, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        claude.messages.create(model=caller.name, messages=HELLO, max_tokens=1, extra_body=body)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"


def test_other_errors_have_their_types(claude, caller):
    request = {"model": f"agent@{caller.name}", "messages": HELLO, "max_tokens": 99}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(**request)
    with pytest.raises(anthropic.NotFoundError, match="Served") as caught:
        claude.messages.create(**request | {"model": "claude"})
    assert caught.value.body["error"]["type"] == "not_found_error"
    body = {"inferlet_args": {"say": "and fail"}}
    with pytest.raises(anthropic.APIStatusError, match="as asked") as caught:
        list(claude.messages.create(**request, stream=True, extra_body=body))
    assert caught.value.body["error"]["type"] == "api_error"


def test_the_models_are_listed(claude, caller):
    models = [anthropic.types.ModelInfo.model_validate(m.to_dict()) for m in claude.models.list()]
    assert models[0].id == str(caller)


def test_every_client_can_read_the_error_of_an_unknown_route(claude, calling, callers_daemon):
    with pytest.raises(anthropic.NotFoundError, match="/v1/messages/batches") as caught:
        claude.messages.batches.list()
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body)
    with pytest.raises(openai.NotFoundError, match="GET '/v1/files'") as theirs:
        calling.files.list()
    assert theirs.value.type and theirs.value.code
    headers = {"x-api-key": callers_daemon.api_key}
    error = httpx.get(f"{callers_daemon.url}/v1/nothing", headers=headers).json()["error"]
    assert error["kind"] == "not-found"
