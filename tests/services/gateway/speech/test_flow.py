"""A flow and real stage schedulers, joined by queues that a seeded test delays and breaks."""

import contextlib
import itertools
import random
from collections import defaultdict, deque

import pytest

from sluice.services.gateway.speech.flow import STAGE_WAIT_SECONDS, WINDOW, Flow, Hop
from sluice.services.gateway.speech.pipeline import MAX_FLOWS, Pipeline
from sluice.services.gateway.speech.stage_link import StageLink
from sluice.services.stages.runner import StageRunner
from sluice.services.stages.scheduler import StageScheduler
from sluice.shared.pipeline import StageConfig
from sluice.shared.protocol.stages import Add, Chunk, StageStatus
from tests.services.stages.toy_stages import Shout

STAGES = ("a", "b", "c")
SENTENCES = [f"Sentence number {number} ends. " for number in range(30)]


class World:
    def __init__(self):
        self.inboxes, self.answers = defaultdict(deque), deque()
        self.members, self.stages, self._names = {}, {}, map(str, itertools.count())
        for stage in STAGES:
            self.start_over(stage)
        hops = [Hop(stage) for stage in STAGES]
        self.flow = Flow(Add("r", 0, "g"), {"voice": "v"}, hops, self._send, 100)
        self.flow.place(self.members)

    def _send(self, incarnation, message):
        self.inboxes[incarnation].append(message)

    def start_over(self, stage):
        self.members[stage] = [StageStatus(stage, next(self._names), 1)]
        self.stages[stage] = StageScheduler(stage, takes_prewarm=False), StageRunner(Shout())

    def step(self, stage):
        (scheduler, runner), inbox = self.stages[stage], self.members[stage][0].incarnation
        while self.inboxes[inbox]:
            scheduler.handle(self.inboxes[inbox].popleft())
        assert all(len(entry.chunks) <= WINDOW for entry in scheduler.requests.values())
        step = scheduler.schedule()
        data = runner.run(step)
        if step.chunk:
            scheduler.commit(step.chunk, data)
        self.answers += [answer for _, answer in scheduler.take_answers()]


@pytest.mark.parametrize("seed", range(40))
def test_chunks_come_once_and_in_order_whatever_is_lost_and_every_stage_is_left_free(seed):
    rng, world, heard = random.Random(seed), World(), []
    flow, text = world.flow, deque(SENTENCES)
    for _ in range(20_000):
        stage, dice = rng.choice(STAGES), rng.random()
        if dice < 0.01:
            world.start_over(stage)
        elif dice < 0.03:
            if queue := rng.choice([world.answers, *world.inboxes.values()]):
                del queue[rng.randrange(len(queue))]
                flow.doubt()
        elif dice < 0.1:
            flow.place(world.members)
        elif dice < 0.2 and text:
            flow.write(text.popleft(), last=not text)
        elif dice < 0.3:
            heard += (taken := flow.take())
            assert len(taken) <= WINDOW
        elif dice < 0.6 and world.answers:
            flow.on_answer(world.answers.popleft())
        else:
            world.step(stage)
        if flow.ended:
            break
    assert (flow.ended, flow.error) == (True, None)
    assert heard + flow.take() == [sentence.upper().encode() for sentence in SENTENCES]
    for stage in STAGES * 2:
        world.step(stage)
    assert not any(part.requests for parts in world.stages.values() for part in parts)


def test_a_request_waits_for_a_stage_that_is_down_but_not_for_ever():
    world = World()
    down = world.members | {"b": []}
    for members in (down, world.members, down):
        world.flow.place(members)
        world.flow.tick(0 if members["b"] else STAGE_WAIT_SECONDS * 0.6, members)
    assert not world.flow.ended
    world.flow.tick(STAGE_WAIT_SECONDS * 0.42, down)
    assert (world.flow.error.status, world.flow.error.code) == (503, "stage_not_ready")


def test_first_chunks_go_first_and_the_rest_take_turns():
    scheduler = StageScheduler("s", takes_prewarm=False)
    for request, start in (("x", 5), ("y", 5), ("new", 0)):
        scheduler.handle(Add(request, 0, "g", start=start))
        for index in (start, start + 1):
            scheduler.handle(Chunk(request, 0, index, b""))
    order = [scheduler.schedule().chunk.request for _ in range(6)]
    assert order == ["new", "x", "y", "new", "x", "y"]


def test_a_gateway_takes_a_bounded_number_of_flows():
    link = StageLink(None, ["s"])
    pipeline = Pipeline([StageConfig("s", "a:B", "text", "audio")], link, 60)
    with contextlib.ExitStack() as stack:
        flows = [stack.enter_context(pipeline.flow(str(n), [], {})) for n in range(MAX_FLOWS + 1)]
        assert [flow.error.status for flow in flows if flow.error] == [429]
    assert not link.flows
