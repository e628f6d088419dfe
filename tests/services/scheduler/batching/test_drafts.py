"""How many drafts rows get: by their measured acceptance, their cost and the step's room."""

import pytest
from msgspec.structs import replace

from sluice.services.scheduler.batching.drafts import LOOKUP_STEPS, PATIENCE, PROBE_STEPS
from sluice.shared.protocol.messages import Plan
from sluice.shared.speculation import StepCosts
from tests.services.scheduler.world import World, capacity

CARD = StepCosts(token=1 / 16)


def plans_of(rows, right, costs=CARD, tokens=100, draws=64):
    """Serve some requests, of whose drafts so many in 40 are right."""
    own = replace(capacity(1024, rows=64, drafts=4), max_draws=draws, step_costs=costs)
    world, plans = World(own), []
    world.worker.is_right = lambda token: token % 1000 < right
    names = [world.submit([first + 1], tokens) for first in range(rows)]
    while world.to_worker or world.to_scheduler:
        plans += [plan for plan in list(world.to_worker)[:1] if isinstance(plan, Plan)]
        world.step()
    assert [world.tokens(name) for name in names] == [world.expected(name) for name in names]
    stats = world.replica.status().stats
    assert stats.drafts_run == sum(count - 1 for plan in plans for count in plan.counts)
    assert stats.drafts_kept == rows * tokens - sum(len(plan.rows) for plan in plans)
    world.assert_idle()
    return plans


def time_of(plans, costs=CARD):
    passes = sum(plan.draft_depth for plan in plans)
    return sum(costs.of_tokens(sum(plan.counts)) for plan in plans) + passes * costs.draft_pass


def test_drafts_save_steps_and_stay_within_the_draws_of_a_step():
    plans = plans_of(2, right=30, tokens=200, draws=5)
    assert max(sum(plan.counts) for plan in plans) == 5 and len(plans) < 130


def test_a_row_whose_drafts_are_right_soon_runs_them_all():
    assert len(plans_of(1, right=40)) < 30


def test_a_full_step_neither_runs_drafts_nor_asks_for_any():
    plans = plans_of(8, right=40, tokens=20, draws=8)
    assert {(sum(plan.counts), plan.draft_depth) for plan in plans if len(plan.rows) == 8} == {
        (8, 0)
    }


def test_drafts_that_pay_for_a_lone_row_are_not_run_in_a_crowd():
    def share(rows):
        counts = [n for plan in plans_of(rows, right=10, tokens=60) for n in plan.counts]
        return sum(count > 1 for count in counts) / len(counts)

    assert share(1) > 0.5 and share(48) < 0.02


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize("right", [0, 8, 20, 36])
def test_drafts_do_not_make_a_replica_slower(rows, right):
    assert time_of(plans_of(rows, right)) < 1.02 * 100 * CARD.of_tokens(rows)


def test_drafts_that_would_read_many_more_experts_must_be_better():
    sparse = replace(CARD, experts=20.0, chosen=1 / 32)
    dense, routed = (plans_of(1, right=12, costs=costs) for costs in (CARD, sparse))
    assert sum(len(p.rewind) for p in routed) < sum(len(p.rewind) for p in dense) / 3


def test_a_head_that_misses_is_only_probed():
    plans = plans_of(1, right=0, costs=replace(CARD, draft_pass=0.2), tokens=20 + 3 * PROBE_STEPS)
    assert sum(plan.draft_depth for plan in plans[20:]) == 3


def test_lookups_that_miss_are_made_seldom_until_one_is_right():
    world, depths = World(replace(capacity(drafts=4), step_costs=CARD)), []
    world.worker.is_right = lambda token: len(depths) > PATIENCE + 4 * LOOKUP_STEPS
    world.submit([1], 200)
    while world.to_worker:
        depths.append(world.to_worker[0].draft_depth)
        world.step()
    assert sum(depths[:PATIENCE]) == PATIENCE and sum(depths[PATIENCE:][: 4 * LOOKUP_STEPS]) == 4
    assert len(depths) < PATIENCE + 6 * LOOKUP_STEPS + 40


def test_a_scope_is_a_key_with_a_salt():
    world = World(capacity(drafts=2))
    for tenant, salt in [("a", ""), ("a", ""), ("b", ""), ("a", "b"), ("ab", ""), ("", "a")]:
        world.submit([1], tenant=tenant, salt=salt)
    scopes = {}
    while world.to_worker or world.to_scheduler:
        scopes |= {admit.serial: admit.scope for plan in world.to_worker for admit in plan.admit}
        world.step()
    assert (len(scopes), len(set(scopes.values()))) == (6, 5)


def test_the_block_that_a_replys_last_drafts_fill_is_cached():
    world = World(capacity(drafts=4))
    world.worker.is_right = lambda token: True
    for length in range(32, 37):
        name = world.submit([length], length)
        world.settle()
        assert world.run([length, *world.tokens(name), 1], 1) == 32
