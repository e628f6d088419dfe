import pytest

from sluice.services.gateway.tokenizer import Tokenizer
from tests.services.gateway.stand_in import Scheduler, running_gateway
from tests.support import running_redis


@pytest.fixture(scope="session")
def tokenizer(smollm2_folder):
    return Tokenizer(smollm2_folder, 49152)


@pytest.fixture(scope="session")
def encode(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def mesh(smollm2_folder):
    """One gateway for all the tests of a file that leave it as they found it."""
    with (
        running_redis() as url,
        Scheduler(url) as scheduler,
        running_gateway(smollm2_folder, url) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway, scheduler


@pytest.fixture
def scheduler(mesh):
    mesh[1].reset()
    return mesh[1]


@pytest.fixture
def gateway(mesh, scheduler):
    return mesh[0]
