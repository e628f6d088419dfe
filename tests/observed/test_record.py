"""The record of a real server: where its requests' time went, and what its operators did."""

import uuid

from tests.record import ended_request, read, states
from tests.rig.mesh import P_BLOCKS, P_CACHED, P


def test_a_request_shows_its_pause_and_its_fetch(observed):
    observed.generate(P)
    observed.wait_for_saved(P_BLOCKS)
    observed.do("cache/clear", tiers=["device"])
    pause = observed.do("pause")["id"]
    output = observed.start(P, request_id=(name := uuid.uuid4().hex))
    for _ in range(8):  # by either gateway
        assert [one["state"] for one in read(observed, "requests", request_id=name)] == ["paused"]
    observed.do("resume")
    request = ended_request(observed, output.result().id)
    assert states(request)[-5:] == ["paused", "fetching", "prefill", "decode", "reply"]
    assert (request["cached_tokens"], request["key"]) == (P_CACHED, "admin-key")
    resumed, paused = read(observed, "events", limit=2)
    assert (paused["id"], resumed["details"]["operation"]) == (pause, "resume")
    assert len(read(observed, "events", kind="start,death")) == 1  # of two gateways


def test_the_preemptions_of_a_request_are_the_replicas(observed):
    before = observed.scrape()("vllm:num_preemptions_total")
    prompts = [P * 2 + P[:80], P[::-1] * 2 + P[:80]]
    id = observed.do("/v1/completions", prompt=prompts, max_tokens=60, ignore_eos=True)["id"]
    request = ended_request(observed, id)
    observed.wait_until_idle()
    assert request["preemptions"] == observed.scrape()("vllm:num_preemptions_total") - before > 0
    assert "preempted" in states(request) and request["completion_tokens"] == 120
