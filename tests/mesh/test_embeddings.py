"""Embeddings and scores through real servers: with OpenAI's client, and from Python."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi.checks import response_schema_conformance

from sluice import LLM, PoolingParams
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.settings import Settings
from tests.pooling_models import CHAT, EOS, TEXTS, assert_close, pooling_golden, write_pooling_model
from tests.record import states
from tests.rig.client import Client
from tests.server import serving
from tests.support import wait_for
from tests.tiny_models import PROMPTS

GOLDEN = pooling_golden("qwen3-embedding")["outputs"]
TOKENS = sum(len(text.split()) + 1 for text in TEXTS)
SMALL = {"max_model_len": 128, "num_device_blocks": 64, "max_num_batched_tokens": 32}
SMALL |= {"swap_space": 0, "device": "cpu"}


class Site:
    def __init__(self, server, data):
        self.server, self.admin = server, Client(server.url, "root")
        self.engine = open_database(Settings(model="unused", data_dir=data))

    def client(self, name, **limits):
        """Make a key, and OpenAI's client for it."""
        secret = KeyStore(self.engine).create(name, **limits)[1]
        return openai.OpenAI(base_url=f"{self.server.url}/v1", api_key=secret, max_retries=0)

    def listed(self, what, **query):
        return self.admin.http.get(f"/admin/{what}", params=query).json()["data"]

    def wait_for_usage(self, key, **counts):
        def has_come():
            return any(row | counts == row for row in self.listed("usage", key=key))

        wait_for(has_come, f"the usage {counts}")

    def held(self, threads, client):
        """Pause, and send TEXTS. Return the future of the reply, once the replica has them."""
        self.admin.post("/admin/pause")
        reply = threads.submit(client.embeddings.create, model="tiny", input=TEXTS)
        loads = lambda: self.admin.http.get("/v1/loads").json()["loads"]  # noqa: E731
        wait_for(lambda: [load["num_waiting_reqs"] for load in loads()] == [len(TEXTS)], "them")
        return reply


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("embeddings")
    folder = write_pooling_model("qwen3-embedding", root / "model")
    env = {f"SLUICE_{name.upper()}": value for name, value in SMALL.items()}
    flags = "--task embed --served-model-name tiny --api-key flag --admin-key root"
    with serving(folder, *flags.split(), "--data-dir", root / "data", env=env) as server:
        site = Site(server, root / "data")
        yield site
        site.admin.http.close()
        site.engine.dispose()
        assert "Traceback" not in server.log()


def vectors(reply):
    return [item.embedding for item in reply.data]


def test_openais_client_embeds_and_is_charged_and_recorded(site):
    client = site.client("alice")
    reply = client.embeddings.create(model="tiny", input=TEXTS, user="a")  # it asks for base64
    assert_close(vectors(reply), GOLDEN)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (TOKENS, TOKENS)
    ids = [*PROMPTS[2], EOS]
    again = client.embeddings.create(model="tiny", input=ids, encoding_format="float")
    assert vectors(again) == vectors(reply)[3:4]
    assert again.usage.prompt_tokens_details == {"cached_tokens": 80}
    used = {"prompt_tokens": TOKENS + len(ids), "cached_tokens": 80, "completion_tokens": 0}
    site.wait_for_usage("alice", requests=2, **used)
    [entry] = site.listed("requests", id=reply.id)
    assert (entry["route"], entry["prompt_tokens"], entry["key"]) == (
        "/v1/embeddings",
        TOKENS,
        "alice",
    )
    assert (entry["ending"], entry["first_token_seconds"]) == ("stop", None)
    assert states(entry)[-2:] == ["prefill", "reply"]
    assert client.models.list().data[0].max_model_len == 128
    assert site.admin.http.get("/server_info").json()["context_length"] == 128


def test_many_inputs_come_back_in_order(site):
    inputs = [[7 + n % 5] for n in range(300)]
    reply = site.client("many").embeddings.create(model="tiny", input=inputs, dimensions=16)
    assert [item.index for item in reply.data] == [*range(300)]
    assert vectors(reply) == vectors(reply)[:5] * 60
    assert len({tuple(vector) for vector in vectors(reply)}) == 5


def test_keys_limits_and_routes_hold(site):
    with pytest.raises(openai.AuthenticationError):
        site.server.client.embeddings.create(model="tiny", input="w7")
    client = site.client("bob", tokens_per_minute=100)
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        client.chat.completions.create(model="tiny", messages=CHAT)
    client.embeddings.create(model="tiny", input=[7] * 128)
    with pytest.raises(openai.RateLimitError):
        client.embeddings.create(model="tiny", input=[7] * 50)


def test_fuzzing_gets_no_500_and_fits_the_schema(site):
    schema, statuses = schemathesis.openapi.from_url(f"{site.server.url}/openapi.json"), []
    checks = [response_schema_conformance]
    quick = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

    @settings(max_examples=40, derandomize=True, phases=[Phase.generate], **quick)
    @given(schema["/v1/embeddings"]["POST"].as_strategy())
    def send(case):
        case.body = case.body if isinstance(case.body, dict) else {}
        case.body.pop("model", None)
        if not (case.body.get("input") or case.body.get("messages")):
            case.body["input"] = "w7"
        reply = case.call(headers={"Authorization": "Bearer flag"}, timeout=60)
        statuses.append(reply.status_code)
        case.validate_response(reply, checks=checks)

    send()
    assert set(statuses) == {200, 400}


def test_a_batch_embeds_its_lines(site):
    client = site.client("carol")
    bodies = [{"input": TEXTS}, {"input": "w7", "dimensions": 999}]
    lines = [json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)]
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(batch.id).status == "completed", "the batch")
    batch = client.batches.retrieve(batch.id)
    data = client.files.content(batch.output_file_id).json()["response"]["body"]["data"]
    assert_close([item["embedding"] for item in data], GOLDEN)
    assert "vectors have 72" in client.files.content(batch.error_file_id).text
    site.wait_for_usage("carol", prompt_tokens=TOKENS, completion_tokens=0)


def test_an_abort_is_an_error_and_a_failover_changes_no_bit(site):
    client = site.client("dave")
    expected = vectors(client.embeddings.create(model="tiny", input=TEXTS))
    with ThreadPoolExecutor(1) as threads:
        reply = site.held(threads, client)
        site.admin.post("/admin/abort")
        with pytest.raises(openai.InternalServerError, match="aborted"):
            reply.result(60)
        wait_for(lambda: not site.admin.replica()["waiting"], "the abort")
        reply = site.held(threads, client)
        os.kill(site.admin.replica()["pids"]["scheduler"], signal.SIGKILL)
        wait_for(lambda: site.listed("events", kind="failover"), "the failover", 60)
        wait_for(lambda: site.admin.post("resume").is_success, "a replica to resume", 60)
        assert vectors(reply.result(120)) == expected
    assert site.listed("requests", id=reply.result().id)[0]["attempts"] == 2


def test_python_scores_with_a_classifier_on_two_ranks(tmp_path):
    folder, golden = write_pooling_model("three-classes", tmp_path), pooling_golden("three-classes")
    with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
        results = llm.classify(TEXTS, use_tqdm=False)
        assert_close([result.outputs.probs for result in results], golden["outputs"], 5e-4)
        raw = PoolingParams(use_activation=False)
        [result] = llm.classify(PROMPTS[0], pooling_params=raw, use_tqdm=False)
        assert_close(result.outputs.probs, golden["logits"][1], 5e-4)
        with pytest.raises(ValueError, match=r"Prompt 0: .*Use /classify"):
            llm.embed("w7", use_tqdm=False)
