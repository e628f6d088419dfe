"""The six rules of prewarm, as docs/pipelines.md numbers them. See test_voice.py too."""

import gc
import json
import logging
import threading
import types

import ml_dtypes
import msgspec
import numpy as np
import pytest

from sluice.services.cli.flags import as_variables, read_settings
from sluice.services.gateway.speech.pipeline import Pipeline
from sluice.services.gateway.speech.stage_link import StageLink
from sluice.services.stages import runner as runner_module
from sluice.services.stages.model import StageModel
from sluice.services.stages.runner import StageRunner
from sluice.services.stages.scheduler import StageScheduler
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import read_pipeline
from sluice.shared.protocol.prewarm import pack, unpack
from sluice.shared.protocol.stages import Add, Chunk, Drop, Lost, Made, StageStatus, ToStage
from sluice.shared.settings import Settings

FUSSY = "tests.services.stages.toy_stages:fussy_payload"
PARAMS = {"voice": "ann", "speed": 1.0}
PAYLOAD = pack({"voice": "ann"})


class Gateway:
    """A real Pipeline, whose messages are kept, as a stage would decode them."""

    def __init__(self, settings=None, **stage):
        stages = json.dumps([{"name": "speech"} | stage])
        configs = read_pipeline(settings or Settings(model="m", speech_model="v", stages=stages))
        self.sent, self.link = [], StageLink(None, ["speech"])
        self.link.members["speech"] = [StageStatus("process", "first", 1)]
        self.link.send = lambda _, message: self.sent.append(
            msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=ToStage)
        )
        self.pipeline = Pipeline(configs, self.link, 60)

    def flow(self, voice="ann"):
        return self.pipeline.flow("r", [], PARAMS | {"voice": voice}, [5, 6])

    def placeholder(self, voice="ann"):
        self.sent.clear()
        with self.flow(voice):
            return self.sent[0]


class Plain(StageModel):
    def forward(self, request, data):
        return request.params["voice"].encode() + data


class Hooked(Plain):
    """Each request has two phases."""

    def __init__(self):
        self.added, self.phases, self.threads = [], [], set()

    def forward(self, request, data):
        self.threads.add(threading.current_thread())
        return super().forward(request, data)

    def on_added(self, payloads):
        self.added += payloads.items()

    def prefetch(self, request_id):
        self.threads.add(threading.current_thread())
        self.phases.append(request_id)
        return self.phases.count(request_id) < 2


class Stage:
    def __init__(self, model):
        self.runner = StageRunner(model)
        self.scheduler = StageScheduler("speech", takes_prewarm=self.runner.takes_prewarm)

    def step(self, *messages):
        for message in messages:
            self.scheduler.handle(message)
        step = self.scheduler.schedule()
        data = self.runner.run(step)
        if step.chunk:
            self.scheduler.commit(step.chunk, data)
        return data


def add(request, prewarm=PAYLOAD):
    return Add(request, 0, "gateway", prewarm=prewarm)


def chunk(request, index=0, last=False):
    return Chunk(request, 0, index, b"!", last, None if index else PARAMS)


def reachable(*roots):
    found, level = {}, list(roots)
    while level:
        item = level.pop()
        if id(item) not in found and not isinstance(item, type | types.ModuleType | StageModel):
            found[id(item)] = item
            level += [] if callable(item) else gc.get_referents(item)
    return list(found.values())


def configured(way, prewarm, tmp_path, monkeypatch):
    stage = {"name": "speech", "prewarm": prewarm}
    if way == "own class":
        stage |= {"model": "some:Class", "takes": "text", "gives": "audio"}
        return Settings(model="m", stages=json.dumps([stage]))
    flags = {"model": "m", "speech_model": "v", "stages": json.dumps([stage], indent=1)}
    if way.startswith("file"):
        path = tmp_path / "stages.json"
        path.write_text(flags["stages"], way.split()[1], newline="\r\n")
        flags["stages"] = str(path)
    if way == "variables":  # as the supervisor's children get them
        for name, value in as_variables(read_settings(flags)).items():
            monkeypatch.setenv(name, value)
        flags = {}
    return read_settings(flags)


