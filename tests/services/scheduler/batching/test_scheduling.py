"""Block borders, preemption, limits and the order of steps."""

import pytest
from msgspec.structs import replace

from sluice.services.scheduler.incarnations import MAX_RESETS
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD, Fault, Reset
from tests.services.scheduler.world import World, capacity


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16)])
def test_a_prompt_at_a_block_border_runs_twice(length, cached):
    world = World(capacity())
    assert [world.run(range(1, length + 1), 20) for _ in range(2)] == [0, cached]
    world.assert_idle()


def test_two_long_requests_share_a_small_pool_and_one_too_long_is_refused():
    world = World(capacity(blocks=64))
    first, second = (world.submit(range(start, start + 600), 300) for start in (1, 1000))
    third = world.submit(range(1100), 1)
    world.settle()
    assert world.refused[third].reason == "too_long"
    assert all(world.tokens(name) == world.expected(name) for name in (first, second))
    assert world.replica.status().stats.preemptions <= 2
    world.assert_idle()


def test_a_preempted_request_resumes_from_its_committed_tokens():
    world = World(capacity(blocks=8))
    names = [world.submit([stem] * 20, 90) for stem in (1, 2)]
    world.settle()
    assert world.replica.status().stats.preemptions > 0
    assert all(world.tokens(name) == world.expected(name) for name in names)
    assert {delta.cached_tokens for name in names for delta in world.deltas[name]} == {0}


def test_a_group_computes_its_shared_prefix_once():
    world = World(capacity(budget=32))
    names = [world.submit([7] * 160 + [choice], 1) for choice in range(4)]
    world.settle()
    assert [world.deltas[name][0].cached_tokens for name in names] == [0, 160, 160, 160]
    assert world.worker.computed_tokens == 164


def test_only_the_same_salt_hits():
    world = World(capacity())
    assert [world.run(range(40), salt=salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 32]


def test_a_lower_priority_value_goes_first():
    world = World(capacity(rows=1))
    names = [world.submit([1, 2], priority=priority) for priority in (0, 5, -1)]
    world.settle()
    served = [name for name, deltas in world.deltas.items() if deltas]
    assert served == [names[0], names[2], names[1]]


def test_a_full_queue_refuses():
    world = World(capacity(rows=2), max_waiting=1)
    names = [world.submit([1, 2]) for _ in range(4)]
    assert {name: r.reason for name, r in world.refused.items()} == {names[3]: "queue_full"}


def test_short_steps_are_planned_ahead_up_to_the_bound():
    world = World(capacity())
    world.submit([1, 2], 50)
    world.step(5)
    assert len(world.to_worker) == MAX_STEPS_AHEAD


def test_an_aborted_requests_blocks_wait_for_its_steps_in_flight():
    world = World(capacity())
    name = world.submit(range(40), 50)
    world.step(5)
    world.abort(name)
    assert world.replica.status().stats.used_blocks == 3
    world.settle()
    world.assert_idle()


@pytest.mark.parametrize("damage", [{"step": 99}, {"incarnation": "another"}])
def test_a_gap_or_another_incarnation_resets_and_is_never_applied(damage):
    world = World(capacity())
    name = world.submit([1, 2], 20)
    world.step(3)
    world.work()
    result = world.to_scheduler.pop()
    world.tell(replace(result, tokens=[12345], **damage))
    assert any(isinstance(message, Reset) for message in world.to_worker)
    world.settle()
    assert world.tokens(name) == world.expected(name)


def test_a_request_that_meets_reset_after_reset_fails_and_says_why():
    world = World(capacity())
    name = world.submit([1, 2], 200)
    for _ in range(MAX_RESETS):
        world.step(8)
        world.tell(Fault("it broke"))
    world.settle()
    assert world.finish(name) == "error" and "it broke" in world.deltas[name][-1].error
    world.assert_idle()
