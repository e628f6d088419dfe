import pytest

from tests.browser import running_browser
from tests.observed.support import ADMIN_KEY, MODEL_NAME, Observed, write_markup_model
from tests.otlp import running_collector
from tests.rig.mesh import host_gib, variables
from tests.server import serving


@pytest.fixture(scope="session")
def markup_model(tmp_path_factory):
    return write_markup_model(tmp_path_factory.mktemp("markup"))


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory, markup_model):
    folder = tmp_path_factory.mktemp("observed")
    with running_collector() as collector:
        settings = variables(
            served_model_name=MODEL_NAME,
            admin_key=ADMIN_KEY,
            api_server_count=2,
            swap_space=host_gib(256),
            kv_store=folder / "store",
            otlp_traces_endpoint=collector.url,
            log_format="json",
            enable_log_requests=True,
        )
        with serving(markup_model, env=settings) as server:
            observed = Observed(server, collector, folder / "store")
            observed.wait_for_host_tier()
            yield observed


@pytest.fixture
def observed(shared_server):
    """A traced `sluice serve` with two gateways, every tier, and JSON logs."""
    for path in ("abort", "resume", "cache/clear"):
        shared_server.do(path)
    return shared_server


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser
