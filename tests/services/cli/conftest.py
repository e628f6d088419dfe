import pytest

from tests.services.cli.support import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, smollm2_folder):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), smollm2_folder)
