import pytest

from sluice.services.gateway.text.tokenizer import Tokenizer
from tests.services.gateway.stand_in import running_mesh


@pytest.fixture(scope="session")
def tokenizer(smollm2_folder):
    return Tokenizer(smollm2_folder, 49152)


@pytest.fixture(scope="session")
def encode(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def mesh(smollm2_folder):
    """One gateway for all the tests of a file that leave it as they found it."""
    with running_mesh(smollm2_folder) as mesh:
        yield mesh


@pytest.fixture
def scheduler(mesh):
    mesh[1].reset()
    return mesh[1]


@pytest.fixture
def gateway(mesh, scheduler):
    return mesh[0]
