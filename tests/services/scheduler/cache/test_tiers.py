"""When blocks move between the tiers, and what a transfer holds."""

import pytest

from sluice.services.gateway.control import changes
from sluice.services.scheduler.cache.costs import Costs
from sluice.shared.protocol.control import MEMORY_TAGS, TIERS
from sluice.shared.protocol.messages import Fault, Reset
from sluice.shared.protocol.transfers import PATIENCE_SECONDS
from tests.services.scheduler.world import World, capacity

P = list(range(1000, 1200))


def with_a_load_running():
    world = World(capacity(), slots=64)
    world.run(P)
    world.change(changes.clear(["device"], recompute=True))
    world.settle()
    name = world.submit(P)
    world.service.enter()
    assert [transfer.kind for transfer in world.service.running] == ["load"]
    return world, name


def test_a_full_host_tier_takes_a_block_only_as_it_nears_eviction():
    world = World(capacity(blocks=256), slots=48)
    world.run([1] * 769)  # which fills the host tier
    saves = len(world.service.done)
    world.run(P)
    assert len(world.service.done) == saves
    for stem in range(2, 19):  # 15 blocks each, so that P's are the last to have been evicted
        world.run([stem] * 241)
    assert world.run(P) == 192 and world.service.done[saves:]
    assert "load" in [transfer.kind for transfer in world.service.done]


def test_a_busy_replica_saves_in_batches():
    world = World(capacity(block_size=1, blocks=400), slots=400)
    world.run([1, 2], 300)
    assert sum(len(save.keys) for save in world.service.done) == 301
    assert len(world.service.done) <= 11


def test_other_requests_run_while_one_waits_for_its_load():
    world, waiting = with_a_load_running()
    other = world.submit([1, 2, 3])
    world.settle(transfers=False)
    assert (world.finish(other), world.tokens(waiting)) == ("length", [])
    world.wait(PATIENCE_SECONDS)
    world.settle(transfers=False)
    assert world.tokens(waiting) == world.expected(waiting)
    assert world.deltas[waiting][0].cached_tokens == 0 and not world.service.queue


@pytest.mark.parametrize("event", ["clear", "fault"])
def test_a_load_keeps_its_blocks_through_a_clear_or_a_reset(event):
    world, _ = with_a_load_running()
    world.change(changes.clear(TIERS, True)) if event == "clear" else world.tell(Fault("a test"))
    world.wait(PATIENCE_SECONDS)
    world.settle(transfers=False)
    assert world.replica.status().stats.used_blocks == 12
    other = world.submit([7] * 700, 100)
    world.step(20)
    world.service.copy()
    world.settle()
    assert world.tokens(other) == world.expected(other)
    world.assert_idle()


def test_a_clear_that_spares_running_requests_keeps_their_kv_from_others():
    world = World(capacity())
    name = world.submit(P, 100)
    world.step(10)
    world.change(changes.clear(["device", "host"], recompute=False))
    world.settle()
    assert world.worker.computed_tokens == 299
    assert world.run(P + world.tokens(name)) == 0


def test_a_change_is_acknowledged_only_when_the_queued_steps_have_drained():
    world = World(capacity())
    world.submit(P, 100)
    world.step(5)
    world.change(changes.pause("keep"))
    while world.to_worker:
        assert not world.acknowledged
        world.step()
    assert world.acknowledged and world.replica.status().load.running == 1


def test_a_worker_sleeps_only_once_the_transfer_service_has_let_go_of_its_pool():
    world, _ = with_a_load_running()
    world.change(changes.sleep(1, "keep", MEMORY_TAGS))
    world.service.follow()
    assert not world.to_worker and not world.acknowledged
    world.service.copy()
    world.service.follow()
    assert isinstance(world.to_worker[0], Reset) and world.to_worker[0].asleep


def test_a_prefix_is_fetched_only_where_that_is_faster():
    costs = Costs(always_fetch=False)
    costs.see_prefill(4096, 0.1)
    costs.see_transfer("load", 256, 0.013)
    costs.see_transfer("read", 256, 0.5)
    assert costs.pays(["load"], 256, 16)
    assert not costs.pays(["load"], 2, 16)  # the trip through Celery takes longer
    answers = [costs.pays(["read", "load"], 256, 16) for _ in range(200)]
    assert not any(answers[:50]) and answers[-1]  # in the end a slow store is measured again


def test_the_scheduler_recomputes_what_it_can_compute_faster():
    world = World(capacity(), slots=64, fetch=False)
    world.run(P)  # in a millisecond
    world.change(changes.clear(["device"], recompute=True))
    world.settle()
    assert world.replica.status().stats.host_blocks == (64, 0, 12) and world.run(P) == 0
