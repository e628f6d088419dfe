"""Agent libraries and Claude Code finish a tool loop on /v1/messages, on their default settings."""

import json
import os
import shutil
import subprocess

import pytest

from tests.services.gateway.agent_site import tool_call
from tests.services.gateway.stand_in import MODEL

CALL, ANSWER = tool_call("weather", city="Oslo"), "Take a coat."
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def start(request, monkeypatch):
    """Gives the site, which a test that is skipped never starts."""

    def start(*turns):
        site = request.getfixturevalue("site")
        site.will_say(*turns)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", site.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
        return site

    return start


def weather(city: str) -> str:
    """Tell a city's weather."""
    return f"Rain in {city}"


def check_last_prompt(site):
    assert len(site.scheduler.submits) == 2
    for part in ("Be brief.", "<think>Look.</think>", CALL, "Rain in Oslo"):
        assert part in site.prompt()


@BOTH_WAYS
def test_pydantic_ai(start, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    site = start(f"<think>Look.</think>{CALL}", ANSWER)
    agent = pydantic_ai.Agent(f"anthropic:{MODEL}", instructions="Be brief.", tools=[weather])
    if stream:
        assert agent.run_stream_sync("Oslo?").get_output() == ANSWER
    else:
        assert agent.run_sync("Oslo?").output == ANSWER
    check_last_prompt(site)


@BOTH_WAYS
def test_langchain(start, stream):
    pytest.importorskip("langchain_anthropic")
    agents = pytest.importorskip("langchain.agents")
    site = start(f"<think>Look.</think>{CALL}", ANSWER)
    agent = agents.create_agent(f"anthropic:{MODEL}", [weather], system_prompt="Be brief.")
    asked = {"messages": [{"role": "user", "content": "Oslo?"}]}
    if stream:
        chunks = [chunk for chunk, _ in agent.stream(asked, stream_mode="messages")]
        assert "".join(chunk.text for chunk in chunks if chunk.type != "tool") == ANSWER
    else:
        assert agent.invoke(asked)["messages"][-1].text == ANSWER
    check_last_prompt(site)


@pytest.mark.skipif(not shutil.which("claude"), reason="needs Claude Code")
def test_claude_code(start, tmp_path):
    (note := tmp_path / "note.txt").write_text("Rain in Oslo")
    call = tool_call("Read", file_path=str(note))
    site = start(f"<think>Look.</think>{call}", f"<think>Wet.</think>{ANSWER}")
    env = {name: os.environ[name] for name in ("PATH", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")}
    env |= {f"ANTHROPIC_DEFAULT_{tier}_MODEL": MODEL for tier in ("OPUS", "SONNET", "HAIKU")}
    env |= {"ANTHROPIC_MODEL": MODEL, "HOME": str(tmp_path)}
    env |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096"}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}  # telemetry and update checks
    command = ["claude", "--print", "--output-format", "json", "Read note.txt"]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    assert json.loads(done.stdout)["result"] == ANSWER, done
    first, second = (submit.prompt for submit in site.scheduler.submits)
    assert second[: len(first) - 16] == first[:-16], "the prefix cache would miss"
    assert "Rain in Oslo" in site.prompt() and "<think>Look.</think>" in site.prompt()
