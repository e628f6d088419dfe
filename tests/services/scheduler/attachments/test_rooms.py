"""Adapters and images: when they load, what they keep apart, and that no request starves."""

import random

import pytest
from msgspec.structs import replace

from sluice.shared.protocol.attachments import Attachment, Content, Load, Loaded, TileWork, Unload
from sluice.shared.protocol.messages import ChoiceParams, Plan, Reset, Submit
from tests.services.scheduler.fake_worker import FakeWorker, kv_of
from tests.services.scheduler.world import World, capacity

PROMPT = list(range(1, 41))


def adapter(digest):
    return Attachment("adapter", digest)


def image(digest, start, size=4):
    return Attachment("image", digest, start, start + 6, size)


class LoadingWorker(FakeWorker):
    """Its KV depends on the attachments, which must be loaded wherever a step needs them."""

    def __init__(self, capacity):
        super().__init__(capacity)
        self.orders, self.loaded, self.loads = {}, set(), []
        self.encoded, self.steps = {}, []  # each image's share; each plan's work, and its tokens

    def handle(self, message):
        match message:
            case Load():
                self.orders[message.id] = message
                used = sum(one.size for one in self.orders.values() if one.kind == message.kind)
                assert used <= self.capacity.room_for(message.kind)
                return None if message.awaits_content else self._load(message)
            case Content():
                return self._load(order) if (order := self.orders.get(message.id)) else None
            case Unload():
                del self.orders[message.id]
                return self.loaded.discard(message.id)
            case Reset():
                self.orders, self.loaded, self.encoded = {}, set(), {}
            case Plan():
                for admit in message.admit:
                    assert all(id in self.loaded for _, id in admit.attachments if id is not None)
                if self.capacity.image_work.linear:
                    self._encode(message)
        return super().handle(message)

    def _encode(self, plan):
        work = 0
        for id, share in plan.encode:
            whole = self.capacity.image_work.of(self.orders[id].size)
            work += (share - self.encoded.get(id, 0)) * whole
            self.encoded[id] = share
        self.steps.append((work, sum(plan.counts)))
        assert work + sum(plan.counts) < self.capacity.max_step_tokens + 1
        for one, id in (own for admit in plan.admit for own in admit.attachments):
            assert id is None or one.kind == "adapter" or self.encoded[id] == 1

    def _load(self, order):
        self.loaded.add(order.id)
        self.loads.append(order.source)
        return Loaded(order.incarnation, order.id, "torn" if order.source == "broken" else None)

    def _compute(self, row, count, result):
        for one, id in row.admit.attachments:
            if one.end is None or one.end > row.computed:
                assert id in self.loaded and self.orders[id].source == one.digest
        super()._compute(row, count, result)

    def _kv_of(self, row, count):
        marks = {one.start: one.digest for one, _ in row.admit.attachments}
        tokens = [(token, marks.get(n)) for n, token in enumerate(row.admit.tokens[:count])]
        return kv_of(self.weights, tokens)


class AttachedWorld(World):
    """Also plays the gateway that holds the images."""

    def __init__(self, adapters=2, images=8, blocks=64, budget=512, **options):
        limits = replace(capacity(blocks, block_size=4, budget=budget), image_work=TileWork(2, 1))
        self.supplies = True
        super().__init__(replace(limits, max_adapters=adapters, image_room=images), **options)
        self.worker = LoadingWorker(self.worker.capacity)
        self.replica.incarnations.see_worker(b"loading")
        self.flush()
        self.settle()

    def flush(self):
        super().flush()
        for wanted in self.wanted:
            if self.supplies and wanted.request not in self.aborted:
                self.to_worker.append(Content(wanted.incarnation, wanted.id, b""))
        self.wanted.clear()

    def ask(self, *attachments, max_tokens=4, prompt=PROMPT, tenant=""):
        name, params = f"r{len(self.submits)}", ChoiceParams(max_tokens)
        submit = Submit(name, "g", prompt, params, tenant=tenant, attachments=attachments)
        self.submits[name] = submit
        self.tell(submit)
        return name

    def cached(self, *attachments):
        name = self.ask(*attachments)
        self.settle()
        assert self.tokens(name) == self.expected(name)
        return self.deltas[name][0].cached_tokens


