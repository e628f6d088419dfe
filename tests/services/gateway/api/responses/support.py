"""Calls /v1/responses, and holds all that it sends to the types of OpenAI's SDK."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def post(client, **fields):
    return client.http.post(PATH, json={"input": "Hi"} | fields)


def respond(client, **fields):
    reply = post(client, **fields)
    assert reply.status_code == 200, reply.text
    Response.model_validate(reply.json())
    return reply.json()


def events_in(lines):
    """Yield a stream's events, each of which must be named by its type and numbered in turn."""
    lines = (line for line in lines if line and not line.startswith(":"))
    for number, name in enumerate(lines):
        event = json.loads(next(lines).removeprefix("data: "))
        EVENT.validate_python(event)
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        yield event


def stream(client, **fields):
    reply = post(client, stream=True, **fields)
    assert reply.status_code == 200, reply.text
    return list(events_in(reply.iter_lines()))


def refusal(reply):
    error = reply.json()["error"]
    return reply.status_code, error["param"], error["message"]


def said(response):
    """The kind and the text of each output item."""
    return [
        (item["type"], item["content"][0]["text"])
        if "content" in item
        else (item["type"], item.get("name"), item.get("arguments", item.get("input")))
        for item in response["output"]
    ]


def function(name, **fields):
    return {"type": "function", "name": name} | fields
