"""/v1/chat/completions, through the openai package."""

import json

import jsonschema
import openai
import pytest

import reference
from agents_kit import END_THINK, HELLO, THINK, Verdict
from toolbox import SCHEMAS, TOOLS, conversation


def both_ways(api, **request):
    """The whole answer, once the openai package has put the same together from a stream."""
    whole = api.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in api.chat.completions.create(**request, stream=True, stream_options=usage):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def essence(choice):
        message, logprobs = choice.message, choice.logprobs and choice.logprobs.content
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        texts = message.role, message.content or "", getattr(message, "reasoning_content", "")
        return texts, calls, [entry.bytes for entry in logprobs or ()], choice.finish_reason

    assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    return whole


def test_an_answer_and_its_logprobs_are_those_of_transformers(api, llama):
    parts = [{"type": "text", "text": "hello"}, {"type": "text", "text": "there"}]
    answer = both_ways(
        api,
        model=str(llama),
        temperature=0,
        max_completion_tokens=9,
        logprobs=True,
        top_logprobs=2,
        messages=[{"role": "developer", "content": "so"}, {"role": "user", "content": parts}],
        user="someone",
        stop=None,
        n=2,
    )
    plain = [{"role": "system", "content": "so"}, {"role": "user", "content": "hello\nthere"}]
    prompt = reference.chat_tokens(llama, plain)
    tokens = reference.greedy(llama, prompt, 9)
    best = reference.logprobs(llama, prompt + tokens)[len(prompt) - 1 : -1, :310].topk(2).values
    for choice in answer.choices:
        entries = choice.logprobs.content
        assert choice.message.content == reference.tokenizer(llama).decode(tokens)
        spelled = bytes(byte for entry in entries for byte in entry.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
        assert [e.logprob for e in entries] == pytest.approx(best[:, 0].tolist(), abs=1e-3)
        tops = [top.logprob for entry in entries for top in entry.top_logprobs]
        assert tops == pytest.approx(best.flatten().tolist(), abs=1e-3)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 18)


def test_a_real_model_ends_its_turn_and_the_next_finds_it_cached(connect, smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with connect(smol.client) as api:
        request = {"model": "SmolLM2-135M-Instruct", "temperature": 0, "max_tokens": 30}
        first = api.chat.completions.create(messages=messages, **request)
        (choice,) = first.choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        messages += [choice.message.model_dump(), {"role": "user", "content": "And of Italy?"}]
        usage = api.chat.completions.create(messages=messages, **request | {"max_tokens": 1}).usage
    assert 0 <= first.usage.total_tokens - usage.prompt_tokens_details.cached_tokens <= 16


def test_template_variables_reach_the_template(api, thinker):
    variables = {"enable_thinking": False}
    answer = api.chat.completions.create(
        model=thinker.name,
        messages=HELLO,
        max_tokens=1,
        extra_body={"chat_template_kwargs": variables},
    )
    expected = reference.chat_tokens(thinker, HELLO, **variables)
    assert answer.usage.prompt_tokens == len(expected) > len(reference.chat_tokens(thinker, HELLO))


def test_a_response_format_is_enforced(api, llama):
    request = {"model": llama.name, "messages": HELLO, "seed": 1}
    answer = api.chat.completions.parse(**request, response_format=Verdict, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Verdict] * 3
    closing = {reference.tokenizer(llama).encode("}")[0]: 50}
    anything = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    assert api.chat.completions.create(**request, **anything).choices[0].message.content == "{}"


@pytest.mark.parametrize("opened_by", ["the model", "the template"])
def test_reasoning_is_split_out_and_left_free_by_a_schema(calling, caller, opened_by):
    request = {"model": caller.name, "messages": HELLO, "seed": 4, "logit_bias": {END_THINK: 3}}
    request["extra_body"] = {"chat_template_kwargs": {"think": opened_by == "the template"}}
    form = {"name": "v", "schema": Verdict.model_json_schema() | {"additionalProperties": False}}
    request["response_format"] = {"type": "json_schema", "json_schema": form}
    answer = both_ways(calling, **request)
    message = answer.choices[0].message
    assert Verdict.model_validate_json(message.content) and len(message.reasoning_content) > 1
    limit = answer.usage.completion_tokens - 5
    cut = both_ways(calling, **request, max_tokens=limit)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", limit)


def test_reasoning_is_split_out_of_a_free_answer(calling, caller):
    answer = both_ways(calling, model=caller.name, messages=HELLO, temperature=0, max_tokens=6)
    tokens = reference.greedy(caller, reference.chat_tokens(caller, HELLO), 6)
    message, expected = answer.choices[0].message, reference.tokenizer(caller).decode(tokens[1:])
    assert tokens[0] == THINK and (message.reasoning_content, message.content) == (expected, "")


@pytest.mark.parametrize(
    ("options", "names", "most"),
    [
        ({"tool_choice": "required"}, set(SCHEMAS), 99),
        ({"tool_choice": "required", "parallel_tool_calls": False}, set(SCHEMAS), 1),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, {"add"}, 1),
    ],
)
def test_a_forced_call_is_valid(calling, caller, options, names, most):
    answer = both_ways(
        calling, model=caller.name, messages=HELLO, tools=TOOLS, seed=1, n=12, **options
    )
    calls = [call for choice in answer.choices for call in choice.message.tool_calls]
    assert {call.function.name for call in calls} == names
    assert len({call.id for call in calls}) == len(calls) and (len(calls) > 12) == (most > 1)
    for call in calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    assert {(c.finish_reason, c.message.content) for c in answer.choices} == {("tool_calls", None)}


