"""Prefixes on their way down the tiers and back, through real Redis and Celery."""

import random
import resource
import shutil
import signal
import time

import pytest

from sluice.shared.protocol.transfers import PATIENCE_SECONDS
from tests.rig.mesh import BLOCK_BYTES, P_BLOCKS, P_CACHED, Mesh, P, host_gib, store_files
from tests.support import wait_for


def flood(rig):
    """Push everything else out of the device's 64 blocks."""
    assert rig.cached(range(3, 1020), max_tokens=1) == 0


def test_a_prefix_comes_back_from_the_host_after_eviction(rig):
    rig.put_in_every_tier()
    flood(rig)
    assert rig.cached() == P_CACHED
    assert [len(load.keys) for load in rig.transfers("entered", "load")] == [P_BLOCKS]
    assert not rig.transfers("entered", "read")
    assert rig.servers["gateway"].metric("sluice:transfer_bytes_total") >= P_BLOCKS * BLOCK_BYTES


def test_a_prefix_comes_back_from_the_store(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device", "host"])
    assert rig.blocks("device")["cached"] == rig.blocks("host")["cached"] == 0
    assert rig.cached() == P_CACHED


def test_a_prefix_is_pieced_together_from_all_three_tiers(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device", "host"])
    assert rig.cached(P[:130]) == 128
    rig.do("cache/clear", tiers=["device"])
    assert rig.cached(P[:70]) == 64
    assert rig.cached() == P_CACHED


def test_a_group_fetches_its_shared_prefix_once(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device", "host"])
    rig.do("pause")
    group = [rig.start([*P, 5 + choice]) for choice in range(4)]
    rig.do("resume")
    assert [rig.checked(output).cached for output in group] == [P_CACHED] * 4
    assert len(rig.transfers("entered", "read")) == len(rig.transfers("entered", "load")) == 1


def test_a_preempted_request_comes_back_from_the_host(rig):
    rig.do("pause")
    pair = [rig.start(range(start, start + 400), 400) for start in (3, 1000)]
    preemptions = rig.servers["gateway"].metric("vllm:num_preemptions_total")
    rig.set_faults(step=0.1)  # so that the prompts are saved before the pool runs out
    rig.do("resume")
    wait_for(lambda: rig.blocks("host")["cached"] >= 2 * 400 // 16, "both prompts on the host")
    rig.set_faults()
    assert [len(rig.checked(output).tokens) for output in pair] == [400, 400]
    assert rig.servers["gateway"].metric("vllm:num_preemptions_total") > preemptions
    assert rig.transfers("entered", "load")


def test_only_the_same_salt_hits_the_store(rig):
    rig.put_in_every_tier(cache_salt="a")
    rig.do("cache/clear", tiers=["device", "host"])
    assert [rig.cached(cache_salt=salt) for salt in ("b", "", "a")] == [0, 0, P_CACHED]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1]), flip_a_bit],
    ids=["deleted", "truncated", "altered"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(rig, damage):
    rig.put_in_every_tier()
    for path in store_files(rig.store):
        damage(path)
    rig.do("cache/clear", tiers=["device", "host"])
    assert rig.cached() == 0
    wait_for(lambda: len(store_files(rig.store)) == P_BLOCKS, "the entries to be written again")
    rig.wait_until_idle()
    rig.do("cache/clear", tiers=["device", "host"])
    assert rig.cached() == P_CACHED


def test_a_full_disk_is_a_miss(rig):
    """Under a limit on file sizes the kernel refuses a write half-way, as on a full disk."""
    transfer = rig.process("cache-transfer")
    before = transfer.rlimit(limit := resource.RLIMIT_FSIZE)
    rig.set_faults(quiet=True)
    transfer.rlimit(limit, (BLOCK_BYTES // 2, before[1]))
    try:
        assert rig.cached() == 0
        rig.wait_for_saved(P_BLOCKS)
        rig.do("cache/clear", tiers=["device"])
        assert rig.cached() == P_CACHED
        rig.do("cache/clear", tiers=["device", "host"])
        assert list(rig.store.glob("sluice-kv-v1/*/*")) == []
        assert rig.cached() == 0
    finally:
        transfer.rlimit(limit, before)


def test_a_store_that_is_deleted_under_the_server_fills_again(rig):
    rig.put_in_every_tier()
    shutil.rmtree(rig.store)
    rig.do("cache/clear", tiers=["device", "host"])
    rig.put_in_every_tier()


def start_with_its_load_held(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device"])
    rig.set_faults(hold=["load"])
    first = rig.start(P)
    rig.wait_for_transfer("entered", "load")
    return first


def test_a_held_load_whose_request_is_aborted_harms_no_other(rig):
    first = start_with_its_load_held(rig)
    rig.do("abort")
    other = rig.start(range(3, 503), 300).wait_for_tokens()  # it will fill every other block
    rig.set_faults()
    assert len(rig.checked(other).tokens) == 300
    rig.checked(first)
    rig.wait_until_idle()


def lost_blocks(rig):
    return rig.servers["gateway"].metric("sluice:cache_lost_blocks_total")


def test_a_prefix_is_saved_before_its_blocks_are_given_away_however_slowly(rig):
    before = lost_blocks(rig)
    rig.set_faults(hold=["save"])
    assert rig.cached() == 0
    crowd = rig.start(range(3, 1020), 1)
    time.sleep(1)  # in which it could have taken every block
    rig.set_faults()
    assert rig.checked(crowd).cached == 0
    rig.do("cache/clear", tiers=["device"])
    assert rig.cached() == P_CACHED
    assert lost_blocks(rig) == before


def test_a_late_save_whose_blocks_are_given_away_is_not_kept_and_is_counted(rig):
    before = lost_blocks(rig)
    rig.set_faults(hold=["save"], impatient=True)
    assert rig.cached() == 0
    rig.wait_for_transfer("entered", "save")
    flood(rig)
    rig.set_faults()
    rig.wait_until_idle()
    wait_for(lambda: lost_blocks(rig) == before + P_BLOCKS, "the loss to be counted")
    assert rig.cached() == 0


def test_a_full_store_keeps_the_start_of_a_prefix(tmp_path):
    long, size = range(3, 804), host_gib(80)
    with Mesh(tmp_path, kv_store_size=size, max_num_batched_tokens=64) as mesh:
        mesh.set_faults(step=0.02)  # so that its 50 blocks are written in several parts
        mesh.put_in_every_tier(long)
        mesh.set_faults()
        assert mesh.cached(range(1000, 1801)) == 0
        mesh.wait_for_saved(100)
        mesh.wait_until_idle()
        kept = len(store_files(mesh.store)) - 50
        mesh.do("cache/clear", tiers=["device", "host"])
        assert 0 < kept < 50 and mesh.cached(long) == 16 * kept


@pytest.mark.parametrize("fault", ["hold", "drop"])
def test_a_request_recomputes_when_its_load_is_late_or_lost(rig, fault):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device"])
    rig.set_faults(**{fault: ["load"]})
    output = rig.start(P)
    rig.wait_for_transfer("entered" if fault == "hold" else "delivered", "load")
    rig.set_faults(**{fault: ["load"]}, impatient=True)
    assert rig.checked(output).cached == 0
    if fault == "hold":
        wait_for(lambda: rig.blocks("device")["used"] == P_BLOCKS, "only the load's blocks")
        rig.set_faults()
    rig.wait_until_idle()


def test_a_longer_timeout_waits_for_a_load_that_the_default_would_give_up(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device"])
    rig.set_faults(hold=["load"])
    output = rig.start(P)
    rig.wait_for_transfer("entered", "load")
    time.sleep(PATIENCE_SECONDS + 0.5)
    rig.set_faults()
    assert rig.checked(output).cached == P_CACHED


def test_blocks_of_a_stopped_process_stay_in_quarantine_and_a_clear_returns(rig):
    first = start_with_its_load_held(rig)
    transfer = rig.process("cache-transfer")
    transfer.send_signal(signal.SIGSTOP)
    try:
        rig.do("cache/clear")
        assert rig.status()["transfers"] == {"paused": False, "inflight": 0}
        assert rig.checked(first).cached == 0
        wait_for(lambda: rig.blocks("device")["used"] == P_BLOCKS, "only the load's blocks")
        other = rig.start(range(3, 503), 300).wait_for_tokens()
        rig.do("pause")
        rig.set_faults()
    finally:
        transfer.send_signal(signal.SIGCONT)
    rig.wait_for_transfer("ended", "load")  # the late copy has now been made
    rig.do("resume")
    assert len(rig.checked(other).tokens) == 300
    rig.wait_until_idle()


def test_the_blocks_of_a_killed_process_are_freed_and_its_successor_serves(rig):
    first = start_with_its_load_held(rig)
    rig.kill("cache-transfer")
    rig.set_faults(impatient=True)
    try:
        assert rig.checked(first).cached == 0
        rig.wait_until_idle()
    finally:
        rig.set_faults()
        rig.launch("cache-transfer")
        rig.wait_until_up()
    rig.do("cache/clear", tiers=["device"])
    assert rig.cached() == P_CACHED


def test_slow_copies_a_small_host_tier_and_aborts_change_no_output(tmp_path):
    dice = random.Random(0)
    stems = [dice.choices(range(3, 2500), k=96) for _ in range(8)]
    prompts = [dice.choice(stems) + dice.choices(range(3, 2500), k=40) for _ in range(32)]
    with Mesh(tmp_path, kv_store="", swap_space=host_gib(96)) as mesh:
        mesh.set_faults(delay=0.03, repeat=0.3)
        for _ in range(3):
            outputs = []
            for index, prompt in enumerate(dice.sample(prompts, len(prompts))):
                outputs.append(mesh.start(prompt, 40, request_id=f"r{index}"))
                if dice.random() < 0.25:
                    mesh.do("abort", request_ids=[f"r{dice.randint(max(index - 3, 0), index)}"])
            for output in map(mesh.checked, outputs):
                assert output.finishes == ["abort"] or len(output.tokens) == 40
        assert mesh.transfers("entered", "load")
        mesh.wait_until_idle()


def test_a_new_scheduler_waits_for_the_last_ones_load(rig):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device"])
    rig.set_faults(hold=["load"])
    rig.start(P)
    rig.wait_for_transfer("entered", "load")
    rig.restart("scheduler")
    try:
        wait_for(lambda: "last scheduler's transfers" in rig.servers["scheduler"].log(), "its wait")
    finally:
        rig.set_faults()
        rig.wait_until_up()
    assert rig.cached() == P_CACHED  # from the store, which a new scheduler does not empty
