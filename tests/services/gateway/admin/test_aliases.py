"""The peers' control routes: their defaults and their replies."""

import pytest

from tests.rig.mesh import P_CACHED, P, store_files


def get(rig, path):
    return rig.http.get(path).raise_for_status().json()


def cached_blocks(rig):
    return rig.blocks("device")["cached"], rig.blocks("host")["cached"]


def test_vllms_pause_aborts_and_clears_by_default_and_may_be_repeated(rig):
    rig.put_in_every_tier()
    stream = rig.start_slowly([5, 6], 800)
    assert [rig.do("/pause") for _ in range(2)] == [{"status": "paused"}] * 2
    assert stream.result().finishes == ["abort"] and cached_blocks(rig) == (0, 0)
    assert get(rig, "/is_paused") == {"is_paused": True}
    assert [rig.do("/resume") for _ in range(2)] == [{"status": "resumed"}] * 2
    assert get(rig, "/is_paused") == {"is_paused": False}


@pytest.mark.parametrize("query", ["mode=keep", "mode=wait&clear_cache=False"])
def test_vllms_pause_can_keep_requests_and_the_cache(rig, query):
    rig.put_in_every_tier()
    stream = rig.start([5, 6], 100)
    rig.do(f"/pause?{query}")
    assert all(cached_blocks(rig))
    rig.do("/resume")
    assert stream.result().finishes == ["length"]


def test_a_parameter_counts_in_the_body_and_in_the_query_alike(rig):
    stream = rig.start_slowly([5, 6], 800)
    rig.do("/pause", mode="keep")
    rig.do("/pause_generation?mode=in_place")
    assert rig.do("/abort_requests?request_ids=Another")["aborted"] == 0
    assert rig.replica()["running"] == 1
    rig.do("/v1/sleep", tags="kv_cache")
    rig.do("/wake_up", tags=["weights"])
    assert get(rig, "/is_sleeping") == {"is_sleeping": True}
    rig.do("/resume_memory_occupation?tags=kv_cache")
    assert get(rig, "/is_sleeping") == {"is_sleeping": False}
    assert stream.result().finishes == ["abort"]


def test_vllms_reset_spares_running_requests_and_the_store_unless_told(rig):
    rig.put_in_every_tier()
    stream = rig.start_slowly([5, 6], 800)
    rig.do("pause")
    assert rig.do("/reset_prefix_cache") == {"success": True}
    assert (cached_blocks(rig), rig.replica()["running"]) == ((0, 0), 1) and store_files(rig.store)
    rig.do("/reset_prefix_cache?reset_external=true")
    assert (store_files(rig.store), rig.replica()["running"]) == ([], 1)
    rig.do("/reset_prefix_cache?reset_running_requests=1")
    assert rig.replica()["running"] == 0
    assert rig.do("/inference/v1/abort_requests", request_ids=[])["aborted"] == 0
    assert rig.do("/abort_requests", request_ids=[]) == {"status": "aborted", "aborted": 1}
    assert rig.checked(stream).finishes == ["abort"]


