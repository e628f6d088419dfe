import json
import sys

import pytest

from sluice.services.cli.serve import supervised
from sluice.services.cli.serve.children import Children
from sluice.services.cli.serve.topology import service_processes
from sluice.services.stages.service import build_model
from sluice.shared.errors import SluiceError
from sluice.shared.pipeline import choose_stage
from sluice.shared.settings import Settings
from tests.server import launched
from tests.support import wait_for

TOYS = "tests.services.stages.toy_stages"
SHOUT = {"name": "shout", "model": f"{TOYS}:Shout", "takes": "text", "gives": "audio"}


@pytest.mark.parametrize(
    ("stages", "speech_model", "problem"),
    [
        (None, None, "no stage to run"),
        ("[", None, "must hold a JSON list"),
        ('{"name": "speech"}', "v", "must hold a JSON list"),
        ("absent.json", None, "has no absent.json"),
        ([{"name": "speech"}], None, "needs --speech-model"),
        ([SHOUT], "v", 'must hold {"name": "speech"}'),
        ([{"name": "speech", "prewarn": None}], "v", "unknown field `prewarn`"),
        ([{"name": "speech", "options": 1}], "v", "options"),
        ([{"name": "speech", "options": {"max_voices": 0}}], "v", "integers above 0"),
        ([SHOUT | {"name": "a b"}], None, "name"),
        ([SHOUT | {"gives": "text"}], None, "the last must give audio"),
        ([SHOUT, SHOUT], None, "two stages with one name"),
        ([SHOUT, {"name": "speech"}], "v", "shout gives audio, but speech, which follows"),
        ([SHOUT | {"gives": "text"}, {"name": "speech"}], "v", "must be one of: shout, speech"),
        ([SHOUT | {"model": f"{TOYS}:Absent"}], None, "cannot be imported"),
        ([SHOUT | {"model": f"{TOYS}:fussy_payload"}], None, "no StageModel"),
        ([SHOUT | {"options": {"loud": 1}}], None, "bad options.*loud"),
    ],
)
def test_a_bad_pipeline_is_refused_with_its_cause(stages, speech_model, problem):
    text = json.dumps(stages) if isinstance(stages, list) else stages
    with pytest.raises(SluiceError, match=problem):
        build_model(choose_stage(Settings(model="m", stages=text, speech_model=speech_model), None))


def test_serve_without_the_extra_stops_at_once_with_the_remedy():
    main = "import sys; sys.modules['piper'] = None; import sluice.services.cli.__main__"
    command = [sys.executable, "-c", main]
    with launched("serve", "./absent", "--speech-model", "v", command=command) as server:
        assert server.process.wait(60) == 1
        assert 'pip install ".[speech]"' in server.log()


def test_a_stage_in_a_crash_loop_does_not_stop_the_server(caplog, monkeypatch):
    monkeypatch.setattr(supervised, "BACKOFF_SECONDS", (0,))
    settings = Settings(model="m", stages=json.dumps([SHOUT]))  # with no Redis, it fails
    with Children() as children:
        stage = service_processes(children, settings)[-1]
        stage.needs_redis = False
        tended = supervised.SupervisedProcesses([stage], "", 60, {"0"})
        wait_for(lambda: tended.poll(lambda: True) or not tended.processes, "it to be given up")
    assert "The stage is in a crash loop" in caplog.text