@pytest.mark.parametrize(
    "way", ["flag", "variables", "file utf-8", "file utf-8-sig", "file utf-16", "own class"]
)
def test_rule_1_every_way_of_configuring_a_stage_resolves_its_function_alike(
    way, tmp_path, monkeypatch
):
    def gateway(prewarm):
        return Gateway(configured(way, prewarm, tmp_path, monkeypatch))

    assert unpack(gateway(FUSSY).placeholder().prewarm)["prompt"].tolist() == [5, 6]
    assert gateway(None).placeholder().prewarm is None
    with pytest.raises(SluiceError, match="names no_such:function, which cannot be imported"):
        gateway("no_such:function")


def test_rule_1_the_speech_flag_is_short_for_a_stage_that_opts_in():
    assert Gateway(Settings(model="m", speech_model="v")).placeholder().prewarm == PAYLOAD
    assert Gateway().placeholder().prewarm == PAYLOAD


def test_rule_2_a_payload_survives_serialisation():
    arrays = {
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T[::2],
        "no axes": np.array(7, np.int16),
        "empty": np.zeros((0, 3), bool),
        "bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16),
    }
    scalars = {"text": "é", "count": 2**40, "flag": True, "ratio": 0.1, "raw": b"\0", "no": None}
    numpy = {"scalar": np.float32(0.5), "big end": np.array([1, 2], ">i4")}
    wire = msgspec.msgpack.encode(add("r", pack(arrays | scalars | numpy)))
    back = unpack(msgspec.msgpack.decode(wire, type=ToStage).prewarm)
    for name, array in arrays.items():
        np.testing.assert_array_equal(back[name], array, strict=True)
    assert all(back[n] == value and type(back[n]) is type(value) for n, value in scalars.items())
    assert (back["scalar"], back["big end"].tolist()) == (0.5, [1, 2])


@pytest.mark.parametrize(
    "payload",
    [{"a": [1]}, {"a": {}}, {1: 1}, {"a": np.array([object()])}, {"a": np.zeros(2**22)}],
)
def test_rule_2_a_payload_is_flat_and_bounded(payload):
    with pytest.raises((TypeError, ValueError), match="payload"):
        pack(payload)


def test_rule_2_only_the_first_add_has_the_payload():
    gateway = Gateway()
    with gateway.flow() as flow:
        flow.on_answer(Lost("r", 0, "speech"))
        flow.place({"speech": [StageStatus("restarted", "second", 2)]})
        flow.doubt()
        flow.place({"speech": [StageStatus("restarted", "second", 2)]})
    adds = [message for message in gateway.sent if isinstance(message, Add)]
    assert [one.prewarm for one in adds] == [PAYLOAD, None, None, None]


@pytest.mark.parametrize("voice", ["raises", "none", "empty", "nested", "list"])
def test_rule_2_a_function_that_fails_leaves_the_placeholder_unchanged(voice):
    gateway = Gateway(prewarm=FUSSY)
    without = Gateway(prewarm=None).placeholder(voice)
    without.gateway = gateway.link.gateway
    assert gateway.placeholder(voice) == without


def test_rule_3_the_payload_is_delivered_once_and_kept_nowhere():
    stage = Stage(model := Hooked())
    stage.scheduler.handle(add("r"))
    assert PAYLOAD not in reachable(stage.scheduler.requests)
    for messages in ([chunk("r")], [], [chunk("r", 1)], []):
        stage.step(*messages)
    assert model.added == [("r", {"voice": "ann"})]
    held = reachable(stage.scheduler, stage.runner)
    assert PARAMS in held
    assert PAYLOAD not in held and {"voice": "ann"} not in held


