"""A batch's line gets the answer that a live request with the same body gets."""

import json

import pytest

from tests.mesh.tenants.support import Tenant, request_line
from tests.services.stages.toy_mesh import AUDIO, running_toy_mesh

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
BODIES = {
    COMPLETIONS: [
        {"prompt": ["a", "b"], "n": 2, "echo": True, "logprobs": 2},
        {"prompt": [5], "best_of": 2},
        {"prompt": [5], "model": "other"},
        {"prompt": [5], "max_tokens": 10_000},
    ],
    CHAT: [
        HI | {"logprobs": True, "guided_regex": "[a-z]+"},
        HI | {"guided_regex": "("},
        HI | AUDIO,
        HI | AUDIO | {"audio": {"voice": "nobody", "format": "wav"}},
    ],
}


@pytest.fixture(scope="module")
def toy_mesh(smollm2_folder, tmp_path_factory):
    with running_toy_mesh(smollm2_folder, tmp_path_factory.mktemp("toys")) as mesh:
        mesh.reset()
        mesh.scheduler.will_say(mesh.encode("One. Two."))
        yield mesh


def without_ids_or_times(text):
    own = ("id", "created", "expires_at")
    return json.loads(text, object_hook=lambda d: {k: v for k, v in d.items() if k not in own})


@pytest.mark.parametrize(
    ("endpoint", "statuses"), [(COMPLETIONS, [200, 400, 404, 400]), (CHAT, [200, 400, 200, 400])]
)
def test_a_line_is_answered_as_a_live_request_is(toy_mesh, endpoint, statuses):
    client, bodies = Tenant(f"http://127.0.0.1:{toy_mesh.gateway.port}"), BODIES[endpoint]
    with client.http, client.openai:
        live = [client.http.post(endpoint, json=body) for body in bodies]
        lines = [request_line(at, endpoint, **body) for at, body in enumerate(bodies)]
        batch = client.wait(client.start(lines, endpoint))
        results = client.lines(batch.output_file_id) + client.lines(batch.error_file_id)
    responses = [r["response"] for r in sorted(results, key=lambda result: result["custom_id"])]
    assert [r["status_code"] for r in responses] == [r.status_code for r in live] == statuses
    for response, reply in zip(responses, live, strict=True):
        assert without_ids_or_times(json.dumps(response["body"])) == without_ids_or_times(
            reply.text
        )