@pytest.mark.parametrize("tiers", [{}, {"slots": 200}, {"slots": 24, "store": True}], ids=str)
def test_blocks_are_shared_only_up_to_the_first_attachment_that_differs(tiers):
    world = AttachedWorld(blocks=12 if tiers else 99, **tiers)
    cases = [
        ((), 0),
        ((adapter("a"),), 0),
        ((adapter("b"),), 0),
        ((image("x", 9),), 8),
        ((image("y", 9),), 8),
        ((image("x", 9), image("y", 21)), 20),
        ((image("x", 10),), 8),
        ((adapter("a"), image("x", 9)), 8),
    ]
    assert [world.cached(*own) for own, _ in cases] == [shared for _, shared in cases]
    assert [world.cached(*own) for own, _ in cases] == [36] * len(cases)


def test_an_image_is_loaded_once_for_all_choices_and_not_when_its_prefix_is_cached():
    world = AttachedWorld(images=4)
    for _ in range(4):
        world.ask(image("x", 1))
    world.settle()
    assert world.cached(image("y", 1)) == 0 and world.cached(image("x", 1)) == 36
    assert world.worker.loads == ["x", "y"]


def test_another_request_supplies_an_image_when_the_first_leaves():
    world = AttachedWorld()
    world.supplies = False
    first, second = world.ask(image("x", 1)), world.ask(image("x", 2))
    world.settle()
    world.supplies = True
    world.abort(first)
    world.settle()
    assert world.finish(second) == "length"


def test_an_attachment_that_fails_or_cannot_fit_ends_its_own_requests_alone():
    world = AttachedWorld()
    broken, good = world.ask(image("broken", 1)), world.ask(image("x", 1))
    large = world.ask(image("y", 1), image("z", 9, size=5))
    world.settle()
    assert world.deltas[broken][-1].code == "invalid_image" and world.finish(good) == "length"
    assert "room for 8" in world.refused[large].message


def test_a_large_image_takes_half_of_each_step_and_keys_take_turns():
    world = AttachedWorld(images=99, budget=21, blocks=200)
    stream = world.ask(prompt=[1, 2], max_tokens=300)
    large = [world.ask(image(name, 1, size=20), tenant="p") for name in "xyz"]  # 440 tokens each
    small = world.ask(image("w", 1), tenant="q")
    while not world.finish(small):
        world.step()
    assert not world.tokens(large[1])
    world.abort(large[1])
    world.settle()
    work, tokens = zip(*world.worker.steps, strict=True)
    assert max(work) == pytest.approx(10) and min(tokens) == 1 and 904 < sum(work) < 1344
    assert [world.finish(name) for name in (stream, large[0], large[2])] == ["length"] * 3


def test_busy_adapters_do_not_starve_a_third():
    world = AttachedWorld(blocks=200)
    for step in range(60):
        if step % 3 == 0:
            world.ask(adapter("ab"[step % 2]), max_tokens=12)
        if step == 10:
            third = world.ask(adapter("c"))
        world.step()
    assert world.finish(third) == "length"


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_with_its_own_tokens_under_pressure(seed):
    dice, world = random.Random(seed), AttachedWorld(blocks=30, budget=16, slots=20)
    for _ in range(40):
        own = [adapter(dice.choice("abcd"))] * dice.randint(0, 1)
        own += [image(dice.choice("wxyz"), start) for start in (3, 17) if dice.random() < 0.5]
        world.ask(*own, max_tokens=dice.randint(1, 30), tenant=dice.choice("pq"))
        if dice.random() < 0.2 and (name := dice.choice(list(world.submits))):
            world.abort(name)
        world.step(dice.randint(0, 6))
    for _ in range(3):  # as heartbeats would
        world.settle()
        world.flush()
    for name in world.submits.keys() - world.aborted:
        assert world.tokens(name) == world.expected(name)
    world.assert_idle()
    assert not any(one.users for one in world.replica.scheduler.attachments._table.by_id.values())
