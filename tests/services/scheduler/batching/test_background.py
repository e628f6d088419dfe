"""A batch's lines give way to live requests."""

import random

import pytest

from sluice.shared.protocol.messages import BACKGROUND
from tests.services.scheduler.world import World, capacity


def check_all(world):
    world.settle()
    for name in world.submits.keys() - world.refused.keys():
        assert world.tokens(name) == world.expected(name)
    world.assert_idle()


@pytest.mark.parametrize(
    ("sizes", "lines", "length"),
    [({"rows": 4}, 6, 4), ({"blocks": 50}, 4, 160), ({"budget": 4}, 8, 1)],
    ids=["rows", "blocks", "tokens a step"],
)
def test_live_requests_finish_first_whatever_the_lines_had_used_up(sizes, lines, length):
    world = World(capacity(**{"blocks": 512} | sizes))
    batch = [world.submit([n + 1] * length, 300, priority=BACKGROUND) for n in range(lines)]
    world.step(8)
    live = [world.submit([90 + n] * length, 3, priority=BACKGROUND - 1) for n in range(3)]
    world.step(40)
    assert [world.finish(name) for name in live] == ["length"] * 3
    assert not any(map(world.finish, batch)) and world.replica.status().stats.preemptions
    check_all(world)


def test_no_line_is_preempted_for_another_line_or_while_there_is_room():
    world = World(capacity(blocks=512, rows=4))
    for priority in [BACKGROUND] * 3 + [0] + [BACKGROUND] * 3:
        world.submit([len(world.submits) + 1] * 20, 50, priority=priority)
        world.step(3)
    check_all(world)
    assert world.replica.status().stats.preemptions == 0


def test_lines_do_not_fill_the_queue_for_live_requests():
    world = World(capacity(rows=2), max_waiting=1)
    names = [world.submit([1], 9, priority=rank) for rank in [BACKGROUND] * 4 + [0] * 4]
    assert list(world.refused) == [names[3], names[7]]
    check_all(world)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_ends_with_the_undisturbed_tokens(seed):
    rng = random.Random(seed)
    world = World(capacity(blocks=24, rows=4, budget=rng.choice([3, 32, 512])), slots=seed % 2 * 32)
    for _ in range(40):
        prompt = [rng.randint(1, 3)] * rng.randint(1, 150)
        world.submit(prompt, rng.randint(1, 60), priority=rng.choice([0, BACKGROUND, BACKGROUND]))
        world.step(rng.randint(0, 12))
    check_all(world)
