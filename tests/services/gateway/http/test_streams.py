"""A stream that is opened while its request still waits to be submitted, as for a grammar."""

import asyncio
import json

import httpx
import pytest
from msgspec import Struct

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import STREAM_IS_OPEN, ApiError
from sluice.services.gateway.http.openapi import Api
from sluice.services.gateway.http.streams import COMMENT

ERROR = ApiError("No.", status=503)


class Asked(Struct):
    stream: bool


async def refuse_late(request):
    body = await read_body(request, Asked)
    await asyncio.sleep(0.02)
    while body.stream and STREAM_IS_OPEN not in request.scope:
        await asyncio.sleep(0.01)
    return ERROR.response()


@pytest.mark.parametrize(
    ("path", "events"),
    [
        ("/generate", b"data: %b\n\ndata: [DONE]\n\n" % ERROR.json()),
        ("/v1/messages", b"event: error\ndata: %b\n\n" % ERROR.anthropic_json()),
    ],
)
def test_a_late_refusal_is_an_event_in_a_stream_and_a_status_otherwise(monkeypatch, path, events):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.005)
    app = Api()
    app.add_route(path, refuse_late, ["POST"])

    async def post(stream):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.post(
                f"http://localhost{path}", content=json.dumps({"stream": stream})
            )

    streamed, whole = (asyncio.run(asyncio.wait_for(post(s), 30)) for s in (True, False))
    assert streamed.status_code == 200 and streamed.content.startswith(COMMENT)
    assert streamed.content.replace(COMMENT, b"") == events
    assert whole.status_code == 503 and whole.content in events
