import pytest

from sluice.services.scheduler.cache import snapshots


@pytest.fixture(scope="module")
def frequent_snapshots():
    """Scale the distances between snapshots down to prompts of a few dozen tokens."""
    with pytest.MonkeyPatch.context() as patch:
        for name, tokens in {"MOST_REPLAYED": 2, "PROMPT_MARGIN": 2, "INTERVAL": 12}.items():
            patch.setattr(snapshots, name, tokens)
        yield
