"""Clears and the gate, with transfers running, repeated and held."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig.mesh import P_BLOCKS, P_CACHED, P, store_files
from tests.support import wait_for

OPEN, SHUT = {"paused": False, "inflight": 0}, {"paused": True, "inflight": 0}


def hold_a_save(rig):
    rig.set_faults(hold=["save"])
    assert rig.cached() == 0
    return rig.wait_for_transfer("entered", "save")


def test_a_full_clear_empties_every_tier_and_raises_the_epoch(rig):
    rig.put_in_every_tier()
    epoch = rig.status()["epoch"]
    assert rig.do("cache/clear")["epoch"] == epoch + 1
    assert rig.blocks("device")["cached"] == rig.blocks("host")["cached"] == 0
    assert store_files(rig.store) == []
    assert rig.status()["transfers"] == OPEN
    assert rig.cached() == 0


@pytest.mark.parametrize("kept", ["device", "host", "store"])
def test_a_clear_spares_the_tiers_that_it_does_not_name(rig, kept):
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=list({"device", "host", "store"} - {kept}))
    sizes = {tier: rig.blocks(tier)["cached"] for tier in ("device", "host")}
    sizes["store"] = len(store_files(rig.store))
    assert {tier: size for tier, size in sizes.items() if size} == {kept: P_BLOCKS}
    assert rig.cached() == P_CACHED


def test_a_clear_waits_for_the_transfer_in_flight(rig):
    hold_a_save(rig)
    epoch = rig.status()["epoch"]
    with ThreadPoolExecutor(1) as thread:
        clearing = thread.submit(rig.do, "cache/clear")
        wait_for(lambda: rig.status()["transfers"]["paused"] or clearing.done(), "the gate to shut")
        assert rig.cached() == P_CACHED  # requests go on, and nothing has been dropped
        status = rig.status()
        assert (status["epoch"], status["transfers"]) == (epoch, {"paused": True, "inflight": 1})
        assert rig.post("pause").status_code == 409
        rig.set_faults()
        assert clearing.result()["epoch"] == epoch + 1
    assert rig.status()["transfers"] == OPEN
    assert rig.cached() == 0


def test_a_clear_that_times_out_changes_nothing_and_reopens_the_gate(rig):
    hold_a_save(rig)
    before = rig.status()
    assert rig.post("cache/clear", timeout=0.2).status_code == 504
    after = rig.status()
    assert (after["epoch"], after["transfers"]) == (before["epoch"], before["transfers"])
    assert after["transfers"] == {"paused": False, "inflight": 1} and after["operation"] is None
    rig.set_faults()
    wait_for(lambda: len(store_files(rig.store)) == P_BLOCKS, "transfers to go on")
    assert rig.cached() == P_CACHED


def test_a_failed_clear_leaves_a_shut_gate_shut(rig):
    rig.do("cache/clear", resume=False)
    assert rig.post("weights", model=rig.folder / "nowhere").status_code == 400
    assert rig.status()["transfers"] == SHUT


def test_with_transfers_paused_the_device_tier_serves_alone(rig):
    rig.do("cache/clear", resume=False)
    assert rig.status()["transfers"] == SHUT
    assert [rig.cached(), rig.cached()] == [0, P_CACHED]
    assert not rig.transfers("entered") and rig.blocks("host")["cached"] == 0
    rig.do("cache/resume")
    rig.wait_for_saved(P_BLOCKS)


def test_a_task_from_before_a_clear_touches_no_memory_after_it(rig):
    rig.set_faults(hold_early=["save"])
    assert rig.cached() == 0
    save = rig.wait_for_transfer("delivered", "save")
    rig.do("cache/clear")  # it does not wait for a task that has yet to reach the gate
    rig.set_faults()
    wait_for(lambda: save in rig.transfers("ended"), "the task to reach the gate")
    assert save not in rig.transfers("entered")
    rig.wait_until_idle()


def test_a_task_delivered_twice_has_one_effect_even_across_a_clear(rig):
    rig.put_in_every_tier()
    first = rig.transfers("entered")
    for deliveries in (2, 3):
        for transfer in first:
            rig.deliver_again(transfer)
        ended = deliveries * len(first)
        wait_for(lambda n=ended: len(rig.transfers("ended")) == n, "the repeated tasks")
        assert rig.transfers("entered") == first
        rig.do("cache/clear")
    assert store_files(rig.store) == [] and rig.cached() == 0


def test_a_stream_goes_on_through_a_clear_and_nothing_from_before_is_served(rig):
    rig.put_in_every_tier(other := list(range(3, 203)))
    stream = rig.start_slowly(P, 600).wait_for_tokens(20)
    rig.do("pause")
    rig.set_faults()
    busy = rig.servers["gateway"].metric("sluice:gpu_busy_seconds_total")
    rig.do("cache/clear")
    replica = rig.replica()
    assert (replica["running"], replica["waiting"]) == (0, 1)
    assert replica["blocks"]["device"] == {"total": 64, "used": 0, "cached": 0}
    assert rig.servers["gateway"].metric("sluice:gpu_busy_seconds_total") == busy
    rig.do("resume")
    rig.do("cache/clear")
    assert len(rig.checked(stream).tokens) == 600
    assert rig.cached(other) == 0


def test_fifty_clears_and_resumes_with_transfers_pending(rig):
    rig.set_faults(delay=0.05, repeat=0.5)
    outputs = []
    for cycle in range(50):
        outputs.append(rig.start(range(3 + cycle % 5, 103), 3).wait_for_tokens())
        rig.do("cache/clear", resume=False)
        assert rig.status()["transfers"] == SHUT
        rig.do("cache/resume")
    assert [rig.checked(output).cached for output in outputs] == [0] * 50
    assert rig.transfers("entered")
    rig.wait_until_idle()


def test_a_gateway_killed_in_a_clear_does_not_leave_the_gate_shut(rig):
    hold_a_save(rig)
    epoch = rig.status()["epoch"]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(rig.post, "cache/clear")
        wait_for(lambda: rig.status()["transfers"]["paused"], "the gate to shut")
        operation = rig.status()["operation"]
        rig.restart("gateway")
    rig.set_faults()
    rig.wait_until_up()
    wait_for(lambda: rig.status()["transfers"] == OPEN, "the gate to open")
    assert rig.http.get(f"/admin/operations/{operation}").json()["state"] == "failed"
    assert rig.status()["epoch"] == epoch
    assert rig.cached() == P_CACHED


def test_a_committed_clear_gives_202_and_rolls_forward_without_its_gateway(rig):
    rig.put_in_every_tier()
    rig.process("worker").send_signal(signal.SIGSTOP)
    try:
        reply = rig.post("cache/clear", timeout=0.3)
        assert (reply.status_code, reply.json()["state"]) == (202, "committed")
        path = f"/admin/operations/{reply.json()['id']}"
        assert rig.http.get(path).json()["state"] == "committed"
        rig.restart("gateway")
    finally:
        rig.process("worker").send_signal(signal.SIGCONT)
    rig.wait_until_up()
    wait_for(lambda: rig.http.get(path).json()["state"] == "done", "the clear to be finished")
    assert rig.cached() == 0


def test_everything_comes_back_after_redis_restarts_empty_three_times(rig):
    def a_new_prefix_is_stored():
        assert rig.checked(rig.generate([next(firsts), *P])).version == "v1"
        return store_files(rig.store)

    firsts = itertools.count(3)
    rig.update(1)
    rig.do("pause")
    epoch = rig.status()["epoch"]
    rig.set_faults(impatient=True)  # a task may be lost with Redis
    for round in range(3):
        rig.restart("redis")
        wait_for(lambda: rig.http.get("/admin/status").status_code == 200, "the gateway")
        rig.wait_until_up()
        status = rig.status()
        assert (status["epoch"], status["paused"]) == (epoch + round, round == 0)
        rig.do("resume")
        wait_for(a_new_prefix_is_stored, "Celery to consume again", 120)
        rig.do("cache/clear")
        rig.wait_until_idle()
    rig.set_faults()
    rig.put_in_every_tier()
    rig.do("cache/clear", tiers=["device", "host"])
    assert rig.cached() == P_CACHED
