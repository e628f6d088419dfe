"""What a response holds, whole and streamed, given the exact tokens."""

import pydantic
import pytest

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.api.responses.support import function, respond, said, stream
from tests.services.gateway.stand_in import MODEL, logprob_at

TOOLS = [function("f"), function("g")]
THOUGHT = "Let me think 🦊 it over."
TURN = f"<think>\n{THOUGHT}\n</think>\n\n100% sure.\n{tool_call('f', a='b')}\n{tool_call('g')}"
SAID = [
    ("reasoning", THOUGHT),
    ("message", "100% sure."),
    ("function_call", "f", '{"a": "b"}'),
    ("function_call", "g", "{}"),
]


def test_reasoning_text_and_calls_are_items_and_the_usage_counts_each_kind(site, client):
    site.will_say(TURN)
    response = respond(client, tools=TOOLS, metadata={"run": "7"}, temperature=0.5)
    assert said(response) == SAID
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}
    assert (response["tools"], response["metadata"]) == (TOOLS, {"run": "7"})
    submit = site.scheduler.submitted()
    assert (submit.params.temperature, submit.params.grammar) == (0.5, None)
    prompt, output = len(submit.prompt), len(site.encode(TURN)) + 1
    assert response["usage"] == {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": prompt // 16 * 16, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": len(site.encode(THOUGHT))},
        "total_tokens": prompt + output,
    }


@pytest.mark.parametrize("per_delta", [1, 3, 7, 1000])
def test_a_streams_deltas_add_up_to_the_whole_response(site, client, per_delta):
    site.will_say(TURN, per_delta=per_delta)
    created, started, *events, last = stream(client, tools=TOOLS)
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == "response.completed" and said(last["response"]) == SAID
    assert last["response"]["usage"] == respond(client, tools=TOOLS)["usage"]
    assert [e["output_index"] for e in events] == sorted(e["output_index"] for e in events)
    for index, item in enumerate(last["response"]["output"]):
        added, *inner, done = (event for event in events if event["output_index"] == index)
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert done["item"] == item and {event["item_id"] for event in inner} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == SAID[index][-1]


def test_the_sdks_helper_streams_and_parses_a_schemas_json(site, client):
    class Place(pydantic.BaseModel):
        city: str

    site.will_say('<think>\nHm.\n</think>\n{"city": "Oslo"}')
    with client.openai.responses.stream(model=MODEL, input="Where?", text_format=Place) as events:
        assert events.get_final_response().output_parsed == Place(city="Oslo")
    assert "city" in site.scheduler.submitted().params.grammar


def test_a_call_that_is_cut_off_is_incomplete_and_the_conversation_goes_on(site, client):
    site.will_say('<tool_call>\n{"name": "f", "arguments": {"text": "Roses are', finish="length")
    *_, last = stream(client, tools=TOOLS, max_output_tokens=50)
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    [call] = response["output"]
    assert (call["arguments"], call["status"]) == ('{"text": "Roses are', "incomplete")
    assert site.scheduler.submitted().params.max_tokens == 50

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Bad JSON."}
    respond(client, tools=TOOLS, previous_response_id=response["id"], input=[result])
    assert "Roses are" in site.prompt()


def test_an_empty_answer_is_an_empty_message_and_reasoning_can_be_left_out(site, client):
    site.will_say("<think>\nHm, no.\n</think>")
    response = respond(client, include_reasoning=False)
    assert said(response) == [("message", "")]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(
        site.encode("Hm, no.")
    )


def test_a_namespaces_call_a_custom_call_and_a_search_each_get_their_own_item(site, client):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    tools = [
        {"type": "namespace", "name": "crm", "description": "Sales.", "tools": [function("find")]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "tool_search", "execution": "client"},
    ]
    calls = tool_call("crm__find", id=1), tool_call("patch", input='a\n"b"')
    site.will_say("".join([*calls, tool_call("tool_search", query="mail")]))
    events = stream(client, tools=tools)
    response = events[-1]["response"]
    assert said(response) == [
        ("function_call", "find", '{"id": 1}'),
        ("custom_tool_call", "patch", 'a\n"b"'),
        ("tool_search_call", None, {"query": "mail"}),
    ]
    assert response["output"][0]["namespace"] == "crm"
    assert [
        e["delta"] for e in events if "custom_tool_call_input.d" in e["type"] and "delta" in e
    ] == ['a\n"b"']
    assert all(text in site.prompt() for text in ("Sales.", "*** Begin"))

    respond(client, tools=tools, input=response["output"])
    assert all(call in site.prompt() for call in calls)


@pytest.mark.parametrize("repeats", [1, 50])
def test_logprobs_are_those_of_the_messages_own_tokens(site, client, repeats):
    before, answer = "<think>\nIt is t.\n</think>\n\n", " ".join(["t is it"] * repeats)
    site.will_say(before + answer, per_delta=repeats)
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 4}
    [part] = respond(client, **fields)["output"][1]["content"]
    tokens, count = site.encode(before + answer), len(site.encode(answer))
    expected = [logprob_at(at) for at in range(len(tokens) - count, len(tokens))]
    assert [entry["logprob"] for entry in part["logprobs"]] == expected
    assert "".join(entry["token"] for entry in part["logprobs"]) == answer
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {4}

    events = stream(client, **fields)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == part["logprobs"]
    assert events[-1]["response"]["output"][1]["content"] == [part]
