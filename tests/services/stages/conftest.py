import pytest

from tests.services.stages.toy_mesh import running_toy_mesh


@pytest.fixture(scope="session")
def shared_toy_mesh(smollm2_folder, tmp_path_factory):
    with running_toy_mesh(smollm2_folder, tmp_path_factory.mktemp("toys")) as mesh:
        yield mesh


@pytest.fixture
def mesh(shared_toy_mesh):
    """Every test must leave both stages with no request."""
    shared_toy_mesh.reset()
    yield shared_toy_mesh
    shared_toy_mesh.go()
    shared_toy_mesh.wait_until_free()
