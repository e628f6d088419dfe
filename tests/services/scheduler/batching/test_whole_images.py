"""No chunk ends inside an image that attends both ways, whatever the budget and the pool."""

import random

from msgspec.structs import replace

from sluice.shared.protocol.attachments import Attachment
from tests.services.scheduler.attachments.test_rooms import AttachedWorld, LoadingWorker
from tests.services.scheduler.world import World, capacity

WHOLE = 11


class StrictWorker(LoadingWorker):
    def _compute(self, row, count, result):
        assert not any(
            one.start < row.computed + count < one.end for one, _ in row.admit.attachments
        )
        super()._compute(row, count, result)


class WholeImageWorld(AttachedWorld):
    def __init__(self, limits):
        self.supplies = True
        World.__init__(self, replace(limits, image_room=99, whole_image_tokens=WHOLE))
        self.worker = StrictWorker(self.worker.capacity)
        self.replica.incarnations.see_worker(b"strict")
        self.flush()
        self.settle()


def ask(world, dice):
    """A few kinds of image in a few places, so that hits often end inside one."""
    length, images, end = dice.randint(WHOLE, 40), [], 0
    while (start := end + dice.choice([0, 3])) + (size := dice.choice([WHOLE, 5])) <= length:
        images.append(Attachment("image", dice.choice("xxy"), start, end := start + size))
    prompt, tenant = list(range(3, 3 + length)), dice.choice("aab")
    return world.ask(*images, prompt=prompt, max_tokens=dice.randint(1, 60 - length), tenant=tenant)


def test_every_request_finishes_even_in_the_smallest_pool_that_takes_it():
    preemptions = 0
    for seed in range(45):
        dice, budget = random.Random(seed), (1, 4, 16)[seed % 3]
        groups = {"window_groups": 2, "window": dice.choice([3, 14])}
        limits = capacity(0, dice.choice([1, 4]), rows=4, budget=budget, drafts=seed % 2, **groups)
        least = replace(limits, whole_image_tokens=WHOLE).blocks_for(60)
        world = WholeImageWorld(replace(limits, num_blocks=least + dice.choice([0, 9, 60])))
        for _ in range(8):
            ask(world, dice)
            world.step(dice.randint(0, 12))
        world.settle()
        assert not world.refused
        assert all(world.tokens(name) == world.expected(name) for name in world.submits)
        world.assert_idle()
        preemptions += world.replica.status().stats.preemptions
    assert preemptions
