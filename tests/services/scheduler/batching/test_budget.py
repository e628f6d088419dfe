"""Prompts that ride along with decoding rows."""

import pytest

from sluice.services.gateway.control import changes
from sluice.shared.protocol.messages import Plan
from tests.services.scheduler.world import World, capacity


def counts_until_idle(world):
    counts = []
    while world.to_worker or world.to_scheduler:
        counts += [plan.counts for plan in list(world.to_worker)[:1] if isinstance(plan, Plan)]
        world.step()
    return counts


@pytest.mark.parametrize(
    ("decoding", "prompt", "chunks"),
    [
        (True, 50, [15, 15, 15, 5]),
        (True, 400, [127, 127, *[15] * 9, 11]),
        (True, 1100, [511, 127, 127, 127, *[15] * 13, 13]),
        (False, 400, [400]),
    ],
    ids=["short", "long", "a burst", "alone"],
)
def test_a_prompt_beside_decoding_rows_is_spread_over_steps(decoding, prompt, chunks):
    world = World(capacity(blocks=128, free=16))
    if decoding:
        world.submit([1], 50)
        world.step(3)
    name = world.submit([2] * prompt, 1)
    assert [count for step in counts_until_idle(world) for count in step if count > 1] == chunks
    assert world.tokens(name) == world.expected(name)


def test_a_prompts_last_token_after_its_snapshot_does_not_shorten_the_step():
    world = World(capacity(blocks=128, budget=400, free=16, grid=16, snapshot_blocks=2))
    world.change(changes.pause("keep"))
    for first in (1, 2, 3):
        world.submit([first] * 256, 1)
    world.change(changes.resume())
    assert counts_until_idle(world) == [[255, 145], [1, 110, 255], [1, 1]]


def test_a_conversations_next_turn_rides_along_however_long_its_cached_part():
    world = World(capacity(blocks=128, free=16))
    world.run([2] * 1104, 1)
    world.submit([1], 50)
    world.step(3)
    world.submit([2] * 1104 + [3] * 40, 1)
    assert [count for step in counts_until_idle(world) for count in step if count > 1] == [
        15,
        15,
        10,
    ]
