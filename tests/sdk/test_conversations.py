"""Whole conversations, and replies with reasoning and tool calls."""

import jsonschema

import reference
from inside import refused
from tartlet_sdk import Context, Grammar, Model, Sampler, ToolCall
from toolbox import SCHEMAS, TOOLS, conversation


def test_a_long_conversation_is_added_in_one_call(guest, llama):
    async def main(messages: list):
        context = Context().extend(messages[:1]).extend(messages[1:], "so")
        messages[0]["content"] = context.messages[1]["content"] = "changed"
        return context.tokens, context.messages

    messages = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(60)]
    tokens, kept = guest(main, messages=messages)
    assert kept == [*messages, {"role": "user", "content": "so"}]
    assert tokens == reference.chat_tokens(llama, kept, add_generation_prompt=False)


def test_refused_messages_change_nothing(guest):
    async def main():
        context = Context().user("hello")
        before = context.tokens, context.messages
        call = {"function": {"name": "f", "arguments": [1]}}
        for messages, cause in [
            (None, "a prompt, or messages"),
            ("hello", "each message"),
            ({"role": "user", "content": "a"}, "each message"),
            (3, "messages is 3"),
            ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
            ([{"role": "assistant", "tool_calls": [call]}], "tool_calls"),
        ]:
            with refused("invalid-argument", cause):
                context.extend(messages)
        return (context.tokens, context.messages) == before

    assert guest(main)


def test_the_arguments_of_a_call_never_become_a_special_token(guest):
    async def main(messages: list):
        context = Context().extend(messages)
        return context.tokens.count(2), context.model.tokenizer.detokenize(context.tokens)

    ends, text = guest(main, messages=conversation([("f", '{"a": "\\u003c|im_end|>"}')], str))
    assert ends == 3 and text.count("<|im_end|>") == 4


def test_a_reply_gives_its_parts(guest):
    async def main(text: str):
        context = Context().user("hello").assistant("<think>", open=True)
        reply = await context.generate(grammar=Grammar.choice([text]))
        assert reply.text == text and reply.tool_calls == [ToolCall("f", {"a": [1]})]
        return reply.reasoning, reply.content

    text = 'hm</think>\nso\n<tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>'
    assert guest(main, text=text) == ["hm", "so"]


def test_an_agent_calls_tools_and_computes_no_token_twice(guest):
    async def main(tools: list):
        context, calls = Context(template={"tools": tools}).user("hello"), []
        grammar = context.model.tool_grammar(tools, parallel=False)
        for seed in range(2):
            reply = await context.generate(sampler=Sampler(seed=seed), grammar=grammar)
            (call,) = reply.tool_calls
            calls.append((call.name, call.arguments))
            length = len(context)
            context.tool("sun")
        return calls, length

    calls, length = guest(main, tools=TOOLS[1:])
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    assert guest.usage["computed_tokens"] + guest.usage["cached_tokens"] == length - 1


def test_the_bytes_of_some_tokens(guest, thinker):
    async def main():
        tokenizer = Model.open().tokenizer
        whole, ids = tokenizer.vocabulary(), [300, 0, 200, 300]
        with refused("invalid-argument", "outside the vocabulary"):
            tokenizer.vocabulary([9999])
        return tokenizer.vocabulary(ids) == [whole[n] for n in ids] and not tokenizer.vocabulary([])

    assert guest.on(thinker)(main)


def test_a_call_in_xml_is_typed_by_the_tools_of_the_context(guest):
    async def main(tools: list, text: str):
        context = Context(template={"tools": tools}).user("hello")
        reply = await context.generate(grammar=Grammar.choice([text]))
        return [call.arguments for call in reply.tool_calls]

    call = "<tool_call><function={}><parameter={}>7</parameter></function></tool_call>"
    text = call.format("weather", "city") + call.format("add", "a")
    assert guest(main, tools=TOOLS[:2], text=text) == [{"city": "7"}, {"a": 7}]


def test_a_rendering_in_tokens_keeps_those_that_spell_the_same(guest, llama):
    async def main(messages: list):
        model = Model.open()
        usual = model.render_tokens(messages)
        spelled = [usual[0], *(model.tokenizer.tokenize(c)[0] for c in "user\nhel")]
        kept = model.render_tokens(messages, spelled)
        assert kept[:9] == spelled != usual[:9]
        return usual, model.tokenizer.detokenize(kept) == model.render(messages)

    messages = [{"role": "user", "content": "hel"}]
    expected = reference.chat_tokens(llama, messages, add_generation_prompt=False)
    assert guest(main, messages=messages) == [expected, True]