def test_a_strict_tool_holds_a_call_that_the_model_chooses_to_make(calling, caller):
    tools = [TOOLS[1] | {"function": TOOLS[1]["function"] | {"strict": True}}]
    request = {"model": caller.name, "messages": HELLO, "tools": tools, "seed": 1, "max_tokens": 90}
    eager = both_ways(calling, **request, logit_bias={310: 50}, parallel_tool_calls=False)
    assert [call.function.name for call in eager.choices[0].message.tool_calls] == ["add"]
    shy = both_ways(calling, **request, logit_bias={310: -50, THINK: -50}).choices[0].message
    assert shy.content and not shy.tool_calls


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tools_calls_and_results_are_rendered_as_by_transformers(calling, caller, choice):
    messages = conversation()
    messages[1]["content"] = None
    answer = calling.chat.completions.create(
        model=caller.name,
        messages=messages,
        tools=TOOLS,
        tool_choice=choice,
        max_tokens=1,
        temperature=0,
        logprobs=True,
    )
    tools = TOOLS if choice == "auto" else None
    prompt = reference.chat_tokens(caller, conversation(write=dict), tools=tools)
    expected = float(reference.logprobs(caller, prompt)[-1, :316].max())
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=1e-3)


def ask(calling, caller, **request):
    ours = {key: request.pop(key) for key in list(request) if key in OUR_FIELDS}
    usual = {"model": caller.name, "messages": HELLO, "seed": 1, "logit_bias": {THINK: -50}}
    return both_ways(calling, **usual | request, extra_body=ours)


OUR_FIELDS = {
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "continue_final_message",
    "thinking_token_budget",
    "chat_template_kwargs",
}
STRICT_VERDICT = Verdict.model_json_schema() | {"additionalProperties": False}
STRICT_ADD = TOOLS[1] | {"function": TOOLS[1]["function"] | {"strict": True}}


def undoers(caller):
    comma, quote = (reference.tokenizer(caller).encode(text)[0] for text in ',"')
    return [
        {"stop_token_ids": [comma, quote]},
        {"stop": [",", '": ', "}"]},
        {"ignore_eos": True},
        {"min_tokens": 150},
    ]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_no_option_undoes_a_schema(calling, caller):
    form = {"type": "json_schema", "json_schema": {"name": "v", "schema": STRICT_VERDICT}}
    for option in undoers(caller):
        request = {"response_format": form, "max_tokens": 400, "logit_bias": {END_THINK: 5}}
        (choice,) = ask(calling, caller, **request | option).choices
        assert Verdict.model_validate_json(choice.message.content), option
        assert choice.finish_reason == "stop"
        text = calling.completions.create(
            model=caller.name, prompt="a", extra_body=request | option
        ).choices[0]
        assert Verdict.model_validate_json(text.text), option


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_no_option_undoes_a_strict_call(calling, caller, tool_choice):
    request = {"tools": [STRICT_ADD], "tool_choice": tool_choice, "parallel_tool_calls": False}
    request |= {"max_tokens": 400, "logit_bias": {310: 50, END_THINK: 5}}
    for option in undoers(caller):
        (choice,) = ask(calling, caller, **request | option).choices
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS["add"])
        assert choice.finish_reason == "tool_calls", option


