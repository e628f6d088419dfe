"""Workers on the tiny Qwen3. Each test starts a new incarnation, so they can be shared."""

import functools

import pytest

from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.services.worker.driver import start_worker
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def byte_level_model(tmp_path_factory):
    return write_byte_tokenizer(write_tiny_model("qwen3", tmp_path_factory.mktemp("byte-level")))


@pytest.fixture(scope="session")
def shared_workers(runtime, byte_level_model):
    return functools.cache(functools.partial(start_worker, runtime, byte_level_model))


@pytest.fixture(params=["paddle", "triton"])
def each_worker(request, shared_workers):
    """Takes settings, and gives a worker on each op set in turn."""
    triton = request.param == "triton"
    request.getfixturevalue("triton_runtime" if triton else "cpu_runtime")
    return functools.partial(shared_workers, triton)


@pytest.fixture
def fast_worker(runtime, shared_workers):
    """The same, on the op set that a server would take. The interpreter is slow."""
    return functools.partial(shared_workers, runtime.device.kind == "cuda")


@pytest.fixture
def start(runtime, tmp_path):
    def start(folder, **settings):
        triton = runtime.device.kind == "cuda"
        return start_worker(runtime, folder, triton, data_dir=tmp_path / "data", **settings)

    return start
