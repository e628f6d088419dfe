"""The official client against SmolLM2, with a template that has tools in Hermes' format."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.mesh.api.support import HERMES, ON_THE_CPU, post
from tests.server import serving
from tests.support import SMOLLM2

ASK = {"model": SMOLLM2, "temperature": 0, "max_completion_tokens": 80}
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    continent: Literal["Europe", "Asia"]


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: Literal["Oslo", "Lima"]
    celsius: bool


TOOLS = [
    openai.pydantic_function_tool(Weather),
    {"type": "function", "function": {"name": "clock", "description": "Get the time."}},
]


@pytest.fixture(scope="module")
def server():
    with serving(SMOLLM2, *ON_THE_CPU, *HERMES) as server:
        yield server


@pytest.fixture
def chat(server):
    return server.client.chat.completions


def test_parse_and_the_stream_helper_give_the_same_object(chat):
    parsed = chat.parse(**ASK, messages=CAPITAL, response_format=City).choices[0].message.parsed
    assert isinstance(parsed, City)
    with chat.stream(**ASK, messages=CAPITAL, response_format=City, logprobs=True) as stream:
        kinds = {event.type for event in stream}
        [choice] = stream.get_final_completion().choices
    assert {"content.delta", "content.done", "logprobs.content.done"} <= kinds
    assert choice.message.parsed == parsed


def test_parse_reports_an_object_that_was_cut_short(chat):
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**ASK | {"max_completion_tokens": 2}, messages=CAPITAL, response_format=City)


def test_a_required_tool_call_makes_a_round_trip(server, chat):
    ask = ASK | {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = chat.parse(**ask, messages=WEATHER).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.parsed_arguments.city) == ("Weather", "Oslo")

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}
    reply = chat.create(
        **ask | {"tool_choice": "none", "max_completion_tokens": 24},
        messages=[*WEATHER, choice.message, result],
        extra_body={"return_token_ids": True},
    )
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
    prompt = post(server, "/detokenize", tokens=reply.prompt_token_ids)["prompt"]
    written = json.dumps({"name": "Weather", "arguments": json.loads(call.function.arguments)})
    assert f"<tool_call>\n{written}\n</tool_call>" in prompt and result["content"] in prompt


def test_a_streamed_call_equals_the_whole_one(chat):
    ask = ASK | {"tools": TOOLS[:1], "tool_choice": "required", "messages": WEATHER}
    whole = chat.create(**ask).choices[0]
    with chat.stream(**ask) as stream:
        kinds = [event.type for event in stream]
        joined = stream.get_final_completion().choices[0]
    assert kinds.count("tool_calls.function.arguments.delta") > 2
    assert joined.finish_reason == whole.finish_reason == "tool_calls"
    for a, b in zip(whole.message.tool_calls, joined.message.tool_calls, strict=True):
        assert (a.function.name, a.function.arguments) == (b.function.name, b.function.arguments)


def test_a_named_function_is_the_one_called(chat):
    named = {"type": "function", "function": {"name": "clock"}}
    [choice] = chat.create(**ASK, messages=WEATHER, tools=TOOLS, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("clock", "{}")


def test_the_async_client_streams_parses_and_gets_errors(server):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            chat = client.chat.completions
            whole, parsed = await asyncio.gather(
                chat.create(**ASK, messages=CAPITAL, stop="."),
                chat.parse(**ASK, messages=CAPITAL, response_format=City),
            )
            assert isinstance(parsed.choices[0].message.parsed, City)
            async with chat.stream(**ASK, messages=CAPITAL, stop=".", n=2) as stream:
                choices = (await stream.get_final_completion()).choices
            assert [c.message.content for c in choices] == [whole.choices[0].message.content] * 2
            assert [model.id async for model in client.models.list()] == [SMOLLM2]
            with pytest.raises(openai.BadRequestError) as caught:
                await chat.create(**ASK, messages=CAPITAL, logit_bias={"49152": 1})
            assert caught.value.param == "logit_bias"

    asyncio.run(run())
