import itertools

import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import Tenant
from tests.otlp import running_collector
from tests.services.gateway.agent_site import running_agent_site

NAMES = map(str, itertools.count())


@pytest.fixture(scope="package")
def shared_site(smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    url = f"sqlite:///{folder}/sluice.db"
    engine = open_database(Settings(model="unused", database_url=url))
    with running_collector() as collector:
        settings = {"database_url": url, "otlp_traces_endpoint": collector.url, "admin_key": "root"}
        with running_agent_site(smollm2_folder, folder, **settings) as site:
            site.engine, site.collector = engine, collector
            yield site
    engine.dispose()


@pytest.fixture
def site(shared_site):
    shared_site.scheduler.reset()
    shared_site.will_say("Fine.")
    return shared_site


@pytest.fixture
def new_client(site):
    """Makes a key, with these limits, and returns its holder."""
    made = []

    def new_client(**limits):
        key, secret = KeyStore(site.engine).create(next(NAMES), **limits)
        made.append(client := Tenant(site.url, secret))
        client.id = key.id
        client.http.get("/v1/models").raise_for_status()  # or the gateway learns of it a poll later
        return client

    yield new_client
    for client in made:
        client.http.close()
        client.openai.close()


@pytest.fixture
def client(new_client):
    return new_client()