def test_vllms_sleep_ends_when_every_tag_has_woken(rig):
    assert rig.do("/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert rig.do("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert get(rig, "/is_sleeping") == {"is_sleeping": True}
    assert rig.do("/wake_up?tags=kv_cache") == {"status": "awake", "tags": ["kv_cache"]}
    assert get(rig, "/is_sleeping") == {"is_sleeping": False}
    assert rig.cached() == 0


def test_prime_rls_update(rig):
    before = rig.status()["weight_version"]
    assert rig.do("/update_weights", weight_dir=rig.checkpoint(1)) == {"status": "ok"}
    rig.seeds[version := rig.status()["weight_version"]] = 1
    assert rig.checked(rig.generate(P)).version == version != before


@pytest.mark.parametrize(
    ("body", "running", "waiting"),
    [({}, 0, 0), ({"mode": "retract"}, 0, 1), ({"mode": "in_place"}, 1, 0)],
)
def test_sglangs_pause_modes(rig, body, running, waiting):
    stream = rig.start_slowly([5, 6], 800)
    paused = {"message": "Generation paused successfully.", "status": "ok"}
    assert rig.do("/pause_generation", **body) == paused
    assert (rig.replica()["running"], rig.replica()["waiting"]) == (running, waiting)
    continued = {"message": "Generation continued successfully.", "status": "ok"}
    assert rig.do("/continue_generation", torch_empty_cache=True) == continued
    stream.wait_for_tokens(len(stream.tokens) + 5)
    rig.do("/abort_request", abort_all=True)
    assert rig.checked(stream).finishes == ["abort"]


def test_sglangs_update(rig):
    stream = rig.start_slowly([5, 6], 800)
    update = {"model_path": rig.checkpoint(1), "weight_version": "v1"}
    reply = rig.do("/update_weights_from_disk", **update, keep_pause=True)
    assert (reply["success"], reply["num_paused_requests"]) == (True, 1) and rig.status()["paused"]
    assert get(rig, "/get_weight_version") == {"weight_version": "v1"}
    rig.do("/update_weights_from_disk", **update, abort_all_requests=True)
    assert rig.checked(stream).finishes == ["abort"]
    reply = rig.post("/update_weights_from_disk", model_path="/nowhere")
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    assert "/nowhere" in reply.json()["message"]


def test_sglangs_flush_changes_nothing_by_get(rig):
    rig.cached()
    assert rig.http.get("/flush_cache").status_code == 405
    rig.do("pause")
    reply = rig.http.get("/flush_cache")
    assert reply.status_code == 200 and "Nothing was flushed" in reply.json()["message"]
    rig.do("resume")
    assert rig.cached() == P_CACHED
    assert rig.do("/flush_cache") == {"success": True, "message": "Cache flushed."}
    assert cached_blocks(rig) == (0, 0)


def test_sglangs_memory_routes_reply_null(rig):
    assert rig.post("/release_memory_occupation").content == b"null"
    for tags in (["weights"], ["kv_cache", "cuda_graph"]):
        assert rig.status()["sleeping"]
        assert rig.post("/resume_memory_occupation", tags=tags).content == b"null"
    assert rig.cached() == 0


def test_sglangs_abort_ends_the_named_request_alone(rig):
    rig.do("pause")
    named, other = rig.start([5, 6], request_id="a"), rig.start([5, 6], request_id="ab")
    assert rig.do("/abort_request", rid="")["aborted"] == 0
    assert rig.do("/abort_request", rid="a")["aborted"] == 1
    rig.do("resume")
    assert (named.result().finishes, other.result().finishes) == (["abort"], ["length"])


def test_sglangs_server_info_has_what_slime_reads(rig):
    info = get(rig, "/server_info")
    assert info == get(rig, "/get_server_info")
    assert (info["tp_size"], info["pp_size"], info["enable_memory_saver"]) == (1, 1, False)
    assert (info["dtype"], info["enable_return_routed_experts"]) == ("float32", False)
    assert info["num_gpus"] == get(rig, "/get_world_size")["world_size"]


def test_vllms_server_info_has_what_trl_reads(rig):
    config = get(rig, "/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] and config["lora_config"] is None
    assert config["parallel_config"]["data_parallel_size"] == 1
    read = ("dtype", "quantization", "logprobs_mode", "return_sampling_mask")
    values = [config["model_config"][name] for name in read]
    assert values == ["torch.float32", None, "raw_logprobs", False]


def test_dropping_what_sluice_never_holds_leaves_the_cache(rig):
    rig.cached()
    for path in ("/reset_encoder_cache", "/reset_mm_cache", "/finish_session?session_id=1"):
        assert rig.do(path) == {"success": True}
    assert rig.cached() == P_CACHED


def test_fastdeploys_pause_aborts_and_its_wake_resumes(rig):
    stream = rig.start_slowly([5, 6], 800)
    rig.do("/v1/pause")
    assert stream.result().finishes == ["abort"]
    rig.do("/v1/resume")
    assert get(rig, "/v1/is_paused") == {"is_paused": False}
    rig.do("/v1/pause")
    rig.do("/v1/sleep?tags=weight,kv_cache")
    rig.do("/v1/wakeup?tags=kv_cache")
    assert get(rig, "/v1/is_paused") == {"is_paused": True}
    rig.do("/v1/wakeup?tags=weight")
    assert rig.cached() == 0
