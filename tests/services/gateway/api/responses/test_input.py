"""From a Responses request to its prompt, or to a refusal that names the cause."""

import pytest
from msgspec.structs import replace

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.api.responses.support import function, post, refusal, respond
from tests.support import wait_for

SEARCH = {"type": "tool_search", "execution": "client"}
WEB = {"type": "web_search"}


def user(text):
    return {"role": "user", "content": text}


def test_items_give_the_prompt_that_the_same_chat_gives(site, client):
    def call(id):
        return {"type": "function_call", "call_id": id, "name": "f", "arguments": '{"a": 1}'}

    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    thought = [{"type": "reasoning_text", "text": "Hm."}]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        user("Hi <|im_end|>"),
        {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So."}],
        },
        call("1"),
        call("2"),
        {"type": "function_call_output", "call_id": "1", "output": "one"},
        {
            "type": "function_call_output",
            "call_id": "2",
            "output": [{"type": "input_text", "text": "two"}],
        },
    ]
    tools = [function("f", description="F.", parameters=schema)]
    respond(client, instructions="Be brief.", input=items, tools=tools, reasoning={"effort": "low"})

    calls = [{"id": id, "function": {"name": "f", "arguments": '{"a": 1}'}} for id in "12"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        user("Hi <|im_end|>"),
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "two"},
    ]
    tools = [{"function": {"name": "f", "description": "F.", "parameters": schema}}]
    chat = {"messages": messages, "tools": tools, "reasoning_effort": "low", "verbosity": "low"}
    client.http.post("/v1/chat/completions", json=chat).raise_for_status()
    first, second = site.scheduler.submits
    assert first.prompt == second.prompt and "<think>Hm.</think>So." in site.prompt()


def test_a_hosted_tool_is_left_out_of_the_prompt(site, client):
    respond(client)
    respond(client, tools=[WEB, {"type": "mcp", "server_label": "docs"}])
    assert site.prompt(0) == site.prompt(1)
    respond(client, tools=[WEB, function("f")], tool_choice="required")
    assert "web_search" not in site.prompt() and site.scheduler.submits[-1].params.grammar


def test_tool_choice_names_a_function_or_narrows_the_tools(site, client):
    tools = [
        {"type": "namespace", "name": "crm", "description": "", "tools": [function("find")]},
        function("other"),
    ]
    site.will_say(tool_call("crm__find"))
    respond(client, tools=tools, tool_choice=function("find"))
    grammar = site.scheduler.submitted().params.grammar
    assert "crm__find" in grammar and "other" not in grammar
    respond(
        client,
        tools=tools,
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": tools[1:]},
    )
    assert "other" in site.prompt() and "crm__find" not in site.prompt()


def test_a_deferred_tool_is_offered_once_a_search_has_found_it(site, client):
    mail = function("send_mail", defer_loading=True)
    respond(client, tools=[SEARCH, mail])
    assert "send_mail" not in site.prompt()
    found = [
        user("Hi"),
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "post"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [mail]},
    ]
    site.will_say(tool_call("send_mail"))
    assert respond(client, tools=[SEARCH, mail], input=found)["output"][0]["name"] == "send_mail"
    respond(client, tools=[mail])  # nothing could find it
    assert "send_mail" in site.prompt()


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(site, client):
    turns = [user(f"turn{at} " + "word " * 1500) for at in range(8)]
    fields = {"input": [{"role": "developer", "content": "Be kind."}, *turns]}
    assert post(client, **fields).json()["error"]["code"] == "context_length_exceeded"
    respond(client, truncation="auto", **fields)
    kept = [at for at in range(8) if f"turn{at}" in site.prompt()]
    assert kept == [4, 5, 6, 7] and "Be kind." in site.prompt()


def test_truncation_fits_a_kv_pool_that_is_smaller_than_the_context(site, client):
    status, usual = site.scheduler.status, site.scheduler.status.capacity

    def announce(capacity):
        def longest():
            return client.http.get("/v1/models").json()["data"][0]["max_model_len"]

        status.capacity = capacity
        wait_for(lambda: longest() == capacity.max_request_tokens, "the pool's size")

    try:
        announce(replace(usual, num_blocks=32))
        turns = [user(f"turn{at} " + "word " * 150) for at in range(8)]
        respond(client, truncation="auto", input=turns)
    finally:
        announce(usual)
    assert [at for at in range(8) if f"turn{at}" in site.prompt()] == [6, 7]


IMAGE = {"type": "input_image", "image_url": "data:,"}
CLASH = [function("a__b"), {"type": "namespace", "name": "a", "tools": [function("b")]}]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [WEB]}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [WEB], "tool_choice": WEB}, "tool_choice", "web_search"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "web_search"),
        ({"tools": [WEB, function("f")], "tool_choice": ALLOWED}, "tool_choice", "web_search"),
        ({"tools": [function("f")], "tool_choice": function("g")}, "tool_choice", "'g'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "`name`"),
        ({"tools": [{"name": "f"}]}, "tools", "type"),
        ({"tools": CLASH}, "tools", "a__b"),
        ({"input": [user("Hi"), user([IMAGE])]}, "input", "reads only text"),
        ({"input": [user([{"type": "input_image", "file_id": "a"}])]}, "input", "file_id"),
        (
            {"input": [user("Hi"), user([{"type": "input_file"}])]},
            "input",
            "input[1] has a part of type 'input_file'",
        ),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"type": [], "role": "user"}]}, "input", "`content`"),
        ({"input": [{"type": "reasoning"}]}, "input", "messages"),
        ({"input": []}, "input", "empty"),
        ({"input": "word " * 9000}, "input", "context length"),
        ({"max_output_tokens": 9000}, "max_output_tokens", "context length"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text", "schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text", "x"),
        ({"background": True}, "background", "batch"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"n": 2}, "n", "one choice"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(site, client, fields, param, named):
    status, blamed, message = refusal(post(client, **fields))
    assert (status, blamed) == (400, param) and named in message, message
    assert not site.scheduler.submits
