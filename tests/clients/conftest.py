"""Real agent clients against the real gateway. Each test skips without its client's package."""

import pytest

from tests.services.gateway.agent_site import running_agent_site


@pytest.fixture(scope="module")
def shared_site(smollm2_folder, tmp_path_factory):
    with running_agent_site(smollm2_folder, tmp_path_factory.mktemp("agent"), 2**15) as site:
        yield site


@pytest.fixture
def site(shared_site, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{shared_site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would send to OpenAI
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    shared_site.scheduler.reset()
    return shared_site
