"""Agent libraries in their default settings, but for the address and with tracing off."""

import asyncio

import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import agents
from agents_kit import HELLO, Verdict

agents.set_tracing_disabled(True)
pydantic_ai.Agent.instrument_all(False)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


@pytest.fixture
def with_client(callers_daemon):
    def run(work, kind=openai.AsyncOpenAI):
        url = callers_daemon.url + ("/v1" if kind is openai.AsyncOpenAI else "")

        async def connected():
            async with kind(base_url=url, api_key=callers_daemon.api_key) as client:
                return await work(client)

        return asyncio.run(connected())

    return run


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(claude, caller, stream):
    request = {"model": f"agent@{caller.name}", "max_tokens": 999, "messages": HELLO}
    tools = [anthropic.beta_tool(weather)]
    runner = claude.beta.messages.tool_runner(**request, tools=tools, stream=stream)
    assert runner.until_done().content[0].text == "It is sunny in Zürich."


def test_the_openai_agents_sdk(with_client, caller):
    async def work(client):
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        agent = agents.Agent("a", instructions="Be brief.", model=f"agent@{caller.name}")
        streamed = agents.Runner.run_streamed(agent, "hello", run_config=config)
        raw = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
        deltas = [event.delta for event in raw if event.type == "response.output_text.delta"]
        assert len(deltas) > 1 and "".join(deltas) == streamed.final_output == "Hello, and welcome."

        typed = agent.clone(model=caller.name, output_type=Verdict)
        result = await agents.Runner.run(typed, "hi", run_config=config)
        assert isinstance(result.final_output, Verdict)

        looking = agent.clone(tools=[agents.function_tool(weather)])
        for chained in (False, True):
            result = await agents.Runner.run(
                looking, "hello", run_config=config, auto_previous_response_id=chained
            )
            assert (result.final_output, len(result.raw_responses)) == ("It is sunny in Zürich.", 2)

    with_client(work)


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai(with_client, caller, kind):
    async def work(client):
        provider = (
            AnthropicProvider(anthropic_client=client)
            if kind is AnthropicModel
            else OpenAIProvider(openai_client=client)
        )
        scripted = kind(f"agent@{caller.name}", provider=provider)
        async with pydantic_ai.Agent(scripted).run_stream("hello") as streamed:
            deltas = [text async for text in streamed.stream_text(delta=True, debounce_by=None)]
        assert len(deltas) > 1 and "".join(deltas) == "Hello, and welcome."

        typed = pydantic_ai.Agent(kind(caller.name, provider=provider), output_type=Verdict)
        assert isinstance((await typed.run("hi")).output, Verdict)

        result = await pydantic_ai.Agent(scripted, tools=[weather]).run("hello")
        assert (result.output, result.usage.requests) == ("It is sunny in Zürich.", 2)

    with_client(work, anthropic.AsyncAnthropic if kind is AnthropicModel else openai.AsyncOpenAI)
