"""What a replica tells its gateways that each request is doing."""

from collections import defaultdict

from msgspec.structs import replace

from sluice.services.gateway.control import changes
from sluice.shared.protocol.control import Preparation
from tests.services.scheduler.world import World, capacity


def listen(world):
    """Each request's states from now on, with "token" for each run of tokens."""
    told, take = defaultdict(list), world.replica.take_messages

    def take_messages():
        to_worker, outputs = take()
        for output in outputs.values():
            for delta in output.deltas:
                if told[delta.request][-1:] != ["token"]:
                    told[delta.request].append("token")
            for request, state in output.states:
                told[request].append(state)
        return to_worker, outputs

    world.replica.take_messages = take_messages
    return told


def test_a_request_waits_for_a_row_a_prefix_and_a_fetch():
    world = World(capacity(rows=2, budget=40), slots=16)
    told, prompt = listen(world), range(100, 165)
    first, second = world.submit(prompt), world.submit(prompt)
    world.settle()
    assert (told[first], told[second]) == (["prefill", "token"], ["prefix", "prefill", "token"])
    world.change(changes.clear(("device",), True, True))
    world.settle()
    names = [world.submit(prompt) for _ in range(2)]
    world.settle(transfers=False)
    assert [told[name] for name in names] == [["fetching"]] * 2
    world.settle()
    assert [told[name] for name in names] == [["fetching", "prefill", "token"]] * 2


def test_a_pause_a_drain_and_a_new_worker_hold_requests_up():
    world = World(capacity(rows=1))
    told = listen(world)
    running, waiting = world.submit([5, 6], 40), world.submit([7, 8])
    world.step(3)
    world.change(changes.pause("keep"))
    world.settle()
    world.change(changes.resume())
    world.step(2)
    world.replace_worker()
    world.step(2)
    world.revise(replace(world.control, preparing=Preparation("update", drain=True)))
    while not world.acknowledged:
        world.step()
    late = world.submit([9])
    world.settle()
    assert told[late] == ["paused"]
    again = ["no_worker", "prefill", "token"]
    assert told[running] == ["prefill", "token", "paused", "decode", "token", *again]
    assert told[waiting] == ["paused", "queued", "no_worker", "queued", "prefill", "token"]


def test_every_preemption_is_told_once_even_across_a_pause():
    world = World(capacity(blocks=8, block_size=4), caching=False)
    told = listen(world)
    for start in range(3):
        world.submit([start + 10] * 4, 24)
    while not world.replica.status().stats.preemptions:
        world.step()
    for change in (changes.pause("keep"), changes.resume()):
        world.change(change)
        world.settle()
    preemptions = sum(states.count("preempted") for states in told.values())
    assert preemptions == world.replica.status().stats.preemptions > 1
