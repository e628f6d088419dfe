"""One tenant's speech neither blocks nor crowds out another's."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import Future

import pytest

from sluice.services.gateway.speech.pipeline import (
    HARD_MAX_FLOWS,
    MAX_FLOWS,
    RESERVED_FLOWS,
    Pipeline,
)
from sluice.services.gateway.speech.stage_link import MAX_HELD_AUDIO_BYTES, StageLink
from sluice.services.stages.runner import StageRunner
from sluice.services.stages.scheduler import StageScheduler
from sluice.services.stages.speech.catalog import Catalog
from sluice.services.stages.speech.model import Speech
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import StageConfig
from sluice.shared.protocol.stages import Add, Chunk
from tests.support import PIPER_VOICES, VOICE, wait_for


def ask(scheduler, request, tenant, text="", voice=VOICE):
    scheduler.handle(Add(request, 0, "g", tenant=tenant))
    scheduler.handle(Chunk(request, 0, 0, text.encode(), True, {"voice": voice, "speed": 1.0}))


def test_tenants_share_a_stages_time_however_many_requests_and_slow_chunks_one_has():
    scheduler, seconds = StageScheduler("s", takes_prewarm=False), Counter()
    for number in range(200):
        ask(scheduler, f"flood {number}", "flood")
    for number in range(100):
        ask(scheduler, f"modest {number}", "modest")
    for _ in range(55):
        step = scheduler.schedule()
        scheduler.commit(step.chunk, b"")
        scheduler.charge(step, took := 10 if step.tenant == "flood" else 1)
        seconds[step.tenant] += took
    assert seconds == {"flood": 50, "modest": 50}


@pytest.fixture
def stage():
    scheduler = StageScheduler("s", takes_prewarm=False)
    runner = StageRunner(Speech(PIPER_VOICES, threads=1))
    Catalog(PIPER_VOICES).fetch(VOICE)

    def step():
        """Return the request that ran, and what came of it."""
        step = scheduler.schedule()
        if isinstance(made := runner.run(step), bytes):
            scheduler.commit(step.chunk, made)
        else:
            scheduler.put_back(step.chunk, made)
        scheduler.charge(step, 1)
        return step.chunk.request, made

    return scheduler, step


def test_a_download_holds_up_only_those_who_wait_for_that_voice(stage, monkeypatch):
    (scheduler, step), go, started = stage, threading.Event(), []
    names = (name for name in Catalog(PIPER_VOICES).names if name != VOICE)
    first, second, fetch = next(names), next(names), Catalog.fetch

    def slow_fetch(self, voice):
        if voice == VOICE:
            return fetch(self, voice)
        started.append(voice)
        go.wait(30)
        raise SluiceError(f"Could not download {voice}.")

    monkeypatch.setattr(Catalog, "fetch", slow_fetch)
    monkeypatch.setattr(Catalog, "has_files", lambda _, voice: voice == VOICE)
    ask(scheduler, "first", "a", "Hi.", first)
    ask(scheduler, "second", "a", "Hi.", second)
    assert all(isinstance(step()[1], Future) for _ in range(2)) and not scheduler.has_step
    ask(scheduler, "other", "a", "Hi.")
    request, sound = step()
    assert request == "other" and len(sound) > 1000
    assert wait_for(lambda: started, "the download") == [first]  # one a tenant
    assert scheduler.schedule().chunk is None
    go.set()
    wait_for(lambda: scheduler.has_step, "the download to end")
    with pytest.raises(SluiceError, match=f"Could not download {first}"):
        step()


def test_a_chunk_of_many_passes_lets_others_speak_between_them(stage):
    scheduler, step = stage
    ask(scheduler, "long", "a", "One. Two. Three.")
    assert step() == ("long", None)
    ask(scheduler, "short", "b", "Hi.")
    steps = [step() for _ in range(3)]
    assert [(request, bool(sound)) for request, sound in steps] == [
        ("short", True),
        ("long", False),
        ("long", True),
    ]


@pytest.fixture
def pipeline():
    return Pipeline([StageConfig("s", "a:B", "text", "audio")], StageLink(None, ["s"]), 60)


def test_a_tenant_that_fills_a_gateway_leaves_room_for_others_within_a_bound(pipeline):
    with contextlib.ExitStack() as stack:

        def admitted(tenant, count):
            for number in range(count):
                with contextlib.ExitStack() as one:
                    name = f"{tenant} {number}"
                    if one.enter_context(pipeline.flow(name, [], {}, tenant=tenant)).error:
                        return number
                    stack.push(one.pop_all())
            return count

        assert admitted("flood", 1000) == MAX_FLOWS
        assert admitted("other", 1000) == RESERVED_FLOWS
        for tenant in range(100):
            admitted(str(tenant), 1000)
        assert len(pipeline.link.flows) == HARD_MAX_FLOWS


def test_the_audio_that_a_gateway_holds_is_bounded_at_the_cost_of_who_holds_most(pipeline):
    with contextlib.ExitStack() as stack:
        flows = [
            stack.enter_context(pipeline.flow(str(number), [], {}, tenant=tenant))
            for number, tenant in enumerate("abbb")
        ]
        for flow, tenths in zip(flows, (4, 2, 3, 2), strict=True):
            flow.gathered = MAX_HELD_AUDIO_BYTES * tenths // 10
        for _ in range(3):
            pipeline.link.shed_audio()
        assert [flow.error and flow.error.status for flow in flows] == [None, None, 429, None]
