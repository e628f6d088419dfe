"""Stored responses, as a client sees them."""

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.api.responses.support import (
    PATH,
    function,
    post,
    refusal,
    respond,
    stream,
)
from tests.services.gateway.stand_in import running_gateway

TOOLS = [function("f")]


def test_a_continued_response_has_the_prompt_of_its_items_sent_again(site, client):
    site.will_say(f"<think>\nHm.\n</think>\n\nSo.\n{tool_call('f', a=1)}", "Done.")
    first = stream(client, tools=TOOLS, instructions="Only once.")[-1]["response"]
    output = first["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "7"}
    second = respond(client, tools=TOOLS, previous_response_id=first["id"], input=[result])
    hi = {"role": "user", "content": "Hi"}
    respond(client, tools=TOOLS, input=[hi, *output, result], store=False)
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    respond(client, tools=TOOLS, input=[hi, *references, result])
    assert site.prompt(1) == site.prompt(2) == site.prompt(3)
    assert "Hm.</think>So." in site.prompt(1) and "Only once." not in site.prompt(1)

    client.openai.responses.delete(first["id"])
    respond(client, tools=TOOLS, previous_response_id=second["id"], input="And?")
    assert site.prompt().startswith(site.prompt(1) + "Done.")


def test_a_response_is_fetched_as_it_was_sent_and_gone_once_deleted(site, client):
    site.will_say("Zanzibar quokka.")
    for response in respond(client), stream(client)[-1]["response"]:
        path = f"{PATH}/{response['id']}"
        assert response["store"] and client.http.get(path).json() == response
        deleted = {"id": response["id"], "object": "response", "deleted": True}
        assert client.http.delete(path).json() == deleted
        assert client.http.get(path).status_code == client.http.delete(path).status_code == 404
    assert not any(b"quokka" in file.read_bytes() for file in site.folder.glob("sluice.db*"))

    unstored = respond(client, store=False)
    with pytest.raises(openai.NotFoundError):
        client.openai.responses.retrieve(unstored["id"])
    assert client.http.get(f"{PATH}/%00").status_code == 404


def test_another_key_finds_nothing(site, client, new_client):
    response, other = respond(client), new_client()
    path, item = f"{PATH}/{response['id']}", {"id": response["output"][0]["id"]}
    replies = other.http.get(path), other.http.get(f"{path}/input_items"), other.http.delete(path)
    assert [reply.status_code for reply in replies] == [404] * 3
    assert refusal(post(other, previous_response_id=response["id"]))[:2] == (
        404,
        "previous_response_id",
    )
    assert refusal(post(other, input=[item]))[:2] == (404, "input")
    assert client.http.get(path).json() == response
    assert site.gateway.http.get(path).status_code == 401


def test_input_items_are_listed_in_pages_with_their_history(site, client):
    first = respond(client, input="zero")
    items = [{"role": "user", "content": word, "id": "same"} for word in ("one", "two", "three")]
    id = respond(client, input=items, previous_response_id=first["id"])["id"]
    ResponseItemList.model_validate(client.http.get(f"{PATH}/{id}/input_items").json())
    listed = client.openai.responses.input_items.list
    words = ["zero", "Fine.", "one", "two", "three"]
    assert [item.content[0].text for item in listed(id, order="asc", limit=2)] == words
    assert [item.content[0].text for item in listed(id, limit=2)] == words[::-1]
    assert client.http.get(f"{PATH}/{id}/input_items?after=other").status_code == 400


def test_a_new_gateway_has_the_responses_and_says_if_it_could_not_store_one(site, client):
    response, headers = respond(client), client.http.headers
    settings = {"database_url": str(site.engine.url), "response_quota": 2**-20}
    with running_gateway(site.folder, site.redis_url, **settings) as gateway:
        gateway.wait_until("/ready", 200)
        assert gateway.http.get(f"{PATH}/{response['id']}", headers=headers).json() == response
        body = {"input": "And?", "previous_response_id": response["id"]}
        reply = gateway.http.post(PATH, json=body, headers=headers).json()
    assert "Fine." in site.prompt() and (reply["status"], reply["store"]) == ("completed", False)