def test_a_stop_still_ends_the_text_beside_a_strict_tool(calling, caller):
    request = {"tools": [STRICT_ADD], "max_tokens": 40, "logit_bias": {310: -50, END_THINK: 5}}
    text = ask(calling, caller, **request).choices[0].message.content
    stop = next(c for c in text[3:] if c.isascii() and c.isalpha() and c not in text[:3])
    (choice,) = ask(calling, caller, **request, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_a_call_is_streamed_while_it_is_written(calling, caller):
    named = {"type": "function", "function": {"name": "weather"}}
    chunks = calling.chat.completions.create(
        model=caller.name, messages=HELLO, tools=TOOLS, tool_choice=named, seed=1, stream=True
    )
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert first.function.name == "weather" and first.id and not any(call.id for call in rest)
    text = "".join(call.function.arguments for call in [first, *rest])
    assert len(rest) > 5
    jsonschema.validate(json.loads(text), SCHEMAS["weather"])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_while_all_are_shown(calling, caller, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "now"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    request = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {310: 50, END_THINK: 5}}
    answer = ask(calling, caller, **request, tool_choice=choice, n=4)
    assert [c.message.tool_calls[0].function.name for c in answer.choices] == ["now"] * 4
    assert answer.usage.prompt_tokens == len(reference.chat_tokens(caller, HELLO, tools=TOOLS))


def test_a_schema_that_cannot_be_enforced_is_refused_only_under_strict(calling, caller):
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3, "uniqueItems": True}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    answer = ask(calling, caller, response_format=form, logit_bias={END_THINK: 5})
    assert isinstance(json.loads(answer.choices[0].message.content), list)
    form["json_schema"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(calling, caller, response_format=form)


def test_a_broken_call_and_a_refusal_in_the_history_are_rendered_as_text(calling, caller):
    messages = conversation([("weather", '{"city": "Os')], str)
    messages += [{"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}]}]
    messages += HELLO
    tokens = calling.post("../tokenize", cast_to=object, body={"messages": messages})["tokens"]
    text = reference.tokenizer(caller).decode(tokens)
    assert '"arguments": {"city": "Os}' in text and "I won't." in text
    assert ask(calling, caller, messages=messages, max_tokens=1).usage.prompt_tokens == len(tokens)


def test_top_p_0_gives_the_likeliest_token(api, llama):
    answer = api.chat.completions.create(model=llama.name, messages=HELLO, top_p=0, max_tokens=8)
    tokens = reference.greedy(llama, reference.chat_tokens(llama, HELLO), 8)
    assert answer.choices[0].message.content == reference.tokenizer(llama).decode(tokens)


def test_a_final_message_is_continued_as_in_transformers(api, llama):
    messages = [*HELLO, {"role": "assistant", "content": "the dog "}]
    variables = {"continue_final_message": True, "add_generation_prompt": False}
    answer = api.chat.completions.create(
        model=llama.name, messages=messages, temperature=0, max_tokens=6, extra_body=variables
    )
    prompt = reference.chat_tokens(llama, messages, **variables)
    expected = reference.tokenizer(llama).decode(reference.greedy(llama, prompt, 6))
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
        expected,
        len(prompt),
    )


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("high", True)])
def test_reasoning_effort_reaches_the_template(api, thinker, effort, thinks):
    answer = api.chat.completions.create(
        model=thinker.name, messages=HELLO, max_tokens=1, reasoning_effort=effort, verbosity="low"
    )
    expected = reference.chat_tokens(thinker, HELLO, enable_thinking=thinks)
    assert answer.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("budget", [0, 3])
def test_reasoning_ends_at_its_budget(calling, caller, budget):
    request = {"temperature": 0, "max_tokens": 8, "logit_bias": {}}
    message = ask(calling, caller, **request, thinking_token_budget=budget).choices[0].message
    tokenizer, prompt = reference.tokenizer(caller), reference.chat_tokens(caller, HELLO)
    thought = reference.greedy(caller, [*prompt, THINK], 3)[:budget]
    before = [*prompt, THINK, *thought, *tokenizer.encode("</think>\n\n")]
    assert getattr(message, "reasoning_content", "") == tokenizer.decode(thought).strip()
    assert (
        message.content == tokenizer.decode(reference.greedy(caller, before, 8 - budget)).lstrip()
    )
