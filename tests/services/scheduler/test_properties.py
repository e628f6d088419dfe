"""Any order of events, with steps in flight: each request ends once, and no block is lost."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.scheduler.replica import MAX_RESETS
from sluice.shared.messages import Fault
from tests.services.scheduler.fake_worker import STOP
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
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)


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
            getattr(world, event)(*arguments)
    world.settle()


def assert_all_ended_rightly(world, may_fail=False):
    for name in world.submits:
        tokens, expected, finish = world.tokens(name), world.expected(name), world.finish(name)
        assert tokens == expected[: len(tokens)]
        if name in world.refused:
            assert not world.deltas[name]
        elif finish == "error":
            assert may_fail and f"reset {MAX_RESETS} times" in world.deltas[name][-1].error
        elif finish or name not in world.aborted:
            assert tokens == expected
            assert finish == ("stop" if tokens[-1] == STOP else "length")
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
