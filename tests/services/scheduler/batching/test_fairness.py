"""API keys take turns for rows, blocks, prefill and the queue, and a lone key has them all."""

import random

import pytest

from sluice.services.scheduler.batching.fairness import MOST_ROWS_TAKEN
from sluice.shared.protocol.messages import BACKGROUND
from tests.services.scheduler.batching.test_background import check_all
from tests.services.scheduler.world import World, capacity


def flood(world, count, length=4, max_tokens=200, tenant="flood", **options):
    first = len(world.submits)
    prompts = ([first + n + 1] * length for n in range(count))
    return [world.submit(prompt, max_tokens, tenant=tenant, **options) for prompt in prompts]


def steps_to_finish(world, name):
    for steps in range(10_000):
        if world.finish(name):
            return steps
        world.step()
    raise AssertionError("it never ends")


def rows_of(world, tenant):
    return sum(request.tenant == tenant for request in world.replica.scheduler.running.values())


@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize(
    ("sizes", "length", "max_tokens"),
    [({}, 4, 200), ({"blocks": 60}, 160, 200), ({"budget": 8}, 4, 200), ({"budget": 64}, 900, 1)],
    ids=["rows", "blocks", "tokens a step", "prefill"],
)
def test_a_short_request_passes_another_keys_flood(sizes, length, max_tokens, priority):
    world = World(capacity(**{"blocks": 1024} | sizes))
    names = flood(world, 40, length, max_tokens, priority=priority)
    world.step(12)
    short = world.submit([999] * 4, 8, tenant="other")
    assert steps_to_finish(world, short) <= 3 * 8
    for name in names:
        world.abort(name)
    world.settle()
    world.assert_idle()


def test_a_lone_key_has_every_row_and_gives_up_half_to_a_second():
    world = World(capacity(blocks=1024))
    flood(world, 20, max_tokens=60)
    world.step(6)
    assert rows_of(world, "flood") == 8
    flood(world, 20, max_tokens=60, tenant="other")
    world.step(6)
    assert (rows_of(world, "flood"), rows_of(world, "other")) == (4, 4)
    check_all(world)
    assert world.replica.status().stats.preemptions == 4


def test_more_keys_than_rows_are_served_in_turn():
    world = World(capacity(rows=1))
    names = {name: key for key in "abc" for name in flood(world, 3, 4, 3, tenant=key)}
    check_all(world)
    order = "".join(names[name] for name, deltas in world.deltas.items() if deltas)
    assert order == "aabcabcbc" and world.replica.status().stats.preemptions == 0


@pytest.mark.parametrize(("count", "length"), [(40, 900), (2, 4000)], ids=["many", "long"])
def test_a_floods_prompts_do_not_lengthen_another_keys_steps(count, length):
    world = World(capacity(blocks=1024, budget=512))
    flood(world, count, length, max_tokens=1)
    stream = world.submit([999] * 4, 30, tenant="other")
    world.step(8)
    before = world.worker.computed_tokens
    world.step(10)
    assert world.tokens(stream) and world.worker.computed_tokens - before <= 10 * 17
    steps_to_finish(world, stream)
    world.step(4)
    before = world.worker.computed_tokens
    world.step()
    assert world.worker.computed_tokens - before == 512


def test_rows_are_not_taken_for_a_key_whose_requests_lack_blocks():
    world = World(capacity(blocks=200, rows=64))
    flood(world, 80, max_tokens=25)
    world.step(4)
    flood(world, 60, length=1500, max_tokens=25, tenant="large")
    world.step(12)
    assert rows_of(world, "large") == 1 and rows_of(world, "flood") >= 63 - MOST_ROWS_TAKEN


def test_a_full_queue_keeps_a_place_for_another_key():
    world = World(capacity(rows=2), max_waiting=4)
    first, second = flood(world, 9, max_tokens=3), flood(world, 5, max_tokens=3, tenant="other")
    assert list(world.refused) == first[6:] + second[3:]
    check_all(world)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_keys_ends_with_the_undisturbed_tokens(seed):
    rng = random.Random(seed)
    world = World(capacity(blocks=24, rows=4, budget=rng.choice([3, 32, 512])), slots=seed % 2 * 32)
    for _ in range(30):
        prompt, rank = [rng.randint(1, 3)] * rng.randint(1, 200), rng.choice([0, 1, BACKGROUND])
        world.submit(prompt, rng.randint(1, 60), priority=rank, tenant=rng.choice("abcde"))
        world.step(rng.randint(0, 12))
    check_all(world)
