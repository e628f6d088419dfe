from tests.deploy.compose import CPU, ROOT, Stack, read_services
from tests.otlp import running_collector
from tests.support import PIPER_VOICES

DOTENV = f"COMPOSE_PROFILES=speech\nSLUICE_SPEECH_MODEL={PIPER_VOICES}\n"


def test_two_lines_of_env_add_the_speech_stage_as_the_file_starts_it(tmp_path):
    assert "stage" not in read_services(CPU)
    with running_collector() as collector, Stack(tmp_path, collector.url, DOTENV) as stack:
        assert stack.services["gateway"]["environment"]["SLUICE_SPEECH_MODEL"] == PIPER_VOICES
        target = stack.services["stage"]["build"]["target"]
        steps = (ROOT / "deploy/sluice.Dockerfile").read_text().partition(f" AS {target}\n")[2]
        assert "[speech]" in steps
        stack.start("secrets")
        assert stack.processes["secrets"].wait() == 0
        stack.start("redis")
        stack.wait_until_healthy("redis")
        assert not stack.is_healthy("stage")
        stack.start("stage")
        stack.wait_until_healthy("stage")
