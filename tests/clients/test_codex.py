"""The Codex CLI finishes a turn in which it runs a tool."""

import os
import shutil
import subprocess

import pytest

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.stand_in import MODEL

pytestmark = pytest.mark.skipif(not shutil.which("codex"), reason="needs codex on the PATH")

# The provider is as docs/agents.md has it. The rest keeps Codex from calling other hosts.
CONFIG = """
model = "{model}"
model_provider = "sluice"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false

[model_providers.sluice]
name = "Sluice"
base_url = "{url}/v1"
env_key = "SLUICE_API_KEY"
"""


def test_codex_runs_a_command_and_answers(site, tmp_path):
    (home := tmp_path / ".codex").mkdir()
    (home / "config.toml").write_text(CONFIG.format(model=MODEL, url=site.url))
    (tmp_path / "note.txt").write_text("The word is marzipan.")
    call = tool_call("exec_command", cmd="cat note.txt")
    site.will_say(f"<think>\nI should read it.\n</think>\n\n{call}", "It is marzipan.")
    done = subprocess.run(
        ["codex", "exec", "--skip-git-repo-check", "What is the word in note.txt?"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "SLUICE_API_KEY": "none"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "It is marzipan."), done.stderr
    assert len(site.scheduler.submits) == 2 and "web_search" not in site.prompt()
    assert f"<think>I should read it.</think>{call}" in site.prompt().replace(
        "</think>\n", "</think>"
    )
    assert "The word is marzipan." in site.prompt().rpartition("<tool_response>")[2]
