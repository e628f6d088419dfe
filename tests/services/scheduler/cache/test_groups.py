"""Models with windows or recurrent state: what a request holds, and what it computes again."""

import pytest

from sluice.services.gateway.control import changes
from sluice.services.scheduler.cache.snapshots import INTERVAL
from sluice.shared.protocol.control import TIERS
from sluice.shared.protocol.messages import Capacity
from tests.services.scheduler.fake_worker import OVERFLOW
from tests.services.scheduler.world import GROUPS, World, capacity

HYBRID = {"grid": 16, "snapshot_blocks": 7}
WINDOWED = {"window_groups": 3, "window": 40}
each_kind = pytest.mark.parametrize("groups", [HYBRID, WINDOWED], ids=["hybrid", "windowed"])


def text(length, first=1000):
    return list(range(first, first + length))


def computed(world, *prompts, max_tokens=1):
    """Serve these at once. Return how many of their prompts' tokens were computed."""
    before = world.worker.computed_tokens
    names = [world.submit(prompt, max_tokens) for prompt in prompts]
    world.settle()
    assert all(world.tokens(name) == world.expected(name) for name in names)
    return world.worker.computed_tokens - before - len(names) * (max_tokens - 1)


@pytest.mark.parametrize(("grid", "size"), [(16, 16), (64, 16), (16, 32)])
def test_a_repeated_prompt_computes_at_most_64_tokens_again(grid, size):
    world = World(capacity(256, size, budget=100, grid=grid, snapshot_blocks=7))
    for length in range(60, 200, 3):
        assert computed(world, prompt := text(length, 1000 * length)) == length
        assert computed(world, prompt) <= 64
    world.assert_idle()


@pytest.mark.parametrize("grid", [16, 64])
@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_a_next_turn_computes_at_most_128_tokens_beyond_its_new_ones(grid, keeps_reasoning):
    world, history = World(capacity(512, grid=grid, snapshot_blocks=7)), text(150)
    opening, new = [7, 8, 9, 10], 154  # as of a template that starts the reasoning itself
    for turn in range(8):
        assert computed(world, history + opening, max_tokens=130) <= new + 128
        reply, before = world.tokens(f"r{turn}"), len(history)
        history += opening + reply if keeps_reasoning else reply[-20:]
        history += text(9 + turn, 5000)
        new = 9 + turn + 4 if keeps_reasoning else len(history) - before + 4


def test_a_reply_that_its_client_stops_serves_the_next_turn():
    world = World(capacity(**HYBRID))
    name = world.submit(text(100), 500)
    world.step(152)
    world.abort(name)
    world.settle()
    assert computed(world, text(100) + world.tokens(name) + [5]) <= 17


@pytest.mark.parametrize(("drafts", "late"), [(0, 1), (0, 60), (3, 9)])
def test_a_reply_that_ends_at_a_stop_string_serves_the_next_turn(drafts, late):
    """The gateway aborts it, by when the row has made so many tokens more."""
    world = World(capacity(drafts=drafts, **HYBRID))
    for length in range(200, 270, 7):
        name = world.submit(prompt := text(100, 1000 * length), 500, stops=True)
        while len(world.tokens(name)) < length + late:
            world.step()
        world.abort(name)
        world.settle()
        assert computed(world, prompt + world.tokens(name)[:length] + [5]) <= 1 + 128
    world.assert_idle()


@pytest.mark.parametrize("size", [24, 32, 64])
def test_a_reply_that_ends_within_a_large_block_serves_the_next_turn(size):
    world = World(capacity(block_size=size, **HYBRID))
    for length in range(200, 270, 11):
        name = world.submit(prompt := text(100, 1000 * length), length)
        world.settle()
        assert computed(world, prompt + world.tokens(name) + [5]) <= 1 + 128


def test_only_the_last_snapshots_of_a_trail_stay_and_reach_the_store():
    world = World(capacity(128, **HYBRID), slots=256, store=True)
    name = world.submit(text(10), 400, stops=True)
    while not world.finish(name):
        world.step()
        world.service.do_everything()
    world.settle()
    assert world.replica.status().stats.cached_blocks == len(world.service.store) == 25 + 2 * 7


@each_kind
@pytest.mark.parametrize("busy", [0, 6])
def test_sixteen_answers_compute_their_prompt_once(groups, busy):
    world = World(capacity(150, rows=32, budget=128, **groups))
    others = [world.submit(text(200, 1000 * n + 2000), 30) for n in range(busy)]
    names = [world.submit(text(500), 8) for _ in range(16)]
    world.settle()
    assert [world.deltas[name][0].cached_tokens >= 480 for name in names] == [False] + [True] * 15
    assert all(world.tokens(name) == world.expected(name) for name in names + others)


