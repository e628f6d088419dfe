"""A worker whose heartbeat stops and comes back is no fault of the requests that it was running."""

from sluice.services.scheduler.incarnations import MAX_RESETS
from tests.services.scheduler.world import World, capacity


def test_a_request_outlasts_any_number_of_its_workers_stalls():
    world = World(capacity())
    name = world.submit([1, 2], 200)
    for _ in range(2 * MAX_RESETS):
        world.step(8)
        world.replica.incarnations.see_worker(None)
        world.replica.incarnations.see_worker(b"1")
        world.flush()
    world.settle()
    assert (world.finish(name), world.tokens(name)) == ("length", world.expected(name))
    world.assert_idle()
