"""A prefill replica and a decode replica: the KV is handed over, or else recomputed."""

import pytest

from sluice.shared.bus.redis_keys import HEARTBEAT_TTL
from tests.rig.cluster import GOLDENS, cluster, serve_goldens, stopped
from tests.rig.mesh import P
from tests.support import kill, wait_for


@pytest.mark.parametrize("way", ["direct", "store"])
def test_the_split_gives_the_goldens(smollm2_folder, tmp_path, way):
    settings = {"prefill_replicas": 1, "swap_space": 0.05, "kv_transfer_timeout": 600}
    if way == "store":
        settings |= {"kv_handoff": "store", "kv_store": tmp_path / "store"}
    with cluster(tmp_path, smollm2_folder, **settings) as server:
        assert {r["id"]: r["role"] for r in server.status()["replicas"]} == {
            "0": "decode",
            "prefill-0": "prefill",
        }
        serve_goldens(server)
        wait_for(lambda: sum(server.replicas()["0"]["handoffs"].values()) >= len(GOLDENS), "all")
        server.wait_until_idle()
        assert server.replicas()["0"]["handoffs"] == {way: len(GOLDENS)}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    with cluster(folder, prefill_replicas=1, kv_transfer_timeout=HEARTBEAT_TTL) as server:
        yield server


@pytest.fixture
def server(shared):
    with shared.lent():
        yield shared


def test_prompts_at_every_block_border_are_handed_over(server):
    before, lengths = server.handoffs("direct"), (1, 15, 16, 17, 31, 32, 33, 200)
    outputs = [server.start(P[-length:], 20) for length in lengths]
    assert [len(server.checked(output).tokens) for output in outputs] == [20] * len(lengths)
    assert server.checked(server.generate(P, 1)).finishes == ["length"]  # it needs no decoder
    wait_for(lambda: server.handoffs("direct") == before + len(lengths), "the count")


def test_with_the_gate_shut_the_decoder_recomputes_the_same_sampled_tokens(server):
    fields = {"temperature": 1, "seed": 3, "frequency_penalty": 1, "guided_regex": "[a-z]{60}"}
    handed, before = server.generate(P[:50], 30, **fields), server.handoffs("recomputed")
    server.do("cache/clear", resume=False)
    assert server.generate(P[:50], 30, **fields).tokens == handed.tokens
    server.do("cache/resume")
    wait_for(lambda: server.handoffs("recomputed") == before + 1, "the count")


@pytest.mark.parametrize("lost", [["worker", "scheduler", "cache_transfer"], ["scheduler"]])
def test_a_prefill_replica_lost_after_the_decoder_allocated(server, lost):
    before, victims = server.handoffs("recomputed"), [server.part("prefill-0", p) for p in lost]
    with stopped(server.part("0", "cache_transfer")):
        output = server.start(range(3 + len(lost), 203), 20)
        wait_for(lambda: server.replicas()["0"]["blocks"]["device"]["used"], "the reservation")
        kill(*victims)
    assert len(server.checked(output).tokens) == 20
    wait_for(lambda: server.handoffs("recomputed") == before + 1, "the count")


def test_a_prefill_replica_decodes_while_there_is_no_other(server):
    server.do("pause")
    stream = server.start(P, 400)
    with server.in_mid_stream(stream):
        server.part("prefill-0", "worker").resume()
        assert len(server.checked(stream).tokens) == 400
