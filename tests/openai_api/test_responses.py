"""/v1/responses, through the openai package."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

import reference
from agents_kit import END_THINK, HELLO, THINK, Verdict
from toolbox import SCHEMAS, TOOLS

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(api, **request):
    """The whole response, once its stream has told of the same, in valid events."""

    def essence(response):
        Response.model_validate(response.to_dict())
        items = [item.to_dict() | {"id": 0, "call_id": 0} for item in response.output]
        return items, response.status, response.usage.total_tokens

    whole = api.responses.create(**request)
    events = list(api.responses.create(**request, stream=True))
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{whole.status}"
    streamed = events[-1].response
    assert essence(streamed) == essence(whole)
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    return whole


def test_an_answer_is_that_of_transformers(api, llama):
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "hello"}]}]
    prompt = reference.chat_tokens(llama, [{"role": "system", "content": "so"}, *HELLO])
    expected = reference.tokenizer(llama).decode(reference.greedy(llama, prompt, 9))
    for given in ("hello", parts):
        request = {"model": llama.name, "input": given, "instructions": "so"}
        response = both_ways(api, **request, temperature=0, max_output_tokens=9)
        assert response.output_text == expected
        assert response.incomplete_details.reason == "max_output_tokens"
        assert (response.usage.input_tokens, response.usage.output_tokens) == (len(prompt), 9)
        assert api.responses.input_tokens.count(**request).input_tokens == len(prompt)


def test_logprobs_are_those_of_transformers(api, llama):
    response = api.responses.create(
        model=llama.name, input="hello", temperature=0, max_output_tokens=1, top_logprobs=2
    )
    best = reference.logprobs(llama, reference.chat_tokens(llama, HELLO))[-1, :310].topk(2).values
    (entry,) = response.output[0].content[0].logprobs
    assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best.tolist(), abs=1e-3)


def test_reasoning_is_an_item_and_its_tokens_are_counted(calling, caller):
    request = {"model": caller.name, "input": "hello", "temperature": 0, "max_output_tokens": 6}
    response = both_ways(calling, **request, reasoning={"effort": "low", "summary": "auto"})
    tokens = reference.greedy(caller, [*reference.chat_tokens(caller, HELLO), THINK], 5)
    (item,) = response.output
    assert item.content[0].text == reference.tokenizer(caller).decode(tokens)
    assert response.usage.output_tokens_details.reasoning_tokens == 6
    silent = both_ways(calling, **request, reasoning={"effort": "none"})
    assert [item.type for item in silent.output] == ["message"]
    assert silent.usage.output_tokens_details.reasoning_tokens == 0


def test_a_typed_answer_is_streamed(calling, caller):
    body = {"seed": 4, "logit_bias": {END_THINK: 3}}
    request = {"model": caller.name, "input": "hello", "text_format": Verdict, "extra_body": body}
    with calling.responses.stream(**request) as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.output_parsed == calling.responses.parse(**request).output_parsed
    assert isinstance(response.output_parsed, Verdict)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "add"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "add"}],
        },
    ],
)
def test_a_forced_call_is_valid(calling, caller, choice):
    request = {"model": caller.name, "input": "hi", "tools": FLAT, "tool_choice": choice}
    response = both_ways(calling, **request, reasoning={"effort": "none"}, extra_body={"seed": 1})
    assert {(item.type, item.name) for item in response.output} == {("function_call", "add")}
    jsonschema.validate(json.loads(response.output[0].arguments), SCHEMAS["add"])


@pytest.mark.parametrize("way", ["items", "references", "previous_response_id"])
def test_a_tool_loop_of_two_turns(calling, caller, way):
    request = {"model": f"agent@{caller.name}", "tools": FLAT}
    first = both_ways(calling, **request, input="hello", instructions="Only this turn.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    id = first.output[2].call_id
    result = {"type": "function_call_output", "call_id": id, "output": "sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    request |= {
        "items": {"input": [*HELLO, *first.output, result]},
        "references": {"input": [*HELLO, *references, result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
    }[way]
    assert both_ways(calling, **request).output_text == "It is sunny."
    shown = calling.responses.create(
        **request, extra_body={"inferlet_args": {"say": "the messages"}}
    )
    function = {"name": "weather", "arguments": {"city": "Zürich"}}
    answer = {"role": "assistant", "content": "One moment.", "reasoning_content": "I must look."}
    assert json.loads(shown.output_text) == [
        *HELLO,
        answer | {"tool_calls": [{"id": id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": id, "content": "sunny"},
    ]


def test_a_namespace_goes_with_its_calls(calling, caller):
    request = {"model": f"agent@{caller.name}", "input": "hello"}
    request["tools"] = [{"type": "namespace", "name": "sky", "description": "", "tools": FLAT}]
    first = both_ways(calling, **request)
    assert (first.output[2].namespace, first.output[2].name) == ("sky", "weather")
    body = {"inferlet_args": {"say": "the messages"}}
    shown = calling.responses.create(**request, previous_response_id=first.id, extra_body=body)
    assert json.loads(shown.output_text)[1]["tool_calls"][0]["function"]["name"] == "sky.weather"
    with pytest.raises(openai.BadRequestError, match="comes twice"):
        calling.responses.create(**request | {"input": [{"id": first.output[1].id}] * 2})


def test_a_stream_has_the_logprobs_of_all_tokens(api, llama):
    request = {"model": llama.name, "input": "a", "max_output_tokens": 40, "top_logprobs": 1}
    response = both_ways(api, **request, extra_body={"seed": 1, "logit_bias": {2: -99}})
    assert len(response.output[0].content[0].logprobs) == 40


def test_a_name_with_a_dot_is_not_taken_for_a_namespaces(calling, caller):
    space = {"type": "namespace", "name": "sky", "description": "", "tools": FLAT[:1]}
    request = {"model": f"agent@{caller.name}", "input": "hello"}
    call = calling.responses.create(**request, tools=[FLAT[0] | {"name": "sky.x"}, space]).output[2]
    assert (call.namespace, call.name) == (None, "sky.x")
    with pytest.raises(openai.BadRequestError, match="two tools"):
        calling.responses.create(**request, tools=[FLAT[0] | {"name": "sky.weather"}, space])
    plain, described = (
        calling.responses.input_tokens.count(model=caller.name, input="a", tools=[tool])
        for tool in (space, space | {"description": "the dog " * 50})
    )
    assert described.input_tokens > plain.input_tokens + 50


def test_the_logprobs_of_a_text_leave_out_the_reasoning(calling, caller):
    request = {"model": caller.name, "input": "hello", "max_output_tokens": 12, "top_logprobs": 1}
    texts = []
    for seed in range(12):
        body = {"seed": seed, "logit_bias": {THINK: 7, END_THINK: 7}}
        match both_ways(calling, **request, extra_body=body).output:
            case [_, message] if (text := message.content[0]).text:
                spelled = b"".join(bytes(entry.bytes) for entry in text.logprobs)
                texts.append((spelled.decode(errors="replace").strip(), text.text.strip()))
    assert texts and all(spelled == text for spelled, text in texts), texts


def test_a_follow_up_computes_only_its_new_tokens(api, llama):
    """The answer is spelled letter by letter, which is not how its text would be tokenized."""
    tokenizer = reference.tokenizer(llama)
    body = {"seed": 0, "logit_bias": {tokenizer.encode(letter)[0]: 500 for letter in "the"}}
    request = {"model": llama.name, "max_output_tokens": 200, "temperature": 9, "extra_body": body}
    response = api.responses.create(**request, input="hello")
    assert len(tokenizer.encode(response.output_text)) < response.usage.output_tokens - 10
    for _ in range(2):
        before = response.usage.total_tokens
        response = api.responses.create(**request, input="so", previous_response_id=response.id)
        assert before - 16 <= response.usage.input_tokens_details.cached_tokens <= before


def test_a_response_is_got_listed_and_deleted(api, llama):
    request = {"model": llama.name, "max_output_tokens": 2}
    first = api.responses.create(**request, input="hello", metadata={"a": "b"})
    second = api.responses.create(**request, input="so", previous_response_id=first.id)
    assert api.responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
    api.responses.delete(first.id)
    ResponseItemList.model_validate(api.responses.input_items.list(second.id).to_dict())
    items = api.responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.content[0].text for item in items] == ["hello", first.output_text, "so"]
    unstored = api.responses.create(**request, input="hello", store=False)
    for id in (first.id, unstored.id, "resp_\u00e9"):
        for call in (api.responses.retrieve, api.responses.delete):
            with pytest.raises(openai.NotFoundError, match="is stored"):
                call(id)
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            api.responses.create(**request, input="so", previous_response_id=id)


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": []}, "input", "no message"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "only text"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "Send the item"),
        ({"tools": [{"type": "web_search"}]}, "tools", "no built-in"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "one of them"),
        ({"text": {"format": {"type": "xml"}}}, "text", "json_object"),
        ({"reasoning": {"efort": "low"}}, "efort", "Did you mean effort"),
        ({"conversation": "c"}, "conversation", "previous_response_id"),
        ({"background": True}, "background", "False"),
    ],
)
def test_a_bad_request_names_its_cause(shared_api, llama, body, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        shared_api.responses.create(model=llama.name, input="hello", extra_body=body)
    assert caught.value.param == param


def test_a_failure_in_a_stream_is_an_event(calling, caller):
    body = {"inferlet_args": {"say": "and fail"}}
    request = {"model": f"agent@{caller.name}", "input": "a", "stream": True, "extra_body": body}
    with pytest.raises(openai.APIError, match="as asked"):
        list(calling.responses.create(**request))
    with calling.responses.with_streaming_response.create(**request) as raw:
        events = [json.loads(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
    assert [EVENT.validate_python(e).type for e in events[-2:]] == ["error", "response.failed"]
