"""Any order of events, with steps in flight: each request ends once, and no block is lost.

Hypothesis picks the sizes, how often each kind of event happens, and the seed of a long run. Short
scripts would seldom get a prefix evicted, saved and loaded again.
"""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sluice.services.gateway.control import changes
from sluice.services.scheduler.incarnations import MAX_RESETS
from sluice.shared.protocol.control import MEMORY_TAGS, TIERS
from sluice.shared.protocol.messages import BACKGROUND, Fault
from tests.services.scheduler.fake_worker import STOP, next_token
from tests.services.scheduler.world import GROUPS, World, capacity

pytestmark = pytest.mark.usefixtures("frequent_snapshots")

EVENTS_A_RUN = 600
PLAIN = st.builds(
    capacity,
    blocks=st.integers(6, 16),
    block_size=st.sampled_from([2, 4, 1]),
    rows=st.sampled_from([3, 1, 5]),
    budget=st.sampled_from([8, 1, 3, 64]),
    drafts=st.sampled_from([0, 3]),
    free=st.sampled_from([0, 4]),
)
GROUPED = st.builds(
    lambda plain, groups, more: replace(
        plain, max_model_len=48, num_blocks=plain.num_blocks + more, **groups
    ),
    PLAIN,
    st.sampled_from(GROUPS),
    st.sampled_from([16, 4, 40]),
)
CAPACITIES = st.one_of(GROUPED, PLAIN)
SLOTS = st.sampled_from([24, 6, 60, 1])
seeded = settings(max_examples=130, derandomize=True, database=None, deadline=None)


def submit(world, dice):
    """A few stems, so that prefixes are often shared, and now and then a next turn."""
    if len(world.replica.intake.requests) < 6:
        room = world.worker.capacity.max_request_tokens
        prompt = [dice.randint(1, 3)] * dice.randint(1, room * 2 // 3) + [dice.randint(1, 2)]
        if world.submits and dice.random() < 0.2:
            last = dice.choice(list(world.submits)[-6:])
            prompt = [*world.submits[last].prompt, *world.tokens(last), 1][: room * 2 // 3 + 1]
        salt, priority = dice.choice(["", "", "a"]), dice.choice([0, 0, 1, 1, BACKGROUND])
        tenant = dice.choice("abc"[: 1 + len(world.submits) // 10 % 3])
        length = dice.randint(1, room // 2)
        world.submit(prompt, length, salt, priority, tenant, length % 2 == 0, stop_ids=(STOP,))


def abort(world, dice):
    if world.submits:
        world.abort(dice.choice(list(world.submits)[-4:]))


def audit(world, dice):
    """A wrong block may be evicted before anybody hits it."""
    for name in list(world.submits)[-4:]:
        world.assert_cache_is_sound(name)


def control(world, dice):
    mode, tiers = dice.choice(["keep", "abort"]), dice.sample(TIERS, dice.randint(1, 3))
    choices = [
        changes.clear(tiers, dice.random() < 0.5, resume=dice.random() < 0.9),
        changes.clear(["device"], recompute=True, resume=True),
        changes.update_weights(dice.choice("123"), None),
        dice.choice([changes.pause(mode), changes.sleep(1, mode, MEMORY_TAGS)]),
    ]
    if world.control.paused or world.control.asleep:
        choices += [changes.wake(MEMORY_TAGS, then_resume=True)] * 4
    world.change(dice.choice(choices))


# Each event, and about how often it happens.
TRAFFIC = {
    submit: 8,
    abort: 1,
    audit: 1,
    lambda world, dice: world.step(dice.randint(1, 4)): 10,
    lambda world, dice: world.work(): 5,
    lambda world, dice: world.deliver(): 5,
}
RESETS = {
    lambda world, dice: world.tell(Fault("a test")): 0.5,
    lambda world, dice: world.replace_worker(): 0.2,
}
TRANSFERS = {
    lambda world, dice: world.service.enter(dice.randint(0, 1)): 12,
    lambda world, dice: world.service.copy(dice.randint(0, 1)): 8,
    lambda world, dice: world.service.fail(): 0.7,
    lambda world, dice: world.service.follow(): 4,
    lambda world, dice: world.service.replace_service(): 0.1,
    lambda world, dice: world.wait(dice.choice([0.5, 3])): 0.5,
}


def runs(events):
    """A seed, and for each event a factor on how often it happens."""
    factors = st.tuples(*[st.sampled_from([1, 0.3, 3])] * len(events))
    return st.tuples(st.just(events), factors, st.integers())


def play(world, run):
    events, factors, seed = run
    dice = random.Random(seed)
    weights = [weight * factor for weight, factor in zip(events.values(), factors, strict=True)]
    for event in dice.choices(list(events), weights, k=EVENTS_A_RUN):
        event(world, dice)
    world.change(changes.wake(MEMORY_TAGS, then_resume=True))
    world.settle()


def assert_all_ended_rightly(world, may_fail=False):
    for name in world.submits:
        submit, tokens, finish = world.submits[name], world.tokens(name), world.finish(name)
        for delta in filter(lambda delta: delta.tokens, world.deltas[name]):
            context = submit.prompt + tokens[: delta.position]
            assert delta.tokens == [next_token(int(delta.weight_version), context)]
        if name in world.refused:
            assert not world.deltas[name]
        elif finish == "error":
            assert may_fail and f"reset {MAX_RESETS} times" in world.deltas[name][-1].error
        elif finish == "abort":
            assert world.control.aborted
        elif finish or name not in world.aborted:
            assert STOP not in tokens[:-1]
            assert finish == ("stop" if tokens[-1] == STOP else "length")
            assert finish == "stop" or len(tokens) == submit.params.max_tokens
    world.assert_idle()


@seeded
@given(CAPACITIES, st.booleans(), runs(TRAFFIC))
def test_arrivals_aborts_and_preemption(capacity, caching, run):
    play(world := World(capacity, caching), run)
    assert_all_ended_rightly(world)


@seeded
@given(CAPACITIES, runs(TRAFFIC | RESETS))
def test_resets_lose_no_request_and_repeat_no_token(capacity, run):
    play(world := World(capacity), run)
    assert_all_ended_rightly(world, may_fail=True)


@seeded
@given(CAPACITIES, SLOTS, st.booleans(), runs(TRAFFIC | TRANSFERS | RESETS))
def test_late_failed_and_reordered_transfers_change_no_output(capacity, slots, store, run):
    play(world := World(capacity, slots=slots, store=store), run)
    assert_all_ended_rightly(world, may_fail=True)


@seeded
@given(CAPACITIES, SLOTS, runs(TRAFFIC | TRANSFERS | {control: 1}))
def test_clears_pauses_sleeps_and_updates_serve_nothing_stale(capacity, slots, run):
    play(world := World(capacity, slots=slots, store=True), run)
    assert_all_ended_rightly(world)


def update_keeping_kv(world, dice):
    world.change(changes.pause("keep", keep_kv=True))
    for _ in range(dice.randint(1, 2)):
        world.step(dice.randint(0, 3))
        world.change(changes.update_weights(dice.choice("123"), None))
    world.step(dice.randint(0, 3))
    world.change(changes.resume())


@settings(seeded, max_examples=50)
@given(CAPACITIES, SLOTS, runs(TRAFFIC | TRANSFERS | RESETS | {control: 0.3, update_keeping_kv: 1}))
def test_kv_that_is_kept_across_an_update_reaches_no_other_request(capacity, slots, run):
    play(world := World(capacity, slots=slots, store=True), run)
    assert_all_ended_rightly(world, may_fail=True)
