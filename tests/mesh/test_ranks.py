"""A replica over two ranks does all that one does, and fails over when either is lost."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.rig.cluster import cluster, stopped
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, store_files, variables
from tests.rig.reference import logprobs_after, tensors_of, write_checkpoint
from tests.server import launched
from tests.services.cli.support import start_error
from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.support import kill, still_running, suspend, wait_for

DRAFTS = '{"method": "suffix", "suffix_decoding_max_cached_tokens": 4096}'
SAMPLED = {"temperature": 1, "seed": 7, "frequency_penalty": 0.5, "top_k": 50}
PATTERN = "([a-f]{3}[0-9]){5}"
LONG = 2000


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {"kv_store": folder / "store", "kv_transfer_timeout": 600}
    with cluster(folder, tensor_parallel_size=2, speculative_config=DRAFTS, **settings) as server:
        yield server


@pytest.fixture
def server(shared):
    with shared.lent():
        yield shared
    assert "Traceback" not in shared.server.log()
    assert "drew different tokens" not in shared.server.log()


def ranks_of(worker):
    return [worker, *(child for child in worker.children() if "worker" in child.cmdline())]


def cached(server, prompt=P):
    return server.checked(server.generate(prompt)).cached


def start_long_stream(server):
    server.do("pause")
    return server.start(P[:40], LONG)


def goes_on(server, stream):
    """It gets further tokens, and all of them are right."""
    count = min(len(stream.tokens) + 20, LONG)
    wait_for(lambda: len(stream.tokens) >= count or stream.ended.done(), "more tokens", 180)
    server.do("/abort_requests")
    assert len(server.checked(stream).tokens) >= count
    return stream


def test_it_gives_the_tokens_of_the_whole_model(server):
    assert len(ranks_of(server.part("0", "worker"))) == 2
    assert server.http.get("/server_info").json()["tp_size"] == 2
    outputs = [server.start(P[-length:], 20) for length in (1, 16, 33, 150)]
    assert [len(server.checked(output).tokens) for output in outputs] == [20] * 4


def test_the_ranks_listen_on_loopback_only(server):
    worker = server.part("0", "worker")
    sockets = [
        s for one in (worker, *worker.children(recursive=True)) for s in one.net_connections()
    ]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_both_ranks_draw_alike_under_grammars_and_penalties(server):
    plain, guided = (
        server.start(P[:40], 30, **SAMPLED | more)
        for more in ({}, {"guided_regex": PATTERN, "ignore_eos": False})
    )
    assert re.fullmatch(PATTERN, guided.result().text)
    right = logprobs_after(0, P[:40] + plain.result().tokens[:-1], 39)
    assert plain.logprobs == pytest.approx(right[range(30), plain.tokens], abs=2e-3)


def test_drafts_are_run_and_kept(server):
    server.checked(server.generate([34], 40))  # after this token the model repeats itself
    wait_for(lambda: server.server.metric("vllm:spec_decode_num_accepted_tokens_total"), "drafts")


def test_prompts_are_scored(server):
    body = {"prompt": P[:150], "max_tokens": 1, "prompt_logprobs": 0}
    [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    pairs = zip(choice["prompt_logprobs"][1:], P[1:150], strict=True)
    right = logprobs_after(0, P[:149], 0)[range(149), P[1:150]]
    assert [own[str(token)]["logprob"] for own, token in pairs] == pytest.approx(right, abs=2e-3)


def test_both_shards_come_back_from_each_tier(server):
    server.do("cache/clear")
    assert cached(server) == 0
    wait_for(lambda: len(store_files(server.folder / "store")) >= P_BLOCKS, "the store")
    server.wait_for_saved(P_BLOCKS)
    for tiers in (["device"], ["device", "host"]):
        server.do("sleep")  # the new pools are blank, so a shard that is not filled shows
        server.do("wake")
        server.do("cache/clear", tiers=tiers)
        assert cached(server) == P_CACHED
    server.do("cache/clear")
    assert cached(server) == 0


@pytest.mark.parametrize("levels", [[1], [1, 2], [2]])
def test_it_sleeps_and_wakes_on_the_weights_that_it_started_with(server, levels):
    shutil.rmtree(server.folder / "weights", ignore_errors=True)
    for level in levels:
        server.do("sleep", level=level)
    assert len(list(server.folder.glob("weights/*/*"))) == (2 in levels)
    server.do("wake")
    cached(server, P[:30])


def test_weights_are_updated_awake_or_asleep_and_a_bad_update_changes_nothing(server):
    stream = server.start(P[:30], 100).wait_for_tokens(3)
    server.update(1)
    server.checked(stream)
    name = "model.layers.1.mlp.up_proj.weight"
    diverged = tensors_of(2) | {name: tensors_of(2)[name].copy()}
    diverged[name][-1, -1] = float("nan")  # in rank 1's shard
    folder = write_byte_tokenizer(write_checkpoint(server.folder / "nan", 2, diverged))
    reply = server.post("weights", model=folder)
    assert reply.status_code == 400 and name in reply.text
    assert server.checked(server.generate(P[:30])).version == "v1"
    for level in (1, 2):
        server.do("sleep", level=level)
        server.update(1 + level)
        server.do("wake")
        assert server.checked(server.generate(P[:30])).version == f"v{1 + level}"


def test_both_ranks_keep_kv_drafts_and_grammars_across_an_update(server):
    plain = start_long_stream(server)
    guided = server.start(P[:40], LONG, guided_regex="([a-f]{3}[0-9])*", **SAMPLED)
    with server.in_mid_stream(plain, guided):
        pausing = ThreadPoolExecutor(1).submit(server.do, "pause", keep_kv=True)
        wait_for(lambda: server.status()["paused"], "the pause to commit")
    pausing.result()
    server.update(5)
    server.do("resume")
    count = min(max(len(plain.tokens), len(guided.tokens)) + 30, LONG)
    wait_for(lambda: min(len(plain.tokens), len(guided.tokens)) >= count, "more tokens", 180)
    server.do("/abort_requests")
    assert len(server.checked(plain, keeps_kv=True).versions) == len(guided.result().versions) == 2
    assert re.fullmatch("([a-f]{3}[0-9])*[a-f]{0,3}", guided.text)


def test_a_request_whose_logits_are_not_finite_fails_alone(server):
    name, poison = "model.embed_tokens.weight", next(n for n in range(3, 999) if n not in P)
    overflowing = tensors_of(6) | {name: tensors_of(6)[name].copy()}
    overflowing[name][poison] = 3e38
    server.seeds["v6"], folder = 6, write_checkpoint(server.folder / "huge", 6, overflowing)
    server.do("weights", model=write_byte_tokenizer(folder), version="v6")
    beside = server.start(P[:30], 20)
    for more in ({}, SAMPLED, {"prompt_logprobs": 0}):
        reply = server.post("/v1/completions", prompt=[*P[:30], poison], **more)
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "non_finite_logits")
    counted = "sluice:non_finite_logits_total"
    wait_for(lambda: server.server.metric(counted) == 3, "the three to be counted")
    assert len(server.checked(beside).tokens) == 20
    cached(server, P[:30])


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_rank_dies_the_other_ends_and_the_request_goes_on(server, victim):
    server.update(4)
    shutil.rmtree(server.folder / "checkpoint-4")  # so the new ranks need the private copy
    worker = server.part("0", "worker")
    ranks, everything = ranks_of(worker), [worker, *worker.children(recursive=True)]
    mapped = [region.path for rank in ranks for region in rank.memory_maps()]
    assert not [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()]
    stream = start_long_stream(server)
    with contextlib.ExitStack() as stack:
        with server.in_mid_stream(stream):
            if victim == 0:
                stack.enter_context(stopped(ranks[1]))
            kill(ranks[victim])
        wait_for(lambda: not still_running(everything), "every rank to end")
    assert goes_on(server, stream).version == "v4"
    assert victim == 0 or "Rank 1 has ended" in server.server.log()


def test_a_stalled_rank_takes_its_replica_out_until_it_goes_on(server):
    ranks = ranks_of(server.part("0", "worker"))
    stream = start_long_stream(server)
    with server.in_mid_stream(stream), stopped(ranks[1]):
        ranks[0].resume()
        wait_for(lambda: not server.replica()["ready"], "the replica to be out")
    goes_on(server, stream)
    assert still_running(ranks) == ranks


def test_a_single_worker_takes_the_committed_weights_and_exits_if_a_rank_hangs(server):
    server.update(5)
    settings = {"redis_url": server.redis_url, "data_dir": server.folder, "replica_id": "other"}
    env = variables(tensor_parallel_size=2, step_timeout=5, num_device_blocks=512, **settings)
    model = server.folder / "model"
    with launched("worker", model, env=env) as worker, launched("scheduler", model, env=env):
        wait_for(lambda: server.replicas().get("other", {}).get("ready"), "it to join", 180)
        ranks = ranks_of(psutil.Process(worker.process.pid))
        with stopped(server.part("0", "scheduler")):
            wait_for(lambda: "0" not in server.replicas(), "replica 0 to be out")
            with server.in_mid_stream(stream := start_long_stream(server)):
                suspend(ranks[1])
        assert worker.process.wait(120) == 1 and "The worker hangs" in worker.log()
        wait_for(lambda: not still_running(ranks), "the stopped rank to end")
        goes_on(server, stream)
    wait_for(lambda: "other" not in server.replicas(), "it to be forgotten")


def test_a_handoff_moves_every_shard_and_two_ranks_can_be_deterministic(tmp_path):
    settings = {"prefill_replicas": 1, "tensor_parallel_size": 2, "kv_transfer_timeout": 600}
    prompts = [P[-length:] for length in (15, 32, 200)]
    with cluster(tmp_path, deterministic=True, **settings) as server:
        alone = [server.checked(server.generate(prompt, 8)) for prompt in prompts]
        wait_for(lambda: server.handoffs("direct") == 3, "the count")
        server.do("pause")  # so that they begin in one step
        together = [server.start(prompt, 8, cache_salt="anew") for prompt in prompts]
        server.do("resume")
        assert [one.result().logprobs for one in together] == [one.logprobs for one in alone]


def test_a_size_that_does_not_divide_the_model_is_refused_by_name(tiny_model):
    error = start_error("serve", tiny_model("llama"), "-tp", 3, "--device", "cpu")
    assert "--tensor-parallel-size 3 does not divide the model's num_attention_heads, 4" in error
