"""Fixtures that every part of the suite uses."""

import pytest

from sluice.shared.model_folder import find_folder
from tests.support import SMOLLM2, running_redis


@pytest.fixture(scope="session")
def smollm2_folder():
    return find_folder(SMOLLM2, weights=True)


@pytest.fixture
def redis_url():
    """A real, empty Redis on a socket of its own."""
    with running_redis() as url:
        yield url