def test_requests_that_branch_leave_a_snapshot_there():
    world = World(capacity(512, rows=16, **HYBRID))
    prompts = [text(400) + text(100, 1000 * n) for n in range(2, 10)]
    assert computed(world, *prompts) == 2 * 400 + 8 * 100
    assert computed(world, [*text(400), 1, 2]) == 2


def test_a_long_prompt_leaves_snapshots_at_intervals():
    world = World(capacity(1024, budget=1000, **HYBRID))
    computed(world, text(8000))
    assert computed(world, [*text(7000), 1]) <= 7001 - INTERVAL


@pytest.mark.parametrize(("drafts", "stops"), [(0, False), (3, False), (0, True)])
def test_a_long_reply_leaves_snapshots_at_intervals(monkeypatch, drafts, stops):
    monkeypatch.setattr("sluice.services.scheduler.cache.snapshots.INTERVAL", 128)
    world = World(capacity(drafts=drafts, **HYBRID))
    world.run(text(20), 500, stops=stops)
    assert computed(world, text(20) + world.tokens("r0")[:300] + [1]) <= 128 + 16


@each_kind
@pytest.mark.parametrize("tiers", [["device"], ["device", "host"], TIERS], ids="-".join)
def test_a_hit_comes_back_from_each_tier_and_a_clear_drops_it(groups, tiers):
    world = World(capacity(128, **groups), slots=256, store=True)
    computed(world, text(300), max_tokens=100)
    world.change(changes.clear(tiers, recompute=True))
    world.settle()
    next_turn = text(300) + world.tokens("r0") + [5]
    assert computed(world, next_turn) == (401 if tiers == TIERS else 17)
    kinds = [transfer.kind for transfer in world.service.done]
    assert ("read" in kinds) == (len(tiers) == 2)
    moved = [len(transfer.keys) for transfer in world.service.done if transfer.kind == "load"]
    assert moved == ([] if tiers == TIERS else [24 + (7 if groups is HYBRID else 9)])


@each_kind
def test_pressure_alone_loses_no_hit(groups):
    world = World(capacity(64, **groups), slots=1024)
    prompts = [text(200, 1000 * n) for n in range(1, 9)]
    computed(world, *prompts)
    assert computed(world, *prompts) == 8 * 8
    assert world.replica.status().stats.lost_blocks == 0


def test_a_snapshot_is_held_until_the_step_that_restores_it_has_ended():
    world = World(capacity(**HYBRID))
    computed(world, text(108))
    world.submit(text(108), 9)
    assert world.replica.status().stats.used_blocks == 7 + 7  # or a load could overwrite it
    world.step()
    assert world.replica.status().stats.used_blocks == 7


def test_a_clear_drops_a_snapshot_that_was_still_to_be_taken():
    world = World(capacity(**HYBRID))
    name = world.submit(text(10), 200)
    world.step(100)
    world.change(changes.pause("keep"))
    world.settle()
    world.abort(name)
    assert world.replica.scheduler.cache.snapshots.due
    world.change(changes.clear(["device"], recompute=False))
    world.change(changes.resume())
    world.settle()
    assert world.replica.status().stats.cached_blocks == 0
    world.assert_idle()


def test_a_snapshot_after_logits_that_are_not_finite_is_never_published():
    world = World(capacity(**HYBRID))
    name = world.submit([*text(105), OVERFLOW])
    assert world.to_worker[1].snapshots
    world.settle()
    assert world.finish(name) == "error" and computed(world, text(106)) == 106


def test_a_sequence_far_longer_than_its_window_holds_only_that_of_the_windowed_groups():
    sizes = capacity(38 + 3 * 4, budget=64, **WINDOWED)
    assert sizes.max_request_tokens == 38 * 16
    world = World(sizes)
    assert computed(world, text(500), max_tokens=108) == 500
    assert world.replica.status().stats.preemptions == 0
    assert world.submit(text(500), 109) in world.refused


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("blocks", [5, 9, 20])
def test_the_longest_request_is_the_longest_that_the_pool_holds(groups, blocks):
    sizes = Capacity(1000, 1, 8, 4, blocks, **groups)
    fits = [n for n in range(1001) if sizes.blocks_for(n) + sizes.snapshot_blocks <= blocks]
    assert sizes.max_request_tokens == fits[-1]
