"""Fixtures that every part of the suite uses."""

import functools
import gc
import importlib.util
import signal
import uuid

import pytest

from sluice.kernels.runtime.select import select_runtime
from sluice.shared.model.folder import find_folder
from tests.interpreter import prepare_triton
from tests.kernels.cpu_targets import TARGETS
from tests.support import SMOLLM2, running_postgres, running_redis
from tests.tiny_models import write_tiny_model

pytest_plugins = ["tests.lanes"]
CPU_OP_SETS = {"kernels", "paddle", *TARGETS}


def pytest_addoption(parser):
    parser.addoption(
        "--torch-cpu", action="store_true", help="run on PyTorch's adapter, on the CPU"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "torch: needs PyTorch, which .ci/run provides")
    # Under nohup, or in the background, servers would inherit these signals as ignored.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_itemcollected(item):
    """Mark as `card` each test that would use a card if there were one."""
    # A fixture with a "triton" parameter asks for its runtime only when it runs.
    cases = item.callspec.id.split("-") if hasattr(item, "callspec") else []
    uses_runtime = "runtime" in item.fixturenames or "triton" in cases
    if uses_runtime and "cpu_runtime" not in item.fixturenames and not CPU_OP_SETS & {*cases}:
        item.add_marker("card")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk the modules and the thousands of tests
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
        pytest.skip("it needs PyTorch")


@pytest.fixture(scope="session")
def smollm2_folder():
    return find_folder(SMOLLM2, weights=True)


@pytest.fixture
def redis_url():
    """A real, empty Redis on a socket of its own."""
    with running_redis() as url:
        yield url


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres):
    """An empty database in a real PostgreSQL."""
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return postgres.replace("/postgres?", f"/{name}?")


@pytest.fixture(scope="session")
def runtime(pytestconfig):
    """What a server would take: CUDA if there is a card, else Paddle on the CPU."""
    if pytestconfig.option.torch_cpu:
        from sluice.kernels.runtime.torch_adapter import TorchRuntime

        return TorchRuntime(cuda=False)
    return select_runtime()


@pytest.fixture(scope="session")
def cpu_runtime(runtime):
    if runtime.device.kind != "cpu":
        pytest.skip("this process runs on CUDA; hide the card to test the CPU's ops")
    return runtime


@pytest.fixture(scope="session")
def triton_runtime(runtime):
    prepare_triton(runtime)
    return runtime


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, by its name in tiny_models.CONFIGS."""
    root = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda name: write_tiny_model(name, root / name))


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory):
    from tests.rig.mesh import Mesh  # here, so that the kernels' tests need no HTTP client

    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    with Mesh(tmp_path_factory.mktemp("rig"), chat_template=template) as mesh:
        yield mesh


@pytest.fixture
def rig(shared_rig):
    """A tiny model's four services, with a host tier and a store, and nothing in either."""
    try:
        yield shared_rig.start_afresh()
    finally:
        print(shared_rig.take_logs())  # pytest shows them if the test failed
