"""A prefill and a decode replica, in any order of events. The fake worker checks all of the KV."""

import random

import pytest
from msgspec.structs import replace

from sluice.services.gateway.control import changes
from sluice.shared.protocol.messages import Abort, ChoiceParams, Fault, Submit
from sluice.shared.protocol.transfers import OFFER_SECONDS
from tests.services.scheduler.fake_worker import STOP, continuation
from tests.services.scheduler.world import GROUPS, World, capacity


class Split:
    """The test plays the gateway, and Redis between the schedulers."""

    def __init__(self, way, size=4, blocks=24, **groups):
        sizes = capacity(blocks, size, rows=3, budget=16, **groups)
        self.prefill = World(sizes, slots=8, store=True, name="p", role="prefill")
        self.decode = World(sizes, slots=8, store=True, name="d", role="decode")
        self.decode.service.store, self.decode.service.peer = (
            self.prefill.service.store,
            self.prefill,
        )
        self.worlds, self.way, self.aborted = [self.prefill, self.decode], way, set()
        self.submits = {}

    def submit(self, prompt, max_tokens):
        name, params = f"r{len(self.submits)}", ChoiceParams(max_tokens, stop_ids=(STOP,))
        self.submits[name] = Submit(name, "gateway", prompt, params, handoff=self.way)
        self.prefill.tell(self.submits[name])
        return name

    def abort(self, name):
        self.aborted.add(name)
        for world in self.worlds:
            world.tell(Abort(name))

    def pass_offer(self):
        if not self.decode.replica.status().ready:
            return
        if (
            self.prefill.offers
            and (offer := self.prefill.offers.popleft()).request not in self.aborted
        ):
            name = offer.request
            self.decode.deltas[name] = list(self.prefill.deltas[name])
            resumed = {"output": self.prefill.tokens(name), "accepted_at": 1, "offer": offer}
            self.decode.tell(replace(self.submits[name], handoff=None, **resumed))

    def pass_notes(self):
        for world, other in (self.worlds, self.worlds[::-1]):
            while world.replica.to_replicas:
                other.tell(world.replica.to_replicas.pop(0)[1])

    def settle(self):
        for _ in range(10_000):
            busy = [world.service.do_everything() for world in self.worlds]
            for world in self.worlds:
                busy += [
                    world.to_worker,
                    world.to_scheduler,
                    world.offers,
                    world.replica.to_replicas,
                ]
            if not any(busy):
                return
            self.pass_offer()
            self.pass_notes()
            for world in self.worlds:
                world.step()
        raise AssertionError("the replicas never come to rest")

    def check(self):
        self.settle()
        for name, submit in self.submits.items():
            world = self.prefill if self.prefill.finish(name) else self.decode
            if name not in self.aborted and world.finish(name) != "error":
                assert world.tokens(name) == continuation(1, submit.prompt, submit.params)
        for world in self.worlds:
            assert world.replica.is_idle
            world.assert_idle()


@pytest.mark.parametrize("way", ["direct", "store"])
@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 21])
def test_the_decoder_computes_none_of_the_prompt(way, length):
    split = Split(way)
    name = split.submit([7] * length, 5)
    split.check()
    assert split.prefill.worker.computed_tokens == length
    assert split.decode.worker.computed_tokens == len(split.decode.tokens(name)) - 1 > 0
    assert split.decode.replica.status().stats.handoffs == {way: 1}


def test_a_copy_of_blocks_that_were_no_longer_held_is_thrown_away():
    split = Split("direct", blocks=8)
    split.submit([7] * 21, 5)
    split.prefill.settle()
    split.pass_offer()
    split.prefill.wait(OFFER_SECONDS)
    split.submit([8] * 30, 1)  # it overwrites them
    split.prefill.settle()
    split.check()
    assert split.decode.replica.status().stats.handoffs == {"recomputed": 1}


def test_an_abort_of_all_reaches_a_request_that_was_between_replicas():
    split = Split("direct")
    name = split.submit([7] * 9, 5)
    split.prefill.settle()
    split.decode.change(changes.pause("abort"))
    split.settle()
    assert split.decode.finish(name) == "abort"


def test_a_named_abort_reaches_a_request_that_is_on_offer():
    split = Split("direct")
    name = split.submit([7] * 9, 5)
    split.prefill.settle()
    split.prefill.replica.abort([name])
    split.prefill.flush()
    assert split.prefill.finish(name) == "abort" and split.prefill.replica.is_idle


@pytest.mark.parametrize("way", ["direct", "store"])
@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.usefixtures("frequent_snapshots")
def test_a_decoder_with_cache_groups_computes_only_the_prompts_last_tokens(way, groups):
    split = Split(way, blocks=40, **groups)
    names = [split.submit([7] * 43, 5) for _ in range(3)]
    split.check()
    made = sum(len(split.decode.tokens(name)) - 1 for name in names)
    assert split.decode.worker.computed_tokens == made + 3 * 3
    assert split.decode.replica.status().stats.handoffs == {way: 3}


@pytest.mark.parametrize("way", ["direct", "store"])
@pytest.mark.parametrize("kinds", [[{}], GROUPS], ids=["plain", "groups"])
@pytest.mark.usefixtures("frequent_snapshots")
def test_no_order_of_faults_changes_a_token_or_loses_a_block(way, kinds):
    def clear(world):
        for one in split.worlds:
            one.change(changes.clear(["device"], recompute=dice.random() < 0.5))

    def submit(world):
        live = sum(len(one.replica.intake.requests) for one in split.worlds)
        if live < 7 and split.prefill.replica.status().ready:
            split.submit([dice.randint(1, 2)] * dice.randint(1, 14) + [3], dice.randint(1, 8))

    events = {
        submit: 4,
        lambda world: split.submits and split.abort(dice.choice(list(split.submits)[-5:])): 0.5,
        lambda world: world.step(dice.randint(1, 3)): 20,
        lambda world: split.pass_offer(): 6,
        lambda world: split.pass_notes(): 6,
        lambda world: world.service.enter(dice.randint(0, 1)): 14,
        lambda world: world.service.copy(dice.randint(0, 1)): 12,
        lambda world: world.service.follow(): 4,
        lambda world: world.service.fail(): 0.7,
        lambda world: world.service.replace_service(): 0.1,
        lambda world: world.wait(dice.choice([0.5, 3, OFFER_SECONDS])): 0.6,
        lambda world: world.tell(Fault("a test")): 0.3,
        lambda world: world.replace_worker(): 0.1,
        clear: 0.2,
    }
    handed = 0
    for seed in range(30):
        dice, groups = random.Random(seed), kinds[seed % len(kinds)]
        split = Split(
            way, dice.choice([1, 2, 4]), dice.choice([24, 40]) + 12 * bool(groups), **groups
        )
        for event in dice.choices(list(events), events.values(), k=800):
            event(dice.choice(split.worlds))
        split.check()
        handed += split.decode.replica.status().stats.handoffs.get(way, 0)
    assert handed > 100
