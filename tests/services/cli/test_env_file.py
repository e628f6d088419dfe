"""SLUICE_ENV_FILE, and `sluice probe`, which is the quickest command to show what was read."""

import pytest
import redis

from sluice.shared.bus import redis_keys
from tests.services.cli.support import sluice


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_of_variables_is_read_however_it_was_saved(tmp_path, redis_url, encoding, newline):
    text = f"SLUICE_REDIS_URL={redis_url}\n\n# Which one\nSLUICE_REPLICA_ID='a'"
    (tmp_path / "env").write_text(text, encoding, newline=newline)
    redis.Redis.from_url(redis_url).set(redis_keys.worker_heartbeat("a"), 1)
    done = sluice("probe", "worker", env={"SLUICE_ENV_FILE": tmp_path / "env"})
    assert done.returncode == 0, done.stderr


def test_a_variable_that_is_set_beats_the_file(tmp_path, redis_url):
    (tmp_path / "env").write_text(f"SLUICE_REDIS_URL={redis_url}\nSLUICE_REPLICA_ID=a")
    env = {"SLUICE_ENV_FILE": tmp_path / "env", "SLUICE_REPLICA_ID": "b"}
    done = sluice("probe", "worker", "--liveness", env=env)
    assert (done.returncode, done.stderr) == (
        1,
        "Error: The worker of replica b has no heartbeat.\n",
    )


def test_a_missing_file_and_an_unknown_service_are_named(tmp_path):
    absent = tmp_path / "absent"
    assert (
        f"ENV_FILE, {absent}" in sluice("probe", "worker", env={"SLUICE_ENV_FILE": absent}).stderr
    )
    assert "and not 'redis'" in sluice("probe", "redis").stderr
