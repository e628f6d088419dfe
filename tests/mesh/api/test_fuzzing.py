"""schemathesis over /openapi.json. FUZZ_EXAMPLES=1000 makes it a long run."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from sluice.services.gateway.app import POST_ROUTES
from tests.mesh.api.support import HERMES_THINKING, ON_THE_CPU, P, call, complete
from tests.server import serving
from tests.services.gateway.stand_in import events

FUZZ_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 25))


@pytest.fixture(scope="module")
def server(wide_model):
    with serving(wide_model, *ON_THE_CPU, *HERMES_THINKING, "--max-model-len", 512) as server:
        yield server


def test_fuzzing_gets_no_500_fits_the_schema_and_leaves_a_bystander_alone(server):
    assert "/openapi.json" in call(server, "GET", "/docs").text
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.validate()
    checks = [content_type_conformance, response_schema_conformance, status_code_conformance]
    bystander = {"prompt": P, "seed": 5, "max_tokens": 100, "ignore_eos": True}
    expected = complete(server, **bystander)["choices"][0]["text"]

    def fuzz(operation, mode):
        @settings(
            max_examples=FUZZ_EXAMPLES,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            keep_small(case.body)
            reply = case.call(timeout=120)
            statuses.append(reply.status_code)
            assert reply.status_code < 500 and b'"server_error"' not in reply.content, reply.text
            case.validate_response(reply, checks=checks)

        send()

    def watch():
        while not done:
            reply = call(server, "POST", "/v1/completions", json=bystander | {"stream": True})
            chunks = list(events(reply.iter_lines()))[:-1]
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected

    statuses, done = [], False
    with ThreadPoolExecutor(1) as threads:
        watching = threads.submit(watch)
        try:
            for path, *_ in POST_ROUTES:
                if path in ("/v1/embeddings", "/classify"):  # they need a model that pools
                    continue
                for mode in schemathesis.GenerationMode:
                    fuzz(schema[path]["POST"], mode)
        finally:
            done = True
    watching.result()
    print(Counter(statuses))
    assert statuses.count(200) > len(statuses) / 10
    for path in ("/v1/models", "/health", "/v1/loads", "/version", "/metrics"):
        schema[path]["GET"].Case().call_and_validate(checks=checks)


def keep_small(body):
    """Thousands of tokens would only be slow, and a name or an id picked at random is refused."""
    if not isinstance(body, dict):
        return
    if isinstance(body.get("model"), str):
        del body["model"]
    for name in ("prompt", "input_ids", "token_ids", "tokens", "stop_token_ids"):
        if isinstance(body.get(name), list):
            body[name] = [id % 49153 if type(id) is int else id for id in body[name]]
    if "token_ids" in body or "input_ids" in body or "text" in body:
        body["sampling_params"] = body.get("sampling_params") or {}
    options = body.get("sampling_params", body)
    if isinstance(options, dict):
        limit = "max_new_tokens" if "input_ids" in body or "text" in body else "max_tokens"
        options[limit] = 8 if options.get(limit) is None else options[limit]
        for name in ("n", limit, "max_completion_tokens", "min_tokens", "min_new_tokens"):
            if type(options.get(name)) is int and options[name] > 8:
                options[name] = options[name] % 4 + 1