@pytest.mark.parametrize("end", ["abort", "lost", "resubmitted", "finish"])
def test_rule_3_an_end_drops_what_is_undelivered(end):
    stage = Stage(model := Hooked())
    for request in ("ends", "lives"):
        stage.scheduler.handle(add(request))
    if end == "finish":
        stage.scheduler.commit(chunk("ends", last=True), b"")
    else:
        again = Add("ends", 1, "gateway")
        ends = {"abort": Drop("ends"), "lost": chunk("ends", 3), "resubmitted": again}
        stage.scheduler.handle(ends[end])
    for _ in range(6):
        stage.step()
    assert [request for request, _ in model.added] == ["lives"]
    assert model.phases == ["lives", "lives"]


def test_rule_4_prefetch_takes_one_phase_on_the_second_idle_step_in_a_row():
    stage, threads = Stage(model := Hooked()), threading.active_count()
    script = [
        ([add("a"), add("b"), add("busy", None), chunk("busy")], []),
        ([], []),  # the step before had work
        ([chunk("busy", 1)], []),  # this one has
        ([], []),
        ([], ["a"]),
        ([chunk("busy", 2)], []),
        ([], []),
        ([], ["a"]),
        ([], ["b"]),
        ([], ["b"]),
        ([], []),
    ]
    for messages, phases in script:
        before = len(model.phases)
        stage.step(*messages)
        assert model.phases[before:] == phases
    assert not stage.runner.wants_idle_steps
    assert model.threads == {threading.current_thread()}
    assert threading.active_count() == threads


def test_rule_4_only_a_request_that_still_waits_is_prefetched_and_not_in_a_pause():
    stage = Stage(model := Hooked())
    stage.step(add("begun"), add("aborted"), add("waits"), chunk("begun"))
    stage.scheduler.paused = True
    for messages in ([Drop("aborted")], [], []):
        stage.step(*messages)
    assert model.phases == []
    stage.scheduler.paused = False
    for _ in range(6):
        stage.step()
    assert model.phases == ["waits", "waits"]


def test_rule_5_a_hooks_exception_is_a_warning_once_and_goes_no_further(caplog):
    class Broken(Plain):
        def on_added(self, payloads):
            raise RuntimeError

        def prefetch(self, request_id):
            raise KeyError

    stage = Stage(Broken())
    with caplog.at_level(logging.DEBUG):
        for request in "ab":
            for messages in ([add(request)], [], [], []):
                stage.step(*messages)
            assert stage.step(chunk(request)) == b"ann!"
    assert [(record.levelname, record.args[0]) for record in caplog.records] == [
        ("WARNING", "on_added"),
        ("WARNING", "prefetch"),
        ("DEBUG", "on_added"),
        ("DEBUG", "prefetch"),
    ]


def test_rule_5_a_model_without_hooks_pays_nothing(monkeypatch, caplog):
    monkeypatch.setattr(runner_module, "unpack", lambda _: pytest.fail("it was unpacked"))
    stage = Stage(Plain())
    stage.scheduler.handle(add("r"))
    assert not stage.scheduler.has_step
    assert PAYLOAD not in reachable(stage.scheduler)
    stage.step()
    assert not stage.runner.wants_idle_steps
    assert stage.step(chunk("r")) == b"ann!"
    assert not caplog.records


@pytest.mark.parametrize("prewarm", [FUSSY, None])
def test_rule_6_the_first_chunk_of_every_attempt_carries_all_that_is_needed(prewarm):
    gateway = Gateway(prewarm=prewarm)
    with gateway.flow() as flow:
        flow.write("One. Two.", last=True)
        assert Stage(Hooked()).step(*gateway.sent) == b"annOne. "
        flow.on_answer(Made("r", 0, "speech", 0, b""))
        gateway.sent.clear()
        flow.place({"speech": [StageStatus("restarted", "second", 2)]})
        assert Stage(Hooked()).step(*gateway.sent) == b"annTwo."
