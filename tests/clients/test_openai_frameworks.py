"""The OpenAI Agents SDK, pydantic-ai and LangChain each finish a tool loop, streamed and whole."""

import asyncio
from importlib.util import find_spec

import pydantic
import pytest

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.stand_in import MODEL

QUESTION, ANSWER = "Is it warm in Oslo?", "No, it is 3 degrees."
CALL = f"<think>\nI should look.\n</think>\n\nOne moment.\n{tool_call('weather', city='Oslo')}"
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {packages}")


def weather(city: str) -> str:
    """Tell the weather in a city."""
    return f"3 degrees in {city}"


class Forecast(pydantic.BaseModel):
    degrees: int


@pytest.fixture(scope="module")
def loop():
    """One for all the tests, since the Agents SDK keeps its connections between runs."""
    with asyncio.Runner() as runner:
        yield runner


def check_loop(site):
    first, second = site.prompt(0), site.prompt(1)
    assert len(site.scheduler.submits) == 2 and "Tell the weather in a city." in first
    assert second.startswith(first) and tool_call("weather", city="Oslo") in second
    assert "<tool_response>\n3 degrees in Oslo\n</tool_response>" in second


@needs("agents")
@both_ways
@pytest.mark.parametrize("stored", [False, True], ids=["replayed", "stored"])
def test_the_agents_sdk(site, loop, streamed, stored):
    from agents import Agent, Runner, function_tool

    async def run():
        options = {"auto_previous_response_id": True} if stored else {}
        if not streamed:
            return await Runner.run(agent, QUESTION, **options)
        result = Runner.run_streamed(agent, QUESTION, **options)
        async for _ in result.stream_events():
            pass
        return result

    site.will_say(CALL, '{"degrees": 3}')
    tools = [function_tool(weather)]
    agent = Agent(
        "Forecaster", instructions="Help.", model=MODEL, tools=tools, output_type=Forecast
    )
    assert loop.run(run()).final_output == Forecast(degrees=3)
    check_loop(site)
    assert "<think>I should look.</think>" in site.prompt()


@needs("pydantic_ai")
@both_ways
@pytest.mark.parametrize("api", ["openai", "openai-responses", "openai-chat"])
def test_pydantic_ai(site, loop, streamed, api):
    from pydantic_ai import Agent

    async def run():
        if not streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    site.will_say(CALL, tool_call("final_result", degrees=3))
    agent = Agent(f"{api}:{MODEL}", instructions="Help.", tools=[weather], output_type=Forecast)
    assert loop.run(run()) == Forecast(degrees=3)
    check_loop(site)


@needs("langchain", "langchain_openai")
@both_ways
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["default", "responses"])
def test_langchain(site, streamed, options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    site.will_say(CALL, ANSWER)
    agent = create_agent(ChatOpenAI(model=MODEL, **options), [weather], system_prompt="Help.")
    asked = {"messages": [{"role": "user", "content": QUESTION}]}
    if streamed:
        chunks = [chunk for chunk, _ in agent.stream(asked, stream_mode="messages")]
        assert len(chunks) > 10 and "".join(chunk.text for chunk in chunks).endswith(ANSWER)
    else:
        assert agent.invoke(asked)["messages"][-1].text == ANSWER
    check_loop(site)
