"""Weight updates, sleep and wake."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, store_files
from tests.rig.reference import tensors_of, write_checkpoint
from tests.support import wait_for

LAST = max(tensors_of(1))


def private_copies(rig):
    return list((rig.folder / "weights").glob("*/*"))


def serves(rig, version):
    return rig.checked(rig.generate(P)).version == rig.status()["weight_version"] == version


def test_after_an_update_no_tier_serves_the_old_weights_kv(rig):
    rig.put_in_every_tier()
    assert rig.update(1)["weight_version"] == "v1"
    output = rig.checked(rig.generate(P))
    assert (output.cached, output.versions) == (0, [{"start": 0, "version": "v1"}])


def test_a_write_held_until_after_an_update_is_never_served(rig):
    rig.set_faults(hold=["write"])
    assert rig.cached() == 0
    write = rig.wait_for_transfer("entered", "write")
    transfer = rig.process("cache-transfer")
    transfer.suspend()
    try:
        rig.update(1)
    finally:
        transfer.resume()
    wait_for(lambda: rig.replica()["pids"]["cache_transfer"], "the transfer service")
    rig.do("resume")  # which returns once the service has emptied the store
    rig.set_faults()
    wait_for(lambda: write in rig.transfers("ended"), "the late write")
    assert len(store_files(rig.store)) == len(write.keys)
    assert rig.cached() == 0


def test_a_stream_names_the_weights_of_each_token(rig):
    stream = rig.start_slowly(P, 600).wait_for_tokens(5)
    rig.do("pause")
    rig.set_faults()
    rig.update(1)
    assert rig.status()["paused"]
    rig.do("resume")
    first, second = rig.checked(stream).versions
    assert (rig.seeds[first["version"]], second["version"], stream.version) == (0, "v1", "v1")
    assert 5 <= second["start"] < len(stream.tokens) == 600


def test_a_pause_can_keep_its_requests_kv_across_updates_and_no_other_request_gets_it(rig):
    stream = rig.start_slowly(P, 120).wait_for_tokens(5)
    for seed in (1, 2):
        rig.do("pause", keep_kv=True)
        rig.update(seed)
        assert (rig.replica()["running"], rig.blocks("device")["cached"]) == (1, 0)
        rig.do("resume")
        wait_for(lambda seed=seed: stream.version == f"v{seed}", "a token of the new weights")
    rig.set_faults()
    versions = [span["version"] for span in rig.checked(stream, keeps_kv=True).versions]
    assert versions[1:] == ["v1", "v2"]
    with pytest.raises(AssertionError, match="from v1"):  # as a recompute would give
        rig.checked(stream)
    assert rig.cached(P + stream.tokens) == 0
    assert rig.cached() == P_CACHED


def test_a_worker_with_no_copy_of_a_push_says_so_and_takes_a_siblings(rig):
    rig.update(1)
    rig.do("/begin_weight_update", partial=True)  # with no tensors, it needs no wire
    rig.do("/end_weight_update")
    rig.seeds[version := rig.status()["weight_version"]] = 1
    wait_for(lambda: [copy.name for copy in private_copies(rig)] == [version], "one copy")
    rig.kill("worker")
    copy = private_copies(rig)[0].rename(rig.folder / "saved")
    rig.launch("worker")
    rig.wait_until_up(healthy=False)
    assert "lacks the committed weights" in rig.replica()["excluded"]
    assert rig.http.get("/ready").status_code == 503

    rig.do("/begin_weight_update", partial=True)
    reply = rig.post("/end_weight_update")
    assert reply.status_code == 400 and "no weights to keep" in reply.text
    rig.do("sleep", level=2)
    rig.do("wake")
    assert rig.replica()["excluded"]

    (sibling := rig.folder / "weights" / "replica-1").mkdir()
    copy.rename(sibling / version)
    wait_for(lambda: not rig.replica()["excluded"], "the sibling's copy to be found")
    shutil.rmtree(sibling)
    assert serves(rig, version)


def test_the_default_version_is_a_digest_of_the_content(rig, tmp_path):
    folders = [write_checkpoint(tmp_path / str(n), seed) for n, seed in enumerate([1, 2, 1])]
    versions = [rig.do("weights", model=folder)["weight_version"] for folder in folders]
    assert versions[0] == versions[2] != versions[1] and len(versions[0]) == 64
    wait_for(lambda: [copy.name for copy in private_copies(rig)] == versions[2:], "one copy")


def truncated(folder):
    path = write_checkpoint(folder, 1) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def diverged(folder):
    values = tensors_of(1)[LAST].copy()
    values.flat[-1] = np.nan
    return write_checkpoint(folder, 1, tensors_of(1) | {LAST: values})


BAD_CHECKPOINTS = {
    f"lacks {LAST}": lambda f: write_checkpoint(
        f, 1, {name: values for name, values in tensors_of(1).items() if name != LAST}
    ),
    "has the shape": lambda f: write_checkpoint(
        f, 1, tensors_of(1) | {LAST: tensors_of(1)[LAST][1:]}
    ),
    "has rope": lambda f: write_checkpoint(f, 1, rope_theta=500.0),
    "truncated": truncated,
    f"{LAST} holds NaN": diverged,
    "does not exist": lambda f: None,
}


@pytest.mark.parametrize("words", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_gets_400_and_the_old_weights_serve_on(rig, tmp_path, words):
    BAD_CHECKPOINTS[words](tmp_path / "bad")
    rig.put_in_every_tier()
    before = rig.status()
    reply = rig.post("weights", model=tmp_path / "bad")
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert rig.status() == before
    assert rig.cached() == P_CACHED


@pytest.mark.parametrize("level", [1, 2])
def test_weights_that_have_diverged_are_refused_while_asleep_too(rig, tmp_path, level):
    rig.update(2)
    rig.do("sleep", level=level)
    assert rig.post("weights", model=diverged(tmp_path / "bad")).status_code == 400
    rig.do("wake")
    assert serves(rig, "v2")
    wait_for(lambda: len(private_copies(rig)) == 1, "the refused copy to be deleted")


def test_an_update_that_times_out_after_staging_changes_nothing(rig):
    version = rig.status()["weight_version"]
    rig.set_faults(hold=["save"])
    rig.cached()
    rig.wait_for_transfer("entered", "save")
    reply = rig.post("weights", model=rig.checkpoint(1), timeout=2)
    assert reply.status_code == 504
    rig.set_faults()
    assert not rig.status()["transfers"]["paused"]
    rig.do("sleep", level=1)  # the staged weights are in the host copy, and must not come back
    rig.do("wake")
    assert serves(rig, version)


def test_streams_and_queued_requests_outlast_pause_update_and_resume(rig):
    streams = [rig.start(range(3 + n, 9 + n), 110) for n in range(8)]
    rig.do("pause")
    rig.do("pause")
    queued = [rig.start(range(50 + n, 60), 10) for n in range(2)]
    rig.set_faults(hold=["write", "save", "probe"])
    with ThreadPoolExecutor(2) as threads:
        updating = threads.submit(rig.update, 1)
        wait_for(lambda: rig.status()["operation"] or updating.done(), "the update to begin")
        resuming = threads.submit(rig.do, "/resume")  # an alias waits its turn
        rig.set_faults()
        assert (updating.result()["state"], resuming.result()) == ("done", {"status": "resumed"})
    assert [len(rig.checked(output).tokens) for output in streams + queued] == [110] * 8 + [10] * 2
    assert [output.versions for output in queued] == [[{"start": 0, "version": "v1"}]] * 2


@pytest.mark.parametrize("level", [1, 2])
def test_the_output_after_a_wake_is_the_same_and_the_host_tier_is_kept(rig, level):
    rig.put_in_every_tier()
    before = rig.generate(range(3, 13), 20)
    rig.do("sleep", level=level)
    status = rig.status()
    assert status["sleeping"] and status["transfers"]["paused"]
    for name in ("worker", "cache-transfer"):
        assert not any("memfd:sluice" in area.path for area in rig.process(name).memory_maps())
    assert [rig.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    with pytest.raises(httpx.HTTPStatusError, match="503"):
        rig.generate(P)
    rig.do("wake")
    after = rig.generate(range(3, 13), 20)
    assert (after.tokens, after.logprobs) == (before.tokens, before.logprobs)
    assert rig.blocks("host")["cached"] >= P_BLOCKS and rig.cached() == P_CACHED


@pytest.mark.parametrize(("mode", "finish"), [("abort", "abort"), ("wait", "length")])
def test_a_sleep_aborts_or_drains(rig, mode, finish):
    stream = rig.start_slowly(P, 600 if mode == "abort" else 20)
    rig.do("sleep", mode=mode)
    assert rig.checked(stream).finishes == [finish]


def test_a_sleep_can_keep_its_requests(rig):
    stream = rig.start_slowly(P, 600)
    rig.do("sleep", mode="keep", level=2)
    rig.set_faults()
    assert rig.replica()["waiting"] == 1
    rig.do("wake")
    assert len(rig.checked(stream).tokens) == 600


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("weights_first", [False, True])
def test_weights_are_updated_while_asleep(rig, level, weights_first):
    rig.do("sleep", level=level)
    if weights_first:
        rig.do("wake", tags=["weights"])
    rig.update(1)
    assert rig.status()["sleeping"]
    rig.do("wake")
    assert serves(rig, "v1")


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
@pytest.mark.parametrize("event", ["sleep", "restart"])
def test_the_committed_weights_outlive_their_folder(rig, fate, event):
    rig.update(1)
    folder = rig.checkpoint(1)
    shutil.rmtree(folder) if fate == "deleted" else write_checkpoint(folder, 2)
    if event == "sleep":
        rig.do("sleep", level=2)
        rig.do("wake")
    else:
        rig.restart("worker")
        rig.wait_until_up()
    assert serves(rig, "v1")


def test_a_failed_wake_sleeps_on_and_a_later_one_opens_the_gate(rig):
    rig.update(1)
    write_checkpoint(rig.checkpoint(1), 2)
    rig.do("sleep", level=2)
    for path in (rig.folder / "weights").glob(f"*/*/{LAST}.*"):
        path.write_bytes(bytes(path.stat().st_size))
    for _ in range(2):
        reply = rig.post("wake")
        assert reply.status_code == 503 and "damaged" in reply.json()["error"]["message"]
        status = rig.status()
        assert status["sleeping"] and status["transfers"]["paused"] and not status["operation"]
    rig.update(2)
    rig.do("wake")
    assert serves(rig, "v2")
    rig.wait_for_saved(P_BLOCKS)


def test_a_wake_while_awake_disturbs_nothing(rig):
    rig.cached()
    rig.do("wake")
    assert rig.blocks("device")["cached"] == P_BLOCKS


def test_a_failed_update_while_asleep_leaves_the_weights_to_wake_on(rig):
    """The weights that a worker starts with are on the host alone, which staging overwrites."""
    version = rig.status()["weight_version"]
    rig.do("sleep", level=1)
    for copy in private_copies(rig):
        shutil.rmtree(copy)
    connect(rig.redis_url).zadd(
        redis_keys.LEASES, {"stuck": 2**40}
    )  # so that it stages, then times out
    try:
        assert rig.post("weights", model=rig.checkpoint(1), timeout=2).status_code == 504
    finally:
        connect(rig.redis_url).zrem(redis_keys.LEASES, "stuck")
    rig.do("wake")
    assert serves(rig, version)


def test_an_update_commits_on_both_replicas_or_on_neither(rig, tmp_path):
    def waiting():
        return [replica["waiting"] for replica in rig.status()["replicas"]]

    def versions_of_both():
        rig.do("pause")
        outputs = []
        while not all(waiting()):
            outputs.append(rig.start(P))
            wait_for(lambda: sum(waiting()) == len(outputs), "the request to be counted")
        rig.do("resume")
        return {rig.checked(output).version for output in outputs}

    rig.update(1)
    with rig.second_replica(tmp_path):
        assert versions_of_both() == {"v1"}  # it joined after the update
        (tmp_path / "weights").write_text("in the way of its private copy")
        reply = rig.post("weights", model=rig.checkpoint(2), version="v2")
        assert reply.status_code == 400 and "Cannot copy the weights" in reply.text
        assert versions_of_both() == {"v1"}
        (tmp_path / "weights").unlink()
        rig.update(2)
        assert versions_of_both() == {"v2"}
