import pytest

from tests.mesh.api.support import write_wide_model


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory, smollm2_folder):
    return write_wide_model(tmp_path_factory.mktemp("wide"), smollm2_folder)
