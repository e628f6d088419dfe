"""Pressure alone loses no block, and a transfer service that does not answer stops nothing."""

import random

import pytest

from sluice.services.gateway.control import changes
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.shared.protocol.transfers import PATIENCE_SECONDS
from tests.services.scheduler.world import World, capacity

FIRST, OTHERS = range(1000, 1824), [range(2000, 3000), range(3000, 4000)]


def run_ahead_of_transfers(world, names):
    """Each transfer ends only once the steps can go no further without it."""
    while not all(map(world.finish, names)):
        world.settle(transfers=False)
        assert world.service.do_everything() or all(map(world.finish, names)), "it is stuck"
    assert all(world.tokens(name) == world.expected(name) for name in names)


def serve(world, prompt, max_tokens=4):
    run_ahead_of_transfers(world, [name := world.submit(prompt, max_tokens)])
    return world.deltas[name][0].cached_tokens


def lost(world):
    return world.replica.status().stats.lost_blocks


@pytest.mark.parametrize(("slots", "store"), [(700, False), (176, False), (60, True), (20, True)])
def test_a_prefix_that_two_others_push_out_comes_back_whole(slots, store):
    world = World(capacity(blocks=80), slots=slots, store=store)
    assert [serve(world, prompt) for prompt in (FIRST, *OTHERS, FIRST)] == [0, 0, 0, 816]
    assert lost(world) == 0


@pytest.mark.parametrize("seed", range(8))
def test_conversations_that_overflow_the_pool_find_all_their_earlier_turns(seed):
    rng = random.Random(seed)
    drafts = 3 * (seed % 2)
    world = World(capacity(blocks=60, block_size=4, budget=64, drafts=drafts), slots=800)
    prompts = [[] for _ in range(12)]
    for _ in range(4):
        before = [len(prompt) // 4 * 4 for prompt in prompts]
        prompts = [p + rng.choices(range(1, 99), k=rng.randint(15, 30)) for p in prompts]
        names = [world.submit(prompt, rng.randint(2, 6)) for prompt in prompts]
        run_ahead_of_transfers(world, names)
        cached = [world.deltas[name][0].cached_tokens for name in names]
        assert all(found >= earlier for found, earlier in zip(cached, before, strict=True))
    assert lost(world) == 0


def test_snapshots_are_saved_in_batches_though_the_blocks_before_them_are_older():
    world = World(capacity(1100, 4, rows=64, grid=4, snapshot_blocks=7), slots=200)
    run_ahead_of_transfers(world, [world.submit([n + 1], 70) for n in range(44)])
    before = len(world.service.done)
    for start in range(10_000, 18_000, 1000):
        serve(world, range(start, start + 400))
    assert len(world.service.done) - before < 30 and lost(world) == 0


def test_a_request_does_not_wait_for_the_snapshots_of_all_that_have_just_ended():
    world = World(capacity(1100, 4, rows=64, grid=4, snapshot_blocks=20), slots=200)
    for start in range(10_000, 20_000, 1000):
        serve(world, range(start, start + 400))
    run_ahead_of_transfers(world, [world.submit([n + 1], 70) for n in range(32)])
    serve(world, range(100, 220), 1)
    assert len(world.replica.scheduler.cache.snapshots.due) > 10 and lost(world) == 0


def test_a_host_tier_smaller_than_the_pool_adds_to_it():
    world = World(capacity(blocks=400), slots=250)
    prompts = [range(start, start + 801) for start in range(1000, 11000, 1000)]  # 500 blocks
    assert not any(serve(world, prompt) for prompt in prompts)
    assert (serve(world, prompts[0]), lost(world)) == (800, 0)


def test_the_store_gets_every_block_through_a_host_tier_of_two():
    world = World(capacity(blocks=80), slots=2, store=True)
    for prompt in (FIRST, *OTHERS):
        serve(world, prompt)
    world.settle()
    assert (len(world.service.store), lost(world)) == (51 + 62 + 62, 0)


def test_a_full_host_tier_keeps_the_start_of_a_prefix():
    world = World(capacity(blocks=80, budget=128), slots=160)
    for start in range(1000, 4000, 1000):  # 62 blocks each, and each saved in eight parts
        name = world.submit(range(start, start + 1000), 1)
        while not world.finish(name):
            world.step()
            world.service.do_everything()
    world.settle()
    world.change(changes.clear(["device"], recompute=True))
    world.settle()
    assert world.run(range(1000, 2000)) == (160 - 2 * 62) * 16


def test_a_block_outlives_those_that_continue_it_whatever_their_ages():
    pool = BlockPool(4)
    for key, parent in [(b"a", b""), (b"b", b"a"), (b"x", b""), (b"c", b"b")]:
        pool.publish(block := pool.allocate(), key, parent)
        pool.release([block])
    order = []
    while pool.num_cached:
        order.append(pool.victim())
        pool.evict()
    assert order == [b"x", b"c", b"b", b"a"]


def crowded_with_a_save_out():
    world = World(capacity(blocks=80), slots=700)
    world.submit(FIRST)
    world.settle(transfers=False)
    name = world.submit(OTHERS[0])
    world.settle(transfers=False)
    assert world.service.queue and not world.tokens(name)
    return world, name


def fail_them(world):
    world.service.enter()
    world.service.fail()


def lose_the_service(world):
    world.replica.transfers.see_service(None)
    world.flush()


@pytest.mark.parametrize(
    "event",
    [
        lambda world: world.wait(PATIENCE_SECONDS),
        lambda world: world.change(changes.clear(["host"], recompute=False, resume=False)),
        fail_them,
        lose_the_service,
    ],
    ids=["late", "paused", "failed", "absent"],
)
def test_nobody_waits_for_a_save_that_is_not_coming_and_the_loss_is_counted(event):
    world, name = crowded_with_a_save_out()
    event(world)
    world.settle(transfers=False)
    assert world.tokens(name) == world.expected(name)
    assert lost(world) == 51 + 63 - 80


def test_a_store_that_is_late_does_not_hold_the_host_tier_up():
    world = World(capacity(blocks=80), slots=8, store=True)
    names = [world.submit(prompt) for prompt in (FIRST, *OTHERS)]
    for _ in range(400):
        world.settle(transfers=False)
        world.service.queue = [task for task in world.service.queue if task.kind != "write"]
        world.service.do_everything() or world.wait(PATIENCE_SECONDS / 4)
    assert all(world.tokens(name) == world.expected(name) for name in names) and lost(world)
