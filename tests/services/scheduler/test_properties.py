"""Any order of events, with steps in flight: each request ends once, and no block is lost."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.admin import changes
from sluice.services.scheduler.replica import MAX_RESETS
from sluice.shared.control import PARTS, TIERS
from sluice.shared.messages import Fault
from tests.services.scheduler.fake_worker import STOP, next_token
from tests.services.scheduler.world import World, capacity

CAPACITIES = st.builds(
    capacity,
    blocks=st.integers(4, 16),
    block_size=st.sampled_from([1, 2, 4]),
    rows=st.integers(1, 5),
    budget=st.sampled_from([1, 3, 8, 64]),
)
# A few stems, so that prefixes are often shared.
PROMPTS = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(1, 3),
    st.integers(1, 14),
    st.lists(st.integers(1, 2), max_size=3),
)
SUBMIT = st.tuples(
    st.just("submit"), PROMPTS, st.integers(1, 20), st.sampled_from(["", "a"]), st.integers(0, 1)
)
TRAFFIC = [
    SUBMIT,
    SUBMIT.map(tuple),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.sampled_from(["work", "deliver"])),
    st.tuples(st.just("abort"), st.integers(0, 20)),
]
RESETS = st.tuples(st.sampled_from(["replace_worker", "fault"]))
TRANSFERS = [
    st.tuples(st.sampled_from(["enter", "copy", "fail"]), st.integers(0, 3)),
    st.tuples(st.sampled_from(["do_everything", "follow"])),
    st.tuples(st.just("settle"), st.booleans()),
    st.sampled_from([("wait", 0.5), ("wait", 3), ("replace_service",)]),
]
MODES = st.sampled_from(["keep", "abort"])
CHANGES = st.one_of(
    st.builds(changes.clear, st.sets(st.sampled_from(TIERS)), st.booleans(), st.booleans()),
    st.builds(changes.update_weights, st.sampled_from("123"), st.none()),
    st.builds(changes.pause, MODES),
    st.builds(changes.sleep, st.just(1), MODES, st.just(PARTS)),
    st.sampled_from([changes.resume(), changes.wake(PARTS), changes.resume_transfers()]),
).map(lambda change: ("change", change))
seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def scripts(*events):
    return st.lists(st.one_of(*events), min_size=15, max_size=60)


def play(world, script):
    for event, *arguments in script:
        if event == "submit":
            world.submit(*arguments, stop_ids=(STOP,))
        elif event == "abort":
            world.abort(f"r{arguments[0]}") if arguments[0] < len(world.submits) else None
        elif event == "fault":
            world.tell(Fault("a test"))
        else:
            getattr(world if hasattr(world, event) else world.service, event)(*arguments)
    world.change(changes.wake(PARTS, then_resume=True))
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
@given(CAPACITIES, st.booleans(), scripts(*TRAFFIC))
def test_arrivals_aborts_and_preemption(capacity, caching, script):
    world = World(capacity, caching)
    play(world, script)
    assert_all_ended_rightly(world)


@seeded
@given(CAPACITIES, scripts(*TRAFFIC, RESETS))
def test_resets_lose_no_request_and_repeat_no_token(capacity, script):
    world = World(capacity)
    play(world, script)
    assert_all_ended_rightly(world, may_fail=True)


@seeded
@given(CAPACITIES, st.integers(1, 24), st.booleans(), scripts(*TRAFFIC, *TRANSFERS, RESETS))
def test_late_failed_and_reordered_transfers_change_no_output(capacity, slots, store, script):
    world = World(capacity, slots=slots, store=store)
    play(world, script)
    assert_all_ended_rightly(world, may_fail=True)


@seeded
@given(CAPACITIES, st.integers(1, 24), scripts(*TRAFFIC, *TRANSFERS, CHANGES))
def test_clears_pauses_sleeps_and_updates_serve_nothing_stale(capacity, slots, script):
    world = World(capacity, slots=slots, store=True)
    play(world, script)
    assert_all_ended_rightly(world)
